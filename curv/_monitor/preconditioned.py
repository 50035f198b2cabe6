"""Squared norms in an adaptive optimizer's coordinates, for many parameters in one set of kernels."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from torch import Tensor

from curv._monitor.step_norms import NormSums
from curv._optimizers import Divisor, as_rows

_MOST_WAITING = 2**14  # numbers of a parameter; on a larger one the kernels' launches no longer count


class _Squares(NamedTuple):
    name: str
    divisor: Divisor
    of_gradient: Tensor
    of_examples: Tensor | None


class PreconditionedNorms:
    """Adds Σ squares / D to the two sums. Small parameters wait for `finish`, and go with the others of their shape.

    The optimizer will get the gradients over `excess`: the loss scale, times the ranks that average."""

    def __init__(
        self, divisors: Mapping[str, Divisor], excess: float, of_pass: NormSums, of_examples: NormSums
    ) -> None:
        self._divisors, self._excess = divisors, excess
        self._of_pass, self._of_examples = of_pass, of_examples
        self._waiting: dict[Hashable, list[_Squares]] = defaultdict(list)

    def add(self, name: str, of_gradient: Tensor, of_examples: Tensor | None) -> None:
        """Each coordinate's square in the pass's gradient, and the sum of its squares in the examples'."""
        squares = _Squares(name, self._divisors[name].gathered(), of_gradient, of_examples)
        if of_gradient.numel() > _MOST_WAITING:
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
