"""The squared norms that one rank adds up over the backward passes of one optimizer step."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from curv._capture.taps import Call
from curv._rows import DenseTerm, OuterTerm, Rows, Term, tolerance, working_dtype
from curv._rows.norms import sq_norm
from curv._workload.tree import tensors_in

_RECHECK_STEPS = 100


@dataclass(eq=False)
class MicroBatch:
    """One run of the model on one micro-batch."""

    inputs: Any
    interaction: str  # why its examples depend on each other, if they do
    examples: int = 0
    tokens: Tensor | int = 0
    flaw: str = ""  # why its examples cannot be counted

    def runs_along_first_axis(self, sequences: Tensor) -> bool:
        """Whether a time-first layer's input has the axes of the model's, so that time would pass for the batch."""
        axes = sequences.shape[:2]
        return sequences.ndim == 3 and axes[0] != axes[1] and any(x.shape[:2] == axes for x in tensors_in(self.inputs))

    def count(self, outputs: Sequence[Tensor]) -> None:
        """The batch axis is an input's first. Where the inputs disagree, the outputs decide."""
        inputs, self.inputs = self.inputs, ()
        tensors = [tensor for tensor in tensors_in(inputs) if tensor.ndim]
        if not tensors:
            return
        lengths = {len(output) for output in outputs if output.ndim}
        first = next((tensor for tensor in tensors if len(tensor) in lengths), tensors[0])
        named = next((part for part in inputs if isinstance(part, Mapping) and "input_ids" in part), {})
        ids = first if named.get("input_ids") is None else named["input_ids"]
        self.examples = len(ids)
        if ids.ndim == 2 and ids.dtype in (torch.int32, torch.int64):
            mask: Any = named.get("attention_mask")
            self.tokens = mask.count_nonzero() if getattr(mask, "shape", None) == ids.shape else ids.numel()


class Use(NamedTuple):
    """What one layer call contributed to one parameter. The term is None if its rule gave none."""

    call: Call
    examples: int
    term: Term | None


class Reading(NamedTuple):
    """One rank's step, ready to send. The arrays have a squared norm for each parameter."""

    of_examples: np.ndarray  # summed over examples
    of_passes: np.ndarray  # summed over backward passes
    of_gradient: np.ndarray  # of what this rank holds of the accumulated gradient
    sizes: list[int]  # the examples of each backward pass
    joined: bool  # whether one backward pass went through several calls of the model
    tokens: float
    left_out: dict[str, str]  # why a parameter has no per-example norms
    in_parts: set[str]  # parameters whose gradient for one batch arrived in several pieces
    interaction: str
    flaw: str  # why the step cannot be used


@dataclass
class Trust:
    """What is known of each parameter's rows, from one step to the next."""

    left_out: dict[str, str] = field(default_factory=dict)
    checked_at: dict[str, int] = field(default_factory=dict)
    interaction: str = ""  # found by a probe
    steps: int = 0

    def completed(self, reading: Reading) -> Reading:
        """A step's reading with what is known by its end."""
        self.steps += 1
        interaction = reading.interaction or self.interaction
        return reading._replace(left_out=dict(self.left_out), interaction=interaction)

    def rows_of(self, name: str, uses: list[Use], only: MicroBatch | None, gradient: Tensor) -> list[Rows]:
        """Rows for each forward pass; none if the parameter has to be left out."""
        terms: dict[MicroBatch, list[Term]] = defaultdict(list)
        for call, examples, term in uses:
            forward = call.note or only  # a reentrant checkpoint runs its layers during the backward pass
            if term is None or forward is None or examples != forward.examples:
                self.left_out.setdefault(name, "its layer does not have the input's batch axis first")
            else:
                terms[forward].append(term)
        if not uses:
            self.left_out.setdefault(name, "it is not used through a layer that has a rule")
        if name in self.left_out:
            return []
        like = gradient.numel(), working_dtype(gradient.dtype), gradient.device
        parts = [Rows((), 1, forward.examples, *like).plus(each) for forward, each in terms.items()]
        if self.steps - self.checked_at.get(name, -_RECHECK_STEPS) >= _RECHECK_STEPS:
            self._check(name, parts, gradient, [gradient.dtype, *(use.call.output_dtype for use in uses)])
        return [] if name in self.left_out else parts

    def _check(self, name: str, parts: list[Rows], gradient: Tensor, dtypes: list[torch.dtype]) -> None:
        total = sum(rows.rmatvec(torch.ones(len(rows), device=rows.device)) for rows in parts)
        error = float(sq_norm(gradient.to_dense().flatten() - total))
        scale = float(sum(rows.mass.sum() for rows in parts) + sq_norm(gradient))
        # Float16 sets the least allowance, because TF32 products have its precision.
        if error > scale * max(map(tolerance, [*dtypes, torch.float16])) ** 2:
            self.left_out[name] = "part of its gradient comes from outside its layer"
        elif 0 < scale < np.inf:  # a zero or overflowed gradient proves nothing
            self.checked_at[name] = self.steps


