"""Fashion-MNIST (Xiao et al. 2017), and a plain training loop, for the benchmarks of the dataset calls."""

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curv_experiments.digits import Split, load_digits

FOLDER = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


def load_fashion(folder: Path, examples: int, seed: int = 0) -> tuple[Split, Split]:
    """That many training images and the test set, standardised. The files have the format of MNIST's."""
    return load_digits(width=28, train_size=examples, folder=folder, seed=seed)


def epochs_of(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor, epochs: int) -> Iterator[int]:
    """Trains in shuffled batches of 64 with a linear decay of the rate, and yields after each epoch."""
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * -(-len(x) // 64))
    for epoch in range(epochs):
        for chosen in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(x[chosen]), y[chosen]).backward()
            optimizer.step()
            schedule.step()
        yield epoch
