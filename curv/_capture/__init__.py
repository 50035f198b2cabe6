"""From a model, a batch and a loss to rows."""

from curv._capture.capture import Probe
from curv._capture.roots import DEFAULT_SAMPLES, MAX_EXACT_ROWS, Root, root_of
from curv._capture.tapped_pass import Trace
from curv._capture.taps import Call, Recorder, probing
from curv._workload.batch import Batch
from curv._workload.loss import LossFunction
from curv._workload.objective import Cotangent, Objective, require_targets

__all__ = [
    "DEFAULT_SAMPLES",
    "MAX_EXACT_ROWS",
    "Batch",
    "Call",
    "Cotangent",
    "LossFunction",
    "Objective",
    "Probe",
    "Recorder",
    "Root",
    "Trace",
    "probing",
    "require_targets",
    "root_of",
]
