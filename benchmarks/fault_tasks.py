"""Small real training tasks for findings.py: MNIST digits, and the English of Python's own help topics."""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from curv_experiments.digits import load_digits

LETTERS, LENGTH = 96, 16


@cache
def digits():
    return load_digits()[0]


@cache
def text():
    letters = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore"))) - 32
    windows = letters[: len(letters) // (LENGTH + 1) * (LENGTH + 1)].clamp(0, LETTERS - 1).view(-1, LENGTH + 1)
    return windows[:, :-1], windows[:, 1:]


def stack(*widths):
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(256, 32), nn.ReLU(), nn.Linear(32, 10)),
    )


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def resnet():
    def block():
        return Residual(nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1))

    return nn.Sequential(nn.Conv2d(1, 8, 3, 2, 1), block(), block(), nn.Flatten(), nn.Linear(128, 10))


class Block(nn.Module):
    def __init__(self, width, norm_first):
        super().__init__()
        self.norm_first, self.norm1 = norm_first, nn.LayerNorm(width)
        self.qkv, self.out, self.norm2 = nn.Linear(width, 3 * width), nn.Linear(width, width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))

    def attend(self, x):
        heads = self.qkv(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))

    def forward(self, x):
        for norm, part in ((self.norm1, self.attend), (self.norm2, self.mlp)):
            x = x + part(norm(x)) if self.norm_first else norm(x + part(x))
        return x


class Transformer(nn.Module):
    def __init__(self, width, norm_first):
        super().__init__()
        self.letters, self.places = nn.Embedding(LETTERS, width), nn.Embedding(LENGTH, width)
        self.blocks = nn.Sequential(Block(width, norm_first), Block(width, norm_first))
        self.head = nn.Linear(width, LETTERS)

    def forward(self, ids):
        return self.head(self.blocks(self.letters(ids) + self.places(torch.arange(LENGTH)))).mT


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters, self.rnn = nn.Embedding(LETTERS, 16), nn.LSTM(16, 32, batch_first=True)
        self.head = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, LETTERS))

    def forward(self, ids):
        return self.head(self.rnn(self.letters(ids))[0]).mT


class Task(NamedTuple):
    model: Callable
    data: Callable
    optimizer: Callable
    rate: float
    batch: int
    loss: Callable = F.cross_entropy


def pixels():
    return digits().images, digits().images.flatten(1)


momentum = partial(torch.optim.SGD, momentum=0.9)
SETS = {
    "development": {
        "mlp, SGD": Task(partial(stack, 64, 48, 48, 48, 10), digits, momentum, 0.03, 32),
        "cnn with BatchNorm, Adam": Task(cnn, digits, torch.optim.Adam, 2e-3, 32),
        "pre-norm transformer, AdamW": Task(partial(Transformer, 32, True), text, torch.optim.AdamW, 3e-3, 8),
    },
    "held-out": {
        "autoencoder, RMSprop": Task(
            partial(stack, 64, 96, 24, 96, 64), pixels, torch.optim.RMSprop, 1e-3, 32, F.mse_loss
        ),
        "resnet, SGD": Task(resnet, digits, momentum, 0.02, 32),
        "post-norm transformer, Adam": Task(partial(Transformer, 48, False), text, torch.optim.Adam, 2e-3, 8),
        "lstm, AdamW": Task(Recurrent, text, torch.optim.AdamW, 5e-3, 8),
    },
}
