"""The models of the tasks in tune_tasks.py. A step takes about a millisecond, except with the pretrained one."""

import copy
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tune_data import ALPHABET, CONTEXT, ERAS, PRETRAINED, WORDS

WIDTH = 32


def mlp(*widths: int, norm: type[nn.Module] | None = None, dropout: float = 0.0) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Flatten()]
    for before, after in pairwise(widths[:-1]):
        layers += filter(
            None, [nn.Linear(before, after), norm and norm(after), nn.ReLU(), dropout and nn.Dropout(dropout)]
        )
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


def _convolution(before: int, after: int, *shape: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, *shape, bias=False), nn.BatchNorm2d(after), nn.ReLU())


def cnn() -> nn.Module:
    return nn.Sequential(_convolution(1, 8, 4, 2, 1), _convolution(8, 32, 3, 2), mlp(288, 10))


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = _convolution(1, 16, 5, 3), mlp(256, 10)
        self.block = nn.Sequential(_convolution(16, 16, 3, 1, 1), _convolution(16, 16, 3, 1, 1)[:2])

    def forward(self, images: Tensor) -> Tensor:
        x = self.stem(images)
        return self.head((x + self.block(x)).relu())


def character_mlp() -> nn.Module:
    return nn.Sequential(nn.Embedding(len(ALPHABET), 12), mlp(96, 96, len(ALPHABET), norm=nn.LayerNorm))


def bag_of_words() -> nn.Module:
    return nn.Sequential(nn.EmbeddingBag(WORDS, 16), nn.LayerNorm(16), mlp(16, 32, ERAS))


class Block(nn.Module):
    """A transformer block with two heads."""

    def __init__(self, causal: bool) -> None:
        super().__init__()
        self.causal, self.norms = causal, nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        shapes = {"qkv": (1, 3), "mix": (1, 1), "up": (1, 3), "down": (3, 1)}
        self.hidden = nn.ModuleDict({name: nn.Linear(a * WIDTH, b * WIDTH, False) for name, (a, b) in shapes.items()})

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.hidden["qkv"](self.norms[0](x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        x = x + self.hidden["mix"](attended.transpose(1, 2).flatten(2))
        return x + self.hidden["down"](self.hidden["up"](self.norms[1](x)).relu())


class Transformer(nn.Module):
    """Predicts the next character."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(len(ALPHABET), WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(Block(causal=True), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, len(ALPHABET))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.positions.weight))


class VisionTransformer(nn.Module):
    """Takes two rows of an image as one token."""

    def __init__(self) -> None:
        super().__init__()
        self.patches, self.positions = nn.Linear(28, WIDTH), nn.Embedding(7, WIDTH)
        self.blocks, self.head = nn.Sequential(Block(causal=False), nn.LayerNorm(WIDTH)), nn.Linear(WIDTH, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.patches(images.reshape(-1, 7, 28)) + self.positions.weight).mean(1))


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.RNNBase] = nn.LSTM) -> None:
        super().__init__()
        self.tokens, self.cells = nn.Embedding(len(ALPHABET), 16), kind(16, 48, batch_first=True)
        self.head = nn.Linear(48, len(ALPHABET))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.cells(self.tokens(tokens))[0])


def plain_cnn() -> nn.Module:
    return nn.Sequential(nn.Conv2d(1, 12, 4, 2), nn.ReLU(), nn.MaxPool2d(2), mlp(108, 48, 10))


def deep_cnn() -> nn.Module:
    layers = _convolution(1, 8, 4, 2), _convolution(8, 16, 3), _convolution(16, 32, 3)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), mlp(32, 10))


def upscaler() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 4, 1), nn.PixelShuffle(2)
    )


def era_mlp() -> nn.Module:
    return nn.Sequential(nn.EmbeddingBag(WORDS, 24, mode="sum"), mlp(24, 48, ERAS))


def gap_filler() -> nn.Module:
    return nn.Sequential(nn.Embedding(len(ALPHABET), 8), mlp(48, 64, len(ALPHABET), norm=nn.LayerNorm))


class PostNormTransformer(nn.Module):
    """Predicts the next character with torch's own layer."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(len(ALPHABET), 48), nn.Embedding(CONTEXT, 48)
        self.layer = nn.TransformerEncoderLayer(48, 4, 96, dropout=0, activation="gelu", batch_first=True)
        self.head, self.mask = nn.Linear(48, len(ALPHABET)), nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layer(self.tokens(tokens) + self.positions.weight, self.mask, is_causal=True))


class ResidualMlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = mlp(196, 48), nn.Linear(48, 10)
        self.hidden = nn.ModuleList(nn.Linear(48, 48, bias=False) for _ in range(3))

    def forward(self, images: Tensor) -> Tensor:
        x = self.stem(images)
        for layer in self.hidden:
            x = x + layer(F.gelu(F.rms_norm(x, [48])))
        return self.head(F.rms_norm(x, [48]))


class TwoTowers(nn.Module):
    """Embeds the upper and the lower half of an image."""

    def __init__(self) -> None:
        super().__init__()
        self.towers = nn.ModuleList(mlp(98, 64, 24) for _ in range(2))

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([tower(half) for tower, half in zip(self.towers, images.chunk(2, -2), strict=True)], 1)


@cache
def _encoder(name: str = PRETRAINED) -> nn.Module:
    from transformers import BertModel

    return BertModel.from_pretrained(name, num_hidden_layers=1, add_pooling_layer=False)


class Tagger(nn.Module):
    """MiniLM's first layer with frozen embeddings, and a new head for each token."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.head = copy.deepcopy(_encoder()), nn.Linear(384, 3)
        self.encoder.embeddings.requires_grad_(False)
        self.train()

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(tokens).last_hidden_state)


class EraClassifier(nn.Module):
    """E5's first layer with frozen embeddings, and a new head on the mean of its tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.head = copy.deepcopy(_encoder("intfloat/e5-small-v2")), nn.Linear(384, ERAS)
        self.encoder.embeddings.requires_grad_(False)
        self.train()

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(tokens).last_hidden_state.mean(1))
