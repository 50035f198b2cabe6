"""The ranks' logged sums of weights, side by side."""

from typing import NamedTuple

import numpy as np

from curv._checks.finding import NotChecked
from curv._logs.history import History
from curv._logs.loop_records import REPLICA, WEIGHT_SUMS, Replica
from curv._logs.tags import START

_LEAST_DISTANCE = 0.01  # between ranks, over the distance that the weights have moved


class RankWeights(NamedTuple):
    """`sums[name]` has the shape [rank, record, sum]. Each record was taken before the update of its step."""

    ranks: list[int]
    steps: list[int]
    sums: dict[str, np.ndarray]

    def distances(self, name: str) -> np.ndarray:
        """Of each rank from the first, as [rank, record]."""
        return np.linalg.norm(self.sums[name] - self.sums[name][:1], axis=2)

    def moves(self, name: str) -> np.ndarray:
        """Of the first rank from its start, for each record."""
        return np.linalg.norm(self.sums[name][0] - self.sums[name][0, :1], axis=1)

    def differs(self, name: str) -> np.ndarray:
        """For each record, whether some rank's weights differ from the first's by more than rounding."""
        rounding = 1e-5 * np.linalg.norm(self.sums[name][0], axis=1)
        return self.distances(name).max(0) > np.maximum(_LEAST_DISTANCE * self.moves(name), rounding)


def common_replica(histories: dict[int, History]) -> Replica | NotChecked | None:
    """How the ranks hold their model, if it is the same one. None for a single process."""
    if len(histories) < 2:
        expected = max((each.details.get(START, {}).get("ranks", 1) for each in histories.values()), default=1)
        return NotChecked("it needs the logs of two ranks") if expected > 1 else None
    if not all(REPLICA in each.details for each in histories.values()):
        return NotChecked("the logs do not describe the ranks' models")
    first, *others = (Replica(**each.details[REPLICA]) for each in histories.values())
    if first.wrapper == "other" or any(each != first for each in others):
        return NotChecked("the ranks are not plain data-parallel copies of one model")
    return first


def rank_weights(histories: dict[int, History]) -> RankWeights:
    """At the steps that all ranks have recorded, as long as the weights are finite."""
    records = [each.details_by_step.get(WEIGHT_SUMS, {}) for each in histories.values()]
    steps = sorted(set(records[0]).intersection(*records[1:]))
    steps = [step for step in steps if not any(None in sums for each in records for sums in each[step].values())]
    tables = [each[step] for each in records for step in steps]
    names = [name for name in (tables[0] if tables else ()) if len({len(each.get(name, ())) for each in tables}) == 1]
    sums = {name: np.array([[each[step][name] for step in steps] for each in records]) for name in names}
    return RankWeights(list(histories), steps, sums)
