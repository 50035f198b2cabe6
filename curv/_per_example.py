"""Per-example gradients, their squared norms, their Gram matrix and their variance."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from curv._budget import Budget
from curv._capture import Capture, TappedPass
from curv._capture.preconditioning import scales_for
from curv._distributed import Ranks
from curv._errors import CurvError, InputError, MemoryLimitError, attempt, from_signal_handler, is_out_of_memory
from curv._optimizers import divisors
from curv._planning import Demand, Splitter, Trial
from curv._planning.trial import finite_objective
from curv._rows import Rows, concatenate, scale_columns
from curv._state.random_state import draws_undone
from curv._tree import tensors_in
from curv._workload import Batch, LossFunction, Patterns, TrainingStep, Workload, require_targets
from curv._workload.gradient import step_gradient

_FEWER = "Pass fewer examples, choose fewer `params`, use `per_example_sq_norms`"
_SMALL_CHUNKS = 2**24  # bytes of scratch while rows are written out for their norms, or into the result
_LARGE_CHUNKS = 2**27  # the same, for products in float64

# These calls run at each step of a training loop, so the trial and the free memory are found once for each setting.
_planned: WeakKeyDictionary[nn.Module, dict[Hashable, tuple[Trial, Budget | None]]] = WeakKeyDictionary()


class _BatchPiece(NamedTuple):
    """The examples `start` to `stop` of a batch that is split to fit in memory."""

    start: int
    stop: int
    total: int  # the examples in the batch
    scale: float  # multiplies its gradients, so that all pieces share one divisor

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.total


def _setting(workload: Workload, batch: Batch, loss: Any) -> tuple[object, ...]:
    """Returns the cache key of a memory trial. Lengths are rounded to powers of two, as they vary between batches."""
    tensors, device = tensors_in((batch.inputs, batch.targets)), workload.device
    return (
        tuple((tensor.dtype, *map(int.bit_length, tensor.shape)) for tensor in tensors),
        tuple((name, parameter.shape, parameter.dtype) for name, parameter in workload.parameters.items()),
        tuple(module.training for module in workload.modules),
        (device, torch.is_autocast_enabled(device.type), workload.precise),
        getattr(loss, "__code__", type(loss)),  # a lambda is a new object at each call
    )


@contextmanager
def _refusing_several_batches(workload: Workload, data: Any) -> Iterator[None]:
    """Raises a clear error if `data` is a loader or a list of batches.

    A list can also be one batch, so it counts as several only if the block fails and its first entry works as a
    batch."""
    several = InputError(
        f"The per-example calls take one batch, and this {type(data).__name__} holds several. Call them on each in "
        "turn, as in `for batch in loader: ...`."
    )
    if isinstance(data, Dataset) and not hasattr(data, "num_nodes"):
        raise InputError(
            "The per-example calls take one batch, not a Dataset. Call them on each batch of a DataLoader."
        )
    if isinstance(data, Iterable) and not isinstance(data, Tensor | Mapping | Sequence) and not workload.is_batch(data):
        raise several
    try:
        yield
    except Exception as error:
        is_explained = isinstance(error, CurvError) and not isinstance(error, InputError)
        if (
            is_explained
            or is_out_of_memory(error)
            or from_signal_handler(error)
            or not _starts_with_batch(workload, data)
        ):
            raise
        raise several from None


def _starts_with_batch(workload: Workload, data: Any) -> bool:
    if isinstance(data, list | tuple):
        with attempt(), workload.fresh() as trial:
            trial.evaluate(trial.batch(data[0]))
            return True
    return False


class _PerExampleCall:
    """One per-example call. It runs the model on one batch, in as many pieces as memory requires."""

    def __init__(
        self,
        model: nn.Module,
        loss: LossFunction | None,
        training_step: TrainingStep | None,
        params: Patterns,
        optimizer: Any,
        check: bool,
        memory_limit: float | None,
        precise: bool,
    ) -> None:
        self._workload = workload = Workload(model, loss, params, training_step, precise)
        self._capture = Capture(workload, Budget(memory_limit, workload.device), check)
        self._loss, self._limited = training_step or loss, memory_limit is not None
        self.shapes = {name: parameter.shape for name, parameter in workload.parameters.items()}
        self._divisors = divisors(optimizer, workload.parameters)
        self.scales: dict[str, Tensor] = {}
        """The optimizer's flat D^-½ for each parameter, once `run` has begun. Empty if it has none."""

    def preconditioned(self, name: str, rows: Rows) -> Rows:
        return scale_columns(rows, self.scales[name]) if self.scales else rows

    def run(
        self,
        batch: Any,
        demand_of: Callable[[Trial, int], Demand],
        visit: Callable[[TappedPass, _BatchPiece], Any],
        for_norms: bool = False,
    ) -> float:
        """Calls `visit` on each piece's pass. Returns the factor that turns scaled gradients into the whole batch's."""
        with self._capture, _refusing_several_batches(self._workload, batch):
            batch = self._workload.batch(batch)
            pieces = self._pieces(batch, demand_of)
            if self._divisors:
                with draws_undone(self._workload.device):
                    objectives = (finite_objective(self._workload, piece) for piece in pieces)
                    gradients = step_gradient(objectives, self._workload.parameters, Ranks(False))
                self.scales, for_norms = scales_for(self._divisors, gradients), False
                del gradients
            if len(pieces) == 1:
                tapped = self._capture.run(batch, for_norms)
                require_targets(not tapped.objective.empty)
                visit(tapped, _BatchPiece(0, batch.size, batch.size, 1))
                return 1
            start, weight, unit = 0, 0.0, 0.0
            for piece in pieces:
                tapped = self._capture.run(piece, for_norms)
                each = tapped.objective.weight / piece.size  # such as the tokens of an example
                unit = unit or each
                is_uneven = not (each and math.isclose(each, unit))
                if is_uneven and tapped.objective.penalty_gradients(self._capture.parameters):
                    raise MemoryLimitError(
                        "The batch does not fit in memory, and cannot be split because the loss adds a penalty to "
                        "a mean over tokens. Pass smaller batches, leave the penalty out, or raise `memory_limit`."
                    )
                visit(tapped, _BatchPiece(start, start + piece.size, batch.size, each / unit if each else 0))
                start, weight = start + piece.size, weight + tapped.objective.weight
                del tapped  # before the next graph is built
            require_targets(weight)
            return unit * batch.size / weight

    def _pieces(self, batch: Batch, demand_of: Callable[[Trial, int], Demand]) -> list[Batch]:
        capture, budget = self._capture, self._capture.budget
        known, setting = _planned.setdefault(self._workload.model, {}), _setting(self._workload, batch, self._loss)
        trial, default = known.pop(setting) if setting in known else (Trial.run(capture, batch, roots=False), None)
        demand = demand_of(trial, batch.size)
        if self._divisors:  # the second moments, the scales, and the gradient that they are found from
            demand = replace(demand, held=demand.held + 3 * trial.gradient_bytes)
        budget.require(demand.held, f"The result for {batch.size} examples", _FEWER)
        if not self._limited and demand.held <= _LARGE_CHUNKS:  # a larger result is worth a look at what is free now
            capture.budget = default = default or budget
        pieces = Splitter(self._workload, capture.budget, trial.width).pieces(batch, demand)
        known[setting] = trial, default
        return pieces


