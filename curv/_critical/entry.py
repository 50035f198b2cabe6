"""How large a batch is worth using."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from curv._budget import Budget
from curv._capture import Capture, root_of
from curv._critical.gradient_stream import GradientStream
from curv._critical.plan import MAX_EXAMPLES, StreamPlan
from curv._critical.result import BatchSizes, ParameterSizes
from curv._distributed import Ranks
from curv._errors import CurvError, InputError
from curv._optimizers import Divisor, divisors
from curv._options import integer
from curv._planning import Data, Splitter, Trial
from curv._planning.footprint import width_of
from curv._rows import Rows, Stacks, concatenate
from curv._stats.estimate import undefined
from curv._workload import Batch, LossFunction, TrainingStep, Workload, require_targets
from curv._workload.gradient import step_gradient
from curv._workload.rollback import RandomState

_SORTED = "Neighbouring examples are alike, so the data looks sorted. Shuffle it: these estimates assume that."


def critical_batch(
    model: nn.Module,
    data: Any,
    loss: LossFunction | None = None,
    *,
    training_step: TrainingStep | None = None,
    params: str | Iterable[str] | None = None,
    dataset_size: int | None = None,
    optimizer: Any = None,
    curvature_examples: int = 256,
    seed: int = 0,
    check: bool = True,
    memory_limit: float | None = None,
    distributed: bool = True,
) -> BatchSizes:
    """The batch size beyond which a larger batch buys little, from one pass over shuffled `data`.

    `simple` is tr Σ / ‖∇L‖² and `noise` is tr(HΣ) / ∇LᵀH∇L (McCandlish et al. 2018), each with a 95% interval.
    The Gauss-Newton H comes from the first `curvature_examples` examples, or the first half if that is fewer;
    0 leaves `noise` out. Give `dataset_size` if `data` is drawn without replacement from a training set of
    that size, and `optimizer` to measure in the coordinates of Adam, AdamW or RMSprop. In a process group,
    every rank calls this with its shard, and gets the result of the shards joined in rank order.

    >>> model, x, y = nn.Linear(3, 1), torch.randn(2000, 3), torch.randn(2000, 1) + 2
    >>> sizes = critical_batch(model, (x, y), nn.MSELoss())
    >>> sizes.noise.resolved, list(sizes.per_parameter)
    (True, ['weight', 'bias'])
    """
    ranks = Ranks(distributed)
    with ranks.together():
        curvature_examples, seed = integer("curvature_examples", curvature_examples, 0), integer("seed", seed, None)
        dataset_size = None if dataset_size is None else integer("dataset_size", dataset_size, 2)
        workload = Workload(model, loss, params, training_step)
        capture = Capture(workload, Budget(memory_limit, workload.device), check)
        found = divisors(optimizer, capture.parameters)
        scales = {name: divisor.on(None).flatten().rsqrt_() for name, divisor in found.items()}
    ranks.require_same(
        (list(capture.parameters), curvature_examples, seed), "`params`, `curvature_examples` and `seed`"
    )
    with capture:
        with ranks.together():
            batches = Data(workload, data, capture.budget)
            batches.hold(2 * max(curvature_examples, 1))
        counts = ranks.gather(batches.examples)
        if sum(counts) < 2:
            raise InputError(f"A variance needs at least two examples, and `data` has {sum(counts)}.")
        # `first` is exact wherever it matters: a rank that has not read all its data holds all of V's examples.
        wanted, first = min(curvature_examples, sum(counts) // 2), sum(counts[: ranks.index])
        mine = list(_leading(batches.held, max(wanted, 2) - first))
        mine = [batch.copied_to(torch.device("cpu")) for batch in mine] if ranks.count > 1 else mine
        head = list(chain.from_iterable(ranks.gather(mine)))
        budget = Budget(min(ranks.gather(capture.budget.limit)), capture.device)

        with ranks.together():
            trial, no_noise = _trial(capture, head, wanted)
            plan = StreamPlan.of(trial, 0 if no_noise else wanted, budget, bool(scales))
            splitter = Splitter(workload, budget, trial.width)
            roots = _root_rows(capture, splitter, head, plan, seed)
            if not (roots or no_noise):
                no_noise = "all targets of the first examples are ignored"
            stream = GradientStream(capture.parameters, roots, scales, plan.sketched, seed, first)
            split = (splitter.pieces(batch, plan.gradient_pass, MAX_EXAMPLES) for batch in batches)
            pieces = _meeting(split, workload, found, scales)
            weight = _feed(stream, capture, pieces, plan, dataset_size, ranks.index > 0)
        shards, weights = zip(*ranks.gather((stream.examples, weight)), strict=True)
        examples = sum(shards)
        require_targets(sum(weights))
        _require_within(dataset_size, examples)
        for sums in stream.shift(sum(shards[: ranks.index])):
            ranks.sum(sums)

    simple, simples = stream.simple(examples, dataset_size)
    noise, noises = (undefined(no_noise), {}) if no_noise else stream.noise(examples, dataset_size)
    notes = {
        _SORTED: stream.order.looks_sorted(),
        "Both sizes are in the optimizer's preconditioned coordinates.": scales,
        "Both sizes describe the parameters chosen with `params`, not the whole model.": params is not None,
        "H comes from labels drawn from the model; the interval includes their noise.": roots and plan.sampled,
        f"To fit in memory, H comes from {plan.root_examples} examples, not {wanted}.": 0 < plan.root_examples < wanted,
        "To fit in memory, the intervals of `simple` come from sketches; its values do not.": plan.sketched,
    }
    if notes[_SORTED]:
        warnings.warn(_SORTED, stacklevel=2)
    each = {name: ParameterSizes(estimate, noises.get(name, noise)) for name, estimate in simples.items()}
    true_notes = tuple(note for note, applies in notes.items() if applies)
    return BatchSizes(simple, noise, each, examples, stream.root_examples, dataset_size, true_notes)


def _require_within(dataset_size: int | None, examples: int) -> None:
    if dataset_size is not None and examples > dataset_size:
        raise InputError(
            f"`data` has at least {examples:,} examples, more than dataset_size={dataset_size}. Count examples, not "
            "batches, over all ranks, and pass each once: a DistributedSampler repeats some unless drop_last=True."
        )


def _leading(batches: list[Batch], examples: int) -> Iterator[Batch]:
    """The batches that hold the first `examples` examples."""
    for batch in batches:
        if examples > 0:
            yield batch
        examples -= batch.size


def _trial(capture: Capture, head: list[Batch], root_examples: int) -> tuple[Trial, str]:
    """A trial on the longest examples, and the reason for which there is no curvature, if there is none."""
    longest = max(head, key=lambda batch: (width_of(batch), batch.size))
    reason = "curvature_examples is 0"
    if root_examples:
        try:
            return Trial.run(capture, longest), ""
        except CurvError as error:  # if it is not about the root alone, it comes again below
            reason = str(error)
    return Trial.run(capture, longest, roots=False), reason


def _root_rows(capture: Capture, splitter: Splitter, head: list[Batch], plan: StreamPlan, seed: int) -> dict[str, Rows]:
    """V, up to a constant. Its dropout masks come from `seed`, so that all ranks have the same."""
    parts: dict[str, list[Rows]] = defaultdict(list)
    first, weight = 0, 0.0
    with RandomState(capture.device).replayed():
        masks = (seed + 0x5EED) % 2**64  # not those that `manual_seed(seed)` gives the user
        torch.default_generator.manual_seed(masks)
        if capture.device.type != "cpu":
            generator = torch.Generator(capture.device).manual_seed(masks)
            torch.get_device_module(capture.device).set_rng_state(generator.get_state(), capture.device)
        for batch in _leading(head, plan.root_examples):
            if batch.size > plan.root_examples - first and splitter.may_split(batch):
                batch = batch.select(slice(max(plan.root_examples - first, 2)))
            for piece in splitter.pieces(batch, plan.root_pass, MAX_EXAMPLES):
                tapped = capture.run(piece)
                root, scale = (
                    root_of(tapped.objective, capture.parameters),
                    (tapped.objective.weight / piece.size) ** 0.5,
                )
                cotangents = root.sampled(1, seed, first) if plan.sampled else root.exact()
                stacks = Stacks()
                for cotangent in cotangents:
                    tapped.rows([part * scale for part in cotangent], stacks.add)
                for name, rows in stacks.joined().items():
                    parts[name].append(rows.take(examples=slice(plan.root_examples - first)).compact())
                first, weight = first + piece.size, weight + tapped.objective.weight
    return {name: concatenate(parts.pop(name)) for name in capture.parameters} if weight else {}


def _meeting(
    batches: Iterable[list[Batch]], workload: Workload, found: dict[str, Divisor], scales: dict[str, Tensor]
) -> Iterator[Batch]:
    """The batches' pieces. Before each batch, its coordinates that are new to the optimizer get their `scales`."""
    for pieces in batches:
        if found:
            with RandomState(workload.device).replayed():
                objectives = (workload.evaluate(piece).objective for piece in pieces)
                for name, gradient in step_gradient(objectives, workload.parameters, Ranks(False)).items():
                    found[name].remember(gradient)
                    scales[name] = found[name].on(None).flatten().rsqrt_()
        yield from pieces


