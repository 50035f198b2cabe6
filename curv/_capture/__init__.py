"""From a workload's passes to rows."""

from curv._capture.capture import Capture
from curv._capture.roots import DEFAULT_SAMPLES, MAX_EXACT_ROWS, Root, root_of
from curv._capture.tapped_pass import TappedPass
from curv._capture.taps import Call, Taps

__all__ = ["DEFAULT_SAMPLES", "MAX_EXACT_ROWS", "Call", "Capture", "Root", "TappedPass", "Taps", "root_of"]