def _times(values: Tensor, factor: float) -> Tensor:
    return values if factor == 1 else values.mul_(factor)


def _largest(trial: Trial) -> int:
    """Returns the number of elements of the largest parameter."""
    return max(footprint.size for footprint in trial.footprints.values())


def per_example_grads(
    model: nn.Module,
    batch: Any,
    loss: LossFunction | None = None,
    *,
    training_step: TrainingStep | None = None,
    params: Patterns = None,
    optimizer: Any = None,
    check: bool = True,
    memory_limit: float | None = None,
) -> dict[str, Tensor]:
    """The gradient of each example's loss ℓᵢ, as `{parameter name: (n, *shape)}`.

    For a mean loss their mean is the gradient that `backward()` gives; for a summed or per-example
    loss their sum is. A mean over tokens divides each by the whole batch's count, so that it depends on the
    lengths of the others. `params` selects by name or glob, and `check=False` skips the self-check.
    `training_step`, from a batch to its scalar loss, takes the place of `loss`. The batch is split to fit
    in `memory_limit` bytes, by default half of what is free. With an Adam, AdamW or RMSprop `optimizer`, which
    divides by D, each gradient g becomes D^-½g.

    >>> model, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.tensor([0, 1, 1, 0, 1])
    >>> per_example_grads(model, (x, y), nn.CrossEntropyLoss())["weight"].shape
    torch.Size([5, 2, 3])
    """
    call = _PerExampleCall(model, loss, training_step, params, optimizer, check, memory_limit, precise=False)
    gradients: dict[str, Tensor] = {}

    def demand(trial: Trial, examples: int) -> Demand:
        copied = max(footprint.dense for footprint in trial.footprints.values())
        return Demand(examples * trial.gradient_bytes, trial.pass_bytes(), scratch_each=copied)

    def write(piece: _BatchPiece, name: str, rows: Rows) -> None:
        values = call.preconditioned(name, rows).dense()
        if not piece.start:
            gradients[name] = values if piece.is_whole else values.new_empty(piece.total, rows.size)
        if not piece.is_whole:
            gradients[name][piece.start : piece.stop] = values

    factor = call.run(batch, demand, lambda tapped, piece: tapped.gradient_rows(partial(write, piece), piece.scale))
    return {name: _times(gradients[name], factor).view(-1, *shape) for name, shape in call.shapes.items()}


