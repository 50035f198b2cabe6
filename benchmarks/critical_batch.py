"""Check curv.critical_batch against training: sweep batch size and learning rate on digits, and compare."""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import torch
from batch_measurements import MODELS, OPTIMIZERS, batches, one_step_gains, race
from batch_summary import figure, table
from torch import nn
from tqdm import tqdm
from workers import in_workers

import curv
from curv._files import check_version, replacing
from curv_experiments.command_line import Parser, number, one_line_errors, sole_writer
from curv_experiments.digits import Split, load_digits

VERSION = 1
# The flags on which each stage depends.
SWEEP_FLAGS = ("dataset_size", "batch_sizes", "targets", "max_steps")
CHECK_FLAGS = (*SWEEP_FLAGS, "reference_batch", "checkpoints", "draws")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add, count = parser.add_argument, number(int, 1)
    add("--out", type=Path, default="runs/critical_batch", help="folder for the results; a rerun resumes")
    add("--models", nargs="+", choices=MODELS, default=list(MODELS), help="networks")
    add("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS), help="optimizers")
    add("--seeds", type=count, default=4, help="repeats, each with its own initial weights and batches")
    add("--batch_sizes", nargs="+", type=count, default=[2**k for k in range(3, 11)], help="sizes to sweep")
    add("--targets", nargs="+", type=number(float, 0), default=[0.6, 0.35], help="training losses to reach")
    add("--max_steps", type=count, default=5000, help="steps after which a batch size gives up")
    add("--dataset_size", type=number(int, 64, 4000), default=4000, help="training digits")
    add("--reference_batch", type=count, default=64, help="batch size of the run that curv looks at")
    add("--checkpoints", type=count, default=3, help="predictions on the way to each target")
    add("--draws", type=count, default=16, help="batches over which a one-step gain is averaged")
    add("--workers", type=count, default=2, help="processes, each on one core")
    flags = parser.parse_args(argv)
    flags.batch_sizes, flags.targets = (
        sorted(set(flags.batch_sizes)),
        sorted(set(flags.targets), reverse=True),
    )
    if len(flags.batch_sizes) < 3 or flags.reference_batch not in flags.batch_sizes:
        parser.error(f"--batch_sizes needs three sizes or more, with --reference_batch ({flags.reference_batch})")
    return flags


def sweep(flags: argparse.Namespace, model: nn.Module, optimizer: str, data: Split, seed: int) -> dict[str, Any]:
    """For each batch size and target, the fewest steps and the learning rate that took them."""
    arrivals, start = [], time.perf_counter()
    for size in flags.batch_sizes:
        options = {"targets": flags.targets, "max_steps": flags.max_steps}
        arrivals.append(race(model, optimizer, data, batch_size=size, seed=seed, **options))
        if len(arrivals[-1]) < len(flags.targets):
            raise curv.CurvError(
                f"{optimizer} did not reach a loss of {flags.targets[-1]} in {flags.max_steps} steps of "
                f"{size} examples; raise --targets, --max_steps or the smallest of --batch_sizes"
            )
    return {"arrivals": arrivals, "seconds": time.perf_counter() - start}


def check(
    flags: argparse.Namespace, model: nn.Module, optimizer_name: str, data: Split, seed: int, arrivals: list
) -> dict[str, Any]:
    """Repeat the reference batch size's best run. Predict on the way, and try single steps at each target."""
    ends = [steps for steps, _ in arrivals]
    optimizer = OPTIMIZERS[optimizer_name](model.parameters(), lr=arrivals[-1][1])
    stops = {
        max(1, round(start + (end - start) * (k + 1) / flags.checkpoints))
        for start, end in pairwise([0, *ends])
        for k in range(flags.checkpoints)
    }
    loss, predictions, gains, seconds = nn.CrossEntropyLoss(), [], [], 0.0
    for step, batch in zip(range(1, ends[-1] + 1), batches(data, flags.reference_batch, seed), strict=False):
        optimizer.zero_grad()
        loss(model(batch.images), batch.labels).backward()
        optimizer.step()
        if step in stops:
            start = time.perf_counter()
            order = torch.randperm(len(data.labels))
            shuffled = (data.images[order], data.labels[order])
            sizes = curv.critical_batch(model, shuffled, loss, dataset_size=len(order), optimizer=optimizer)
            predictions.append({"step": step, "simple": sizes.simple.value, "noise": sizes.noise.value})
            seconds += time.perf_counter() - start
        for _ in range(ends.count(step)):
            gains.append(one_step_gains(model, optimizer, data, flags.batch_sizes, draws=flags.draws, seed=seed))
    return {"ends": ends, "predictions": predictions, "gains": gains, "seconds": seconds}


def trial(flags: argparse.Namespace, key: tuple[str, str, int]) -> dict[str, Any]:
    model_name, optimizer, seed = key

    def stage(name: str, depends_on: Sequence[str], run: Callable[..., dict[str, Any]]) -> dict[str, Any]:
        path = flags.out / f"{model_name}-{optimizer}-{seed}-{name}.json"
        settings = {flag: getattr(flags, flag) for flag in depends_on}
        if (result := load(path, settings)) is None:
            torch.manual_seed(seed)
            result = run(flags, MODELS[model_name](), optimizer, load_digits(train_size=flags.dataset_size)[0], seed)
            with replacing(path) as file:
                file.write(json.dumps({"format": VERSION, "settings": settings, **result}).encode())
        return result

    swept = stage("sweep", SWEEP_FLAGS, sweep)
    reference = swept["arrivals"][flags.batch_sizes.index(flags.reference_batch)]
    checked = stage(f"check{flags.reference_batch}", CHECK_FLAGS, partial(check, arrivals=reference))
    return {"model": model_name, "optimizer": optimizer, "sweep": swept, "check": checked}


def load(path: Path, settings: dict[str, Any]) -> dict[str, Any] | None:
    """A finished stage, if there is one. Another run's results are never overwritten."""
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        check_version(stored["format"], VERSION, path)
        changed = [flag for flag, value in settings.items() if stored["settings"][flag] != value]
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise curv.CurvError(f"{path} is damaged; remove it to compute it again") from error
    if changed:
        raise curv.CurvError(f"{path} comes from a run with another --{changed[0]}; choose another --out")
    return stored


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(argv)
    keys = list(dict.fromkeys(product(flags.models, flags.optimizers, range(flags.seeds))))
    with sole_writer(flags.out / "table.md", "--out"):
        finished = in_workers(partial(trial, flags), keys, flags.workers)
        trials = list(tqdm(finished, total=len(keys), unit="trial", disable=None))
    text = table(trials, flags.batch_sizes, flags.targets)
    (flags.out / "table.md").write_text(text, encoding="utf-8")
    figure(trials, flags.batch_sizes, flags.targets).savefig(flags.out / "critical-batch.png", dpi=110)
    print(f"{text}\nThe table and the figure are in {flags.out}")


if __name__ == "__main__":
    main()
