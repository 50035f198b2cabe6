"""Checks, on a few entries, that `.grad` is the mean over the ranks of the sum of the step's backward passes.

The estimate rests on that. FSDP2's divide factor, a DDP communication hook or a missing `zero_grad` can break it.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from curv._torch import as_real, is_sharded

_PARAMETERS, _ENTRIES = 8, 16  # how many parameters are compared, and how many entries of each
_TOLERANCE = 0.03  # bfloat16 rounds each sum by up to 0.4%


class SampledEntries(NamedTuple):
    """One rank's sampled gradient entries, by parameter name. Each list is the start of a gradient's first row."""

    of_passes: dict[str, list[list[float]]]
    of_gradient: dict[str, list[float]]  # missing where another rank's shard has them


def sampled(parameters: Mapping[str, Tensor]) -> list[str]:
    """Names the largest parameters, since gradient compression often leaves small ones unchanged."""
    return heapq.nlargest(_PARAMETERS, parameters, key=lambda name: parameters[name].numel())


class GradientSample:
    """The entries of one rank's step, which stay on their device until `read`."""

    def __init__(self) -> None:
        self._of_passes: dict[str, list[Tensor]] = defaultdict(list)
        self._of_gradient: dict[str, Tensor] = {}

    def add_pass(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and not (gradient.is_sparse or is_sharded(gradient)):
            self._of_passes[name].append(_first_entries(gradient))

    def set_gradient(self, name: str, parameter: Tensor) -> None:
        gradient = parameter.grad
        if is_sharded(parameter) and any(parameter.device_mesh.get_coordinate()):  # type: ignore[attr-defined]
            return
        if gradient is None:
            self._of_gradient[name] = torch.zeros(_ENTRIES, device="cpu")
        elif not gradient.is_sparse:
            self._of_gradient[name] = _first_entries(gradient.to_local() if is_sharded(gradient) else gradient)  # type: ignore[attr-defined]

    def read(self) -> SampledEntries:
        of_passes = {name: torch.stack(rows).tolist() for name, rows in self._of_passes.items()}
        return SampledEntries(of_passes, {name: row.tolist() for name, row in self._of_gradient.items()})


def is_mean(ranks: Sequence[SampledEntries]) -> bool:
    held = {name: row for rank in ranks for name, row in rank.of_gradient.items()}
    errors, sizes = [], []
    for name, row in held.items():
        passes = [each for rank in ranks for each in rank.of_passes.get(name, ())]
        for entry, *parts in zip(row, *passes, strict=False) if passes else ():  # a shard's row may be shorter
            errors.append(entry * len(ranks) - sum(parts))
            sizes.append(sum(map(abs, parts)))
    return not math.hypot(*errors) > _TOLERANCE * math.hypot(*sizes)


def _first_entries(gradient: Tensor) -> Tensor:
    row = gradient.detach()[:1] if gradient.ndim > 1 else gradient.detach()
    return as_real(row).flatten()[:_ENTRIES].clone()
