"""The squared norm of each example's gradient, for all parameters of one backward pass."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from curv._capture.rules import is_linear
from curv._capture.taps import Call
from curv._rows import Rows, pairs, working_dtype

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
    for `finish`, and is done for all at once."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, _Waiting] = defaultdict(_Waiting)

    def add(self, name: str, rows: Rows) -> None:
        waiting = self._waiting[rows.device, rows.dtype]
        if (vectors := rows.short_vectors()) is not None:
            waiting.norms[name] = torch.linalg.vector_norm(vectors, dim=1)
        else:
            waiting.squares[name] = rows.sq_norms()

    def add_linear(self, call: Call, inputs: Tensor | None, backprops: Tensor) -> bool:
        """For a call that is the only use of its parameters. Returns whether it is a Linear layer's, on vectors or
        short sequences. Then two sets of inner products say all: the bias is a weight whose input is 1."""
        if inputs is None or call.owners or not is_linear(call.rule) or inputs.layout != torch.strided:
            return False
        *positions, outputs = backprops.shape
        if [*inputs.shape[:-1]] != positions:
            return False
        dtype = working_dtype(backprops.dtype)
        if len(positions) == 1:
            norms = [torch.linalg.vector_norm(side, dim=1, dtype=dtype) for side in (inputs, backprops)]
            self._waiting[inputs.device, dtype].layers.append((call, norms[0], norms[1]))
            return True
        if len(positions) != 2 or "weight" not in call.names or not _is_short(inputs.shape, outputs):
            return False
        if not inputs.dtype == backprops.dtype == dtype:
            if inputs.numel() + backprops.numel() > _MOST_COPIED:
                return False
            inputs, backprops = inputs.to(dtype), backprops.to(dtype)
        squares = self._waiting[inputs.device, dtype].squares
        for of_backprops, of_inputs in pairs.own_pairs(backprops, inputs, _products):
            for local, name in call.names.items():
                part = (of_backprops if local == "bias" else of_inputs.mul_(of_backprops)).sum((1, 2))
                squares[name] = squares[name].add_(part) if name in squares else part
        return True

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


def _products(first: Tensor, second: Tensor) -> Tensor:
    return torch.bmm(first, second.mT)


def _is_short(shape: torch.Size, outputs: int) -> bool:
    """Whether the products of all pairs of positions are less work than the rows, and few."""
    examples, length, inputs = shape
    return length * (inputs + outputs) < inputs * outputs and examples * length**2 <= _MOST_PAIRS
