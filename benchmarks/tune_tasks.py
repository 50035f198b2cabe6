"""The training tasks on which `curv.tune` is checked: real data, and models whose steps take milliseconds."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from curv import CurvError

Examples = tuple[Tensor, Tensor]

CONTEXT, WIDTH = 16, 32
HELD_OUT_ROWS = 1024
ALPHABET = " abcdefghijklmnopqrstuvwxyz.,;'-"


@dataclass(frozen=True)
class Task:
    name: str
    model: Callable[[], nn.Module]
    optimizers: Callable[[nn.Module, float], list[Optimizer]]  # at a rate for the first parameter group
    train: Examples
    held_out: Examples

    def batches(self, size: int, seed: int) -> Iterator[Examples]:
        """An endless stream, drawn with replacement."""
        inputs, targets = self.train
        generator = torch.Generator().manual_seed(seed)
        while True:
            chosen = torch.randint(len(inputs), (size,), generator=generator)
            yield inputs[chosen], targets[chosen]


def loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def image_task(folder: Path) -> Task:
    """A BatchNorm CNN with SGD and momentum, on Fashion-MNIST (Xiao et al. 2017) at half its resolution."""

    def read(name: str, header: int) -> Tensor:
        try:
            return torch.tensor(np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header))
        except (EOFError, ValueError, gzip.BadGzipFile, zlib.error) as error:
            raise CurvError(f"{folder / name} is not a gzipped IDX file, or is damaged: {error}") from error

    def examples(split: str) -> Examples:
        images = read(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28)
        return F.avg_pool2d(images / 128 - 0.5, 2), read(f"{split}-labels-idx1-ubyte.gz", 8).long()

    def cnn() -> nn.Module:
        first = nn.Conv2d(1, 8, 4, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU()
        second = nn.Conv2d(8, 32, 3, 2, bias=False), nn.BatchNorm2d(32), nn.ReLU()
        return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(288, 10))

    def sgd(model: nn.Module, rate: float) -> list[Optimizer]:
        return [torch.optim.SGD(model.parameters(), rate, momentum=0.9)]

    images, labels = examples("t10k")
    return Task("cnn-sgd", cnn, sgd, examples("train"), (images[:4096], labels[:4096]))


class Transformer(nn.Module):
    """One causal block, on characters."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(len(ALPHABET), WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))
        shapes = {"qkv": (1, 3), "mix": (1, 1), "up": (1, 3), "down": (3, 1)}
        self.hidden = nn.ModuleDict({name: nn.Linear(a * WIDTH, b * WIDTH, False) for name, (a, b) in shapes.items()})
        self.head = nn.Linear(WIDTH, len(ALPHABET))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions.weight
        q, k, v = self.hidden["qkv"](self.norms[0](x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.hidden["mix"](F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        x = x + self.hidden["down"](self.hidden["up"](self.norms[1](x)).relu())
        return self.head(self.norms[2](x))


def _adamw(model: nn.Module, rate: float) -> list[Optimizer]:
    return [torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.99), weight_decay=0.01, fused=True)]


def _muon(model: nn.Module, rate: float) -> list[Optimizer]:
    hidden = [value for name, value in model.named_parameters() if name.startswith("hidden")]
    others = [value for name, value in model.named_parameters() if not name.startswith("hidden")]
    return [
        torch.optim.Muon(hidden, rate, weight_decay=0.01, ns_steps=3),
        torch.optim.AdamW(others, rate / 2, betas=(0.9, 0.99), weight_decay=0.01, fused=True),
    ]


def read_text(folder: Path, fewest: int) -> str:
    """All the .txt files under `folder`, which must hold at least `fewest` characters."""
    if not (files := sorted(folder.rglob("*.txt"))):
        raise CurvError(f"{folder} holds no .txt file")
    text = " ".join(file.read_text(errors="ignore") for file in files)
    if len(text) < fewest:
        raise CurvError(f"{folder} holds {len(text):,} characters of text, and at least {fewest:,} are needed")
    return text


def text_task(folder: Path, optimizer: str) -> Task:
    """A transformer with "adamw" or "muon", on the text files in `folder`."""
    codes = np.zeros(256, np.int64)
    codes[list(ALPHABET.encode())] = range(len(ALPHABET))
    characters = read_text(folder, (HELD_OUT_ROWS + 1) * (CONTEXT + 1)).lower()
    text = torch.from_numpy(codes[np.frombuffer(characters.encode(), np.uint8)])
    rows = text.unfold(0, CONTEXT + 1, CONTEXT + 1)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    held_out, train = ((part[:, :-1], part[:, 1:]) for part in rows.tensor_split([HELD_OUT_ROWS]))
    return Task(f"lm-{optimizer}", Transformer, {"adamw": _adamw, "muon": _muon}[optimizer], train, held_out)
