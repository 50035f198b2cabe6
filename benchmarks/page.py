"""Time and size of the report page for 1,000 layers and 100,000 steps, beside those for a small run."""

import json
import math
import random
import tempfile
import time
from pathlib import Path

from curv._page import write_page

LAYER_FIGURES = ("grad_share", "noise_share", "sharpness_share", "update_ratio", "weight_scale")
LAYER_ROWS = 400  # about what `curv run` writes in 100,000 steps


def write_log(folder: Path, layers: int, steps: int) -> None:
    draw = random.Random(0).uniform
    with open(folder / "log.jsonl", "w") as file:
        for step in range(steps):
            row = {"train/loss": draw(1, 1.1) + 4 * math.exp(-9 * step / steps), "train/grad_norm": draw(1, 2)}
            row |= {"train/learning_rate": 1e-3, "train/batch_size": 64, "total/noise_scale": draw(90, 110)}
            if step % max(steps // LAYER_ROWS, 1) == 0:
                row |= {f"block.{i}/{name}": draw(0.5, 1.5) / layers for i in range(layers) for name in LAYER_FIGURES}
            print(json.dumps({"version": 1, "step": step, "wall_time": step} | row), file=file)


def main() -> None:
    for layers, steps in ((10, 1000), (1000, 100_000)):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_log(folder, layers, steps)
            start = time.perf_counter()
            page = write_page([folder], folder / "report.html")
            seconds = time.perf_counter() - start
            log, size = (path.stat().st_size / 1e6 for path in (folder / "log.jsonl", page))
            print(f"{layers:,} layers, {steps:,} steps: a {log:.0f} MB log gives {size:.1f} MB in {seconds:.1f} s")


if __name__ == "__main__":
    main()
