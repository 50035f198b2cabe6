"""The real peak memory of each entry point under a limit, on Linux. `python peak_memory.py SHARE [CASE ...]` prints
a JSON line for each case, with that share of its examples."""

import json
import multiprocessing
import re
import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import curv


def images(share):
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(4)
    model, n = nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10)), int(512 * share)
    return model, (torch.randn(n, 3, 48, 48), torch.randint(10, (n,))), nn.CrossEntropyLoss()


def text(share):
    model = nn.Sequential(nn.Embedding(50_000, 16), nn.Linear(16, 50_000))
    tokens = torch.randint(50_000, (int(32 * share), 16))
    return model, (tokens, tokens.roll(1, 1)), lambda logits, y: F.cross_entropy(logits.flatten(0, 1), y.flatten())


def wide_kernel(share):
    n = int(256 * share)
    return nn.Conv2d(32, 10, 16), (torch.randn(n, 32, 16, 16), torch.randn(n, 10, 1, 1)), nn.MSELoss()


def long_text(share):
    model = nn.Sequential(nn.Embedding(30_000, 8), nn.AdaptiveAvgPool2d((1, 8)), nn.Flatten()).double()
    tokens = torch.randint(30_000, (int(128 * share), 256))
    return model, (tokens, tokens[:, 0] % 8), nn.CrossEntropyLoss()


def product(model, batch, loss, **options):
    operator = curv.curvature(model, batch, loss, **options)
    return operator @ torch.ones(operator.shape[0])


def rollout_snr(model, batch, loss, **options):
    return curv.rollout_snr(model, batch, "grpo", 4, probes=2, **options)


CALLS = {
    "grads": curv.per_example_grads,
    "sq_norms": curv.per_example_sq_norms,
    "gram": curv.per_example_gram,
    "variance": curv.gradient_variance,
    "ggn": product,
    "hessian": partial(product, kind="hessian"),
    "diag": partial(product, kind="diag", samples=1),
    "critical_batch": partial(curv.critical_batch, curvature_examples=16),
    "analyze": partial(curv.analyze, samples=1),
    "rollout_snr": rollout_snr,
}
PROBLEMS = {
    "images": (images, 2e8),
    "text": (text, 5e8),
    "wide_kernel": (wide_kernel, 5e7),
    "long_text": (long_text, 2.5e7),
}
CASES = [*(f"images.{call}" for call in CALLS), *(f"text.{call}" for call in CALLS if call != "rollout_snr")]


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(case, share):
    problem, call = case.split(".")
    make, limit = PROBLEMS[problem]
    small = nn.Sequential(nn.Conv1d(2, 2, 2), nn.Flatten()), (torch.randn(8, 2, 3), torch.arange(8) % 4)
    CALLS[call](*small, nn.CrossEntropyLoss())  # so that loading the libraries' code is not counted
    arguments, refused = make(share), False
    before = status("VmRSS")
    try:
        CALLS[call](*arguments, memory_limit=limit)
    except curv.CurvError as error:
        refused = str(error)
    print(json.dumps({"case": case, "limit": limit, "peak": status("VmHWM") - before, "refused": refused}), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for case in sys.argv[2:] or CASES:  # each in a process of its own, whose peak is that case's
        process = multiprocessing.get_context("fork").Process(target=measure, args=(case, float(sys.argv[1])))
        process.start()
        process.join()
