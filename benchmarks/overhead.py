"""What `curv run` adds to a run, timed from outside: `python benchmarks/overhead.py [mlp] [--batch N] [--steps N]`.

The script runs with and without curv at the same time, on one thread each, so that the machine's drift cancels.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from workloads import WORKLOADS


def train(workload: str, batch: int, steps: int) -> None:
    model, (inputs, targets), loss = WORKLOADS[workload](batch)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for _ in range(steps):
        loss(model(inputs), targets[torch.randperm(batch)]).backward()  # nothing to learn, so all steps cost alike
        optimizer.step()
        optimizer.zero_grad()


def timed(arguments: list[str]) -> tuple[float, str]:
    start, environment = time.perf_counter(), os.environ | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True, env=environment)
    return time.perf_counter() - start, result.stderr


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
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        (plain, _), (whole, verdict) = pool.map(timed, [script, ["-m", "curv", "run", "--logdir", folder, *script]])
    print(f"{args.workload}, {args.steps} steps: {whole:.1f} s, and {plain:.1f} s without curv")
    print(f"{whole / plain - 1:+.1%}; by its own account,", *re.findall(r"curv added .*?%\)", verdict))


if __name__ == "__main__":
    main()
