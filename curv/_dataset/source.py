"""Reads one source of gradients, a loader or a term of the loss, into sums over groups of its examples."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain

import torch
from torch import Tensor
from tqdm import tqdm

from curv._capture import Capture
from curv._capture.diagnosis import NotFinite
from curv._critical.variance_ratio import SKETCH_WIDTH
from curv._curvature.passes import LOADED_BATCHES, batch_bytes
from curv._dataset.bad_example import naming_example
from curv._dataset.group_sums import GROUPS, GroupSums
from curv._distributed import Ranks
from curv._errors import CurvError, InputError, MemoryLimitError
from curv._planning import Data, Demand, Splitter, Trial
from curv._planning.trial import finite_objective
from curv._rows import Rows, scale_columns, working_dtype
from curv._rows.norms import sq_norm
from curv._state.random_state import draws_undone
from curv._workload import Batch, Objective
from curv._workload.gradient import step_gradient


class Source:
    """Call `prepare`, then `summed`.

    With `own_capture`, it opens that for each pass, so that all terms of a step get the same random draws. Otherwise
    the capture must be open. `name` is what errors call the data. `is_loaded` says that the batches come from a
    loader, so that their memory counts against the limit."""

    def __init__(
        self, capture: Capture, data: Data, own_capture: bool, name: str = "`data`", is_loaded: bool = False
    ) -> None:
        self.capture, self.data, self._name = capture, data, name
        self._scope = capture if own_capture else nullcontext()
        self._is_penalty = False
        self._pieces: Callable[[Batch], list[Batch]] = lambda batch: [batch]  # until there is a plan
        data.hold(1)
        self.batch_bytes = batch_bytes(data) if is_loaded or not data.held else 0

    @contextmanager
    def _naming_example(self, batches: Iterable[Batch], first: int = 0) -> Iterator[None]:
        try:
            yield
        except NotFinite as error:
            pieces, name = chain.from_iterable(map(self._pieces, batches)), f"{self._name}, in the order read"
            raise naming_example(error, self.capture.workload, pieces, first, name) from None

    def prepare(self, held: float) -> str:
        """Plans the passes, beside `held` bytes. Returns why the examples have no gradients of their own, or ""."""
        capture, batch = self.capture, self.data.widest
        if batch is None:
            return ""
        with self._scope, draws_undone(capture.device), self._naming_example(self.data):
            cause = "Each batch holds several sources"  # in fixed shares, so their difference is no noise
            if not batch.sources:
                try:
                    self._plan(Trial.run(capture, batch, roots=False), held, graphs=3)
                    capture.run(self._pieces(batch)[0])
                    return ""
                except (InputError, MemoryLimitError):
                    raise
                except CurvError as error:  # a loss that is not finite raises again below
                    cause = re.split(r"[:.] |, as in |, which ", str(error))[0]
            self._plan(Trial.run(capture, batch, rows=False, roots=False), held, graphs=1.5)
            self._is_penalty = not finite_objective(capture.workload, self._pieces(batch)[0]).reductions
        return "" if self._is_penalty else cause

    def _plan(self, trial: Trial, held: float, graphs: float) -> None:
        splitter = Splitter(self.capture.workload, self.capture.budget, trial.width)
        self._pieces = partial(splitter.pieces, demand=Demand(held, trial.pass_bytes(graphs)))

    def _gradient_of(self, pieces: Iterator[Batch], ranks: Ranks) -> tuple[dict[str, Tensor], float, bool]:
        """Returns one step's gradient on these pieces, the weight of their loss, and whether it is a sum."""
        weight, is_summed = 0.0, False

        def evaluated(piece: Batch) -> Objective:
            nonlocal weight, is_summed
            objective = finite_objective(self.capture.workload, piece)
            weight, is_summed = weight + objective.weight, objective.reduction == "sum"
            return objective

        return step_gradient(map(evaluated, pieces), self.capture.parameters, ranks), weight, is_summed

    def gradient(self, ranks: Ranks) -> dict[str, Tensor]:
        """The gradient of one step on all ranks' data."""
        with self._scope, draws_undone(self.capture.device), self._naming_example(self.data):
            return self._gradient_of((piece for batch in self.data for piece in self._pieces(batch)), ranks)[0]

    def summed(
        self, by_batch: bool, scales: Mapping[str, Tensor], seed: int, make_bar: Callable[[int | None], tqdm]
    ) -> GroupSums:
        """Makes one pass over this rank's data. `scales` holds an optimizer's flat D^-½, or nothing."""
        sums = GroupSums(self.capture.parameters, seed)
        with self._scope, make_bar(self.data.estimated_examples) as bar:
            for batch in self.data:
                with self._naming_example([batch], sums.examples):
                    if by_batch or self._is_penalty:
                        self._add_mean(sums, batch, scales, by_batch)
                    else:
                        for piece in self._pieces(batch):
                            self._add_examples(sums, piece, scales, batch.size)
                bar.update(batch.size)
        return sums

    def _add_examples(self, sums: GroupSums, piece: Batch, scales: Mapping[str, Tensor], batch_size: int) -> None:
        tapped, groups = self.capture.run(piece), sums.next_groups(piece.size)

        def add(name: str, rows: Rows) -> None:
            rows = scale_columns(rows, scales[name]) if scales else rows
            squares, ones = rows.sq_norms(), torch.ones(piece.size, dtype=rows.dtype, device=rows.device)
            for group, members in groups.items() if rows.terms else ():
                sums.add(name, group, rows.take(examples=members).rmatvec(ones[members]), squares[members].sum())

        tapped.weighted_gradient_rows(add)
        sums.count(piece.size, 1, tapped.objective.weight, batch_size * (tapped.objective.reduction == "sum"))

    def _add_mean(self, sums: GroupSums, batch: Batch, scales: Mapping[str, Tensor], as_one_draw: bool) -> None:
        """Adds what the batch's examples would, if they all had its mean gradient."""
        gradients, weight, is_summed = self._gradient_of(iter(self._pieces(batch)), Ranks(False))
        draws, each = (1, batch.size) if as_one_draw else (batch.size, 1)
        for name, gradient in gradients.items():
            mean = gradient.flatten() * scales.get(name, 1) * ((1 if is_summed else weight) / batch.size)
            if not (square := sq_norm(mean)).isfinite():
                raise NotFinite(f"The gradient of `{name}` is NaN or infinite, although the loss is finite.")
            for group, members in sums.next_groups(draws).items():
                examples = len(range(draws)[members]) * each
                sums.add(name, group, mean * examples, square * examples)
        sums.count(draws, each, weight, batch.size * is_summed)


def require_memory(sources: Sequence[Source], preconditioned: bool) -> float:
    """Returns the bytes that are held throughout, and raises if they do not fit."""
    capture = sources[0].capture
    sizes = [parameter.numel() for parameter in capture.parameters.values()]
    gradient = sum(p.numel() * working_dtype(p.dtype).itemsize for p in capture.parameters.values())
    sums = sum(8 * GROUPS * min(size, SKETCH_WIDTH) + 9 * size * (size > SKETCH_WIDTH) for size in sizes)
    data = sum({id(source.data): source.data.nbytes + source.batch_bytes for source in sources}.values())
    data += (LOADED_BATCHES - 1) * max(source.batch_bytes for source in sources)  # one source is read at a time
    held = len(sources) * sums + (5 if preconditioned else 2) * gradient + 16 * max(sizes) + data
    capture.budget.require(held, f"The sums of {len(sources)} sources' gradients", "Choose fewer `params`")
    return held
