"""A full sweep of batch sizes and rates from a checkpoint: the reference for `curv.tune`.

It shares no code with `tune`.
Every run has a constant rate after 10 steps of warm-up, and is judged on held-out examples at averaged weights.
The goal is the loss that the checkpoint's own batch size reaches in `horizon` steps, at its best rate.
"""

import copy
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import nn
from torch.optim import Optimizer
from tune_tasks import Task, loss

from curv._files import check_version, replacing

Curve = list[tuple[int, float]]  # (step, loss)

VERSION = 1
WARM_UP, AVERAGING, GOAL_SEEDS = 10, 8, 3
PATIENCE = 1.6  # a run is given up at this multiple of the fewest steps seen at its size


def save_result(path: Path, key: str, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps({"version": VERSION, key: value}).encode())


def load_result(path: Path, key: str) -> Any:
    stored = json.loads(path.read_bytes())
    check_version(stored.get("version"), VERSION, path)
    return stored[key]


@dataclass(frozen=True)
class Case:
    task: Task
    size: int  # the checkpoint is trained at this size and `rate`, for `horizon` steps
    rate: float
    horizon: int
    sizes: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"{self.task.name}-{self.size}"

    @cached_property
    def _trained(self) -> tuple[nn.Module, list[Optimizer]]:
        torch.manual_seed(0)
        model = self.task.model()
        optimizers, batches = self.task.optimizers(model, self.rate), self.task.batches(self.size, seed=1000)
        for _ in range(self.horizon):
            train_step(model, optimizers, *next(batches))
        return model, optimizers

    def checkpoint(self) -> tuple[nn.Module, list[Optimizer]]:
        return copy.deepcopy(self._trained)


def train_step(model: nn.Module, optimizers: list[Optimizer], inputs: torch.Tensor, targets: torch.Tensor) -> float:
    model.zero_grad()
    value = loss(model(inputs), targets)
    value.backward()
    for optimizer in optimizers:
        optimizer.step()
    return value.item()


def held_out_loss(model: nn.Module, task: Task) -> float:
    """In training mode, since BatchNorm's running statistics do not belong to averaged weights."""
    inputs, targets = task.held_out
    with torch.no_grad():
        return fmean(loss(model(x), y).item() for x, y in zip(inputs.split(256), targets.split(256), strict=True))


