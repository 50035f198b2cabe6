"""Square roots of the loss's Hessian in the model's outputs: cotangents v with Σ vvᵀ = ∇²ℓᵢ for each example.

Backpropagating them gives the rows of V, where VᵀV is the Gauss-Newton Hessian.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from curv._capture.roots.autograd_root import AutogradRoot
from curv._capture.roots.cross_entropy import likelihood_root, softmax_root
from curv._capture.roots.root import Root, pull_back
from curv._errors import CurvError
from curv._graph import graph
from curv._graph.last_operations import ends_nonlinearly
from curv._torch import dtype_of, shape_of
from curv._workload import Objective
from curv._workload.objective import USE_HESSIAN, NoGaussNewton

__all__ = ["DEFAULT_SAMPLES", "MAX_EXACT_ROWS", "Root", "root_of"]

MAX_EXACT_ROWS = 100  # above this many root rows per example, `method="auto"` samples labels
DEFAULT_SAMPLES = 4


def root_of(objective: Objective, parameters: Mapping[str, Tensor]) -> Root:
    """The loss's root, in closed form where there is one. Raises if the loss has no Gauss-Newton Hessian."""
    objective.require_outer_loss(parameters)
    _require_visible_curvature(objective)
    if root := softmax_root(objective) or likelihood_root(objective):
        return root
    if not objective.log_probabilities and any(map(ends_nonlinearly, objective.outputs)) and objective.is_linear:
        raise NoGaussNewton(
            "The loss is linear in what the model returns, so there is no convex outer loss, and the Gauss-Newton "
            "Hessian would be zero. Let the model return its last layer's output, such as logits, and move what "
            "follows it into the loss.",
            USE_HESSIAN,
        )
    return AutogradRoot(objective)


def _require_visible_curvature(objective: Objective) -> None:
    """Raises for a fused loss that computes its gradient in the forward pass, and so looks linear to autograd."""
    for node in filter(graph.is_foreign, graph.walk([graph.edge_of(objective.value)], stop=objective.edges)):
        inputs = [edge for edge in node.next_functions if edge[0]]
        seed = torch.ones(shape_of(node), dtype=dtype_of(node), device=objective.value.device)
        slopes = pull_back(objective, GradientEdge(node, 0), seed, create_graph=True)
        is_last = objective.is_linear or all(shape_of(*edge) != seed.shape for edge in inputs)
        if is_last and any(map(Tensor.any, slopes)) and not any(slope.requires_grad for slope in slopes):
            raise CurvError(
                f"The loss has no second derivative, since the backward of {graph.kind_of(node)} is not "
                "differentiable. Write it with torch's own functions, such as `F.cross_entropy`."
            )
