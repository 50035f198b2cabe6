"""Makes the runs that `curv.tune` advises at other batch sizes, and checks its critical size. It resumes from --out."""

import math
import time
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import nn
from torch.optim import Optimizer
from tune_data import Data
from tune_proof import SEED, parser, remembered, tuned
from tune_sweep import SEEDS, Sweep, train
from tune_tasks import TASKS, Task

import curv
from curv_experiments.command_line import one_line_errors, sole_writer

DEFAULT_TASKS = ["cnn-adam", "batchnorm-sgd", "post-norm-adamw", "gru-sgd", "residual-muon", "eras-rmsprop"]
FACTORS = 6, 36  # the sweep's other sizes, over the task's


def needed_steps(sweep: Sweep, size: int, steps: int, rate: float) -> tuple[float, float]:
    """The steps in which `size` reaches the sweep's least loss, and its best rate, from a guess of each.

    The best rate is found, with one seed, at lengths 2× apart until two of them lie on both sides of that loss."""
    target, losses = sweep.best()[1], {}
    while len(losses) < 5 and not (losses and min(losses.values()) <= target < max(losses.values())):
        other = Sweep(replace(sweep.task, size=size, horizon=steps, rate=rate), sweep.folder)
        power = other.best_power(1)
        rate, losses[steps] = other.rate(power), other.losses(power, 1)[0]
        steps = 2 * steps if losses[steps] > target else max(steps // 2, 1)
    lengths = sorted(list(losses)[-2:], reverse=True)
    return math.exp(np.interp(target, [losses[length] for length in lengths], np.log(lengths))), rate


def critical_size(steps: dict[int, float]) -> float:
    """B in steps = S_min (1 + B / size), by least squares on the logarithms."""
    sizes, counts = np.array(list(steps.items())).T
    return math.exp(minimize_scalar(lambda b: np.var(np.log(counts / (1 + np.exp(b) / sizes))), bounds=(-3, 12)).x)


def swept_critical(sweep: Sweep) -> float:
    steps, rate = {sweep.task.size: float(sweep.task.horizon)}, sweep.rate(sweep.best_power())
    for size in (factor * sweep.task.size for factor in FACTORS):
        steps[size], rate = needed_steps(sweep, size, round(min(steps.values()) / 3), 2 * rate)
    return critical_size(steps)


def real_runs(task: Task, rate: float) -> tuple[list[float], float]:
    """The final losses of several seeds, and a run's mean processor time."""
    started = time.process_time()
    losses = [float(train(task, rate, seed)["held_out"][-1]) for seed in range(SEEDS)]
    return losses, (time.process_time() - started) / SEEDS


def with_timescales_kept(run: Task, own: Task, rate_ratio: float) -> Task:
    """`run`, with β₂ and weight decay changed so that each averages over the same share of the run as in `own`."""
    shortening = own.horizon / run.horizon

    def optimizers(model: nn.Module, rate: float) -> list[Optimizer]:
        made = run.optimizers(model, rate)
        for group in (group for optimizer in made for group in optimizer.param_groups):
            group["weight_decay"] *= shortening / rate_ratio
            if "betas" in group:
                group["betas"] = group["betas"][0], group["betas"][1] ** shortening
        return made

    return replace(run, optimizers=optimizers)


def row(sweep: Sweep) -> str:
    task, saved = sweep.task, sweep.folder / "tuning.json"
    if not saved.exists():
        tuned(task, sweep.best()[0] / 3, SEED)[0].save(saved)
    result = curv.load_tuning(saved)
    costs = {cost.batch_size: cost for cost in result.sizes}
    cells, seconds = [], []
    for size in dict.fromkeys([task.size, result.batch_size]) if costs else ():
        run, rate = replace(task, size=size, horizon=round(costs[size].steps)), costs[size].learning_rate
        losses, each = remembered(sweep.folder / f"advised-{size}.json", partial(real_runs, run, rate))
        cells.append(f"{size}, {run.horizon:,}: {fmean(losses):.4f} ± {np.std(losses, ddof=1):.4f}")
        seconds.append(each)
    if len(cells) > 1:
        moved = with_timescales_kept(run, task, rate / costs[task.size].learning_rate)
        losses, _ = remembered(sweep.folder / f"moved-{run.size}.json", partial(real_runs, moved, rate))
        cells[1] += f" | {fmean(losses):.4f}"
    promised = costs[result.batch_size].seconds / costs[task.size].seconds if costs else math.nan
    change = f"{cells[1]} | {promised:.0%}, {seconds[1] / seconds[0]:.0%}" if len(cells) > 1 else "none | | "
    critical = swept_critical(sweep)
    own = cells[0] if cells else "no advice"
    return f"{sweep.best()[1]:.4f} | {own} | {change} | {critical:,.0f} | {result.critical.value / critical:.2f}"


@one_line_errors()
def main(arguments: list[str] | None = None) -> None:
    flags = parser(__doc__, DEFAULT_TASKS).parse_args(arguments)
    torch.set_num_threads(1)
    data = Data(flags.images, flags.text)
    columns = (
        "Task",
        "Sweep's loss",
        "Own size, steps: loss",
        "Advised",
        "With β₂ and decay moved",
        "Time: promised, taken",
        "Sweep's B",
        "`tune`'s over it",
    )
    print(f"| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")
    with sole_writer(flags.out / "sizes", "--out"):
        for name in flags.tasks:
            print(f"| {name} | {row(Sweep(TASKS[name](data), flags.out / name))} |", flush=True)


if __name__ == "__main__":
    main()
