"""Compares `curv run`'s advice on the learning rate with sweeps of whole runs. It resumes from --out.

    python benchmarks/rate.py --images FASHION_MNIST --text STATE_OF_THE_UNION --out runs/sweeps

Each task is recorded at 1/16 to 4 times the best rate of its sweep. Declining counts as keeping the rate. To follow
the advice twice, the second run is the recorded one whose rate is nearest to the first advice.
"""

import math
import shutil
from collections.abc import Callable
from functools import partial
from statistics import fmean, median, variance
from typing import NamedTuple

import torch
from tune_data import Data
from tune_proof import parser
from tune_sweep import Sweep, train
from tune_tasks import TASKS

from curv._checks.rate_advice import RateAdvice
from curv._checks.verdict import Verdict
from curv._record.hooks import RecorderHooks
from curv._record.settings import RunSettings
from curv_experiments.command_line import one_line_errors

STARTS = range(-4, 3)  # powers of two, from the sweep's best rate


class Case(NamedTuple):
    """Rates are multiples of the best one, and losses are the excess over the sweep's least."""

    power: int
    start: float
    advice: RateAdvice
    loss_before: float
    loss_after_one: float
    loss_after_two: float
    seed_noise: float  # the standard deviation of a run's final loss, near the best rate

    @property
    def advised(self) -> float:
        return self.start * (self.advice.factor or 1)

    @property
    def error(self) -> float:
        return max(self.advised, 1 / self.advised)


def recorded_advice(sweep: Sweep, power: int) -> RateAdvice:
    folder = sweep.folder / f"recorded-{sweep.rate(power):.4g}"
    if not (folder / "verdict.json").exists():
        shutil.rmtree(folder, ignore_errors=True)  # of a run that was interrupted
        hooks = RecorderHooks(RunSettings(str(folder), "benchmark"))
        try:
            train(sweep.task, sweep.rate(power), 0)
        finally:
            notes = hooks.end("", [])
            hooks.remove()
        Verdict.of(folder, "", notes).save(folder)
    return Verdict.of(folder, "", []).runs[0].rate


def cases(sweep: Sweep, advice_at: Callable[[int], RateAdvice]) -> list[Case]:
    (best, least), middle = sweep.best(), sweep.best_power()
    near = [losses for offset in (-1, 0, 1) if max(losses := sweep.losses(middle + offset)) < math.inf]
    seed_noise = math.sqrt(fmean(map(variance, near)))
    advice = {middle + offset: advice_at(middle + offset) for offset in STARTS}
    found = []
    for power, first in advice.items():
        wanted = power + math.log2(first.factor or 1)
        second = min(advice, key=lambda other: abs(other - wanted))
        rates = sweep.rate(power), sweep.rate(wanted), sweep.rate(second) * (advice[second].factor or 1)
        losses = (sweep.loss_at(rate) - least for rate in rates)
        found.append(Case(power - middle, rates[0] / best, first, *losses, seed_noise))
    return found


def row(name: str, found: list[Case]) -> str:
    cells = (f"{case.advised:.2f}{'' if case.advice.factor else '*'}" for case in found)
    return f"| {name} | {' | '.join(cells)} | {sum(map(is_within_noise, found))} of {len(found)} |"


def is_within_noise(case: Case) -> bool:
    return case.loss_after_two <= 2 * case.seed_noise


def summary(found: list[Case]) -> str:
    given = [case for case in found if case.advice.factor]
    far = [case for case in found if abs(case.power) >= 2]
    wrong_way = sum(case.power * math.log(case.advice.factor or 1) > 0 for case in far)
    covered = sum((case.advice.low or 0) <= 1 / case.start <= (case.advice.high or math.inf) for case in given)
    missed = [case for case in found if case.error > 2.5]
    return (
        f"{len(found)} runs, of which it declined {len(found) - len(given)} (*). "
        f"Off by {median(case.error for case in found):.2f}× in the median, "
        f"within 2.5× in {len(found) - len(missed)}, "
        f"and {max(case.error for case in found):.1f}× at worst. "
        f"Of the others, {sum(case.loss_after_one <= 2 * case.seed_noise for case in missed)} still end within two of "
        "the seeds' standard deviations of the least loss. "
        f"The range held the best rate in {covered} of {len(given)}. "
        f"Of {len(far)} runs from 4× off or more, {wrong_way} went the wrong way. "
        f"Following it twice ended that near in "
        f"{sum(map(is_within_noise, found))}; "
        f"before, {sum(case.loss_before <= 2 * case.seed_noise for case in found)} were."
    )


@one_line_errors()
def main(arguments: list[str] | None = None) -> None:
    flags = parser(__doc__, [name for name in TASKS if not name.startswith("dev-")]).parse_args(arguments)
    torch.set_num_threads(1)  # the models are too small for more
    data, found = Data(flags.images, flags.text), []
    starts = " | ".join(f"{2**power}×" if power >= 0 else f"1/{2**-power}" for power in STARTS)
    print(f"| Advised over best rate, from | {starts} | Twice |\n" + "| --- " * (len(STARTS) + 2) + "|")
    for name in flags.tasks:
        sweep = Sweep(TASKS[name](data), flags.out / name)
        found += (own := cases(sweep, partial(recorded_advice, sweep)))
        print(row(name, own), flush=True)
    print(summary(found))


if __name__ == "__main__":
    main()
