"""The ranks of a data-parallel run hold different weights.

Each rank then trains its own model on its own part of the data, and the one that is saved has seen only that part. It
happens when the forward pass goes around DDP, when every pass is under `no_sync()`, when a trained layer is outside the
wrapper, or when the ranks use different rates.

It needs DDP over all ranks, or no wrapper, and is not checked under FSDP. Ranks that average their weights from time
to time are reported only if the run ends before they first do.

    loss = criterion(ddp.module(inputs), targets)   # bad
    loss = criterion(ddp(inputs), targets)          # good
"""

import numpy as np

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.gradient_steps import passes, steps_with_passes
from curv._checks.rank_weights import RankWeights, common_replica, rank_weights
from curv._logs.history import History
from curv._logs.loop_records import Replica
from curv._logs.tags import layer_of

_FEWEST_RECORDS = 5
_ON_PURPOSE = NotChecked("without DDP, the ranks may train different models on purpose")


def check_ranks(histories: dict[int, History]) -> Answer:
    if not isinstance(replica := common_replica(histories), Replica):
        return replica
    if replica.wrapper == "FSDP":
        return NotChecked("each rank holds only a part of the weights")
    weights = rank_weights(histories)
    if len(weights.steps) < _FEWEST_RECORDS or not weights.sums:
        return NotChecked(f"it needs the weights of all ranks from {_FEWEST_RECORDS} steps")
    apart = [name for name in weights.sums if weights.differs(name)[-3:].all()]
    if not apart or _are_averaged(weights, apart):
        return None
    if isinstance(advice := _advice(histories, replica, weights, apart), NotChecked):
        return advice
    name = next((each for each in apart if each in replica.outside), apart[0])
    step = max(weights.steps[int(np.argmax(weights.differs(name)))] - 1, 0)
    distances, moved = weights.distances(name)[:, -1], weights.moves(name)[-1]
    size = f", by {distances.max() / moved:.2g} times as much as it had moved in training" if moved else ""
    calls = [call for each in steps_with_passes(histories[weights.ranks[0]]).values() for call in passes(each)]
    return Finding(
        "The ranks hold different weights",
        f"{len(apart)} of the {len(weights.sums)} compared tensors differ. At step {weights.steps[-1]:,}, `{name}` "
        f"differed between ranks {weights.ranks[0]} and {weights.ranks[int(np.argmax(distances))]}{size}.",
        advice,
        step,
        layer_of(name) if len(apart) < len(weights.sums) else None,
        source=calls[0].source if calls else None,
    )


def _are_averaged(weights: RankWeights, apart: list[str]) -> bool:
    """Whether the distance between the ranks has ever halved from one record to the next, as in local SGD."""
    distances = np.sqrt(sum(weights.distances(name).max(0) ** 2 for name in apart))
    return bool((distances[1:] < 0.5 * distances[:-1]).any())


def _advice(
    histories: dict[int, History], replica: Replica, weights: RankWeights, apart: list[str]
) -> str | NotChecked:
    rates = [each["train/learning_rate"].values for each in histories.values() if "train/learning_rate" in each]
    steps = min(map(len, rates), default=0)
    has_same_rates = all(np.allclose(each[:steps], rates[0][:steps], rtol=1e-6, atol=0) for each in rates)
    has_same_start = not any(weights.differs(name)[0] for name in apart)
    if replica.wrapper == "DDP":
        if not has_same_rates:
            return "The ranks use different learning rates. Step the scheduler on every rank, with the same metric."
        if outside := [name for name in apart if name in replica.outside]:
            return f"`{outside[0]}` is trained, but is not inside DDP. Add it to the model before wrapping that."
        if not has_same_start:
            return "They differed before the first step. Load or initialise weights before DDP wraps the model."
        return (
            "Run the forward pass through the DDP wrapper, not through its .module, and keep a step's last forward and "
            "backward pass outside no_sync(). Change weights and gradients in the same way on every rank."
        )
    # With tensor or expert parallelism, some layers stay the same on all ranks.
    moving = [name for name in weights.sums if weights.moves(name)[-1] > 0]
    if not has_same_rates or len(apart) < len(moving):
        return _ON_PURPOSE
    if has_same_start:
        return "They started alike, but nothing averages their gradients. Wrap the model in DistributedDataParallel."
    first_updates = np.concatenate([sums[:, 1] - sums[:, 0] for sums in weights.sums.values()], axis=1)
    if not np.linalg.norm(np.ptp(first_updates, axis=0)) < 0.1 * np.linalg.norm(first_updates[0]):
        return _ON_PURPOSE
    return "They get the same updates, but started from different weights. Broadcast rank 0's weights before training."
