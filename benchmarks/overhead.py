"""What `curv run` adds to a run of about a minute, timed from outside: `python benchmarks/overhead.py [mlp]`.

A short plain run sets the number of steps, and the time that they would take without curv.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time

import torch
from workloads import WORKLOADS


def train(workload: str, batch: int, steps: int, seconds: float) -> None:
    """Print the mean time of a step, leaving out the first ten."""
    model, (inputs, targets), loss = WORKLOADS[workload](batch)
    optimizer, times = torch.optim.AdamW(model.parameters(), lr=1e-5), [time.perf_counter()]
    while len(times) <= steps and times[-1] - times[0] < seconds:
        loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
    print(len(times) - 1, (times[-1] - times[10]) / (len(times) - 11))


def timed(*command: object) -> tuple[float, int, float, str]:
    start = time.perf_counter()
    result = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, check=True)
    steps, step_seconds = result.stdout.split()
    return time.perf_counter() - start, int(steps), float(step_seconds), result.stderr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="mlp", choices=WORKLOADS)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--steps", type=int, help="only train, as the script that is timed")
    args = parser.parse_args()
    if args.steps:
        return train(args.workload, args.batch, args.steps, args.seconds)
    script = __file__, args.workload, "--batch", args.batch
    short, taken, step, _ = timed(*script, "--steps", 10**9, "--seconds", args.seconds / 4)
    steps = round(args.seconds / step)
    plain = short + (steps - taken) * step
    with tempfile.TemporaryDirectory() as folder:
        whole, _, _, verdict = timed(
            "-m", "curv", "run", "--logdir", folder, *script, "--steps", steps, "--seconds", 1e9
        )
    print(f"{args.workload}, {steps} steps of {1e3 * step:.1f} ms: {whole:.1f} s, and {plain:.1f} s without curv")
    print(f"{whole / plain - 1:+.1%}; by its own account,", *re.findall(r"curv added .*?%\)", verdict))


if __name__ == "__main__":
    main()