def _feed(
    stream: GradientStream,
    capture: Capture,
    pieces: Iterable[Batch],
    plan: StreamPlan,
    dataset_size: int | None,
    quiet: bool,
) -> float:
    """Returns the batches' total weight. Small batches are joined, since an update costs 16 sums of P numbers."""
    waiting: dict[str, list[Rows]] = defaultdict(list)
    examples, nbytes, weight = 0, 0, 0.0

    def update() -> None:
        joined = {name: concatenate(waiting.pop(name)) for name in capture.parameters}
        for start in range(0, examples, plan.waiting_examples):
            span = slice(start, start + plan.waiting_examples)
            stream.add({name: rows.take(examples=span) for name, rows in joined.items()})

    with tqdm(desc="critical_batch", unit=" examples", delay=2, leave=False, disable=quiet or None) as progress:
        for piece in pieces:
            tapped = capture.run(piece)
            # Times its weight, a batch's mean loss is its part of the whole data's, up to one constant.
            scale = tapped.objective.weight / piece.size
            for name, rows in tapped.gradient_rows(lambda name, rows: rows.compact(), scale).items():
                waiting[name].append(rows)
                nbytes += rows.nbytes
            examples, weight = examples + piece.size, weight + tapped.objective.weight
            del tapped
            _require_within(dataset_size, stream.examples + examples)
            if examples + piece.size > plan.waiting_examples or nbytes >= plan.waiting_bytes:
                update()
                examples, nbytes = 0, 0
            progress.update(piece.size)
        if examples:
            update()
    return weight
