"""`influence`: how much each training example lowers the loss of each query."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from curv._budget import Budget
from curv._curvature.kept_rows import KeptPiece, KeptRows
from curv._dataset.alone import ExampleRunner
from curv._dataset.inverse import DampedInverse, checked_options
from curv._dataset.order import in_dataset_order
from curv._dataset.passes import DatasetPasses
from curv._distributed import Ranks
from curv._errors import CurvError, InputError
from curv._linalg.kronecker import KroneckerBasis
from curv._options import integer
from curv._planning import RepeatedData
from curv._planning.data import checksum_of
from curv._rows import DenseTerm, LookupTerm, Rows
from curv._rows.spans import spans
from curv._workload import Batch, LossFunction, Patterns, TrainingStep, Workload
from curv._workload.grad_mode import differentiable

if TYPE_CHECKING:
    import pandas as pd

_SOLVED_NUMBERS = 2**22  # of the queries' gradients that are formed and solved for at once
_SOLVE_COPIES = 4  # of those, while they are rotated
_PRODUCT_COPIES = 3  # of a batch's (examples, queries) products: their sum, one parameter's, and one term's


class TopInfluence(NamedTuple):
    """For each query, the most extreme influences and the indices of their examples: (queries, top) each."""

    values: Tensor
    indices: Tensor

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each `query` and `rank`, with the `example` and its `influence`."""
        import pandas as pd

        index = pd.MultiIndex.from_product([range(length) for length in self.values.shape], names=["query", "rank"])
        columns = {"example": self.indices.flatten().numpy(), "influence": self.values.flatten().numpy()}
        return pd.DataFrame(columns, index)


def influence(
    model: nn.Module,
    data: Any,
    loss: LossFunction | None = None,
    *,
    query: Any,
    training_step: TrainingStep | None = None,
    top: int | None = None,
    largest: bool = True,
    params: Patterns = None,
    damping: float | None = None,
    samples: int | None = None,
    seed: int = 0,
    memory_limit: float | None = None,
    check: bool = True,
    distributed: bool = True,
) -> Tensor | TopInfluence:
    """g_queryᵀ (H + damping·I)⁻¹ g_example, as a CPU tensor of shape (queries, examples); see docs/influence.md.

    It is positive where training on the example lowers the query's loss. Leaving one of n examples out raises that
    loss by about 1/n of it (Koh and Liang 2017). H is the EKFAC of the mean loss over `data` (Grosse et al. 2023).
    The model runs in eval mode.

    Args:
        data: The training data: one batch, or an iterable of batches. A DataLoader that shuffles is read in its
            dataset's order.
        query: One batch, or an iterable of batches, in the form of `data`. All ranks pass the same.
        top: Keep only so many examples for each query, and return `(values, indices)` as `torch.topk` does.
        largest: False makes `top` keep the most harmful examples instead of the most helpful.
        damping: By default, a tenth of H's mean eigenvalue.
        samples: Build H from this many labels drawn for each example. By default it is exact for little data, and
            else draws one.
        seed: For those draws.

    >>> model, x = nn.Linear(1, 1, bias=False), torch.ones(2, 1)
    >>> _ = nn.init.zeros_(model.weight)
    >>> data, query = (x, torch.tensor([[1.0], [-1.0]])), (x[:1], torch.ones(1, 1))
    >>> influence(model, data, nn.MSELoss(), query=query, damping=2)
    tensor([[ 1., -1.]])
    """
    ranks = Ranks(distributed)
    with ranks.together():
        options, top = checked_options(damping, samples, seed), None if top is None else integer("top", top)
        workload = Workload(model, loss, params, training_step, precise=False)
        budget = Budget(memory_limit, workload.device)
        query = in_dataset_order(query, Ranks(False), "query")
        with workload, _blaming_query():
            queries = query.read(workload, budget)
            checksums = [checksum_of(batch) for batch in queries] if ranks.count > 1 else []
        if not queries.examples:
            raise InputError("`query` holds no batches.")
    ranks.require_same((checksums, top, bool(largest)), "`query`, `top` and `largest`")
    passes = DatasetPasses("influence", workload, data, budget, check, "ekfac", ranks)
    with ranks.together():
        held = queries.nbytes + _result_bytes(queries.examples, passes, top, ranks)
        passes.leave_room(held + _solving_bytes(passes, 1))
        what = f"The influence of {passes.examples:,} examples on {queries.examples:,} queries"
        budget.require(
            passes.nbytes + held, what, "Pass `top=100` to keep so many examples for each query, pass fewer queries"
        )
    with differentiable(workload.device):
        gradients = KeptRows(workload, passes.data.examples)
        inverse = DampedInverse(passes, ranks, *options, gradients)
        passes.stage = "influence"
        with ranks.together():
            weight, step = 0.0, _queries_at_once(passes, inverse, gradients, held)
            kept = _KeptInfluence(queries.examples, passes, top, bool(largest), inverse.dtype)
            bases = inverse.cheaper_in_eigenbasis(gradients, min(step, queries.examples))
            for span in spans(queries.examples, step) if passes.data.examples else ():
                with _blaming_query(), passes.pinned(queries=queries):
                    solved = _solved_gradients(passes, queries, inverse, bases, range(queries.examples)[span])
                with passes.pinned():
                    weight = _add_products(passes, gradients, solved, bases, kept, span)
                del solved
    return kept.result(ranks, passes.examples / sum(ranks.gather(weight)))


