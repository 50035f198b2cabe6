"""The squared norm of each example's gradient, for all parameters of one backward pass."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from curv._capture.rules import is_layer_norm, is_linear, layer_normalised
from curv._capture.taps import Call
from curv._rows import Rows, pairs, working_dtype
from curv._rows.precision import without_autocast

_OWN_PARAMETERS = {"weight", "bias"}
_MOST_PAIRS = 2**20  # of positions, which then stay in the CPU's cache
_MOST_COPIED = 2**22  # numbers


@dataclass
class _Waiting:
    """Vectors (n,) of one type and device."""

    layers: list[tuple[Call, Tensor, Tensor]] = field(default_factory=list)  # the norms of inputs and backprops
    norms: dict[str, Tensor] = field(default_factory=dict)
    squares: dict[str, Tensor] = field(default_factory=dict)


class ExampleNorms:
    """Amid a pass the caches are cold, and each small operation is dear. So what all layers have in common waits
    for `finish`, and is done for all at once.

    With `rough`, a bias on sequences is taken for a weight whose input is 1. That spares a pass over its backprops,
    but loses twice the digits where they cancel."""

    def __init__(self, rough: bool = False) -> None:
        self.arrived: list[str] = []  # the parameters, in the order of the pass
        self._rough = rough
        self._waiting: dict[Hashable, _Waiting] = defaultdict(_Waiting)

    def add(self, name: str, rows: Rows) -> None:
        self._waiting[rows.device, rows.dtype].squares[name] = rows.sq_norms()
        self.arrived.append(name)

    def add_only_use(self, call: Call, inputs: Tensor | None, backprops: Tensor) -> bool:
        """For a call that is the only use of its parameters. Returns whether it is of a kind that needs no rows."""
        if inputs is None or call.owners or inputs.layout != torch.strided or inputs.shape[:-1] != backprops.shape[:-1]:
            return False
        if not call.names.keys() <= _OWN_PARAMETERS:  # as after pruning or `weight_norm`
            return False
        dtype, linear = working_dtype(backprops.dtype), is_linear(call.rule)
        waiting = self._waiting[inputs.device, dtype]
        if linear and inputs.ndim == 2:
            of_inputs = torch.linalg.vector_norm(inputs, dim=1, dtype=dtype)
            waiting.layers.append((call, of_inputs, torch.linalg.vector_norm(backprops, dim=1, dtype=dtype)))
        elif inputs.ndim == 3 and linear and "weight" in call.names and _are_short(inputs, backprops, dtype):
            with without_autocast(inputs.device):
                self._add_sequences(waiting, call.names, inputs.to(dtype), backprops.to(dtype))
        elif inputs.ndim == 3 and is_layer_norm(call.rule) and call.axes == 2:
            with without_autocast(inputs.device):
                for local, name in call.names.items():
                    parts = backprops if local == "bias" else layer_normalised(call.layer, inputs).mul_(backprops)
                    waiting.norms[name] = _norms_of_sums(parts, dtype)
        else:
            return False
        self.arrived += call.names.values()
        return True

    def _add_sequences(self, waiting: _Waiting, names: Mapping[str, str], inputs: Tensor, backprops: Tensor) -> None:
        paired, squares = dict(names), waiting.squares
        if "bias" in paired and not self._rough:
            waiting.norms[paired.pop("bias")] = _norms_of_sums(backprops, backprops.dtype)
        for of_backprops, of_inputs in pairs.own_pairs(backprops, inputs, lambda a, b: torch.bmm(a, b.mT)):
            for local, name in paired.items():
                part = (of_backprops if local == "bias" else of_inputs.mul_(of_backprops)).sum((1, 2))
                squares[name] = squares[name].add_(part) if name in squares else part

    def finish(self) -> Iterator[tuple[list[str | None], Tensor]]:
        """Names, with a row (n,) for each. A row whose name is None belongs to no parameter."""
        for waiting in self._waiting.values():
            calls, inputs, backprops = zip(*waiting.layers, strict=True) if waiting.layers else ((), (), ())
            if norms := (*inputs, *backprops, *waiting.norms.values()):
                squares = torch.stack(norms).square_()
                if count := len(calls):
                    squares[:count].mul_(squares[count : 2 * count])
                names = [call.names.get(local) for local in ("weight", "bias") for call in calls]
                yield [*names, *waiting.norms], squares
            if waiting.squares:  # pairs that cancel can leave a rounding error below zero
                yield [*waiting.squares], torch.stack([*waiting.squares.values()]).clamp_min_(0)


def _norms_of_sums(sequences: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.linalg.vector_norm(sequences.sum(1, dtype=dtype), dim=1)


def _are_short(inputs: Tensor, backprops: Tensor, dtype: torch.dtype) -> bool:
    """Whether the pairs of positions are less work than the rows, and need little memory."""
    (examples, length, before), after = inputs.shape, backprops.shape[2]
    copied = sum(side.numel() for side in (inputs, backprops) if side.dtype != dtype or 1 not in side.stride()[1:])
    return length * (before + after) < before * after and examples * length**2 <= _MOST_PAIRS and copied <= _MOST_COPIED
