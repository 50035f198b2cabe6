"""Collecting the gradient and root rows of all batches, for `analyze`."""

import math
from collections import defaultdict
from functools import partial

import torch
from torch import Tensor

from curv._analyze.plan import Plan
from curv._analyze.summaries import BlockRows
from curv._capture import TappedPass, root_of
from curv._capture.activity import Activity
from curv._rows import Rows, Stacks, coarsest, concatenate


class Collection:
    """Rows batch by batch, each times its batch's weight per example, so that one factor turns them into
    those of the concatenated data."""

    def __init__(self) -> None:
        self.rows: dict[str, list[Rows]] = defaultdict(list)
        self.drawn: dict[str, list[Rows]] = defaultdict(list)  # sampled roots beside exact ones; see `Plan`
        self.gradient_mass: dict[str, float] = defaultdict(float)
        self.root_mass: dict[str, float] = defaultdict(float)
        self.activity = Activity()
        self.general: set[str] = set()
        self.precision = torch.float64
        self.weight = 0.0
        self.has_targets = False

    def add_pass(self, tapped: TappedPass, plan: Plan, seed: int, first_example: int) -> None:
        parameters = tapped.workload.parameters
        root = root_of(tapped.objective, parameters)
        scale = tapped.objective.weight / tapped.size
        stacks, drawn = Stacks(), Stacks()
        masses: list[tuple[dict[str, float], str, Tensor]] = []  # read in one wait; they show NaN in the roots

        def keep(totals: dict[str, float], name: str, rows: Rows) -> None:
            masses.append((totals, name, rows.mass.sum()))
            stacks.add(name, rows, keep_factors=plan.methods[name] != "exact")

        def keep_drawn(name: str, rows: Rows) -> None:
            if name in plan.sampled:
                keep(self.root_mass, name, rows)
            else:
                drawn.add(name, rows)

        tapped.gradient_rows(partial(keep, self.gradient_mass), scale, self.activity.watch)
        if names := parameters.keys() - plan.sampled:
            for cotangent in root.exact():
                tapped.rows(
                    [part * scale**0.5 for part in cotangent], partial(keep, self.root_mass), names, finite=False
                )
        if names := plan.sampled | plan.also_drawn:
            for cotangent in root.sampled(plan.samples, seed, first_example, scale):
                tapped.rows(cotangent, keep_drawn, names, finite=False)
        values = torch.stack([mass for _, _, mass in masses]).tolist()
        for (totals, name, mass), value in zip(masses, values, strict=True):
            if not math.isfinite(value):
                tapped.require_finite(name, mass)
            totals[name] += value
        self.general |= tapped.general
        self.precision = coarsest([self.precision, tapped.precision])
        self.weight += tapped.objective.weight
        self.has_targets |= not tapped.objective.empty
        for parts, gathered in ((self.rows, stacks), (self.drawn, drawn)):
            for name, rows in gathered.joined().items():
                parts[name].append(rows)

    def pop(self, name: str, parameter: Tensor, method: str) -> BlockRows:
        """The parameter's rows for all examples. Their parts are let go."""
        drawn = concatenate(self.drawn.pop(name)) if name in self.drawn else None
        masses = self.gradient_mass[name], self.root_mass[name]
        return BlockRows(parameter, concatenate(self.rows.pop(name)), *masses, method, drawn)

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
        for name, parts in other.drawn.items():
            self.drawn[name] += [rows.moved(device) for rows in parts]
        self.activity.add(other.activity)
        self.general |= other.general
        self.precision = coarsest([self.precision, other.precision])
        self.weight += other.weight
        self.has_targets |= other.has_targets
