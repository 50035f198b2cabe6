"""Which of `example_scores` finds flipped labels, and which finds garbage images?

python benchmarks/example_scores.py

An MLP trains on Fashion-MNIST with 3% of the labels flipped and a few images replaced by noise. Each score is
taken after the first and the last epoch, and summed over all. The table has a figure for each seed.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import torch
from fashion import FOLDER, epochs_of, load_fashion
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import curv

GARBAGE = 12


def trial(
    folder: Path, examples: int, epochs: int, rate: float, seed: int
) -> dict[tuple[str, str], tuple[float, float]]:
    """For each score: the share of flips among as many top examples, and the garbage's median rank."""
    torch.manual_seed(seed)
    (x, y), _ = load_fashion(folder, examples, seed)
    garbage, flipped = torch.randperm(examples)[: GARBAGE + examples * 3 // 100].tensor_split([GARBAGE])
    y[flipped] = (y[flipped] + torch.randint(1, 10, flipped.shape)) % 10
    x[garbage] = torch.empty_like(x[garbage]).uniform_(float(x.min()), float(x.max()))
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    loader, checkpoints, seconds = DataLoader(TensorDataset(x, y), 500), [], 0.0
    for _ in epochs_of(model, torch.optim.Adam(model.parameters(), rate), x, y, epochs):
        start = time.process_time()
        checkpoints.append(curv.example_scores(model, loader, nn.CrossEntropyLoss()))
        seconds += time.process_time() - start
    print(f"seed {seed}: {seconds / epochs:.1f} CPU seconds a call", flush=True)

    def outcome(values: torch.Tensor) -> tuple[float, float]:
        ranks = values.argsort(descending=True).argsort() + 1
        return float((ranks[flipped] <= len(flipped)).float().mean()), float(ranks[garbage].median())

    stages = {"first epoch": checkpoints[0], "last epoch": checkpoints[-1], "summed": sum(checkpoints)}
    return {(name, when): outcome(values) for when, scores in stages.items() for name, values in scores.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, default=FOLDER)
    parser.add_argument("--examples", type=int, default=6000)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--rate", type=float, default=1e-3)
    parser.add_argument("--seeds", type=int, default=2)
    flags = parser.parse_args()
    results = defaultdict(list)
    for seed in range(flags.seeds):
        for key, shares in trial(flags.images, flags.examples, flags.epochs, flags.rate, seed).items():
            results[key].append(shares)
    print("| Score | When | Flips found | Garbage's median rank |\n| --- | --- | --- | --- |")
    for (name, when), shares in results.items():
        flips, ranks = (", ".join(format(each[k], form) for each in shares) for k, form in enumerate((".0%", ",.0f")))
        print(f"| `{name}` | {when} | {flips} | {ranks} |")


if __name__ == "__main__":
    main()
