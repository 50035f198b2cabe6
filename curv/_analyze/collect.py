"""Collects each parameter's per-example gradients and Hessian root over all batches."""

import math
from collections import defaultdict
from functools import partial, reduce

import torch
from torch import Tensor

from curv._analyze.analysis_plan import AnalysisPlan
from curv._analyze.summaries import BlockRows
from curv._capture import TappedPass, root_of
from curv._capture.activity import Activity
from curv._rows import Rows, Stacks, coarsest, concatenate, scale_columns


class CollectedRows:
    """The rows of each parameter, with one `Rows` for each forward pass.

    A pass's gradients are multiplied by its loss weight per example (its tokens per example, for a mean over tokens),
    and its root by the square root of that. The single factor `examples / weight` then gives the rows that one pass
    over all the data would give.
    """

    def __init__(self) -> None:
        self.rows: dict[str, list[Rows]] = defaultdict(list)
        self.sampled_roots: dict[str, list[Rows]] = defaultdict(list)  # see `AnalysisPlan.also_sampled`
        self.gradient_mass: dict[str, float] = defaultdict(float)  # `Rows.mass`, summed over the rows
        self.root_mass: dict[str, float] = defaultdict(float)
        self.activity = Activity()
        self.general: set[str] = set()  # parameters that took the general route
        self.precision = torch.float64  # the coarsest dtype that the model computed in
        self.weight = 0.0  # what the loss's mean divides by, over all passes
        self.has_targets = False
        self.scales: dict[str, Tensor] = {}  # an optimizer's flat D^-½, by which `pop` scales the columns

    def add_pass(self, tapped: TappedPass, plan: AnalysisPlan, seed: int, first_example: int) -> None:
        """Adds the gradients and the root of one pass. `first_example` is its offset in the data, and seeds labels."""
        parameters = tapped.workload.parameters
        root = root_of(tapped.objective, parameters)
        scale = tapped.objective.weight / tapped.size
        stacks, sampled_roots = Stacks(), Stacks()
        masses: list[tuple[dict[str, float], str, Tensor]] = []  # read together, to sync the device once

        def keep(totals: dict[str, float], name: str, rows: Rows) -> None:
            masses.append((totals, name, rows.mass.sum()))
            stacks.add(name, rows, keep_factors=plan.methods[name] != "exact")

        def keep_sampled(name: str, rows: Rows) -> None:
            if name in plan.sampled:
                keep(self.root_mass, name, rows)
            else:
                sampled_roots.add(name, rows)

        tapped.gradient_rows(partial(keep, self.gradient_mass), scale, self.activity.watch)
        if names := parameters.keys() - plan.sampled:
            for cotangent in root.exact():
                tapped.rows(
                    [part * scale**0.5 for part in cotangent], partial(keep, self.root_mass), names, finite=False
                )
        if names := plan.sampled | plan.also_sampled:
            for cotangent in root.sampled(plan.samples, seed, first_example, scale):
                tapped.rows(cotangent, keep_sampled, names, finite=False)
        values = torch.stack([mass for _, _, mass in masses]).tolist()
        for (totals, name, mass), value in zip(masses, values, strict=True):
            if not math.isfinite(value):
                tapped.require_finite(name, mass)
            totals[name] += value
        self.general |= tapped.general
        self.precision = coarsest([self.precision, tapped.precision])
        self.weight += tapped.objective.weight
        self.has_targets |= not tapped.objective.empty
        for parts, gathered in ((self.rows, stacks), (self.sampled_roots, sampled_roots)):
            for name, rows in gathered.joined().items():
                parts[name].append(rows)

    def gradient_sum(self, name: str) -> Tensor:
        """The sum (P,) of the parameter's per-example gradients, which are the first stack of each part."""
        gradients = (rows.take(slice(1)) for rows in self.rows[name])
        return reduce(Tensor.add_, (rows.rmatvec(torch.ones(len(rows), device=rows.device)) for rows in gradients))

    def pop(self, name: str, parameter: Tensor, method: str) -> BlockRows:
        """Concatenates the parameter's rows over all examples, and frees the parts."""
        sampled_roots = concatenate(self.sampled_roots.pop(name)) if name in self.sampled_roots else None
        rows, gradient_mass, root_mass = (
            concatenate(self.rows.pop(name)),
            self.gradient_mass[name],
            self.root_mass[name],
        )
        if self.scales:
            plain, rows = rows, scale_columns(rows, self.scales[name])
            sampled_roots = None if sampled_roots is None else scale_columns(sampled_roots, self.scales[name])
            # The masses say how large rounding errors are, and those grow with the rows.
            before, after = (each.sq_norms().view(rows.stacks, -1).sum(1).tolist() for each in (plain, rows))
            gradient_mass *= after[0] / (before[0] or 1)
            root_mass *= sum(after[1:]) / (sum(before[1:]) or 1)
        return BlockRows(parameter, rows, gradient_mass, root_mass, method, sampled_roots)

    @classmethod
    def joined(cls, shards: list["CollectedRows"], device: torch.device) -> "CollectedRows":
        """Merges the collections of all ranks, on `device`."""
        whole = cls()
        for shard in shards:
            whole._add(shard, device)
        return whole

    def _add(self, other: "CollectedRows", device: torch.device) -> None:
        for name, parts in other.rows.items():
            self.rows[name] += [rows.moved(device) for rows in parts]
            self.gradient_mass[name] += other.gradient_mass[name]
            self.root_mass[name] += other.root_mass[name]
        for name, parts in other.sampled_roots.items():
            self.sampled_roots[name] += [rows.moved(device) for rows in parts]
        self.activity.add(other.activity)
        self.general |= other.general
        self.precision = coarsest([self.precision, other.precision])
        self.weight += other.weight
        self.has_targets |= other.has_targets
