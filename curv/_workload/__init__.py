"""What the user trains: parameters, batches, and the loss or training step."""

from curv._graph.cut import Cotangent
from curv._workload.batch import Batch
from curv._workload.loss import LossFunction
from curv._workload.objective import Objective, require_targets
from curv._workload.parameters import Patterns
from curv._workload.training_step import TrainingStep
from curv._workload.workload import Workload

__all__ = ["Batch", "Cotangent", "LossFunction", "Objective", "Patterns", "TrainingStep", "Workload", "require_targets"]
