"""`max_learning_rate(batch_size=)` over the rate at which training doubles the loss within 200 steps.

    python benchmarks/stable_rate.py --fashion /usr/share/datasets/fashion-mnist --text FOLDER_OF_TXT_FILES

Without those folders it runs the shipped digits only. The doubling rates are kept in `--output`, so a run resumes.
"""

import argparse
import copy
import json
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim

import curv
from curv_experiments.digits import load_digits

STEPS, CHECK_EVERY, JUDGED_TERMS = 200, 5, 1024
IMAGE_SIZES, TEXT_SIZES = (8, 32, 128, 512, 2048), (2, 8, 32, 128)

Examples = tuple[Tensor, Tensor]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def squared_error(outputs: Tensor, labels: Tensor) -> Tensor:
    return F.mse_loss(outputs, F.one_hot(labels, 10).to(outputs.dtype))


@dataclass(frozen=True)
class Task:
    model: Callable[[], nn.Module]
    optimizer: Callable[..., optim.Optimizer]
    data: Examples
    sizes: tuple[int, ...] = IMAGE_SIZES
    loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy
    trained_steps: int = 300

    def first(self, terms: int) -> Examples:
        inputs, targets = self.data
        count = terms // targets[0].numel()
        return inputs[:count], targets[:count]

    def train(self, model: nn.Module, optimizer: optim.Optimizer, size: int, seed: int) -> Iterator[None]:
        """One step for each item."""
        inputs, targets = self.data
        generator = torch.Generator().manual_seed(seed)
        while True:
            chosen = torch.randint(len(inputs), (size,), generator=generator)
            optimizer.zero_grad()
            self.loss(model(inputs[chosen]), targets[chosen]).backward()
            optimizer.step()
            yield


def sgd(parameters: Iterator[Tensor]) -> optim.Optimizer:
    return optim.SGD(parameters, 0.02, momentum=0.9)


def adam(parameters: Iterator[Tensor]) -> optim.Optimizer:
    return optim.AdamW(parameters, 2e-3, fused=True)


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 10))


def cnn(norm: Callable[[int], nn.Module] = nn.Identity) -> nn.Module:
    first = nn.Conv2d(1, 8, 4, 2), norm(8), nn.ReLU()
    second = nn.Conv2d(8, 24, 2), norm(24), nn.ReLU()
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(96, 10))


def tasks(fashion: Path | None, text: Path | None) -> dict[str, Task]:
    digits = load_digits()[0]
    found = {
        "digits, MLP, SGD": Task(mlp, sgd, digits),
        "digits, CNN, SGD": Task(cnn, sgd, digits),
        "digits, MLP early, SGD": Task(mlp, sgd, digits, trained_steps=60),
        "digits, CNN early, SGD": Task(cnn, sgd, digits, trained_steps=60),
        "digits, MLP late, SGD": Task(mlp, sgd, digits, trained_steps=1500),
        "digits, MLP, squared error, SGD": Task(mlp, sgd, digits, loss=squared_error),
        "digits, MLP, AdamW": Task(mlp, adam, digits),
    }
    if fashion:
        clothes = load_digits(train_size=60_000, folder=fashion)[0]
        found["Fashion-MNIST, MLP, SGD"] = Task(mlp, sgd, clothes)
        found["Fashion-MNIST, BatchNorm CNN, SGD"] = Task(lambda: cnn(nn.BatchNorm2d), sgd, clothes)
        found["Fashion-MNIST, MLP, AdamW"] = Task(mlp, adam, clothes)
    if text:
        from tune_data import Data
        from tune_models import Transformer

        characters = Data(None, text).characters[0]
        found["text, transformer, SGD"] = Task(Transformer, sgd, characters, TEXT_SIZES)
        found["text, transformer, AdamW"] = Task(Transformer, adam, characters, TEXT_SIZES)
    return found


def checkpoint(task: Task, size: int) -> tuple[nn.Module, optim.Optimizer]:
    """Adam's second moments belong to a batch size, so it trains at the one that is measured."""
    torch.manual_seed(0)
    model = task.model()
    optimizer = task.optimizer(model.parameters())
    list(islice(task.train(model, optimizer, size if task.optimizer is adam else 32, seed=100), task.trained_steps))
    if task.optimizer is sgd:  # a new rate would multiply the momentum that the old batch size's noise has left
        optimizer.state.clear()
    return model, optimizer


def doubles(task: Task, start: tuple[nn.Module, optim.Optimizer], size: int, rate: float, seed: int) -> bool:
    """Whether the loss on fixed training examples reaches twice what it was."""
    model, optimizer = copy.deepcopy(start)
    optimizer.param_groups[0]["lr"] = rate
    inputs, targets = task.first(JUDGED_TERMS)
    loss = torch.no_grad()(lambda: float(task.loss(model(inputs), targets)))
    limit = 2 * loss()
    checks = islice(task.train(model, optimizer, size, seed), CHECK_EVERY - 1, STEPS, CHECK_EVERY)
    return any(not loss() < limit for _ in checks)


def threshold(is_over: Callable[[float], bool], guess: float) -> float:
    """The rate at which `is_over` turns true, to within 10%."""
    factor = 0.5 if is_over(guess) else 2
    while is_over(guess * factor) == (factor < 1):
        guess *= factor
    low, high = sorted((guess, guess * factor))
    for _ in range(2):
        middle = (low * high) ** 0.5
        low, high = (low, middle) if is_over(middle) else (middle, high)
    return (low * high) ** 0.5


def measure(name: str, task: Task, size: int, seeds: int, output: Path) -> str:
    """One line of the table."""
    model, optimizer = start = checkpoint(task, size)
    hessian = curv.curvature(model, task.first(2048), task.loss, kind="hessian", optimizer=optimizer)
    ceiling, rate = hessian.max_learning_rate(), hessian.max_learning_rate(batch_size=size)
    known = json.loads(output.read_text()) if output.exists() else {}
    truths = known.setdefault(f"{name}, batch {size}", [])
    for seed in range(len(truths), seeds):
        guess = truths[-1] * 0.7 if truths else rate
        truths.append(threshold(lambda tried, seed=seed: doubles(task, start, size, tried, seed), guess))
        output.with_suffix(".part").write_text(json.dumps(known, indent=1))
        output.with_suffix(".part").replace(output)
    truth = statistics.median(truths[:seeds])
    return f"| {name} | {size} | {truth:.3g} | {ceiling / truth:.2f} | {rate / truth:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fashion", type=Path, help="the folder of Fashion-MNIST's four files")
    parser.add_argument("--text", type=Path, help="a folder of .txt files")
    parser.add_argument("--only", default="", help="run the tasks whose name contains this")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("runs/stable_rate.json"))
    options = parser.parse_args()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    print("| Task | Batch | The loss doubles at | Plain rate over that | With `batch_size` |\n" + "| --- " * 5 + "|")
    for name, task in tasks(options.fashion, options.text).items():
        for size in task.sizes if options.only in name else ():
            print(measure(name, task, size, options.seeds, options.output), flush=True)


if __name__ == "__main__":
    main()
