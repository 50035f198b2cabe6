"""Collecting the gradient and root rows of all batches, for `analyze`."""

from collections import defaultdict
from functools import partial

import torch

from curv._analyze.plan import Plan
from curv._capture import Capture, root_of
from curv._capture.activity import Activity
from curv._rows import Rows, Stacks, coarsest
from curv._workload import Batch


class Collection:
    """Rows batch by batch, each times its batch's weight per example, so that one factor turns them into
    those of the concatenated data."""

    def __init__(self) -> None:
        self.rows: dict[str, list[Rows]] = defaultdict(list)
        self.gradient_mass: dict[str, float] = defaultdict(float)
        self.root_mass: dict[str, float] = defaultdict(float)
        self.activity = Activity()
        self.general: set[str] = set()
        self.precision = torch.float64
        self.weight = 0.0
        self.has_targets = False

    def add_batch(self, capture: Capture, batch: Batch, plan: Plan, seed: int, first_example: int) -> None:
        tapped = capture.run(batch)
        root = root_of(tapped.objective, capture.parameters)
        scale = tapped.objective.weight / batch.size
        stacks = Stacks()

        def keep(masses: dict[str, float], name: str, rows: Rows) -> None:
            tapped.require_finite(name, rows.mass)
            masses[name] += float(rows.mass.sum())
            stacks.add(name, rows, keep_factors=plan.methods[name] != "exact")

        tapped.gradient_rows(partial(keep, self.gradient_mass), scale, self.activity.watch)
        exact = capture.parameters.keys() - plan.sampled
        for names, cotangents in (
            (exact, root.exact()),
            (plan.sampled, root.sampled(plan.samples, seed, first_example)),
        ):
            for cotangent in cotangents if names else ():
                tapped.rows([part * scale**0.5 for part in cotangent], partial(keep, self.root_mass), names)
        self.general |= capture.general
        self.precision = coarsest([self.precision, tapped.precision])
        self.weight += tapped.objective.weight
        self.has_targets |= not tapped.objective.empty
        for name, rows in stacks.joined().items():
            self.rows[name].append(rows)

    @classmethod
    def joined(cls, shards: list["Collection"], device: torch.device) -> "Collection":
        """The examples of all ranks."""
        whole = cls()
        for shard in shards:
            whole._add(shard, device)
        return whole

    def _add(self, other: "Collection", device: torch.device) -> None:
        for name, parts in other.rows.items():
            self.rows[name] += [rows.moved(device) for rows in parts]
            self.gradient_mass[name] += other.gradient_mass[name]
            self.root_mass[name] += other.root_mass[name]
        self.activity.add(other.activity)
        self.general |= other.general
        self.precision = coarsest([self.precision, other.precision])
        self.weight += other.weight
        self.has_targets |= other.has_targets
