"""The weight that each micro-batch of a step gives to one element of its loss, read from the top of its graph."""

import math
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

from curv import _torch
from curv._logs.loop_records import MICRO_BATCHES, MicroBatches, to_json
from curv._record.backward import RecordedBackward
from curv._record.readers.base import Reader, ReaderContext, Tags
from curv._record.source import user_line
from curv._record.step import RecordedStep
from curv._record.transfers import Number, Transfers
from curv._torch import saved_without_hooks

_MOST_NODES, _MOST_PASSES = 64, 64
_MEAN = 1  # a loss function's `reduction`
_LOSSES = "NllLoss", "MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy"
_REDUCTIONS = "SumBackward", "MeanBackward"
_UNWEIGHTED = "AddBackward", "SubBackward", "NegBackward", "ToCopyBackward", "CloneBackward", "ViewBackward"


class _Term(NamedTuple):
    """A sum or mean over elements, and the constants by which the loss takes it."""

    kind: str
    is_mean: bool
    count: Any  # of the elements; None where the graph does not show it
    multipliers: tuple[Any, ...]
    divisors: tuple[Any, ...]


class LossWeightReader(Reader):
    subject = "the weights of the micro-batches"

    def __init__(self, context: ReaderContext) -> None:
        super().__init__(context)
        self._term: _Term | None = None  # of the pass in progress
        self._passes: list[tuple[Hashable, _Term | None]] = []
        self._is_wanted = True  # until a detailed step has had only one pass

    def before_backward(self, step: RecordedStep, backward: RecordedBackward) -> None:
        is_read = self._is_wanted and backward.terms and len(backward.terms) == 1
        term = _main_term(backward.roots[0].grad_fn) if is_read else None
        self._term = term and _on_host(term, self.context.transfers)

    def after_backward(self, step: RecordedStep) -> None:
        if len(step.passes) == 1:
            self._passes = []
        if self._is_wanted and len(self._passes) < _MOST_PASSES:
            self._passes.append(((user_line(), frozenset(step.passes[-1].backward.graph.leaves)), self._term))
        self._term = None

    def after_update(self, step: RecordedStep) -> Tags | None:
        passes, self._passes, self._is_wanted = self._passes, [], len(step.passes) > 1
        kinds: set[Any] = {kind for kind, _ in passes}
        if len(passes) < 2 or len(kinds) > 1 or step.is_closed or not step.is_taken:
            return None
        return partial(self._write, step, kinds.pop()[0], [term for _, term in passes])

    def _write(self, step: RecordedStep, source: str | None, passes: list[_Term | None]) -> dict[str, float]:
        terms = [term for term in passes if term]
        if len(terms) < len(passes):
            self.context.describe(MICRO_BATCHES, to_json(MicroBatches(source, [], [])))
        elif len({term.kind for term in terms}) == 1 and all(float(each.carried) for each in step.passes[1:]):
            counts = [float(term.count) for term in terms if term.count is not None]
            is_counted = len(counts) == len(terms)
            # Without the counts, only a divisor can be taken for one. A multiplier is a weight that the script chose.
            if is_counted or len({_product(term.multipliers) for term in terms}) == 1:
                record = MicroBatches(source, list(map(_weight, terms)), counts if is_counted else [])
                self.context.describe(MICRO_BATCHES, to_json(record))
        return {}


def _main_term(root: Any) -> _Term | None:
    """Of the terms that the loss adds up: a loss function before a plain sum or mean, and then the largest."""
    pending: list[tuple[Any, tuple[Any, ...], tuple[Any, ...]]] = [(root, (), ())] if root else []
    found = []
    for node, multipliers, divisors in pending:
        if len(pending) > _MOST_NODES:
            return None
        kind, sources = type(node).__name__, [each for each in node.next_functions if each[0] is not None]
        is_reduction = kind.startswith(_LOSSES + _REDUCTIONS) and bool(sources)
        size = math.prod(_torch.shape_of(*sources[0])) if is_reduction else 1
        if size > 1 or kind.startswith(_LOSSES):
            found.append(((kind.startswith(_LOSSES), size), _reduction(node, size, multipliers, divisors)))
        elif is_reduction or kind.startswith(_UNWEIGHTED):
            pending += [(source, multipliers, divisors) for source, _ in sources]
        elif kind.startswith(("MulBackward", "DivBackward")) and len(sources) == 1:
            is_first, is_product = node.next_functions[0][0] is not None, kind.startswith("Mul")
            constant = saved_without_hooks(node, "other" if is_first else "self")
            if constant is None or not (is_first or is_product):
                return None
            factors = ((*multipliers, constant), divisors) if is_product else (multipliers, (*divisors, constant))
            pending.append((sources[0][0], *factors))
    return max(found, key=lambda each: each[0])[1] if found else None


def _reduction(node: Any, size: int, multipliers: tuple[Any, ...], divisors: tuple[Any, ...]) -> _Term | None:
    kind = type(node).__name__
    is_mean = kind.startswith("Mean") or saved_without_hooks(node, "reduction") == _MEAN
    count = None if kind.startswith("Sum") else size
    # With class weights, `total_weight` is no count.
    if kind.startswith("Nll") and (
        (count := saved_without_hooks(node, "total_weight")) is None or saved_without_hooks(node, "weight") is not None
    ):
        return None
    return _Term(kind, is_mean, count, multipliers, divisors)


def _on_host(term: _Term, transfers: Transfers) -> _Term:
    return term._replace(
        count=None if term.count is None else transfers.number(term.count),
        multipliers=tuple(map(transfers.number, term.multipliers)),
        divisors=tuple(map(transfers.number, term.divisors)),
    )


def _product(numbers: tuple[Number, ...]) -> float:
    return math.prod(map(float, numbers))


def _weight(term: _Term) -> float:
    """Zero for a micro-batch without elements."""
    divisor = _product(term.divisors) * (float(term.count) if term.is_mean else 1)
    return abs(weight) if divisor and math.isfinite(weight := _product(term.multipliers) / divisor) else 0.0