class Tally:
    def __init__(self, trust: Trust) -> None:
        self._trust = trust
        self._of_examples: dict[str, Tensor] = {}
        self._of_passes: dict[str, Tensor] = {}
        self._seen: dict[str, set[MicroBatch]] = defaultdict(set)
        self._in_parts: set[str] = set()
        self.of_gradient: dict[str, Tensor] = {}
        self.passes: set[frozenset[MicroBatch]] = set()
        self.flaw = ""

    def add(
        self, name: str, gradient: Tensor, weights: Tensor | None, uses: list[Use], forwards: Sequence[MicroBatch]
    ) -> Tensor:
        """Count one backward pass's gradient of one parameter, and return its squared norm.

        `weights` is D^-½ in an optimizer's coordinates, or None in plain ones.
        """
        if self._seen[name].intersection(forwards):  # the products between the parts are lost
            self._in_parts.add(name)
        self._seen[name].update(forwards)
        of_examples = of_pass = sq_norm(gradient if weights is None else gradient * weights)
        if any(forward.interaction for forward in forwards):
            of_examples = torch.zeros_like(of_pass)
        elif sum(forward.examples for forward in forwards) > 1:
            parts = self._trust.rows_of(name, uses, forwards[0] if len(forwards) == 1 else None, gradient)
            first, *rest = [_sum_of_squares(rows, weights) for rows in parts] or [torch.zeros_like(of_pass)]
            of_examples = sum(rest, first)
        for sums, value in ((self._of_examples, of_examples), (self._of_passes, of_pass)):
            sums[name] = sums[name] + value if name in sums else value
        return of_pass

    def read(self, names: Sequence[str], scale: float) -> Reading:
        forwards = set().union(*self.passes)
        columns = [_column(sums, names) for sums in (self._of_examples, self._of_passes, self.of_gradient)]
        flaw = max([self.flaw, *(forward.flaw for forward in forwards)])
        if not all(forward.examples for forward in forwards):
            flaw = "the model's inputs hold no tensor with a batch axis"
        return Reading(
            *(column / scale**2 for column in columns),  # type: ignore[call-arg]
            [sum(forward.examples for forward in each) for each in self.passes],
            any(len(each) > 1 for each in self.passes),
            float(sum(forward.tokens for forward in forwards)),
            {},
            self._in_parts,
            max((forward.interaction for forward in forwards), default=""),
            flaw,
        )


def _sum_of_squares(rows: Rows, weights: Tensor | None) -> Tensor:
    if weights is not None:
        return (rows.column_sq_sums() * weights.flatten().square()).sum()
    # For biases and 2-D inputs, planning chunks as `sq_norms` does would cost more than the arithmetic.
    term, *others = rows.terms
    if isinstance(term, DenseTerm) and not others:
        return sq_norm(term.prepared(rows.dtype).values)
    if type(term) is OuterTerm and term.positions == 1 and not others:
        left, right = (torch.linalg.vector_norm(side.matrices(rows.dtype), dim=3) for side in term.sides)
        return sq_norm(left * right)
    return rows.sq_norms().sum()


def _column(values: Mapping[str, Tensor], names: Sequence[str]) -> np.ndarray:
    """In one transfer from the device. A parameter that got no gradient has zero."""
    device = next((value.device for value in values.values()), None)
    numbers = torch.stack([value.to(device) for value in values.values()]).tolist() if values else []
    by_name = dict(zip(values, numbers, strict=True))
    return np.array([by_name.get(name, 0.0) for name in names])
