"""Compares `curv.tune` with full sweeps on real images and text. A second run resumes from --out."""

import math
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import torch
from tune_sweep import Case, Sweep, image_cases, load_result, save_result, text_cases, train_step
from tune_tasks import image_task, loss, text_task

import curv
from curv_experiments.command_line import Parser, number, one_line_errors, sole_writer

STRETCH = 4  # a sweep's length over a branch's
TUNE_SEED = 100  # the sweep's seeds count from 0
TASKS = "cnn-sgd", "lm-adamw", "lm-muon"


@dataclass
class Guides:
    """What the quick methods say."""

    noise: float
    simple: float
    range_test: float


def range_test(case: Case, steps: int = 200) -> float:
    """A tenth of the rate at which the smoothed loss is lowest, while the rate climbs from 1e-5 to 10."""
    model, _ = case.checkpoint()
    optimizers, batches = case.task.optimizers(model, 1.0), case.task.batches(case.size, TUNE_SEED)
    shares = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    rates, losses = np.geomspace(1e-5, 10, steps), []
    for rate in rates:
        for group, share in shares:
            group["lr"] = share * float(rate)
        losses.append(train_step(model, optimizers, *next(batches)))
    smoothed = np.convolve(np.nan_to_num(losses, nan=1e9), np.ones(21) / 21, "valid")
    return float(rates[10 + smoothed.argmin()] / 10)


def guides(case: Case) -> Guides:
    model, optimizers = case.checkpoint()
    batches = islice(case.task.batches(256, TUNE_SEED), 16)
    # The one-step formulas know no Muon, and need BatchNorm in eval mode.
    sizes = curv.critical_batch(model.eval(), batches, loss, optimizer=optimizers[0] if len(optimizers) == 1 else None)
    return Guides(sizes.noise.value, sizes.simple.value, range_test(case))


def row(case: Case, out: Path, seeds: int) -> dict[str, float]:
    """Each figure as a multiple of the sweep's."""
    tuned, guided = out / f"{case.name}.tuning.json", out / f"{case.name}.guides.json"
    if not tuned.exists():
        model, optimizers = case.checkpoint()
        batches, steps = case.task.batches(case.size, TUNE_SEED), case.horizon // STRETCH
        curv.tune(model, batches, loss, optimizer=optimizers, steps=steps, horizon=case.horizon).save(tuned)
    if not guided.exists():
        save_result(guided, "guides", asdict(guides(case)))
    result, quick = curv.load_tuning(tuned), Guides(**load_result(guided, "guides"))
    sweep = Sweep(case, out, seeds)
    critical, fewest = sweep.critical, sweep.best(result.batch_size)[1]
    own_rate = next((cost.learning_rate for cost in result.sizes if cost.batch_size == case.size), math.nan)
    advised = math.inf if math.isnan(result.learning_rate) else sweep.steps(result.batch_size, result.learning_rate, 2)
    return {
        "sweep's B": critical,
        "tune": result.critical.value / critical,
        "low": result.critical.low / critical,
        "high": result.critical.high / critical,
        "noise": quick.noise / critical,
        "simple": quick.simple / critical,
        "advised size": result.batch_size,
        "steps at its rate": advised / fewest,
        "own size's rate": own_rate / sweep.best(case.size)[0],
        "range test": quick.range_test / sweep.best(case.size)[0],
        "examples": result.examples / sweep.examples,
    }


def summary(rows: list[dict[str, float]]) -> str:
    misses = [max(row["tune"], 1 / row["tune"]) if row["tune"] > 0 else math.inf for row in rows]
    return (
        f"critical size: {max(misses):.2f}× off at worst (aim 2), {median(misses):.2f}× in the median (aim 1.4), "
        f"{geometric_mean(misses):.2f}× in the mean\n"
        f"steps with the advised rate: {max(row['steps at its rate'] for row in rows):.2f}× at worst (aim 1.3)\n"
        f"examples: {max(row['examples'] for row in rows):.2f} of a sweep's at worst (aim 0.25)"
    )


@one_line_errors()
def main(arguments: list[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("--images", type=Path, help="a folder with Fashion-MNIST's four IDX files")
    parser.add_argument("--text", type=Path, help="a folder of .txt files, such as the State of the Union addresses")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS, help="of those whose data is given")
    parser.add_argument("--seeds", type=number(int, 1), default=2, help="for each size and rate")
    parser.add_argument("--out", type=Path, default=Path("runs/tune"), help="where finished runs are kept")
    flags = parser.parse_args(arguments)
    torch.set_num_threads(1)  # the models are too small for more
    cases = image_cases(image_task(flags.images)) if flags.images and "cnn-sgd" in flags.tasks else []
    for optimizer in ("adamw", "muon"):
        if flags.text and f"lm-{optimizer}" in flags.tasks:
            cases += text_cases(text_task(flags.text, optimizer))
    if not cases:
        parser.error("give --images for cnn-sgd, and --text for the other tasks")
    flags.out.mkdir(parents=True, exist_ok=True)
    rows = []
    with sole_writer(flags.out / "proof", "--out"):
        for case in cases:
            rows.append(row(case, flags.out, flags.seeds))
            if len(rows) == 1:
                print("| case | " + " | ".join(rows[0]) + " |\n" + "| --- " * (len(rows[0]) + 1) + "|")
            cells = (f"{value:,.0f}" if value >= 20 else f"{value:.2f}" for value in rows[-1].values())
            print(f"| {case.name} | " + " | ".join(cells) + " |", flush=True)
    print(summary(rows))


if __name__ == "__main__":
    main()
