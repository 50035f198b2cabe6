"""The Hessian, Gauss-Newton and Fisher matrices. Each product is a pass over the data."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import count

import torch
from torch import Tensor

from curv._capture.roots import MAX_EXACT_ROWS, root_of
from curv._curvature.backend import Backend
from curv._curvature.custom_backward import with_wrong_derivative
from curv._curvature.passes import Passes
from curv._curvature.products import (
    GaussNewtonProduct,
    GraphProduct,
    HessianProduct,
    NoSecondDerivative,
    RowProduct,
    dtypes_in,
)
from curv._distributed import Ranks
from curv._errors import CurvError
from curv._graph import graph
from curv._rows import Rows, Stacks, coarsest, concatenate, tolerance
from curv._state.random_state import RandomState
from curv._torch import in_float64
from curv._workload import Batch, Objective

_MAX_GRAM = 4096

StackStream = Iterator[Mapping[str, Rows]]
Product = GraphProduct | RowProduct


class StreamedBackend(Backend):
    """A matrix that is never formed. With a single batch, its graph or rows are kept between products."""

    def __init__(self, kind: str, passes: Passes, ranks: Ranks, samples: int | None, seed: int) -> None:
        super().__init__(kind, passes, ranks, samples, seed)
        self._by_rows = kind == "fisher" or samples is not None
        self._unchecked = passes.check
        self._kept: list[tuple[Objective, Product]] = []
        self._kept_versions: list[int] | None = None
        self._losses: dict[tuple[str, int], float] = {}  # of each piece; hooks may change the rounding
        with ranks.together(), passes.pinned():  # so that a model or loss that will not work is refused now
            self._with_fallback(lambda: next(self._products(), None) is None)

    def _require_same_loss(self, route: str, index: int, objective: Objective) -> None:
        """Raises if a piece's loss differs from its first value: something outside the snapshot has changed."""
        loss = float(objective.value.detach().abs().sum())
        first, slack = self._losses.setdefault((route, index), loss), tolerance(self.precision)
        if not math.isclose(loss, first, rel_tol=slack, abs_tol=slack):
            raise CurvError(
                f"The loss of one batch was {first:.6g} and is now {loss:.6g}, so the matrix would change between "
                "products. If you changed the loss or a hook, make a new operator. If the model draws from a "
                "generator of its own, draw from a global one, or try `model.eval()`."
            )

    def _stacks(self) -> Iterator[tuple[Objective, StackStream]]:
        """Yields each piece's objective, with an iterator over its stacks of rows."""
        indices = count()  # `enumerate` would hold the last piece
        if self.kind == "fisher":
            for tapped in map(self.passes.capture.run, self.passes):
                if tapped.objective.weight:
                    self._require_same_loss("rows", next(indices), tapped.objective)
                    yield tapped.objective, iter([tapped.gradient_rows()])
                del tapped  # here and below: before the next piece's graph is built
        else:
            for tapped, cotangents in self.passes.roots(self.samples, self.seed, self.first_example):
                self._require_same_loss("rows", next(indices), tapped.objective)
                yield tapped.objective, map(tapped.rows, cotangents)
                del tapped, cotangents

    def _graphs(self) -> Iterator[tuple[Objective, Product]]:
        """Yields each piece's objective, with a product that uses second derivatives. The first is checked."""
        parameters, indices = self.passes.capture.parameters, count()
        for batch in self.passes:
            random_state = RandomState(self.device)
            objective = self.passes.evaluate(batch)
            if not objective.weight:
                continue
            self._require_same_loss("graph", next(indices), objective)
            if self.kind == "ggn":
                root_of(objective, parameters)  # refuses a loss that has no Gauss-Newton matrix
            product = (HessianProduct if self.kind == "hessian" else GaussNewtonProduct)(objective, parameters)
            if self._unchecked:
                product.require_twice_differentiable(self.dtype)
                if self.kind == "hessian":
                    self._require_right_custom_backwards(objective, batch, random_state)
                self._unchecked = False
            yield objective, product
            del objective, product

    def _require_right_custom_backwards(self, objective: Objective, batch: Batch, random_state: RandomState) -> None:
        def evaluate() -> Objective:
            with random_state.replayed():
                return self.passes.evaluate(batch)

        nodes = list(graph.walk([graph.edge_of(objective.value)]))
        if any(map(graph.is_foreign, nodes)):
            precision = coarsest(kind for kind in (self.precision, *dtypes_in(nodes)) if kind.is_floating_point)
            if name := with_wrong_derivative(evaluate, list(self.passes.capture.parameters.values()), precision):
                raise NoSecondDerivative(f"the backward of {name} uses values that autograd cannot differentiate")

    def _products(self) -> Iterator[tuple[Objective, Product]]:
        """Returns each piece's objective and product, from the cache if the model is unchanged."""
        if self._kept_versions == self.passes.model.versions:
            return iter(self._kept)
        self._kept, self._kept_versions = [], None
        keep = self.passes.single and (not self._by_rows or self._holds_rows(1))
        products: Iterator[tuple[Objective, Product]] = self._graphs()
        if self._by_rows:
            products = (
                (objective, RowProduct([_joined(rows)] if keep else rows)) for objective, rows in self._stacks()
            )
        if not keep:
            return products
        self._kept, self._kept_versions = list(products), self.passes.model.versions
        return iter(self._kept)

    @property
    def _stack_count(self) -> int:
        return 1 if self.kind == "fisher" else self.samples or self.passes.root_count

    def _holds_rows(self, copies: int) -> bool:
        rows = self._stack_count * self.passes.row_bytes * self.examples
        return self.budget.fits(self.held_bytes + (copies + 1) * rows)

    def _with_fallback(self, work: Callable[[], float]) -> float:
        """Runs `work`. If a second derivative is missing for `ggn`, switches to rows and runs it again."""
        try:
            return work()
        except NoSecondDerivative:
            if self.kind == "hessian":
                raise
        self._by_rows, self._kept_versions = True, None
        with self.passes.pinned():  # from the first dropout mask again
            return work()

    def multiply(self, vectors: Tensor) -> Tensor:
        def add(totals: Tensor) -> float:
            weight = 0.0
            for objective, product in self._products():
                product.add(vectors, totals, self.share(objective))
                weight += objective.weight
                del objective, product
            return weight

        return self.mean(lambda totals: self._with_fallback(lambda: add(totals.zero_())), *vectors.shape)

    @cached_property
    def _row_count(self) -> int:
        """The number of rows for each example, or 0 if they are undefined or too many for exact results."""
        if self.kind == "hessian":
            return 0
        with self.ranks.together(), self.passes.pinned():
            try:
                rows: float = self._stack_count if any(next(stacks) for _, stacks in self._stacks()) else 0
            except CurvError:  # the examples interact: the products are defined, but the rows are not
                rows = float("inf")
        rows = max(self.ranks.gather(rows))
        return int(rows) if rows <= (self.samples or MAX_EXACT_ROWS) else 0

    def _summed(self, reduce: Callable[[Rows], Tensor], sizes: list[int]) -> Tensor:
        def add(total: Tensor) -> float:
            weight = 0.0
            for objective, stacks in self._stacks():
                for rows in stacks:
                    for target, part in zip(total.split(sizes), rows.values(), strict=True):
                        target.add_(reduce(part), alpha=self.share(objective))
                weight += objective.weight
                del objective, stacks
            return weight

        return self.mean(add, sum(sizes))

    def diagonal(self, scale: Tensor | None) -> Tensor | None:
        if not self._row_count:
            return None
        diagonal = self._summed(Rows.column_sq_sums, self.sizes)
        return diagonal if scale is None else diagonal.mul_(scale).mul_(scale)

    def trace(self, scale: Tensor | None) -> float | None:
        if not self._row_count:
            return None
        if scale is not None:
            return float(self._summed(Rows.column_sq_sums, self.sizes).mul_(scale).mul_(scale).sum())
        return float(self._summed(lambda rows: rows.sq_norms().sum(), [1] * len(self.sizes)).sum())

    def sq_norm(self, scale: Tensor | None) -> float | None:
        """Returns ‖VᵀV‖²_F = ‖VVᵀ‖²_F, if all rows V fit in memory at once."""
        if scale is not None or not 0 < self._row_count * self.examples <= _MAX_GRAM:
            return None
        if not self.agree(self._holds_rows(2)):
            return None
        with self.ranks.together(), self.passes.pinned():
            pieces = [
                (objective.weight, self.share(objective), _joined(stacks)) for objective, stacks in self._stacks()
            ]
        weight = self.divisor(sum(weight for weight, _, _ in pieces))
        pieces = [piece for shard in self.ranks.gather(pieces) for piece in shard]
        grams = (
            concatenate(
                [rows[name].moved(self.device).scaled((factor / weight) ** 0.5) for _, factor, rows in pieces]
            ).gram()
            for name in self.shapes
        )
        return float(in_float64(sum(grams, torch.zeros((), device=self.device))).square().sum())


def _joined(stacks: StackStream) -> dict[str, Rows]:
    """Concatenates the stacks of one forward pass, giving one `Rows` for each parameter."""
    gathered = Stacks()
    for each in stacks:
        for name, rows in each.items():
            gathered.add(name, rows, keep_factors=True)
    return gathered.joined()
