"""The length of the branches, and what they may cost in all."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from curv._distributed import Ranks
from curv._errors import InputError
from curv._options import integer
from curv._tune.batch_cache import BatchCache
from curv._tune.rate_search import COST_IN_BRANCHES, SHORTEST_BRANCH, STRETCH

STEPS = 200  # of a long branch, if the horizon is unknown
MOST_STEPS = 6000  # in all, at the user's size
RATE_SHARE = 0.5  # of those, for the rate, if other sizes are tried too
LEAST_BUDGET = 400  # steps that a search may always take
TRIAL_COST = 10  # steps that the tests on the first batch may take
MOST_EVALUATED = 4096


def checked_sizes(sizes: Any) -> tuple[int, ...] | None:
    if sizes is not None and (isinstance(sizes, str) or not isinstance(sizes, Iterable)):
        raise InputError(f"`sizes` must be a list of batch sizes, not {sizes!r}.")
    return None if sizes is None else tuple(sorted({integer("sizes", size) for size in sizes}))


@dataclass(frozen=True)
class Plan:
    """`steps` is the wanted length of a long branch, and `first_steps` the length that the time seems to allow."""

    horizon: int
    steps: int
    first_steps: int
    is_given: bool
    rate_only: bool

    @classmethod
    def of(cls, steps: int | None, horizon: int | None, rate_only: bool, affordable: float = math.inf) -> "Plan":
        """`affordable` steps fit in the time limit."""
        horizon = horizon or STRETCH * (steps or STEPS)
        longest = MOST_STEPS * (1 if rate_only else RATE_SHARE) / COST_IN_BRANCHES
        wanted = steps or int(max(min(horizon / STRETCH, longest), SHORTEST_BRANCH))
        first = steps or int(max(min(wanted, affordable / COST_IN_BRANCHES), SHORTEST_BRANCH))
        return cls(horizon, wanted, first, steps is not None, rate_only)

    def evaluated(self, size: int) -> int:
        """How many examples to evaluate on: a quarter as many as a long branch trains on, or more if those are few.

        Comparing sizes needs more than finding the rate does, and gets them unless time is short."""
        trained = self.first_steps * size
        is_frugal = self.rate_only or self.first_steps < self.steps
        fewest = min(max(trained // 2, 24 * size), 512) if is_frugal else min(max(trained, 64 * size), 1024)
        return max(min(trained // 4, MOST_EVALUATED), fewest, 4 * size)

    @property
    def short_steps(self) -> int:
        return self.first_steps // STRETCH

    @property
    def rate_budget(self) -> float:
        """In steps. By default and for the rate alone, it is one and a half runs at most."""
        if self.rate_only and not self.is_given:
            return max(COST_IN_BRANCHES * self.steps, LEAST_BUDGET) - TRIAL_COST
        return max(1.25 * COST_IN_BRANCHES * self.steps, MOST_STEPS / 3)

    @property
    def budget(self) -> float:
        return MOST_STEPS * (max(self.steps / STEPS, 1) if self.is_given else 1)


def read_ahead(
    plan_within: Callable[[float], Plan], affordable: float, size: int, cache: BatchCache, ranks: Ranks
) -> Plan:
    """Reads the data of a long branch, and returns the plan. `affordable` steps can be trained in the time."""
    plan = plan_within(affordable)
    with ranks.together():
        read = cache.read_ahead(plan.evaluated(size) + max(plan.first_steps * size, plan.evaluated(size)))
    # A slow loader: up to half of what it gave is held out.
    loaded = min(ranks.gather(math.inf if read is None else read // (2 * size)))
    plan = plan_within(min(affordable, COST_IN_BRANCHES * loaded))
    return plan if loaded == math.inf else replace(plan, steps=plan.first_steps)
