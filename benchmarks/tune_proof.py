"""Compares `curv.tune`'s rate with sweeps of whole runs, and with other ways to choose one. It resumes from --out."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor
from tune_data import Data
from tune_peers import grid, optuna_trials, range_test
from tune_sweep import VERSION, Sweep, start
from tune_tasks import TASKS, Task

import curv
from curv._files import check_version, replacing
from curv._tune.result import Tuning
from curv_experiments.command_line import Parser, one_line_errors, sole_writer

STARTS = {"low": 1 / 20, "high": 6}  # the user's rate over the best
SEED = 100  # the sweep's seeds count from 0
OPTUNA_RUNS = 1, 2, 3, 4, 5
Outcomes = dict[str, list[tuple[float, float]]]  # by method, (whole runs, loss over the least) of each case


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        value = compute()
        with replacing(path) as file:
            file.write(json.dumps({"version": VERSION, "value": value}).encode())
    saved = json.loads(path.read_bytes())
    check_version(saved.get("version"), VERSION, path)
    return saved["value"]


def tuned(task: Task, rate: float, seed: int, **options: Any) -> tuple[Tuning, float]:
    """`tune` on one epoch's batches, and its cost in whole runs. A pass without gradients counts a third."""
    costs: list[float] = []
    count = costs.append  # `tune` would empty a list that it found

    def loss(output: Tensor, targets: Tensor) -> Tensor:
        count(len(targets) * (1 if output.requires_grad else 1 / 3))
        return task.loss(output, targets)

    model, optimizers = start(task, rate, seed)
    batches = task.epoch(task.size, torch.Generator().manual_seed(seed))
    run = {"horizon": task.horizon, "schedule": task.schedule, "clip": task.clip}
    result = curv.tune(model, batches, loss, optimizer=optimizers, **run, **options)
    return result, sum(costs) / (task.size * task.horizon)


def advised_rate(sweep: Sweep, name: str) -> tuple[float, float]:
    """From one of `STARTS`: the rate, which is NaN if there was no advice, and the cost in whole runs."""

    def compute() -> tuple[float, float]:
        seed = SEED + list(STARTS).index(name)
        result, cost = tuned(sweep.task, STARTS[name] * sweep.best()[0], seed, sizes=[sweep.task.size])
        return result.learning_rate, cost

    return remembered(sweep.folder / f"tune-{name}.json", compute)


def choices(sweep: Sweep) -> Iterator[tuple[str, float, float]]:
    """Each method's rates, and the whole runs that it takes to end with a trained model."""
    for name, factor in STARTS.items():
        rate, cost = advised_rate(sweep, name)
        yield "no tuning", factor * sweep.best()[0], 1
        yield "curv.tune", factor * sweep.best()[0] if math.isnan(rate) else rate, 1 + cost
    yield "range test", *remembered(sweep.folder / "range-test.json", lambda: range_test(sweep, SEED))
    for phase in 0, 1:
        yield "grid of five", *grid(sweep, phase)
    for seed in range(10):
        trials = list(optuna_trials(sweep, seed))
        for runs in OPTUNA_RUNS:
            yield f"Optuna, {runs}", *[trials[0], *(trial for trial in trials if trial[1] <= runs + 0.5)][-1]


def plot(outcomes: Outcomes, path: Path) -> None:
    """The median and the 90th percentile of each method's excess loss, against its mean compute."""
    import matplotlib.pyplot as plt

    figure, row = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained", sharex=True)
    for axes, (title, share) in zip(row, {"In the median": 0.5, "In the worst case of ten": 0.9}.items(), strict=True):
        lines = defaultdict(list)
        for method, cases in outcomes.items():
            lines[method.split(",")[0]].append((fmean(runs for runs, _ in cases), excess(cases, share)))
        for method, points in lines.items():
            axes.plot(
                *zip(*points, strict=True),
                "*" if method == "curv.tune" else "o-",
                ms=14 if method == "curv.tune" else 6,
                label=method,
            )
        axes.set_yscale("symlog", linthresh=1)
        axes.set(title=title, xlabel="compute, in whole runs (the final one included)", ylim=(0, None))
        axes.yaxis.set_major_formatter("{x:g}%")
    row[0].set_ylabel("final held-out loss over the sweep's least")
    row[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def excess(cases: list[tuple[float, float]], share: float) -> float:
    """A quantile of the loss over the least, in percent."""
    return 100 * (sorted(ratio for _, ratio in cases)[math.ceil(share * len(cases)) - 1] - 1)


def summary(rows: list[tuple[float, float]], outcomes: Outcomes) -> str:
    """`rows` holds each case's rate over the best, and its cost."""
    misses = [max(ratio, 1 / ratio) if ratio > 0 else math.inf for ratio, _ in rows]
    costs = [cost for _, cost in rows]
    lines = [
        f"\nrate: {median(misses):.2f}× off in the median (aim 1.5), {max(misses):.2f}× at worst (aim 2.5)",
        f"cost: {median(costs):.2f} whole runs in the median, {max(costs):.2f} at most (aim 1.5)\n",
        "| Method | Whole runs | Excess loss, median | Worst of ten |\n| --- | --- | --- | --- |",
    ]
    for method, cases in outcomes.items():
        runs = fmean(runs for runs, _ in cases)
        lines.append(f"| {method} | {runs:.1f} | {excess(cases, 0.5):.1f}% | {excess(cases, 0.9):.1f}% |")
    return "\n".join(lines)


def parser(description: str | None, tasks: list[str]) -> Parser:
    found = Parser(description)
    found.add_argument("--images", type=Path, help="a folder with Fashion-MNIST's four IDX files")
    found.add_argument("--text", type=Path, help="a folder with the State of the Union addresses as .txt files")
    found.add_argument("--tasks", nargs="+", choices=TASKS, default=tasks, metavar="TASK", help=", ".join(TASKS))
    found.add_argument("--out", type=Path, default=Path("runs/tune"), help="where finished runs are kept")
    return found


@one_line_errors()
def main(arguments: list[str] | None = None) -> None:
    flags = parser(__doc__, [name for name in TASKS if not name.startswith("dev-")]).parse_args(arguments)
    torch.set_num_threads(1)  # the models are too small for more
    data, rows, outcomes = Data(flags.images, flags.text), [], defaultdict(list)
    print("| Task | Steps | Best rate | From 1/20: rate, cost | From 6×: rate, cost |\n" + "| --- " * 5 + "|")
    with sole_writer(flags.out / "proof", "--out"):
        for name in flags.tasks:
            sweep = Sweep(TASKS[name](data), flags.out / name)
            best, least = sweep.best()
            mine = [(rate / best, cost) for rate, cost in (advised_rate(sweep, each) for each in STARTS)]
            cells = " | ".join(f"{ratio:.2f}, {cost:.2f}" for ratio, cost in mine)
            print(f"| {name} | {sweep.task.horizon:,} | {best:.2g} | {cells} |", flush=True)
            rows += mine
            for method, rate, runs in choices(sweep):
                outcomes[method].append((runs, sweep.loss_at(rate) / least))
    print(summary(rows, outcomes))
    plot(outcomes, flags.out / "loss-against-compute.png")


if __name__ == "__main__":
    main()