@contextmanager
def _blaming_query() -> Iterator[None]:
    """Adds to an error that it comes from `query`, unless its message names that already."""
    try:
        yield
    except CurvError as error:
        if "`query`" in str(error):
            raise
        raise type(error)(f"In `query`, which needs a batch axis even for one example: {error}") from error


def _itemsize(passes: DatasetPasses) -> int:
    return max(4, *(parameter.dtype.itemsize for parameter in passes.capture.parameters.values()))


def _solving_bytes(passes: DatasetPasses, queries: int) -> int:
    """The memory to solve for so many queries' gradients, hold them, and multiply them by one batch's rows."""
    sizes = [parameter.numel() for parameter in passes.capture.parameters.values()]
    # One in `_SOLVE_COPIES` of the queries is solved at once, and at least one. Hence the two terms with `max`.
    each = sum(sizes) + max(sizes) + _PRODUCT_COPIES * passes.data.largest_batch
    return _itemsize(passes) * (queries * each + _SOLVE_COPIES * max(sizes))


def _result_bytes(queries: int, passes: DatasetPasses, top: int | None, ranks: Ranks) -> float:
    itemsize = _itemsize(passes)
    if top is None:  # gathering copies it
        return queries * passes.examples * itemsize * (1 if ranks.count == 1 else 3)
    return 3 * queries * (min(top, passes.examples) * ranks.count + passes.data.largest_batch) * (itemsize + 8)


