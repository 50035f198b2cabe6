"""Runs forward and backward passes, and returns per-example gradients and Hessian roots as `Rows`.

Terms used in this package:
- backprops: the gradient at a layer's output.
- cotangent: the vector that a backward pass starts from, with one tensor for each output of the model.
- tap: an identity node on a layer's output, which reports the layer's input and backprops.
- fast route: a layer rule computes the rows from those two tensors.
- general route: one backward pass per example, for parameters that no rule covers.
- self-check: the tests that examples do not interact, and that the rules agree with autograd.
"""

from curv._capture.capture import Capture
from curv._capture.roots import DEFAULT_SAMPLES, MAX_EXACT_ROWS, Root, root_of
from curv._capture.tapped_pass import TappedPass
from curv._capture.taps import Call, Taps

__all__ = ["DEFAULT_SAMPLES", "MAX_EXACT_ROWS", "Call", "Capture", "Root", "TappedPass", "Taps", "root_of"]
