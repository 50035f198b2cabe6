"""Logs and results written by hand, so that the tests of the page know every number."""

import json

import curv
from curv._tune.records import Branch, Cost
from curv._tune.result import Tuning


def write_log(folder, rows):
    """`rows` is pairs of a step and its values by tag. Returns the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps({"version": 1, "step": step, "wall_time": step} | values) + "\n" for step, values in rows)
    (folder / "log.jsonl").write_text("".join(lines))
    return folder


def training_rows(steps, layers=("a", "b", "c")):
    """The loss is 1000 - step. Every tenth step is measured; the layers' gradient shares rise, their ratios fall."""
    whole = len(layers) * (len(layers) + 1) / 2
    for step in range(steps):
        yield step, {"train/loss": 1000 - step, "train/learning_rate": 0.125, "train/batch_size": 32}
        if step % 10 == 0:
            noise = {"total/noise_scale": 50, "total/noise_scale_low": 40, "total/noise_scale_high": 70}
            shares = {f"{layer}/grad_share": i / whole for i, layer in enumerate(layers, 1)}
            ratios = {f"{layer}/update_ratio": 0.5 / i for i, layer in enumerate(layers, 1)}
            yield step, {"hessian/max_learning_rate": 0.75} | noise | shares | ratios


def sample_tuning():
    return Tuning(
        batch_size=64,
        learning_rate=0.2,
        critical=curv.Estimate(64.0, 32.0, 128.0, resolved=True),
        sizes=(Cost(16, 0.1, 1000.0, 10.0, 10.0, 1), Cost(64, 0.2, 400.0, 8.0, 4.0, 1)),
        own_batch_size=16,
        own_learning_rate=0.05,
        steps=10,
        horizon=1000,
        level=1.0,
        branches=(
            Branch(16, 0.1, (0, 5, 10), (2.0, 1.5, 1.0), False),
            Branch(64, 0.2, (0, 2, 4), (2.0, 1.5, 1.0), False),
            Branch(64, 0.8, (0, 2), (2.0, float("nan")), True),
        ),
        examples=544,
        seconds=1.0,
        notes=("A <i>doubt</i>.",),
    )
