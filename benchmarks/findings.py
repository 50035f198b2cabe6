"""How often `curv run` names a planted fault first, and how often it accuses a healthy run.

    python benchmarks/findings.py held-out --seeds 10 11

The rules were settled on the `development` tasks. With `--keep DIR` the logs stay, to be scored again.
"""

import argparse
import gc
import json
import math
import random
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from fault_tasks import SETS
from torch import nn

from curv._checks import run_checks
from curv._logs.history import read_history
from curv._record.hooks import RecorderHooks
from curv._record.settings import RunSettings

STEPS, LATE, WARM_UP = 120, 70, 40


@dataclass(frozen=True)
class Recipe:
    rate: float = 1.0  # times the task's
    warm_up: int = 0
    batch: int = 0
    full_batch: bool = False
    layer: str = ""
    change: str = ""
    factor: float = 1.0


def prepared(task, recipe, seed):
    torch.manual_seed(seed)
    model = task.model()
    layer = model.get_submodule(recipe.layer)
    with torch.no_grad():
        if recipe.change == "scale":
            layer.weight.mul_(recipe.factor)
        elif recipe.change == "kill":
            layer.bias.fill_(-20)
        elif recipe.change == "detach":
            layer.register_forward_hook(lambda layer, inputs, output: output.detach())
        elif recipe.change == "freeze":
            layer.requires_grad_(False)
        elif recipe.change in ("small", "he"):
            for weight in (value for value in model.parameters() if value.ndim > 1):
                weight.normal_(0, 0.02 if recipe.change == "small" else math.sqrt(2 / weight[0].numel()))
    return model, layer


def train(task, recipe, seed):
    """The mean of the last losses."""
    (model, layer), (inputs, targets) = prepared(task, recipe, seed), task.data()
    own = list(layer.parameters()) if recipe.change.endswith("rate") else []
    rest = [value for value in model.parameters() if all(value is not other for other in own)]
    optimizer = task.optimizer([{"params": rest}, {"params": own}], lr=task.rate)
    losses = []
    for step in range(STEPS):
        rate = task.rate * recipe.rate * min(1, (step + 1) / (recipe.warm_up or 1))
        optimizer.param_groups[0]["lr"] = rate
        faulty = own and (recipe.change == "rate" or step >= LATE)
        optimizer.param_groups[1]["lr"] = rate * (recipe.factor if faulty else 1)
        size = recipe.batch or task.batch
        chosen = torch.arange(2 * size) if recipe.full_batch else torch.randint(len(inputs), (size,))
        loss = task.loss(model(inputs[chosen]), targets[chosen])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return np.nan_to_num(np.mean(losses[-20:]), nan=math.inf)


@cache
def hottest(task, full_batch):
    """The largest rate, doubling from the task's, that with a warm-up still trains about as well as the task's."""
    recipe = Recipe(warm_up=WARM_UP, full_batch=full_batch)
    usual = train(task, recipe, 0)
    while recipe.rate < 64 and train(task, replace(recipe, rate=2 * recipe.rate), 0) < 1.1 * usual:
        recipe = replace(recipe, rate=2 * recipe.rate)
    return recipe


def lacking_warm_up(task, seed):
    """A run from He's sharper start that ends 30% higher without its warm-up, at a rate that trains with one."""
    usual = train(task, Recipe(change="he"), seed)
    for rate in (2, 4, 8, 16, 32, 64):
        cold = Recipe(rate=rate, change="he")
        if (warm := train(task, replace(cold, warm_up=WARM_UP), seed)) > 2 * usual:
            break
        if train(task, cold, seed) > 1.3 * warm:
            return cold
    return None


