"""The Jacobian-vector product Jv by forward-mode autodiff, in one pass.

Forward mode ignores gradient hooks and `padding_idx`, so its Jacobian can differ from the backward pass's. The caller
must check the result.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from curv._graph import graph
from curv._torch import dual, without_tangents
from curv._tree import map_tensors
from curv._workload import Objective

_TRANSPOSES = Tensor.T.__get__, Tensor.mT.__get__  # type: ignore[attr-defined]


class Tangents(NamedTuple):
    """Jv at the loss's inputs, each in the shape of its tensor. None stands for zeros."""

    objective: Objective
    outputs: list[Tensor | None]
    logits: list[Tensor | None]  # one for each of the objective's `softmax_terms`


class _Duals(TorchFunctionMode):
    """Replaces each parameter by its dual tensor in every torch call, however the user's code refers to it."""

    def __init__(self, duals: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._duals = duals

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in ("__get__", "__set__") and func not in _TRANSPOSES:
            return func(*args, **kwargs)
        # Forward mode would ignore `no_grad`. A loss's tangent is not needed, and is costly on a vocabulary.
        if not torch.is_grad_enabled() or func is F.cross_entropy:
            with without_tangents():
                return func(*args, **kwargs)
        args, kwargs = map_tensors(lambda tensor: self._duals.get(id(tensor), tensor), (args, kwargs))
        return func(*args, **kwargs)


def forward_tangents(
    evaluate: Callable[[], Objective], parameters: Mapping[str, Tensor], direction: list[Tensor]
) -> Tangents:
    """Runs `evaluate` with `direction` as the parameters' tangents.

    Raises if an operation has no forward-mode formula, or if a parameter was used without its tangent.
    """
    with forward_ad.dual_level() as level:
        pairs = zip(parameters.values(), direction, strict=True)
        duals = {id(value): dual(value, part.to(value.dtype), level) for value, part in pairs}
        with _Duals(duals):
            objective = evaluate()
        logits = [term.logits for term in objective.softmax_terms]
        tangents = Tangents(objective, list(map(_tangent, objective.outputs)), list(map(_tangent, logits)))
    nodes = graph.walk(map(graph.edge_of, objective.outputs), stop=set(map(graph.edge_of, duals.values())))
    if missed := graph.names_in(nodes, parameters):
        raise NotImplementedError(f"`{missed[0]}` is used without its tangent, as in scripted code.")
    return tangents


def _tangent(tensor: Tensor) -> Tensor | None:
    tangent = forward_ad.unpack_dual(tensor).tangent
    return None if tangent is None else tangent.detach()
