"""What `curv run` adds to a run, timed from outside: `python benchmarks/overhead.py [CASE ...] [--rounds N]`.

Each case runs with and without curv at the same time, on two cores that they keep swapping. curv's reporter process
shares the core of its script, so its work counts too. Linux only.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

# glibc keeps freed memory once it has seen a large block go, which alone would make one run a tenth faster.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
# The layers, width and batch of an MLP, or None for a transformer; and the steps, for about 30 seconds.
CASES = {
    "20ms": ((4, 512, 256), 1500),
    "transformer": (None, 1200),
    "2ms": ((3, 192, 128), 15_000),
    "0.3ms": ((2, 16, 8), 100_000),
    "deep": ((3000, 8, 4), 100),
    "long": ((2, 16, 8), 300_000),
}


def train(case: str) -> None:
    """Prints when the loop began and ended, and by how many MB the peak memory grew after a tenth of it."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    shape, steps = CASES[case]
    if shape:
        layers, width, batch = shape
        model = nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.Tanh())))
        inputs = torch.randn(batch, width)
    else:
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, 0, batch_first=True), 6)
        inputs = torch.randn(4, 32, 64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    began = time.time()
    for step in range(steps):
        (model(inputs) - torch.randn_like(inputs)).square().mean().backward()  # nothing to learn: all steps cost alike
        optimizer.step()
        optimizer.zero_grad()
        if step == steps // 10:
            early = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(began, time.time(), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - early) / 1024)


def reporters(folder: str) -> list[int]:
    import psutil

    commands = ((each.pid, " ".join(each.info["cmdline"] or ())) for each in psutil.process_iter(["cmdline"]))
    return [pid for pid, command in commands if "curv._cli.reporter" in command and folder in command]


def side_by_side(case: str, options: list[str]) -> list[dict[str, float]]:
    """The figures of the plain run and of curv's. Virtual cores differ in speed, and that drifts."""
    script, cores, exits = [__file__, case, "--train"], sorted(os.sched_getaffinity(0))[:2], {}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "errors").open("w+") as errors:
        commands = script, ["-m", "curv", "run", "--logdir", f"{folder}/log", *options, *script]
        streams, start = {"stdout": subprocess.PIPE, "stderr": errors}, time.time()
        runs = [subprocess.Popen([sys.executable, *each], env=os.environ | ENVIRONMENT, **streams) for each in commands]
        helpers: list[int] = []
        while len(exits) < len(runs):
            cores.reverse()
            helpers = helpers or reporters(folder)
            for pids, core in zip(([runs[0].pid], [runs[1].pid, *helpers]), cores, strict=True):
                for pid in pids:
                    with suppress(ProcessLookupError):
                        os.sched_setaffinity(pid, {core})
            for _ in range(5):
                time.sleep(0.04)
                exits |= {run: time.time() for run in runs if run not in exits and run.poll() is not None}
        if any(run.returncode for run in runs) or f"{CASES[case][1]:,} steps" not in Path(folder, "errors").read_text():
            sys.exit(Path(folder, "errors").read_text())
    figures = [map(float, run.stdout.read().split()) for run in runs]
    return [
        {"step": (ended - began) / CASES[case][1], "run": ended - start, "exit": exits[run] - ended, "growth": growth}
        for run, (began, ended, growth) in zip(runs, figures, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--time-share", default="0")
    parser.add_argument("--train", action="store_true", help="only train, as the script that is timed")
    args = parser.parse_args()
    if args.train:
        return train(args.cases[0])
    print("| Case | Step | Run | Added until the last step | Range | Verdict and page | Memory's growth |")
    print("| --- " * 7 + "|")
    for case in args.cases:
        pairs = [side_by_side(case, ["--time-share", args.time_share]) for _ in range(args.rounds)]
        added = [watched["run"] / plain["run"] - 1 for plain, watched in pairs]
        step, run = (statistics.median(plain[key] for plain, _ in pairs) for key in ("step", "run"))
        end, growth = (
            statistics.median(with_[key] - plain[key] for plain, with_ in pairs) for key in ("exit", "growth")
        )
        print(
            f"| `{case}` | {1e3 * step:.3g} ms | {run:.0f} s | {statistics.median(added):.1%} "
            f"| {min(added):.1%} to {max(added):.1%} | {end:.1f} s | {growth:.1f} MB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
