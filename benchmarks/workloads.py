"""The models that the benchmarks share. Each function gives `(model, (inputs, targets), loss)`."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Workload = tuple[nn.Module, tuple[Tensor, Tensor], Callable[[Tensor, Tensor], Tensor]]


def mlp(batch: int = 256) -> Workload:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
    return model, (torch.randn(batch, 784), torch.randint(10, (batch,))), nn.CrossEntropyLoss()


def cnn(batch: int = 128) -> Workload:
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for before, after in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 256), nn.ReLU(), nn.Linear(256, 10))
    return model, (torch.randn(batch, 3, 32, 32), torch.randint(10, (batch,))), nn.CrossEntropyLoss()


class _Block(nn.Module):
    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class _LanguageModel(nn.Module):
    def __init__(self, vocabulary: int = 2048, width: int = 256, length: int = 64) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(4)))
        self.final_norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, ids: Tensor) -> Tensor:
        # One row of positions for each example, which the peers need.
        positions = torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1)
        return self.head(self.final_norm(self.blocks(self.tokens(ids) + self.positions(positions))))


def _token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def lm(batch: int = 32) -> Workload:
    torch.manual_seed(0)
    return _LanguageModel(), (torch.randint(2048, (batch, 64)), torch.randint(2048, (batch, 64))), _token_loss


def narrow(batch: int = 128, width: int = 256) -> Workload:
    torch.manual_seed(0)
    layers = [layer for _ in range(20) for layer in (nn.Linear(width, width), nn.Tanh())]
    data = torch.randn(batch, width), torch.randint(10, (batch,))
    return nn.Sequential(*layers, nn.Linear(width, 10)), data, nn.CrossEntropyLoss()


def batch_norm(batch: int = 64) -> Workload:
    """The cnn, with BatchNorm after each convolution."""
    model, data, loss = cnn(batch)
    layers = ([m, nn.BatchNorm2d(m.out_channels)] if isinstance(m, nn.Conv2d) else [m] for m in model.children())
    return nn.Sequential(*(layer for group in layers for layer in group)), data, loss


def attention(batch: int = 32) -> Workload:
    """`nn.MultiheadAttention` has no rule."""
    torch.manual_seed(0)
    blocks = (nn.TransformerEncoderLayer(128, 4, 512, 0, batch_first=True) for _ in range(2))
    model = nn.Sequential(nn.Embedding(256, 128), *blocks, nn.Linear(128, 256))
    return model, (torch.randint(256, (batch, 64)), torch.randint(256, (batch, 64))), _token_loss


def checkpointed(batch: int = 32) -> Workload:
    """The same, with its blocks checkpointed."""
    model, data, loss = attention(batch)
    for block in list(model.children())[1:-1]:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return model, data, loss


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = nn.GRUCell(64, 128), nn.Linear(128, 10)

    def forward(self, sequences: Tensor) -> Tensor:
        state = None
        for x in sequences.unbind(1):
            state = self.cell(x, state)
        return self.head(state)


def recurrent(batch: int = 32) -> Workload:
    """Its cell has no rule, and leaves a long graph of tiny operations."""
    torch.manual_seed(0)
    return _Recurrent(), (torch.randn(batch, 40, 64), torch.randint(10, (batch,))), nn.CrossEntropyLoss()


def denoiser(batch: int = 32) -> Workload:
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.GroupNorm(8, 32), nn.SiLU(), nn.Conv2d(32, 32, 3, padding=1))]
    model = nn.Sequential(nn.Conv2d(1, 32, 3, padding=1), *layers, nn.Conv2d(32, 1, 3, padding=1))
    return model, (torch.randn(batch, 1, 28, 28), torch.randn(batch, 1, 28, 28)), nn.MSELoss()


WORKLOADS: dict[str, Callable[..., Workload]] = {"mlp": mlp, "cnn": cnn, "lm": lm}
OTHER_WORKLOADS = {
    function.__name__: function for function in (narrow, batch_norm, attention, checkpointed, recurrent, denoiser)
}
