"""The classifiers that the SNR sweep treats as policies, all in eval mode."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curv import CurvError
from curv_experiments.digits import load_digits
from curv_experiments.images import ImageBatch
from curv_experiments.resnet import ResNet50
from curv_experiments.saved_tensors import Unread, load_tensors

STATE_KEYS = "model_state", "state_dict", "model_state_dict", "model", "net"


def digits_policy(size: int, *, seed: int) -> tuple[nn.Module, ImageBatch]:
    """An MLP after one pass over 3,000 shipped digits, and `size` of the 2,000 that it has not seen."""
    train, held_out = load_digits(width=28, seed=seed)
    images, labels = (torch.cat(parts) for parts in zip(train, held_out, strict=True))
    trained = 3000
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    for x, y in zip(images[:trained].split(50), labels[:trained].split(50), strict=True):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    unseen = trained + torch.randperm(len(labels) - trained)[:size]
    return model.eval(), (images[unseen], labels[unseen])


def checkpoint_policy(path: Path) -> tuple[nn.Module, int]:
    """ResNet-50 and its number of classes, from a state dict that is bare or under one of `STATE_KEYS`."""
    state = _resnet_weights(_state_dict(path), path)
    classes = len(state["fc.weight"])
    model = ResNet50(classes)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise CurvError(f"{path} does not fit ResNet-50: {str(error).splitlines()[1].strip()[:200]}") from error
    return model.eval(), classes


def _state_dict(path: Path) -> dict[str, Any]:
    saved = load_tensors(path)
    while isinstance(saved, Mapping) and (keys := [key for key in STATE_KEYS if key in saved]):
        # "model" may also be the architecture's name, beside the weights under another key.
        saved = next((saved[key] for key in keys if isinstance(saved[key], Mapping)), saved[keys[0]])
    if not isinstance(saved, Mapping):
        found = "a pickled object, which is not loaded" if isinstance(saved, Unread) else f"a {type(saved).__name__}"
        raise CurvError(f"{path} holds {found}; save the weights as torch.save(model.state_dict(), path) does")
    return {str(key).replace("_orig_mod.", ""): value for key, value in saved.items()}


def _resnet_weights(state: dict[str, Any], path: Path) -> dict[str, Tensor]:
    """The network's own entries, without the prefix that DDP or a LightningModule gives them."""
    prefixes = [key.removesuffix("fc.weight") for key in state if f".{key}".endswith(".fc.weight")]
    prefixes = [prefix for prefix in prefixes if f"{prefix}conv1.weight" in state] or prefixes
    if not prefixes:
        raise CurvError(
            f"{path} is not a state dict of ResNet-50, bare or under one of {', '.join(STATE_KEYS)}: "
            f"it has no fc.weight, and its first keys are {', '.join(list(state)[:4])}"
        )
    prefix, *others = prefixes
    if others:
        print(f"warning: {path} holds several networks; using {prefix}*, not {others[0]}*", file=sys.stderr)
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def hub_policy(name: str) -> tuple[nn.Module, int]:
    """A Hugging Face image classifier and its number of classes, by name or from a folder."""
    try:
        from transformers import AutoModelForImageClassification

        model, loading = AutoModelForImageClassification.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except (ImportError, OSError, ValueError) as error:
        raise CurvError(f"cannot load the model {name}: {' '.join(str(error).split())[:300]}") from error
    if missing := sorted(loading["missing_keys"]):
        raise CurvError(f"{name} is not a trained classifier: it has no weights for {', '.join(missing[:4])}")
    return model.eval(), model.config.num_labels


def hub_normalisation(name: str) -> tuple[Tensor, Tensor] | None:
    """The mean and deviation of the pixels that the model expects, if its preprocessor's configuration gives them."""
    from transformers.image_processing_base import ImageProcessingMixin

    try:
        settings, _ = ImageProcessingMixin.get_image_processor_dict(name)
    except OSError:
        return None
    if settings.get("do_normalize") is False:
        return torch.zeros(1, 1, 1), torch.ones(1, 1, 1)
    if not (settings.get("image_mean") and settings.get("image_std")):
        return None
    return torch.tensor(settings["image_mean"]).view(-1, 1, 1), torch.tensor(settings["image_std"]).view(-1, 1, 1)
