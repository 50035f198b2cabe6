"""What each fast path saves: a benchmark's time without it, over its time with it.

python benchmarks/shortcuts.py [BENCHMARK ...] [--rounds N]

Each fast path is timed on the benchmark where it saves the most. One with a ratio under 1.11 saves less than a tenth,
and is not worth its code.
"""

import argparse
import copy
import math
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import analyze
import monitor
import per_example
import torch
import workloads
from paired import paired, seconds

import curv
from curv._analyze import analysis_plan, gradient_curvature, gram, summaries
from curv._capture import check_cache, example_norms, general_route, interaction_check, rule_check
from curv._curvature import block_sums
from curv._linalg import kronecker
from curv._rows import conv_patches, paired_gram, rows

patched = mock.patch.multiple


def returning(value: object) -> Callable[..., object]:
    return lambda *args: value


def full_product(matrix: torch.Tensor) -> torch.Tensor:
    return matrix @ matrix.mT


# The patches that switch each fast path off.
WITHOUT = {
    "cached self-check": [patched(check_cache.SelfCheckCache, get=returning(None))],
    "interaction check in pieces": [patched(interaction_check, _same_in_pieces=returning(False))],
    "sketched rule check": [patched(rule_check, _SKETCHED_ABOVE=math.inf)],
    "norms from the rule check": [patched(rule_check, _gradient_for_check=returning(None))],
    "general route in pairs": [patched(general_route.GeneralRoute, _pieces=None)],
    "norms without rows": [patched(example_norms.ExampleNorms, add_only_use=returning(False))],
    "convolution kernels": [patched(conv_patches.Patches, can_convolve=returning(False))],
    "squares of whole rows": [patched(rows, _MAX_WHOLE_ROW=0)],
    "symmetric products": [
        patched(rows, own_products=full_product),
        patched(kronecker, own_products=full_product),
        patched(block_sums, upper_bands=lambda columns: [full_product(columns)], mirrored=lambda bands: bands[0]),
    ],
    "forward mode": [patched(gradient_curvature.GradientCurvature, _by_forward_mode=returning([math.nan] * 3))],
    "splitting for speed": [patched(analysis_plan.AnalysisPlan, fastest_piece_size=returning(math.inf))],
    "float32 Gram matrix": [patched(gram, _WIDE=math.inf)],
    "shared inputs": [patched(paired_gram, shared_cost=returning(math.inf))],
}
# These fast paths lie within one function, which can be repeated without them instead of the whole call.
WITHIN = {
    "forward mode": (gradient_curvature.GradientCurvature, "compute"),
    "float32 Gram matrix": (summaries, "gram_of"),
    "shared inputs": (summaries, "gram_of"),
}


def without(shortcut: str, function: Callable[..., object], *args: object) -> None:
    with ExitStack() as patches:
        for patch in WITHOUT[shortcut]:
            patches.enter_context(patch)
        function(*args)


def show(benchmark: str, shortcut: str, ratio: object) -> None:
    print(f"{benchmark:20}{shortcut:30}{ratio}", flush=True)


def compare(benchmark: str, job: Callable[[], object], shortcuts: list[str], rounds: int) -> None:
    timings = paired({"with": job, **{name: partial(without, name, job) for name in shortcuts}}, rounds)
    for name in shortcuts:
        show(benchmark, name, timings[name])


def norms(rounds: int) -> None:
    call = partial(per_example.ours, curv.per_example_sq_norms)
    compare("norms, mlp", call(workloads.mlp()), ["cached self-check"], 3 * rounds)
    checks = ["interaction check in pieces", "sketched rule check", "norms from the rule check"]
    compare("first norms, mlp", per_example.first_call(workloads.mlp()), checks, 3 * rounds)
    compare("first norms, cnn", per_example.first_call(workloads.cnn()), checks[-1:], rounds)
    compare("norms, attention", call(workloads.attention()), ["general route in pairs"], 1)


def monitored(rounds: int) -> None:
    for workload, options, shortcut in [
        ("narrow", {}, "norms without rows"),
        ("denoiser", {}, "convolution kernels"),
        ("denoiser", {"optimizer": True}, "squares of whole rows"),
    ]:
        with ExitStack() as cleanup:
            compare(f"monitor, {workload}", monitor.apart(workload, options, cleanup), [shortcut], rounds)


def kronecker_factors(rounds: int) -> None:
    workload = workloads.mlp()
    vector = torch.randn(sum(parameter.numel() for parameter in workload[0].parameters()))
    compare("kron, mlp", lambda: curv.curvature(*workload, kind="kron") @ vector, ["symmetric products"], rounds)


def analyzed(benchmark: str, shortcuts: list[str]) -> None:
    """Times one `analyze` call, in which each function of `WITHIN` also runs without its fast paths."""
    model, batch = analyze.LARGE_MODELS[benchmark]()
    torch.autograd.grad(model(**batch).loss, [*model.parameters()])  # the warm-up
    local = [name for name in shortcuts if name in WITHIN]
    time_with, time_without = Counter[str](), Counter[str]()

    def job() -> None:
        curv.analyze(copy.copy(model), batch)  # a model that curv has not yet checked

    def repeated(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
        def wrapper(*args: Any) -> Any:
            results = []
            time_with.update(dict.fromkeys(names, seconds(lambda: results.append(function(*args)))))
            time_without.update({name: seconds(partial(without, name, function, *args)) for name in names})
            return results[0]

        return wrapper

    with ExitStack() as patches:
        for owner, attribute in {WITHIN[name] for name in local}:
            names = [name for name in local if WITHIN[name] == (owner, attribute)]
            patches.enter_context(mock.patch.object(owner, attribute, repeated(getattr(owner, attribute), names)))
        default = seconds(job) - time_without.total()
    for name in shortcuts:
        slower = (
            default - time_with[name] + time_without[name] if name in local else seconds(partial(without, name, job))
        )
        show(f"analyze, {benchmark}", name, f"{slower / default:.2f} ({slower:.0f} s)")


BENCHMARKS: dict[str, Callable[[int], None]] = {
    "norms": norms,
    "monitor": monitored,
    "kron": kronecker_factors,
    "resnet50": lambda rounds: analyzed("resnet50", ["forward mode", "splitting for speed"]),
    "distilgpt2": lambda rounds: analyzed("distilgpt2", ["float32 Gram matrix", "shared inputs"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmarks", nargs="*", help=", ".join(BENCHMARKS))
    parser.add_argument("--rounds", type=int, default=7, help="the two large models always run once")
    args = parser.parse_args()
    if unknown := set(args.benchmarks) - BENCHMARKS.keys():
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    print(f"Time without the fast path over time with it, on {torch.get_num_threads()} threads")
    for name in args.benchmarks or BENCHMARKS:
        torch.manual_seed(0)
        BENCHMARKS[name](args.rounds)


if __name__ == "__main__":
    main()
