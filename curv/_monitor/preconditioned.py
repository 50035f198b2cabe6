"""Squared norms in an adaptive optimizer's coordinates, for many parameters in one set of kernels."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from torch import Tensor

from curv._monitor.step_norms import NormSums
from curv._optimizers import Divisor, as_rows

_MAX_BATCHED_NUMEL = 2**14  # parameters up to this many elements are batched, to save kernel launches


class _Squares(NamedTuple):
    name: str
    divisor: Divisor
    of_gradient: Tensor
    of_examples: Tensor | None


class PreconditionedNorms:
    """Adds Σ g² / D to `of_pass` and `of_examples`, where D is the optimizer's divisor, such as Adam's √v + ε.

    Small parameters are batched by shape until `finish`. `excess` is the factor by which these gradients exceed those
    that the optimizer will see: the loss scale times the number of ranks.
    """

    def __init__(
        self, divisors: Mapping[str, Divisor], excess: float, of_pass: NormSums, of_examples: NormSums
    ) -> None:
        self._divisors, self._excess = divisors, excess
        self._of_pass, self._of_examples = of_pass, of_examples
        self._waiting: dict[Hashable, list[_Squares]] = defaultdict(list)

    def add(self, name: str, of_gradient: Tensor, of_examples: Tensor | None) -> None:
        """Both are elementwise: the pass's gradient squared, and the sum of the per-example gradients squared."""
        squares = _Squares(name, self._divisors[name].gathered(), of_gradient, of_examples)
        if of_gradient.numel() > _MAX_BATCHED_NUMEL:
            self._add_up([squares])
        else:
            self._waiting[squares.divisor.kind, None if of_examples is None else of_examples.shape].append(squares)

    def finish(self) -> None:
        while self._waiting:
            self._add_up(self._waiting.popitem()[1])

    def _add_up(self, alike: list[_Squares]) -> None:
        names, (first, *others), of_gradients, of_examples = zip(*alike, strict=True)
        squares = as_rows(of_gradients)
        divisor = first.stacked(others).on_squares(squares, self._excess**-2)
        if of_examples[0] is not None:
            self._of_examples.add(names, (as_rows(of_examples) / divisor).sum(1))
        self._of_pass.add(names, squares.div_(divisor).sum(1))
