"""Intercepts the torch calls of a loss, to recognise cross-entropy and to compute it in full precision."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from curv._graph import graph
from curv._rows import tolerance
from curv._state.undo_log import overwrites
from curv._torch import widest_float
from curv._tree import map_tensors, tensors_in
from curv._workload.gates import Gates

_CASTS = {Tensor.float, Tensor.half, Tensor.bfloat16, Tensor.to, Tensor.type, Tensor.type_as}
# Whether the loss begins at the first argument. False for those that take log-probabilities and are linear in them.
_LOSSES: dict[Any, bool] = dict.fromkeys([F.cross_entropy, F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss], True)
_LOSSES |= dict.fromkeys([F.binary_cross_entropy_with_logits, F.binary_cross_entropy, F.poisson_nll_loss], True)
_LOSSES |= dict.fromkeys([F.nll_loss, F.kl_div, F.ctc_loss], False)
_ELEMENTWISE = {func for func, begins in _LOSSES.items() if begins} - {F.cross_entropy}
_REDUCING = {Tensor.mean, Tensor.sum, torch.mean, torch.sum}


class Unreduced(NamedTuple):
    """What one mean or sum in the loss adds up."""

    values: Callable[[], Tensor]
    counts: Tensor | None = None  # for a mean cross-entropy: what each value adds to the divisor


@dataclass
class SoftmaxTerm:
    """One call of `cross_entropy` or `nll_loss`."""

    logits: Tensor  # (m, classes, *positions), as the user passed them
    losses: GradientEdge  # one for each position
    target_mass: Callable[[], Tensor]  # at each position: the sum over classes of weight × target
    applies_softmax: bool  # false for `nll_loss`, which is cross-entropy only on log-probabilities
    reduction: str
    result: Tensor
    empty: bool  # all targets are ignored


def is_normalised(logits: Tensor, axis: int, precision: torch.dtype) -> bool:
    """Whether the values along `axis` are log-probabilities, up to the rounding of `precision`."""
    totals = logits.detach().to(widest_float(logits.device)).logsumexp(axis)
    return bool(totals.abs().max() <= tolerance(precision))


class LossWatcher(TorchFunctionMode):
    """Within `with`, computes each cross-entropy in `dtype` and records it in `terms`.

    `students` records the first argument of each `kl_div` whose target takes no gradient, and `unreduced` the values
    behind each scalar mean or sum, by its edge. With `widen`, all other arithmetic is cast to `dtype` too, since class
    weights and targets still have the model's type. Calls of loss functions go through `gates`, if given."""

    def __init__(self, dtype: torch.dtype, widen: bool, gates: Gates | None = None) -> None:
        super().__init__()
        self._dtype, self._widen, self._gates = dtype, widen, gates
        self.terms: list[SoftmaxTerm] = []
        self.students: list[Tensor] = []
        self.unreduced: dict[graph.Edge, Unreduced] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._gates and func in _LOSSES and args and args[0].grad_fn:
            result = self._gates.around_loss(lambda x: self._run(func, (x, *args[1:]), kwargs), args[0], _LOSSES[func])
        else:
            result = self._run(func, args, kwargs)
        if (func in _REDUCING or func in _ELEMENTWISE) and args and not result.ndim and result.grad_fn:
            values = args[0].detach if func in _REDUCING else partial(_elementwise, func, args, kwargs, result.dtype)
            self.unreduced[graph.edge_of(result)] = Unreduced(values)
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in (F.cross_entropy, F.nll_loss) and kwargs.get("size_average") is kwargs.get("reduce") is None:
            return self._softmax(func, *args, **kwargs)
        if func is F.kl_div and args[0].requires_grad and not args[1].requires_grad:
            student = self._widened(args[0]) if self._widen else args[0]
            self.students.append(student.view_as(student))  # a node of its own, which only this term's slopes reach
            args = self.students[-1], *args[1:]
        if func is Tensor.float and args[0].dtype == torch.float64 and args[0].requires_grad:
            return args[0]  # Hugging Face's losses mean this as an upcast
        if (
            func is torch.autograd.grad
            or not self._widen
            or all(tensor.dtype != self._dtype for tensor in tensors_in((args, kwargs)))
        ):
            return func(*args, **kwargs)
        if func in _CASTS:
            return self._widened(func(*args, **kwargs))
        dtype = args[0].dtype if overwrites(func) and _is_float(args[0]) else self._dtype
        args, kwargs = map_tensors(lambda tensor: tensor.to(dtype) if _is_float(tensor) else tensor, (args, kwargs))
        return func(*args, **kwargs)

    def _widened(self, value: Any) -> Any:
        return value.to(self._dtype) if _is_float(value) else value

    def _softmax(self, func: Any, logits: Tensor, target: Tensor, **options: Any) -> Tensor:
        """Computes `cross_entropy` or `nll_loss` for each position, reduces it, and records a `SoftmaxTerm`."""
        # The term must not refer to this watcher: the cycle would keep the graph alive.
        dtype, target = self._dtype, self._widened(target)
        reduction, weight = options.pop("reduction"), self._widened(options.pop("weight"))

        def per_position(values: Tensor) -> Tensor:
            return func(values, target, weight, reduction="none", **options)

        def target_mass() -> Tensor:
            if weight is None and not target.is_floating_point():  # spares a pass over a whole vocabulary
                return (target != options["ignore_index"]).to(dtype)
            classes = logits.shape[1]
            uniform = logits.new_full((), -math.log(classes), dtype=dtype).expand(logits.shape)
            return per_position(uniform) / math.log(classes)

        result = losses = per_position(self._widened(logits))
        counts = losses.new_ones(()).expand(losses.shape)
        count = float(losses.numel())
        if not target.is_floating_point():
            counts = target != options["ignore_index"]
            counts = counts if weight is None else weight[target.where(counts, 0).long()] * counts
            count = float(counts.sum())
        if reduction != "none":
            result = losses.sum()
            if result.grad_fn:
                unreduced = Unreduced(losses.detach, counts if reduction == "mean" else None)
                self.unreduced[graph.edge_of(result)] = unreduced
        if reduction == "mean" and count:
            result = result / count
        if losses.requires_grad:
            edge, softmax = get_gradient_edge(losses), func is F.cross_entropy
            self.terms.append(SoftmaxTerm(logits, edge, target_mass, softmax, reduction, result, not count))
        return result


def _elementwise(func: Any, args: Any, kwargs: dict[str, Any], dtype: torch.dtype) -> Tensor:
    """Calls a loss function again, in `dtype` and without its reduction."""
    args, kwargs = map_tensors(lambda tensor: tensor.detach().to(dtype), (args, kwargs))
    return func(*args, **kwargs | {"reduction": "none"})


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
