"""Whole training runs on real data, on which advice about the learning rate and the batch size is checked.

The tasks named "dev-" may be used to shape a method. The others are only for scoring it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import tune_models as models
from torch import Tensor, nn, optim
from torch.nn import functional as F
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset
from tune_data import Data, Examples, Splits
from tune_models import Recurrent, ResNet, Tagger, Transformer, VisionTransformer, bag_of_words, character_mlp, cnn, mlp

Schedule = Callable[[float], float]
Optimizers = Callable[[nn.Module, float], list[Optimizer]]  # at a rate for the first parameter group


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def contrastive(towers: Tensor, targets: Tensor) -> Tensor:
    """Each example's first embedding must pick its second from those of the batch."""
    first, second = F.normalize(towers, dim=-1).unbind(1)
    return F.cross_entropy(10 * first @ second.T, torch.arange(len(first)))


@dataclass
class _Epoch(IterableDataset):
    batches: Iterator[Examples]

    def __iter__(self) -> Iterator[Examples]:
        return self.batches


@dataclass(frozen=True)
class Task:
    """`rate` is where the sweep starts, and fixes its grid. `schedule` maps a fraction of the run to a multiplier."""

    model: Callable[[], nn.Module]
    splits: Splits
    optimizers: Optimizers
    rate: float
    size: int
    horizon: int
    schedule: Schedule
    clip: float | None = None
    loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy

    @property
    def train(self) -> Examples:
        return self.splits[0]

    @property
    def held_out(self) -> Examples:
        return self.splits[1]

    def epoch(self, size: int, generator: torch.Generator) -> Iterator[Examples]:
        inputs, targets = self.train
        for chosen in torch.randperm(len(inputs), generator=generator).unfold(0, size, size):
            yield inputs[chosen], targets[chosen]

    def batches(self, size: int, seed: int) -> Iterator[Examples]:
        """An endless stream of shuffled epochs. Each comes from a DataLoader, by which `curv run` counts them."""
        generator = torch.Generator().manual_seed(seed)
        while True:
            yield from DataLoader(_Epoch(self.epoch(size, generator)), batch_size=None, generator=torch.Generator())


def constant(fraction: float) -> float:
    return 1.0


def linear(fraction: float) -> float:
    return 1 - fraction


def cosine(fraction: float) -> float:
    return (1 + math.cos(math.pi * fraction)) / 2


def two_drops(fraction: float) -> float:
    return 1.0 if fraction < 0.5 else 0.1 if fraction < 0.75 else 0.01


def one_cycle(fraction: float) -> float:
    return float(np.interp(fraction, (0, 0.3, 1), (0.04, 1, 0)))


def late_decay(fraction: float) -> float:
    return min(1, 5 * (1 - fraction))


def warmed_up(schedule: Schedule, share: float = 0.05) -> Schedule:
    return lambda fraction: fraction / share if fraction < share else schedule((fraction - share) / (1 - share))


def _one(kind: type[Optimizer], **options: object) -> Optimizers:
    return lambda model, rate: [kind([p for p in model.parameters() if p.requires_grad], rate, **options)]


sgd = partial(_one, optim.SGD, fused=True)
adam = partial(_one, optim.Adam, fused=True)
adamw = partial(_one, optim.AdamW, fused=True)


def muon(model: nn.Module, rate: float) -> list[Optimizer]:
    """Muon for the hidden matrices, and AdamW at half its rate for the rest."""
    hidden = [value for name, value in model.named_parameters() if "hidden" in name]
    others = [value for name, value in model.named_parameters() if "hidden" not in name]
    return [
        optim.Muon(hidden, rate, weight_decay=0.01, ns_steps=3),
        optim.AdamW(others, rate / 2, betas=(0.9, 0.99), weight_decay=0.01, fused=True),
    ]


def _autoencoder(data: Data) -> Task:
    train, held_out = ((images, images.flatten(1)) for images, _ in data.clothes)
    return Task(
        partial(mlp, 196, 64, 24, 64, 196), (train, held_out), adam(), 0.002, 32, 2000, constant, None, F.mse_loss
    )