def recipes(task, seed):
    """The faulty runs and the healthy ones, by name. Layers and factors are drawn."""
    draw, model = random.Random(f"{seed} {task.rate}").choice, task.model()
    matrices = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    before_relu = [
        f"{name}.{index}".lstrip(".")
        for name, parent in model.named_modules()
        if isinstance(parent, nn.Sequential)
        for index, following in enumerate(list(parent)[1:])
        if isinstance(following, nn.ReLU)
    ]
    faults = {
        "one layer's rate, ×100 or ×1,000": Recipe(layer=draw(matrices), change="rate", factor=draw([100, 1000])),
        "the same, from step 70": Recipe(layer=draw(matrices), change="late rate", factor=draw([100, 1000])),
        "one layer's initial scale, ×30 or ×100": Recipe(layer=draw(matrices), change="scale", factor=draw([30, 100])),
        "a layer's units all dead": Recipe(layer=draw(before_relu), change="kill"),
        "a layer detached": Recipe(layer=draw(matrices[:-1]), change="detach"),
    }
    healthy = {
        "as tuned": Recipe(),
        "the highest rate that trains, warmed up": hottest(task, False),
        "the same on one fixed batch": hottest(task, True),
        "a quarter of the batch and the rate": Recipe(rate=0.25, batch=task.batch // 4),
        "the head's rate ×3, the rest ×0.3": Recipe(rate=0.3, layer=matrices[-1], change="rate", factor=10),
        "a head that starts at zero": Recipe(layer=matrices[-1], change="scale", factor=0),
        "weights from N(0, 0.02²)": Recipe(change="small"),
        "a frozen layer": Recipe(layer=draw(matrices), change="freeze"),
    }
    if cold := lacking_warm_up(task, seed):
        faults["a warm-up is missing"] = cold
        healthy["with the warm-up that a fault lacks"] = replace(cold, warm_up=WARM_UP)
    return faults, healthy


def record(name, task, seed, folder):
    """Train each recipe under `curv run`'s recorder, and leave its truth beside its log."""
    faults, healthy = recipes(task, seed)
    gc.freeze()  # so that the search for the model passes over the libraries' objects
    for index, (kind, recipe) in enumerate((faults | healthy).items()):
        logdir = folder / f"{name}-{seed}-{index:02}"
        hooks = RecorderHooks(RunSettings(str(logdir), "benchmark"))
        loss = train(task, recipe, seed)
        hooks.end("", [])
        hooks.remove()
        truth = {"kind": kind, "faulty": kind in faults, "layer": recipe.layer, "loss": loss}
        (logdir / "truth.json").write_text(json.dumps(truth))


def is_right(truth, found):
    if not truth["faulty"]:
        return not found
    return bool(found) and (found[0].layer == truth["layer"] if truth["layer"] else "warm-up" in found[0].advice)


def score(folder):
    outcomes = defaultdict(list)
    for file in sorted(folder.glob("*/truth.json")):
        truth, history = json.loads(file.read_text()), read_history(file.parent)
        found = run_checks(history).findings
        if not truth["faulty"] and truth["loss"] > 0.9 * history["train/loss"].values[0]:
            print(f"left out, since it did not train: {file.parent.name}: {truth['kind']}")
            continue
        outcomes[truth["faulty"], truth["kind"]].append(right := is_right(truth, found))
        if not right:
            print(f"wrong: {file.parent.name}: {truth}\n    {' '.join(found[0][:2]) if found else 'no finding'}")
    for faulty, heading in ((True, "Fault | Named first"), (False, "Healthy run | No finding")):
        rows = {kind: rights for (side, kind), rights in outcomes.items() if side == faulty}
        print(f"\n| {heading} |\n| --- | --- |")
        rows["all"] = [right for rights in rows.values() for right in rights]
        for kind, rights in rows.items():
            print(f"| {kind} | {sum(rights)} of {len(rights)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", choices=SETS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        for seed in options.seeds:
            for name, task in SETS[options.tasks].items():
                if not list(folder.glob(f"{name}-{seed}-*")):
                    record(name, task, seed, folder)
        score(folder)


if __name__ == "__main__":
    main()
