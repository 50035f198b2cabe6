"""The time of `curv.analyze` with its default options.

python benchmarks/analyze.py [mlp] [resnet50] [distilgpt2] [--rounds 3]

The large models have random weights and 16 examples, and are timed in plain forward and backward passes.
"""

import argparse
import copy
from functools import partial

import torch
import torch.nn.functional as F
from paired import paired
from torch import nn

import curv

ModelAndBatch = tuple[nn.Module, dict[str, torch.Tensor]]
PLAIN_PASSES = 4  # in one timing, since a single one varies by a third


def mlp(rounds: int) -> None:
    model = nn.Sequential(nn.Linear(64, 60), nn.ReLU(), nn.Linear(60, 60), nn.ReLU(), nn.Linear(60, 10))
    x, y = torch.randn(640, 64), torch.randint(10, (640,))
    calls = {str(n): lambda n=n: curv.analyze(model, (x[:n], y[:n]), F.cross_entropy) for n in (64, 640)}
    print("mlp, 640 examples over 64:", paired(calls, rounds)["640"])


def resnet50() -> ModelAndBatch:
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).eval()
    return model, {"pixel_values": torch.randn(16, 3, 224, 224), "labels": torch.arange(16)}


def distilgpt2() -> ModelAndBatch:
    from transformers import GPT2Config, GPT2LMHeadModel

    tokens = torch.randint(50257, (16, 64))
    return GPT2LMHeadModel(GPT2Config(n_layer=6)).eval(), {"input_ids": tokens, "labels": tokens}


LARGE_MODELS = {"resnet50": resnet50, "distilgpt2": distilgpt2}


def against_a_plain_pass(name: str, rounds: int) -> None:
    model, batch = LARGE_MODELS[name]()

    def plain(passes: int = PLAIN_PASSES) -> None:
        for _ in range(passes):
            torch.autograd.grad(model(**batch).loss, [*model.parameters()])

    def analyze() -> object:
        return curv.analyze(copy.copy(model), batch)  # a model that curv has not yet checked

    plain(1)  # the warm-up; one of `analyze` would take too long
    timing = paired({"plain": plain, "analyze": analyze}, rounds, warm_up=0)["analyze"]
    low, high = (PLAIN_PASSES * ratio for ratio in timing.quartiles)
    print(f"{name}: {PLAIN_PASSES * timing.ratio:.1f} plain passes ({low:.1f} to {high:.1f}; {timing.seconds:.0f} s)")


if __name__ == "__main__":
    tasks = {"mlp": mlp} | {name: partial(against_a_plain_pass, name) for name in LARGE_MODELS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=", ".join(tasks))
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    for task in flags.tasks or tasks:
        torch.manual_seed(0)
        tasks[task](flags.rounds)