_momentum, _decaying = sgd(momentum=0.9), sgd(momentum=0.9, weight_decay=5e-4)
_nesterov = sgd(momentum=0.9, nesterov=True, weight_decay=5e-4)
_adamw = adamw(betas=(0.9, 0.99))
_small, _wide = partial(mlp, 196, 64, 10), partial(mlp, 196, 64, 64, 10, norm=nn.BatchNorm1d, dropout=0.1)

TASKS: dict[str, Callable[[Data], Task]] = {
    "dev-mlp-sgd": lambda data: Task(_small, data.clothes, _momentum, 0.01, 32, 3000, constant),
    "dev-cnn-sgd": lambda data: Task(cnn, data.clothes, _decaying, 0.05, 32, 1600, cosine),
    "dev-transformer-adamw": lambda data: Task(
        Transformer, data.characters, _adamw, 0.02, 16, 800, warmed_up(linear), 1
    ),
    "dev-layernorm-sgd": lambda data: Task(character_mlp, data.last_character, sgd(), 0.8, 64, 2000, linear),
    "dev-layernorm-adam": lambda data: Task(character_mlp, data.last_character, adam(), 0.005, 32, 1500, constant),
    "dev-autoencoder-adam": _autoencoder,
    "dev-digits-sgd": lambda data: Task(_small, data.digits, sgd(), 0.4, 32, 2000, linear),
    "dev-words-sgd": lambda data: Task(bag_of_words, data.eras, _momentum, 0.025, 32, 10_000, constant),
    "dev-resnet-sgd": lambda data: Task(ResNet, data.clothes, _nesterov, 0.05, 32, 600, two_drops),
    "dev-vit-adamw": lambda data: Task(
        VisionTransformer, data.clothes, adamw(weight_decay=0.05), 0.01, 32, 800, one_cycle
    ),
    "dev-lstm-rmsprop": lambda data: Task(Recurrent, data.characters, _one(optim.RMSprop), 0.008, 16, 700, constant, 1),
    "dev-transformer-muon": lambda data: Task(Transformer, data.characters, muon, 0.02, 16, 500, late_decay),
    "dev-batchnorm-adamw": lambda data: Task(_wide, data.clothes, adamw(), 0.008, 32, 3000, warmed_up(cosine, 0.02)),
    "dev-fine-tune": lambda data: Task(Tagger, data.punctuation, adamw(), 8e-4, 4, 500, warmed_up(linear, 0.1), 1),
    "cnn-adam": lambda data: Task(models.plain_cnn, data.clothes, adam(), 0.004, 32, 1000, constant),
    "batchnorm-sgd": lambda data: Task(models.deep_cnn, data.clothes, _decaying, 0.05, 32, 800, one_cycle),
    "post-norm-adamw": lambda data: Task(
        models.PostNormTransformer, data.characters, adamw(weight_decay=0.1), 0.008, 8, 1500, warmed_up(cosine), 1
    ),
    "gru-sgd": lambda data: Task(partial(Recurrent, nn.GRU), data.characters, sgd(), 2, 16, 600, two_drops, 0.5),
    "eras-rmsprop": lambda data: Task(models.era_mlp, data.eras, _one(optim.RMSprop), 0.004, 32, 3000, constant),
    "residual-muon": lambda data: Task(models.ResidualMlp, data.clothes, muon, 0.01, 64, 500, linear),
    "upscaling-sgd": lambda data: Task(
        models.upscaler, data.upscaling, _nesterov, 0.1, 16, 2000, cosine, None, F.smooth_l1_loss
    ),
    "layernorm-sgd": lambda data: Task(models.gap_filler, data.middle_character, _momentum, 0.01, 16, 10_000, constant),
    "two-towers-adamw": lambda data: Task(
        models.TwoTowers, data.clothes, adamw(), 0.004, 64, 1500, warmed_up(late_decay), None, contrastive
    ),
    "digits-adam": lambda data: Task(partial(mlp, 196, 96, 32, 10), data.digits, adam(), 0.004, 64, 500, constant),
    "fine-tune-e5": lambda data: Task(models.EraClassifier, data.passages, adamw(), 4e-4, 8, 500, warmed_up(linear), 1),
}
