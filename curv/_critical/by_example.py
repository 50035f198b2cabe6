"""`simple` and `noise` from each example's own gradient."""

from collections import defaultdict
from collections.abc import Iterator

from curv._capture import root_of
from curv._critical.gradient_stream import GradientStream
from curv._critical.inputs import CriticalInputs
from curv._critical.memory_plan import MAX_EXAMPLES, StreamPlan
from curv._critical.result import SKETCHED, SORTED, BatchSizes, batch_sizes
from curv._critical.variance_ratio import GROUPS
from curv._distributed import Ranks
from curv._errors import MemoryLimitError
from curv._planning import Splitter, Trial
from curv._planning.footprint import width_of
from curv._planning.trial import FEW, interaction_in
from curv._rows import Rows, Stacks, concatenate
from curv._state.random_state import draws_undone, seed_torch
from curv._stats.estimate import undefined
from curv._workload import Batch, require_targets
from curv._workload.gradient import step_gradient

_ROOT_TIME = 0.2  # the share of `seconds` that V may take
_TIMED_ROOT, _TIMED_GRADIENTS = 32, 128  # examples between two checks of the time


def leading(batches: list[Batch], examples: int) -> Iterator[Batch]:
    """The batches that hold the first `examples` examples."""
    for batch in batches:
        if examples > 0:
            yield batch
        examples -= batch.size


