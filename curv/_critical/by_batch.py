"""`simple` from the gradients of whole batches, for examples that have no gradient of their own.

A batch of b examples has a gradient of variance tr Σ / b, which defines tr Σ where the examples interact.
"""

import re
from collections.abc import Iterable, Iterator
from statistics import median_high

import torch

from curv._critical.inputs import CriticalInputs
from curv._critical.memory_plan import SumsPlan
from curv._critical.result import SKETCHED, SORTED, BatchSizes, batch_sizes
from curv._critical.variance_ratio import GROUPS, GradientOrder, ParameterSums
from curv._distributed import Ranks
from curv._errors import InputError, attempt
from curv._planning import Trial
from curv._planning.splitter import even_pieces
from curv._planning.trial import finite_objective
from curv._stats.estimate import undefined
from curv._torch import in_float64
from curv._workload import Batch, require_targets
from curv._workload.count_note import count_note
from curv._workload.gradient import step_gradient

_FEWEST_BATCHES = 3  # for a variance with an interval
_USUAL_SIZES = 32, 256  # of the batches that too few are cut into, if they are long enough


def sizes_by_batch(inputs: CriticalInputs, interaction: str) -> BatchSizes:
    """`interaction` is the message of the error that rules per-example gradients out."""
    ranks, data, parameters = inputs.ranks, inputs.data, inputs.capture.parameters
    cause = re.split(r"[:.] |, as in ", interaction)[0]
    with ranks.together():
        while data.count < _FEWEST_BATCHES and next(data.read_ahead(), None):
            pass
        counted = count_note(inputs.capture.workload, data.held[0]) if data.held else ""
    counted = next(filter(None, ranks.gather(counted)), "")
    must_cut = sum(ranks.gather(data.count)) < _FEWEST_BATCHES
    with ranks.together():
        plan = SumsPlan.of(parameters, inputs.capture.budget, bool(inputs.divisors))
        batches = (
            [piece for batch in data for piece in _cut(inputs, batch, cause)] if must_cut else _without_remainder(data)
        )
        sums = ParameterSums(parameters, plan.sketched, inputs.seed)
        order = GradientOrder(parameters, sums.device)
        sizes, weight = _add_batches(inputs, batches, sums, order, plan)
    shards, weights = zip(*ranks.gather((sizes, weight)), strict=True)
    require_targets(sum(weights))
    for total in (*sums.shifted(sum(map(len, shards[: ranks.index]))), order.sums):
        ranks.sum(total)

    sizes = [size for shard in shards for size in shard]
    inputs.require_within_dataset(sum(sizes))
    members = [sizes[group::GROUPS] for group in range(GROUPS)]
    counts, draws = (torch.tensor(list(map(measure, members)), device="cpu") for measure in (sum, len))
    simple, simples = sums.ratios(counts, inputs.dataset_size, draws)
    notes = {
        f"{cause}, so `simple` comes from the variance of {len(sizes):,} whole batches of "
        f"{median_high(sizes):,}. It describes training at that batch size.": True,
        counted: counted,
        "`data` had too few batches to compare, so it was cut. Pass a loader with your training's batches.": must_cut,
        SORTED: order.looks_sorted(),
        SKETCHED: plan.sketched,
    }
    noise = undefined("it needs each example's own gradient")
    return batch_sizes((simple, simples), (noise, {}), sum(sizes), 0, inputs.dataset_size, notes)


def _cut(inputs: CriticalInputs, batch: Batch, cause: str) -> list[Batch]:
    """Split one batch into at least four, of a size that one might train with."""
    smallest, largest = _USUAL_SIZES
    size = min(max(batch.size // GROUPS, smallest), largest)
    with attempt(), inputs.capture.workload.fresh() as spare:
        pieces = even_pieces(batch, max(4, batch.size // size))
        spare.evaluate(pieces[0])
        if len(pieces) > 1 and not batch.is_packed:
            return pieces
    raise InputError(
        f"{cause}, so whole batches are compared, and a batch of {batch.size} of this data cannot be "
        f"cut into several. Pass at least {_FEWEST_BATCHES} batches."
    )


def _without_remainder(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Leaves out a loader's short last batch, whose statistics (BatchNorm's, for one) are those of another size."""
    sizes: set[int] = set()
    for batch in batches:
        if not (len(sizes) == 1 and 2 * batch.size < max(sizes)):
            sizes.add(batch.size)
            yield batch


def _add_batches(
    inputs: CriticalInputs, batches: Iterable[Batch], sums: ParameterSums, order: GradientOrder, plan: SumsPlan
) -> tuple[list[int], float]:
    """Returns the size of each batch that was added, and their total weight."""
    sizes: list[int] = []
    examples, weight, trial = 0, 0.0, None
    with inputs.progress.bar("whole batches", inputs.data.estimated_examples) as bar:
        for batch in batches:
            batch.require_one_unit()
            if len(sizes) >= _FEWEST_BATCHES and inputs.progress.has_used():
                inputs.cut_short = True
                break
            trial = trial or Trial.run(inputs.capture, batch, rows=False, roots=False)
            inputs.capture.budget.require(
                plan.nbytes + 2 * plan.gradient_bytes + batch.size * trial.pass_bytes(graphs=1.5),
                f"A pass over {batch.size} examples, which this model or loss does not let us split,",
                "Pass smaller batches",
            )
            weight += _add_batch(inputs, batch, sums, order, len(sizes) % GROUPS)
            sizes.append(batch.size)
            examples += batch.size
            inputs.require_within_dataset(examples)
            bar.update(batch.size)
    return sizes, weight


def _add_batch(inputs: CriticalInputs, batch: Batch, sums: ParameterSums, order: GradientOrder, group: int) -> float:
    """Returns the batch's weight. Times that, its mean gradient stands for the sum of its examples' own."""
    objective = finite_objective(inputs.capture.workload, batch)
    gradients = step_gradient([objective], inputs.capture.parameters, Ranks(False))
    inputs.fill_in_scales(gradients)
    for name, gradient in gradients.items():
        vector = in_float64(gradient.flatten() * inputs.scales.get(name, 1))
        vector *= 1 if objective.reduction == "sum" else objective.weight
        sums[name].add(group, vector, vector @ vector / batch.size)
        if name == order.name:
            order.add(vector[None] @ order.directions.to(vector))
    return objective.weight