def train(case: Case, size: int, rate: float, seed: int, steps: int, goal: float) -> Curve:
    """The curve of one run, which ends at `goal`, after `steps`, or when it diverges."""
    model, average = case.checkpoint()[0], case.checkpoint()[0]
    optimizers, batches = case.task.optimizers(model, rate), case.task.batches(size, seed)
    rates = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    weights, averaged = list(model.parameters()), list(average.parameters())
    curve, due = [(0, held_out_loss(average, case.task))], max(WARM_UP, steps // 40)
    for step in range(1, steps + 1):
        for group, full in rates:
            group["lr"] = full * min(step / WARM_UP, 1)
        if not math.isfinite(train_step(model, optimizers, *next(batches))):
            return [*curve, (steps, math.inf)]
        with torch.no_grad():
            for mean, weight in zip(averaged, weights, strict=True):
                mean.lerp_(weight, AVERAGING / (step + AVERAGING - 1))
        if step in (due, steps):
            curve.append((step, held_out_loss(average, case.task)))
            due = math.ceil(1.3 * step)
            if curve[-1][1] <= goal:
                break
    return curve


def steps_to(curve: Curve, goal: float) -> float:
    for (before, above), (after, below) in pairwise(curve):
        if below <= goal:
            return max(before, 1) * (after / max(before, 1)) ** ((above - goal) / (above - below))
    return math.inf


def descend(cost: Callable[[float], float], rate: float) -> float:
    """The rate that costs less than its double and its half, so that it lies inside the grid."""
    for _ in range(12):
        best = min((rate, 2 * rate, rate / 2), key=cost)
        if best == rate:
            break
        rate = best
    return rate


class Sweep:
    """Each finished run is kept in `folder`, and is not trained again."""

    def __init__(self, case: Case, folder: Path, seeds: int) -> None:
        self.case, self.seeds, self._file = case, seeds, folder / f"{case.name}.runs.json"
        self._curves: dict[str, Curve] = load_result(self._file, "curves") if self._file.exists() else {}
        self._fewest: dict[int, float] = {}
        self._best: dict[int, tuple[float, float]] = {}

    def curve(self, size: int, rate: float, seed: int, steps: int, goal: float = -math.inf) -> Curve:
        key = f"{size} {rate:.4g} {seed}"
        known = self._curves.get(key, [])
        if not known or (known[-1][0] < steps and min(value for _, value in known) > goal):
            # The longer run repeats the shorter, whose checks stay: the goal may rest on them.
            self._curves[key] = sorted(dict([*known, *train(self.case, size, rate, seed, steps, goal)]).items())
            save_result(self._file, "curves", self._curves)
        return self._curves[key]

    def _loss_at_horizon(self, rate: float) -> float:
        curves = (self.curve(self.case.size, rate, seed, self.case.horizon) for seed in range(GOAL_SEEDS))
        return fmean(float(np.interp(self.case.horizon, *np.transpose(curve))) for curve in curves)

    @cached_property
    def _own_rate(self) -> float:
        return descend(self._loss_at_horizon, self.case.rate)

    @cached_property
    def goal(self) -> float:
        return self._loss_at_horizon(self._own_rate)

    def steps(self, size: int, rate: float, patience: float = PATIENCE) -> float:
        """The geometric mean over the seeds. A run that is given up counts with the steps that it was given."""
        allowed = round(patience * self._fewest[size])
        counts = [steps_to(self.curve(size, rate, seed, allowed, self.goal), self.goal) for seed in range(self.seeds)]
        steps = geometric_mean(min(count, allowed) for count in counts) if min(counts) < math.inf else math.inf
        self._fewest[size] = min(self._fewest[size], steps)
        return steps

    def best(self, size: int) -> tuple[float, float]:
        """The best rate at this size, and its steps. The search starts from the nearest size that is known."""
        if size not in self._best:
            nearest = min(self._best, key=lambda other: abs(math.log(size / other)), default=size)
            rate, steps = self._best.get(nearest, (self._own_rate, self.case.horizon))
            self._fewest[size] = steps * max(nearest / size, 1)
            rate = descend(lambda rate: self.steps(size, rate), rate)
            self._best[size] = rate, self.steps(size, rate)
        return self._best[size]

    @cached_property
    def critical(self) -> float:
        """From the case's sizes, and one more if the critical size lies beyond them."""
        outwards = sorted(self.case.sizes, key=lambda size: abs(math.log(size / self.case.size)))
        steps = {size: self.best(size)[1] for size in outwards}
        if critical_size(steps) > max(steps):
            steps[3 * max(outwards)] = self.best(3 * max(outwards))[1]
        return critical_size(steps)

    @property
    def examples(self) -> float:
        """Of five rates at each of the case's five sizes, with one seed, each run stopped when the best arrives."""
        return 5 * sum(size * self.best(size)[1] for size in self.case.sizes)


def critical_size(steps: dict[int, float]) -> float:
    """B in steps = S_min (1 + B / size), by least squares on the logarithms."""
    sizes, counts = np.array([pair for pair in steps.items() if pair[1] < math.inf]).T
    misfit = minimize_scalar(lambda b: np.var(np.log(counts / (1 + np.exp(b) / sizes))), bounds=(-3, 12))
    return math.exp(misfit.x)


def image_cases(task: Task) -> list[Case]:
    sizes = (16, 40, 100, 256, 640, 1600)
    return [Case(task, 16, 0.02, 800, sizes[:5]), Case(task, 256, 0.16, 400, sizes[1:])]


def text_cases(task: Task) -> list[Case]:
    sizes = (8, 20, 48, 128, 320, 800)
    return [Case(task, 8, 0.005, 800, sizes[:5]), Case(task, 128, 0.02, 400, sizes[1:])]
