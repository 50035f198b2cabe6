"""Square roots of the loss's Hessian: cotangents v with Σ vvᵀ = ∇²ℓᵢ for each example."""

from collections.abc import Mapping

from torch import Tensor

from curv._capture.roots.any_loss import AutogradRoot
from curv._capture.roots.base import Root
from curv._capture.roots.softmax import likelihood_root, softmax_root
from curv._errors import CurvError
from curv._workload import Objective
from curv._workload.last_operations import ends_nonlinearly
from curv._workload.objective import USE_HESSIAN

__all__ = ["DEFAULT_SAMPLES", "MAX_EXACT_ROWS", "Root", "root_of"]

MAX_EXACT_ROWS = 100  # for each example; above it, `auto` samples
DEFAULT_SAMPLES = 4


def root_of(objective: Objective, parameters: Mapping[str, Tensor]) -> Root:
    """The root, or a refusal if the loss has no Gauss-Newton Hessian for these parameters."""
    objective.require_outer_loss(parameters)
    if root := softmax_root(objective) or likelihood_root(objective):
        return root
    if not objective.log_probabilities and any(map(ends_nonlinearly, objective.outputs)) and objective.is_linear:
        raise CurvError(
            "The loss is linear in what the model returns, so no convex outer loss shows, and the Gauss-Newton Hessian "
            "would be zero. Let the model return its last layer's output, such as logits, and move what follows it "
            f"into the loss. {USE_HESSIAN}"
        )
    return AutogradRoot(objective)