def _queries_at_once(passes: DatasetPasses, inverse: DampedInverse, gradients: KeptRows, held: float) -> int:
    """The number of queries whose solved gradients fit in memory. Each such group takes one pass over the rows.

    Drops the kept `gradients` if they would take over half of the memory that is left."""
    held += passes.nbytes + inverse.nbytes
    scratch, one = _solving_bytes(passes, 0), _solving_bytes(passes, 1)
    passes.budget.require(held + one, "The curvature and one query's gradient", "Choose fewer `params`")
    gradients.set_room((passes.budget.limit - held - one) / 2)
    return int((passes.budget.limit - held - scratch - gradients.nbytes) // (one - scratch))


def _solved_gradients(
    passes: DatasetPasses, queries: RepeatedData, inverse: DampedInverse, in_eigenbasis: Container[str], wanted: range
) -> dict[str, Tensor]:
    """Returns (H + damping·I)⁻¹g for the `wanted` queries, as `{name: (queries, elements of the parameter)}`.

    Those of the parameters `in_eigenbasis` are not rotated back."""
    solved = {
        name: parameter.new_empty(len(wanted), parameter.numel(), dtype=inverse.dtype)
        for name, parameter in passes.capture.parameters.items()
    }
    runner, start = ExampleRunner(passes.capture), 0  # `start` is the index of the next query

    def write(name: str, rows: Rows) -> None:
        inside = range(max(wanted.start, start), min(wanted.stop, start + len(own.factors)))
        for span in spans(len(inside), min(_SOLVED_NUMBERS // rows.size, len(wanted) // _SOLVE_COPIES)):
            first, stop = inside[span].start, inside[span].stop
            vectors = inverse.solve(name, rows.take(examples=slice(first - start, stop - start)), name in in_eigenbasis)
            vectors *= own.factors[first - start : stop - start, None].to(vectors.dtype).to(vectors.device)
            solved[name][first - wanted.start : stop - wanted.start] = vectors

    for piece in passes.pieces_of(queries):
        if start >= wanted.stop or start + piece.size <= wanted.start:
            start += piece.size
            continue
        for tapped, own in runner.run(piece):
            tapped.gradient_rows(write)
            start += len(own.factors)
            del tapped  # before the next graph is built
    return solved


def _products(rows: Rows, vectors: Tensor) -> Tensor:
    """The inner products (examples, k) of `rows` with those of `vectors`, (k, P).

    Passing the vectors through the layer costs one multiplication for each position, vector and weight. With several
    positions and vectors, it is cheaper to sum over the positions first, a few columns at a time."""
    outer = [term for term in rows.terms if not isinstance(term, DenseTerm | LookupTerm)]
    if len(vectors) == 1 or sum(term.positions for term in outer) <= 1:
        return rows.matvec(vectors.T)
    return rows.gram(replace(rows, terms=(DenseTerm(vectors[None, :, :, None]),), examples=len(vectors)))


def _add_products(
    passes: DatasetPasses,
    gradients: KeptRows,
    solved: Mapping[str, Tensor],
    bases: Mapping[str, KroneckerBasis],
    kept: "_KeptInfluence",
    span: slice,
) -> float:
    """Adds this rank's influences on the queries in `span` to `kept`. Returns the weight of this rank's loss.

    The model runs only if `gradients` is not usable. `bases` has the eigenbasis of each parameter whose `solved`
    gradients were left in it."""
    start, weight = 0, 0.0

    def add(sums: Tensor, name: str, rows: Rows) -> None:
        rows = rows.to(kept.dtype)
        sums += _products(bases[name].rotate_rows(rows) if name in bases else rows, solved[name])

    for piece in passes.with_progress(gradients.pieces) if gradients.is_usable else passes:
        first = next(iter(solved.values()))
        sums = first.new_zeros(piece.size, len(first))
        weight += _visit_rows(passes, piece, partial(add, sums))
        kept.add(span, start, sums.T.cpu())
        start += piece.size
    return weight


def _visit_rows(passes: DatasetPasses, piece: Batch | KeptPiece, visit: Callable[[str, Rows], None]) -> float:
    """Calls `visit` with each parameter's weighted gradient rows. Returns the weight of the piece's loss."""
    if isinstance(piece, KeptPiece):
        for name, rows in piece.rows:
            visit(name, rows)
        return piece.weight
    tapped = passes.capture.run(piece)
    tapped.weighted_gradient_rows(visit)
    return tapped.objective.weight


class _KeptInfluence:
    """This rank's influences: all of them, or the `top` most extreme for each query."""

    def __init__(self, queries: int, passes: DatasetPasses, top: int | None, largest: bool, dtype: torch.dtype) -> None:
        self._top, self._largest, self._first, self.dtype = top, largest, passes.first_example, dtype
        width = passes.data.examples if top is None else min(top, passes.examples)
        self._values = torch.full((queries, width), -torch.inf if largest else torch.inf, dtype=dtype, device="cpu")
        self._indices = torch.zeros(queries, 0 if top is None else width, dtype=torch.long, device="cpu")

    def add(self, span: slice, start: int, values: Tensor) -> None:
        """Takes `values`, (queries in `span`, examples from `start` on)."""
        if self._top is None:
            self._values[span, start : start + values.shape[1]] = values
        else:
            indices = (self._first + start + torch.arange(values.shape[1], device="cpu")).expand_as(values)
            merged = self._best([self._values[span], values], [self._indices[span], indices])
            self._values[span], self._indices[span] = merged

    def _best(self, values: list[Tensor], indices: list[Tensor]) -> TopInfluence:
        best, places = torch.cat(values, 1).topk(self._values.shape[1], largest=self._largest)
        return TopInfluence(best, torch.cat(indices, 1).gather(1, places))

    def result(self, ranks: Ranks, factor: float) -> Tensor | TopInfluence:
        """Joins the ranks' influences, times `factor`."""
        values = ranks.gather(self._values.mul_(factor))
        if self._top is not None:
            return self._best(values, ranks.gather(self._indices))
        return torch.cat(values, 1) if len(values) > 1 else values[0]
