"""The models on which `influence` is compared with retraining. Each can be trained on a subset of its examples."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from fashion import epochs_of, load_fashion
from torch import Tensor, nn

Examples = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Task:
    train: Examples
    queries: Examples
    batch_size: int
    subsets: int  # to retrain on
    trained: Callable[[Tensor], nn.Module]  # from the indices of the examples to train on
    query_losses: Callable[[nn.Module], Tensor]


def logits_of(model: nn.Module, x: Tensor) -> Tensor:
    output = model(x)
    return getattr(output, "logits", output)


def loss(logits: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    return F.cross_entropy(getattr(logits, "logits", logits).flatten(0, -2), targets.flatten(), reduction=reduction)


def _image_task(folder: Path, make: Callable[[], nn.Module], examples: int, epochs: int, subsets: int) -> Task:
    (x, y), test = load_fashion(folder, examples)
    queries = test.images[:32], test.labels[:32]

    def trained(chosen: Tensor) -> nn.Module:
        model = make()
        optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9, weight_decay=1e-3)
        list(epochs_of(model, optimizer, x[chosen], y[chosen], epochs))
        return model

    return Task((x, y), queries, 250, subsets, trained, lambda model: loss(model(queries[0]), queries[1], "none"))


def mlp(images: Path, texts: Path) -> Task:
    def make() -> nn.Module:
        return nn.Sequential(
            nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
        )

    return _image_task(images, make, examples=5000, epochs=10, subsets=100)


def cnn(images: Path, texts: Path) -> Task:
    def make() -> nn.Module:
        convolutions = nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()
        return nn.Sequential(*convolutions, nn.Conv2d(32, 32, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))

    return _image_task(images, make, examples=2000, epochs=10, subsets=20)


def distilgpt2(images: Path, texts: Path) -> Task:
    """Fine-tunes the last block's attention on 48 passages of 24 tokens from the State of the Union addresses."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    pretrained = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    pretrained.config.use_cache = False
    pretrained.transformer.h[-1].attn.requires_grad_(True)
    text = " ".join(
        sorted(texts.glob("*.txt"))[0].read_text().split() + sorted(texts.glob("*.txt"))[1].read_text().split()
    )
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"][: 64 * 25]).view(64, 25)
    tokens = tokens[torch.randperm(64, generator=torch.Generator().manual_seed(0))]
    x, y, states = tokens[:, :-1], tokens[:, 1:], []
    with (
        pretrained.transformer.h[-1].register_forward_pre_hook(lambda _, args: states.append(args[0])),
        torch.no_grad(),
    ):
        pretrained.transformer(x)

    def head(model: nn.Module, chosen: Tensor | slice) -> Tensor:
        """The logits, from the stored inputs of the last block, since the others are frozen."""
        output = model.transformer.h[-1](states[0][chosen])
        return model.lm_head(model.transformer.ln_f(output if isinstance(output, Tensor) else output[0]))

    def trained(chosen: Tensor) -> nn.Module:
        frozen = {id(each): each for each in pretrained.parameters() if not each.requires_grad}
        model = copy.deepcopy(pretrained, frozen)
        optimizer = torch.optim.AdamW(model.transformer.h[-1].attn.parameters(), 3e-4)
        for _ in range(2):
            for batch in chosen[torch.randperm(len(chosen))].split(8):
                optimizer.zero_grad()
                loss(head(model, batch), y[batch]).backward()
                optimizer.step()
        return model

    def query_losses(model: nn.Module) -> Tensor:
        return loss(head(model, slice(48, None)), y[48:], "none").view(16, -1).mean(1)

    return Task((x[:48], y[:48]), (x[48:], y[48:]), 8, 16, trained, query_losses)


TASKS = {"mlp": mlp, "cnn": cnn, "distilgpt2": distilgpt2}
