"""How long `curv check` takes, from outside: `python benchmarks/check_time.py [CASE ...] [--steps N] [--rounds N]`.

The limit is twice the time of those steps plus ten seconds. Their time is that of the loop alone, under `python`,
so the ten seconds also cover the start of the script.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CASES = "mlp", "cnn", "lm", "narrow", "batch_norm", "attention", "checkpointed", "recurrent", "denoiser", "two_terms"
ENVIRONMENT = {"OMP_NUM_THREADS": "1"}


def train(case: str, steps: int) -> None:
    """Prints the loop's seconds. `lm` predicts its next input and `two_terms` has a penalty, so every probe runs."""
    import torch
    from workloads import OTHER_WORKLOADS, WORKLOADS

    model, (inputs, targets), loss = (WORKLOADS | OTHER_WORKLOADS)["cnn" if case == "two_terms" else case]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    began = time.perf_counter()
    for _ in range(steps):
        rows = torch.randperm(len(inputs))
        outputs = model(inputs[rows])
        total = loss(outputs, inputs[rows].roll(-1, 1) if case == "lm" else targets[rows])
        (total + 1e-3 * outputs.square().mean() if case == "two_terms" else total).backward()
        optimizer.step()
        optimizer.zero_grad()
    print(time.perf_counter() - began)


def measure(case: str, steps: int) -> tuple[float, float, dict]:
    """The seconds of the plain steps and of the whole command, and the run's verdict."""
    options = {"env": os.environ | ENVIRONMENT, "capture_output": True, "text": True}
    plain = subprocess.run([sys.executable, __file__, case, "--train", "--steps", str(steps)], check=True, **options)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "curv", "check", "--logdir", folder, "--steps", str(steps)]
        began = time.perf_counter()
        checked = subprocess.run([*command, __file__, case, "--train", "--steps", str(2 * steps)], **options)
        seconds = time.perf_counter() - began
        if checked.returncode not in (0, 1):
            sys.exit(checked.stderr)
        (run,) = json.loads(Path(folder, "verdict.json").read_text())["runs"]
    return float(plain.stdout), seconds, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--train", action="store_true", help="only train, as the script that is timed")
    args = parser.parse_args()
    if args.train:
        return train(args.cases[0], args.steps)
    print(f"| Case | {args.steps} plain steps | `curv check` | Limit | Share of the limit | Sharpness | Noise scale |")
    print("| --- " * 7 + "|")
    for case in args.cases:
        rounds = [measure(case, args.steps) for _ in range(args.rounds)]
        plain, checked = (statistics.median(each[place] for each in rounds) for place in (0, 1))
        share = statistics.median(seconds / (2 * steps + 10) for steps, seconds, _ in rounds)
        measured = ("yes" if name in rounds[-1][2]["figures"] else "no" for name in ("sharpness", "noise_scale"))
        times = f"{plain:.1f} s | {checked:.1f} s | {2 * plain + 10:.1f} s"
        print(f"| `{case}` | {times} | {share:.0%} | {' | '.join(measured)} |", flush=True)


if __name__ == "__main__":
    main()