def per_example_sq_norms(
    model: nn.Module,
    batch: Any,
    loss: LossFunction | None = None,
    *,
    training_step: TrainingStep | None = None,
    params: Patterns = None,
    optimizer: Any = None,
    check: bool = True,
    memory_limit: float | None = None,
) -> dict[str, Tensor]:
    """‖gᵢ‖² for each example, as `{parameter name: (n,)}`, without forming the gradients.

    For a Linear layer that is Σ_ts ⟨b_t, b_s⟩⟨a_t, a_s⟩ over its inputs a and backprops b (Goodfellow 2015).

    >>> model, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.tensor([0, 1, 1, 0, 1])
    >>> per_example_sq_norms(model, (x, y), nn.CrossEntropyLoss())["weight"].shape
    torch.Size([5])
    """
    call = _PerExampleCall(model, loss, training_step, params, optimizer, check, memory_limit, precise=False)
    parts: dict[str, list[Tensor]] = defaultdict(list)

    def demand(trial: Trial, examples: int) -> Demand:
        return Demand(0, trial.pass_bytes(), 8 * _largest(trial), _SMALL_CHUNKS)

    def collect(tapped: TappedPass, piece: _BatchPiece) -> None:
        if call.scales:
            found = tapped.gradient_rows(lambda name, rows: call.preconditioned(name, rows).sq_norms())
        else:
            found = tapped.gradient_sq_norms()
        for name, norms in found.items():
            parts[name].append(_times(norms, piece.scale**2))

    factor = call.run(batch, demand, collect, for_norms=True)
    return {name: _times(torch.cat(each), factor**2) if len(each) > 1 else each[0] for name, each in parts.items()}


def per_example_gram(
    model: nn.Module,
    batch: Any,
    loss: LossFunction | None = None,
    *,
    training_step: TrainingStep | None = None,
    params: Patterns = None,
    optimizer: Any = None,
    check: bool = True,
    memory_limit: float | None = None,
) -> Tensor:
    """The n × n matrix of inner products ⟨gᵢ, gⱼ⟩ over all chosen parameters, in float64.

    >>> model, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.tensor([0, 1, 1, 0, 1])
    >>> per_example_gram(model, (x, y), nn.CrossEntropyLoss()).shape
    torch.Size([5, 5])
    """
    call = _PerExampleCall(model, loss, training_step, params, optimizer, check, memory_limit, precise=True)
    parts: dict[str, list[Rows]] = defaultdict(list)
    gram: Any = 0

    def demand(trial: Trial, examples: int) -> Demand:
        kept = [examples * footprint.kept(1, False) for footprint in trial.footprints.values()]
        scratch = min(16 * examples * _largest(trial), _LARGE_CHUNKS)
        return Demand(32 * examples**2 + sum(kept) + max(kept) + scratch, trial.pass_bytes())

    def collect(piece: _BatchPiece, name: str, rows: Rows) -> None:
        nonlocal gram
        parts[name].append(rows if piece.is_whole else rows.compact())
        if piece.stop == piece.total:
            gram += call.preconditioned(name, concatenate(parts.pop(name)).in_float64()).gram()

    factor = call.run(batch, demand, lambda tapped, piece: tapped.gradient_rows(partial(collect, piece), piece.scale))
    return _times(gram, factor**2)


def gradient_variance(
    model: nn.Module,
    batch: Any,
    loss: LossFunction | None = None,
    *,
    training_step: TrainingStep | None = None,
    params: Patterns = None,
    optimizer: Any = None,
    check: bool = True,
    memory_limit: float | None = None,
) -> dict[str, Tensor]:
    """The diagonal of Σ: mean (gᵢ − g)² for each coordinate, as `{parameter name: shape}` in float64.

    >>> model, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.tensor([0, 1, 1, 0, 1])
    >>> gradient_variance(model, (x, y), nn.CrossEntropyLoss())["weight"].shape
    torch.Size([2, 3])
    """
    call = _PerExampleCall(model, loss, training_step, params, optimizer, check, memory_limit, precise=True)
    means: dict[str, Tensor] = {}
    variances: dict[str, Tensor] = {}

    def demand(trial: Trial, examples: int) -> Demand:
        if examples < 2:
            raise InputError("A variance needs at least two examples.")
        size, largest = sum(footprint.size for footprint in trial.footprints.values()), _largest(trial)
        factors = max(footprint.kept(1, True) for footprint in trial.footprints.values())  # copied for the products
        return Demand(16 * (size + largest), trial.pass_bytes() + factors, 20 * largest, 2 * _LARGE_CHUNKS)

    def add(piece: _BatchPiece, name: str, rows: Rows) -> None:
        mean, squares = call.preconditioned(name, rows.in_float64()).column_moments()
        if piece.start:  # merge with the earlier pieces (Chan et al. 1979)
            shift = mean.sub_(means[name])
            means[name].add_(shift, alpha=rows.examples / piece.stop)
            squares.add_(shift.square_(), alpha=piece.start * rows.examples / piece.stop)
            variances[name].add_(squares, alpha=1 / piece.total)
        else:
            variances[name] = squares.div_(piece.total)
            if not piece.is_whole:
                means[name] = mean

    factor = call.run(batch, demand, lambda tapped, piece: tapped.gradient_rows(partial(add, piece), piece.scale))
    return {name: _times(variances[name], factor**2).view(shape) for name, shape in call.shapes.items()}
