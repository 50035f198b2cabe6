"""Square roots of the loss's Hessian: cotangents v with Σ vvᵀ = ∇²ℓᵢ for each example."""

from collections.abc import Mapping

from torch import Tensor

from curv._capture.roots.any_loss import AutogradRoot
from curv._capture.roots.base import Root
from curv._capture.roots.softmax import softmax_root
from curv._workload import Objective

__all__ = ["DEFAULT_SAMPLES", "MAX_EXACT_ROWS", "Root", "root_of"]

MAX_EXACT_ROWS = 100  # for each example; above it, `auto` samples
DEFAULT_SAMPLES = 4


def root_of(objective: Objective, parameters: Mapping[str, Tensor]) -> Root:
    """The root, or a refusal if the loss has no Gauss-Newton Hessian for these parameters."""
    objective.require_outer_loss(parameters)
    return softmax_root(objective) or AutogradRoot(objective)
