"""The report page's size, and the time to write it and to draw it in Chromium, for a small, a deep and a long run."""

import json
import math
import random
import shutil
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from curv._page import write_page

LAYER_FIGURES = ("grad_share", "noise_share", "sharpness_share", "update_ratio", "weight_scale")
LAYER_ROWS = 400  # more than `curv run` writes in 100,000 steps


def write_log(folder: Path, layers: int, steps: int) -> None:
    draw = random.Random(0).uniform
    with open(folder / "log.jsonl", "w") as file:
        for step in range(steps):
            row = {"train/loss": draw(1, 1.1) + 4 * math.exp(-9 * step / steps), "train/learning_rate": 1e-3}
            if step % max(steps // LAYER_ROWS, 1) == 0:
                row |= {"train/grad_norm": draw(1, 2), "train/batch_size": 64, "total/noise_scale": draw(90, 110)}
                row |= {f"block.{i}/{name}": draw(0.5, 1.5) / layers for i in range(layers) for name in LAYER_FIGURES}
            print(json.dumps({"version": 1, "step": step, "wall_time": step} | row), file=file)


def seconds_to_draw(browser: Browser, page: Path) -> float:
    with browser.new_page() as tab:
        start = time.perf_counter()
        tab.goto(page.as_uri())
        tab.wait_for_selector("body[data-drawn]", timeout=0)
        return time.perf_counter() - start


def main() -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        for layers, steps in ((10, 1000), (1000, 100_000), (10, 1_000_000)):
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                write_log(folder, layers, steps)
                start, cpu_start = time.perf_counter(), time.process_time()
                page = write_page([folder], folder / "report.html")
                seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_start
                log, size = (path.stat().st_size / 1e6 for path in (folder / "log.jsonl", page))
                written = f"a {log:.0f} MB log gives {size:.1f} MB in {seconds:.1f} s ({cpu:.1f} s of CPU)"
                print(f"{layers:,} layers, {steps:,} steps: {written}, drawn in {seconds_to_draw(browser, page):.1f} s")


if __name__ == "__main__":
    main()
