"""Several ranks of a data-parallel run train on the same batches.

Averaging equal gradients gains nothing, so the run costs several devices and learns like one. It happens without a
`DistributedSampler`, with one that is not told the rank, or when an iterable dataset or a shared seed ignores the rank.

Each rank's inputs are compared with the first rank's, so the same examples with different augmentation are not found.

    DataLoader(dataset, shuffle=True)                            # bad, with the same seed on all ranks
    DataLoader(dataset, sampler=DistributedSampler(dataset))     # good
"""

import numpy as np

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.rank_weights import common_replica, rank_weights
from curv._logs.history import History
from curv._logs.loop_records import INPUT_SUMS, Replica

_FEWEST_STEPS, _LEAST_SHARE = 10, 0.9

Values = dict[int, tuple[float, ...]]  # by step


def check_ranks(histories: dict[int, History]) -> Answer:
    if not isinstance(replica := common_replica(histories), Replica):
        return replica
    weights = rank_weights(histories)
    if not replica.wrapper and any(weights.differs(name).any() for name in weights.sums):
        return NotChecked("the ranks hold different weights, so they may share their batches on purpose")
    # Inputs are the better sign: a loss over a gathered batch is the same on all ranks, and dropout may differ.
    inputs = {rank: _inputs(history) for rank, history in histories.items()}
    has_inputs = all(any(each.values()) for each in inputs.values())
    values = inputs if has_inputs else {rank: _losses(history) for rank, history in histories.items()}
    first, *others = values
    counts = {rank: _equal_steps(values[first], values[rank]) for rank in others}
    if all(total < _FEWEST_STEPS for _, total in counts.values()):
        return NotChecked(f"it needs {_FEWEST_STEPS} different batches from each rank")
    same = [rank for rank, (equal, total) in counts.items() if equal >= max(_FEWEST_STEPS, _LEAST_SHARE * total)]
    if not same:
        return None
    if not all(inputs.values()):
        return NotChecked("the ranks' losses are equal, but a compiled graph or a custom Function hides their inputs")
    equal, total = counts[same[0]]
    return Finding(
        "The ranks train on the same batches",
        f"Ranks {first} and {same[0]} had the same {'inputs' if has_inputs else 'loss'} in {equal:,} of {total:,} "
        f"recorded steps. In all, {len(same) + 1} of the {len(histories)} ranks share these batches.",
        "Give each rank its own part of the data: use a DistributedSampler with the true rank and world size, or split "
        "or seed the data by rank.",
        0,
    )


def _inputs(history: History) -> Values:
    return {step: tuple(sums) for step, sums in history.details_by_step.get(INPUT_SUMS, {}).items() if None not in sums}


def _losses(history: History) -> Values:
    steps, losses = history.get("train/loss", (np.empty(0), np.empty(0)))
    return {int(step): (float(loss),) for step, loss in zip(steps, losses, strict=True) if np.isfinite(loss)}


def _equal_steps(first: Values, second: Values) -> tuple[int, int]:
    """At how many steps they agree, and how many were compared. What repeats, as a loss of zero does, counts once."""
    pairs = {(first[step], second[step]) for step in first.keys() & second.keys()}
    return sum(one == other for one, other in pairs), len(pairs)