class ByExample:
    """The per-example estimator. Its constructor plans the memory and computes V, without communication between
    ranks, and raises `InteractionError` if the examples interact.

    `head` holds the first batches of all ranks joined, whose first `wanted` examples are to give H = VᵀV."""

    def __init__(self, inputs: CriticalInputs, head: list[Batch], wanted: int) -> None:
        self._inputs, self._wanted, capture = inputs, wanted, inputs.capture
        widest = max(head, key=lambda batch: (width_of(batch), batch.size))
        trial = Trial.run(capture, widest, roots=bool(wanted), may_lack_root=True)
        self._no_noise = trial.no_root if wanted else "curvature_examples is 0"
        self._splitter = Splitter(capture.workload, capture.budget, trial.width)
        self._most = _TIMED_GRADIENTS if inputs.progress.is_set else MAX_EXAMPLES
        try:
            self._plan = StreamPlan.of(trial, capture, 0 if self._no_noise else wanted, bool(inputs.divisors))
            with draws_undone(capture.device):
                if self._no_noise:  # for the self-check, which V's passes would have run
                    capture.run(self._splitter.pieces(head[0], self._plan.gradient_pass, self._most)[0])
                self._roots = self._root_rows(head)
        except MemoryLimitError:  # before the self-check has run; whole batches may need less
            if capture.budget.fits(FEW * trial.pass_bytes()) and (interaction := interaction_in(capture, widest)):
                raise interaction from None
            raise
        if not (self._roots or self._no_noise):
            self._no_noise = "all targets of the first examples are ignored"

    def _root_pieces(self, head: list[Batch]) -> Iterator[Batch]:
        missing = self._plan.root_examples
        for batch in leading(head, missing):
            if batch.size > missing and self._splitter.may_split(batch):
                batch = batch.select(slice(max(missing, 2)))
            most = _TIMED_ROOT if self._inputs.progress.is_set else MAX_EXAMPLES
            yield from self._splitter.pieces(batch, self._plan.root_pass, most)
            missing -= batch.size

    def _root_rows(self, head: list[Batch]) -> dict[str, Rows]:
        """V, up to a constant. Its dropout masks come from the seed, so that all ranks have the same."""
        inputs, plan, capture = self._inputs, self._plan, self._inputs.capture
        seed_torch((inputs.seed + 0x5EED) % 2**64, capture.device)  # not those that `manual_seed(seed)` gives the user
        parts: dict[str, list[Rows]] = defaultdict(list)
        first, weight = 0, 0.0
        with inputs.progress.bar("curvature", plan.root_examples) as bar:
            for piece in self._root_pieces(head):
                if first >= GROUPS and inputs.progress.has_used(_ROOT_TIME):
                    break
                tapped = capture.run(piece)
                root = root_of(tapped.objective, capture.parameters)
                scale = (tapped.objective.weight / piece.size) ** 0.5
                cotangents = root.sampled(1, inputs.seed, first) if plan.sampled else root.exact()
                stacks = Stacks()
                for cotangent in cotangents:
                    tapped.rows([part * scale for part in cotangent], stacks.add)
                for name, rows in stacks.joined().items():
                    parts[name].append(rows.take(examples=slice(plan.root_examples - first)).compact())
                first, weight = first + piece.size, weight + tapped.objective.weight
                del tapped, root, cotangents, stacks  # before the next piece's graph is built
                bar.update(piece.size)
        return {name: concatenate(parts.pop(name)) for name in capture.parameters} if weight else {}

    def sizes(self, first: int) -> BatchSizes:
        """One pass over each rank's data. `first` is the index of this rank's first example, if V holds that."""
        inputs, plan, ranks = self._inputs, self._plan, self._inputs.ranks
        common = min(ranks.gather(max((rows.examples for rows in self._roots.values()), default=0)))  # clocks differ
        roots = {name: rows.take(examples=slice(common)) for name, rows in self._roots.items()}
        with ranks.together():
            stream = GradientStream(inputs.capture.parameters, roots, inputs.scales, plan.sketched, inputs.seed, first)
            weight = self._add_gradients(stream)
        shards, weights = zip(*ranks.gather((stream.examples, weight)), strict=True)
        examples = sum(shards)
        require_targets(sum(weights))
        inputs.require_within_dataset(examples)
        for sums in stream.shifted(sum(shards[: ranks.index])):
            ranks.sum(sums)

        limit = "memory" if common == plan.root_examples else "the time"
        notes = {
            SORTED: stream.order.looks_sorted(),
            "H comes from labels drawn from the model; the interval includes their noise.": roots and plan.sampled,
            f"To fit in {limit}, H comes from {common} examples, not {self._wanted}.": 0 < common < self._wanted,
            SKETCHED: plan.sketched,
        }
        noise = (undefined(self._no_noise), {}) if self._no_noise else stream.noise(examples, inputs.dataset_size)
        return batch_sizes(
            stream.simple(examples, inputs.dataset_size), noise, examples, common, inputs.dataset_size, notes
        )

    def _pieces(self, fewest: int) -> Iterator[Batch]:
        """The pieces of this rank's data, until the time is up and there have been `fewest` examples."""
        inputs, workload = self._inputs, self._inputs.capture.workload
        for batch in inputs.data:
            pieces = self._splitter.pieces(batch, self._plan.gradient_pass, self._most)
            for index, piece in enumerate(pieces):
                if fewest <= 0 and inputs.progress.has_used():
                    inputs.cut_short = True
                    return
                if inputs.divisors and (
                    inputs.progress.is_set or not index
                ):  # a timed run may never use the whole batch
                    with draws_undone(workload.device):
                        objectives = (
                            workload.evaluate(each).objective
                            for each in ([piece] if inputs.progress.is_set else pieces)
                        )
                        inputs.fill_in_scales(step_gradient(objectives, workload.parameters, Ranks(False)))
                yield piece
                fewest -= piece.size

    def _add_gradients(self, stream: GradientStream) -> float:
        """Returns the batches' total weight. Small batches are joined, since an update costs 16 sums of P numbers."""
        inputs, capture, most = self._inputs, self._inputs.capture, min(self._plan.waiting_examples, self._most)
        waiting: dict[str, list[Rows]] = defaultdict(list)
        examples, nbytes, weight = 0, 0, 0.0

        def update() -> None:
            joined = {name: concatenate(waiting.pop(name)) for name in capture.parameters}
            for start in range(0, examples, most):
                stream.add({name: rows.take(examples=slice(start, start + most)) for name, rows in joined.items()})

        with inputs.progress.bar("gradients", inputs.data.estimated_examples) as bar:
            for piece in self._pieces(fewest=2 * max(stream.root_examples, GROUPS)):
                tapped = capture.run(piece)
                # Times its weight, a batch's mean loss is its part of the whole data's, up to one constant.
                scale = tapped.objective.weight / piece.size
                for name, rows in tapped.gradient_rows(lambda name, rows: rows.compact(), scale).items():
                    waiting[name].append(rows)
                    nbytes += rows.nbytes
                examples, weight = examples + piece.size, weight + tapped.objective.weight
                del tapped
                inputs.require_within_dataset(stream.examples + examples)
                if examples + piece.size > most or nbytes >= self._plan.waiting_bytes:
                    update()
                    examples, nbytes = 0, 0
                bar.update(piece.size)
            if examples:
                update()
        return weight
