"""Sweeps of whole runs, judged by the held-out loss at their last weights. It shares no code with `curv.tune`."""

import math
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from tune_tasks import Task

from curv._files import check_version, replacing

Run = dict[str, np.ndarray]

VERSION = 1
SEEDS = 6  # at the best rate and its two neighbours; the other rates have one
CHECKS = 1 / 27, 1 / 9, 1 / 3, 1  # the fractions of a run at which it is evaluated, for a pruner to read


def held_out_loss(model: nn.Module, task: Task) -> float:
    inputs, targets = task.held_out
    with torch.no_grad():
        model.eval()
        total = sum(
            task.loss(model(x), y).item() * len(x) for x, y in zip(inputs.split(256), targets.split(256), strict=True)
        )
        model.train()
    return total / len(inputs) if math.isfinite(total) else math.inf


def start(task: Task, rate: float, seed: int) -> tuple[nn.Module, list[Optimizer]]:
    torch.manual_seed(seed)
    model = task.model()
    return model, task.optimizers(model, rate)


def train(task: Task, rate: float, seed: int, checks: Iterable[float] = (1,)) -> Run:
    """One whole run: each step's `loss`, and the `held_out` loss at `eval_steps`, or inf once it diverged."""
    model, optimizers = start(task, rate, seed)
    peaks = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    parameters = [parameter for group, _ in peaks for parameter in group["params"]]
    losses, held_out = [], dict.fromkeys((math.ceil(check * task.horizon) for check in checks), math.inf)
    for step, (inputs, targets) in zip(range(task.horizon), task.batches(task.size, seed), strict=False):
        for group, peak in peaks:
            group["lr"] = peak * task.schedule(step / task.horizon)
        loss = task.loss(model(inputs), targets)
        losses.append(loss.item())
        if not math.isfinite(losses[-1]):
            break
        loss.backward()
        if task.clip:
            nn.utils.clip_grad_norm_(parameters, task.clip, foreach=True)
        for optimizer in optimizers:
            optimizer.step()
        for parameter in parameters:
            parameter.grad = None
        if step + 1 in held_out:
            held_out[step + 1] = held_out_loss(model, task)
    return {"loss": np.array(losses), "eval_steps": np.array([*held_out]), "held_out": np.array([*held_out.values()])}


def descend(cost: Callable[[int], float], power: int) -> int:
    """The nearest whole number that costs less than both its neighbours. From an infinite cost, it goes down."""
    for _ in range(16):
        best = min((power, power + 1, power - 1), key=cost) if cost(power) < math.inf else power - 1
        if best == power:
            break
        power = best
    return power


class Sweep:
    """The runs of one task, at the rates `task.rate * 2 ** power`. Each is kept in `folder`, and not trained again."""

    def __init__(self, task: Task, folder: Path) -> None:
        self.task, self.folder = task, folder
        self.run = cache(self._run)

    def rate(self, power: float) -> float:
        return self.task.rate * 2.0**power

    def _file(self, power: float, seed: int) -> Path:
        return self.folder / f"{self.task.size}-{self.task.horizon}-{self.rate(power):.4g}-{seed}.npz"

    def _run(self, power: float, seed: int) -> Run:
        if not (path := self._file(power, seed)).exists():
            run = train(self.task, self.rate(power), seed, CHECKS if seed == 0 else (1,))
            with replacing(path) as file:
                np.savez(file, version=VERSION, rate=self.rate(power), seed=seed, **run)
        with np.load(path) as saved:
            check_version(int(saved["version"]), VERSION, path)
            return dict(saved)

    def losses(self, power: float, seeds: int = SEEDS) -> list[float]:
        return [float(self.run(power, seed)["held_out"][-1]) for seed in range(seeds)]

    def best_power(self, seeds: int = SEEDS) -> int:
        first = descend(lambda power: self.losses(power, 1)[0], 0)
        return descend(lambda power: fmean(self.losses(power, seeds)), first)

    def best(self, seeds: int = SEEDS) -> tuple[float, float]:
        """The best rate, at the lowest point of a parabola through three rates' losses, and the least mean loss."""
        power = self.best_power(seeds)
        below, at, above = (fmean(self.losses(power + offset, seeds)) for offset in (-1, 0, 1))
        curvature = below - 2 * at + above
        return self.rate(power + ((below - above) / (2 * curvature) if 0 < curvature < math.inf else 0)), at

    def loss_at(self, rate: float) -> float:
        """The mean loss that a run at any rate would reach, interpolated between the two nearest rates."""
        power, best = math.log2(rate / self.task.rate), self.best_power()
        ends = sorted({math.floor(power + 1e-9), math.ceil(power - 1e-9)})
        losses = [fmean(self.losses(end, SEEDS if abs(end - best) <= 1 else 1)) for end in ends]
        return float(np.interp(power, ends, losses)) if max(losses) < math.inf else math.inf
