"""The squared norms that one rank adds up over the backward passes of one optimizer step."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from curv._monitor.averaging import GradientSample, SampledEntries
from curv._monitor.micro_batch import MicroBatch


class RankNorms(NamedTuple):
    """One rank's totals for a step, to send to the others. The first three have a squared norm for each parameter."""

    of_examples: list[float]  # summed over examples
    of_passes: list[float]  # summed over backward passes
    of_gradient: list[float]  # of what this rank holds of the accumulated gradient
    sizes: list[int]  # the examples of each backward pass
    joined: bool  # whether one backward pass went through several calls of the model, each taken for new examples
    tokens: float
    left_out: dict[str, str]  # why a parameter has no per-example norms
    in_parts: set[str]  # parameters whose gradient for one batch arrived in several pieces
    interaction: str
    by_signs: bool  # whether the signed pass gave `of_examples`, which is then usable although examples interact
    has_passes: bool  # whether `of_passes` was taken
    skip_reason: str  # why the step cannot be used
    entries: SampledEntries  # for the check that the ranks average

    @property
    def is_finite(self) -> bool:
        return math.isfinite(sum(self.of_examples) + sum(self.of_passes) + sum(self.of_gradient))


class NormSums:
    """Parts of squared norms by parameter name, which stay on their device until all are read at once.

    A value whose name is None belongs to no parameter."""

    def __init__(self) -> None:
        self.names: list[str | None] = []
        self.values: list[Tensor] = []

    def add(self, names: Sequence[str | None], values: Tensor) -> None:
        self.names += names
        self.values.append(values if values.ndim else values[None])

    def extend(self, other: "NormSums") -> None:
        self.names += other.names
        self.values += other.values

    def scaled(self, chosen: Container[str | None], factor: float) -> "NormSums":
        """The `chosen` parameters' parts, times the factor."""
        part = NormSums()
        part.names = [name if name in chosen else None for name in self.names]
        part.values = [values * factor for values in self.values]
        return part

    def of(self, name: str) -> Tensor | float:
        """The first entry for this parameter."""
        index = self.names.index(name) if name in self.names else -1
        for values in self.values if index >= 0 else ():
            if index < len(values):
                return values[index]
            index -= len(values)
        return 0.0


class StepNorms:
    """One rank's running sums for one optimizer step. The fields are those of `RankNorms`."""

    def __init__(self) -> None:
        self.of_examples, self.of_passes, self.of_gradient = NormSums(), NormSums(), NormSums()
        self.sample = GradientSample()
        self.sizes: list[int] = []
        self.batches: dict[MicroBatch, set[str]] = {}  # with the parameters that each has given a gradient
        self.by_rules: set[str] = set()
        self.left_out: dict[str, str] = {}
        self.in_parts: set[str] = set()
        self.interaction = self.skip_reason = ""
        self.joined, self.by_signs, self.has_passes = False, True, True

    def add_pass(self, batches: Sequence[MicroBatch], examples: int, names: set[str]) -> None:
        if not self.batches.keys() >= set(batches):
            self.sizes.append(examples)
        self.joined |= len(batches) > 1 and examples == sum(batch.examples for batch in batches)
        for batch in batches:
            seen = self.batches.setdefault(batch, set())
            self.in_parts |= seen & names  # the norm of their sum would need the cross terms
            seen |= names

    def read(self, names: Sequence[str], scale: float, failed_rules: Mapping[str, str]) -> RankNorms:
        """Copy the sums from the device, in one transfer. A parameter that got no gradient has zero."""
        sums = self.of_examples, self.of_passes, self.of_gradient
        counts = [batch.tokens for batch in self.batches]
        tensors = [
            *(values for each in sums for values in each.values),
            *(c[None] for c in counts if isinstance(c, Tensor)),
        ]
        if len({tensor.device for tensor in tensors}) > 1:
            tensors = [tensor.to(tensors[0].device) for tensor in tensors]
        numbers = iter(torch.cat(tensors).tolist() if tensors else ())

        def next_column(parts: NormSums) -> list[float]:
            totals = dict.fromkeys([*names, None], 0.0)
            for name, number in zip(parts.names, numbers, strict=False):
                totals[name] += number
            # Parts that cancel can leave a rounding error below zero.
            return [(0.0 if -math.inf < totals[name] < 0 else totals[name]) / (scale**2 or math.nan) for name in names]

        return RankNorms(
            next_column(self.of_examples),
            next_column(self.of_passes),
            next_column(self.of_gradient),
            self.sizes,
            self.joined,
            float(sum(numbers) + sum(count for count in counts if isinstance(count, int))),
            {name: reason for name, reason in failed_rules.items() if name in self.by_rules} | self.left_out,
            self.in_parts,
            self.interaction,
            self.by_signs,
            self.has_passes,
            max([self.skip_reason, *(batch.skip_reason for batch in self.batches)]),
            self.sample.read(),
        )
