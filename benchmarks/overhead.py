"""What `curv run` adds to a run, timed from outside: `python benchmarks/overhead.py [mlp] [--batch N] [--steps N]`.

The script runs with and without curv at the same time, on two cores that they keep swapping. Linux only.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from workloads import WORKLOADS

# glibc keeps freed memory once it has seen a large block go, which alone would make the run under curv a tenth faster.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}


def train(workload: str, batch: int, steps: int) -> None:
    model, (inputs, targets), loss = WORKLOADS[workload](batch)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for _ in range(steps):
        loss(model(inputs), targets[torch.randperm(batch)]).backward()  # nothing to learn, so all steps cost alike
        optimizer.step()
        optimizer.zero_grad()


def side_by_side(commands: list[list[str]], errors: Path) -> list[float]:
    """The seconds of each. Virtual cores differ in speed, and that drifts."""
    cores, start, seconds = sorted(os.sched_getaffinity(0))[:2], time.perf_counter(), {}
    with errors.open("w") as file:
        runs = [
            subprocess.Popen([sys.executable, *each], stderr=file, env=os.environ | ENVIRONMENT) for each in commands
        ]
    while len(seconds) < len(runs):
        cores.reverse()
        for run, core in zip(runs, cores, strict=True):
            if run.poll() is None:
                os.sched_setaffinity(run.pid, {core})
            else:
                seconds.setdefault(run, time.perf_counter() - start)
        time.sleep(0.2)
    if any(run.returncode for run in runs):
        sys.exit(errors.read_text())
    return [seconds[run] for run in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="mlp", choices=WORKLOADS)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--train", action="store_true", help="only train, as the script that is timed")
    args = parser.parse_args()
    if args.train:
        return train(args.workload, args.batch, args.steps)
    script = [__file__, *sys.argv[1:], "--train"]
    with tempfile.TemporaryDirectory() as folder:
        errors = Path(folder, "errors")
        plain, whole = side_by_side([script, ["-m", "curv", "run", "--logdir", folder, *script]], errors)
        verdict = errors.read_text()
    print(f"{args.workload}, {args.steps} steps: {whole:.1f} s, and {plain:.1f} s without curv")
    print(f"{whole / plain - 1:+.1%}; by its own account,", *re.findall(r"curv added .*?%\)", verdict))


if __name__ == "__main__":
    main()
