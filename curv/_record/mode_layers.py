"""Finds the layers whose output depends on train or eval mode: dropout and BatchNorm."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from torch import nn

from curv import _torch
from curv._record.trained import Description

_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout


class ModeLayer(NamedTuple):
    name: str
    is_norm: bool  # a BatchNorm, or else a dropout
    module: Callable[[], nn.Module | None]
    block: Callable[[], nn.Module | None]  # the smallest module around it that has other layers' parameters


def mode_layers(description: Description) -> list[ModeLayer]:
    """In the model's order. A dropout with a rate of zero is left out, as is a BatchNorm that keeps no statistics."""
    references = dict(description.modules)
    modules = {name: module for name, reference in references.items() if (module := reference()) is not None}
    blocks = {""}
    for name, module in modules.items():
        if not isinstance(module, _torch.BatchNorm) and _torch.own_parameters(module):
            while name not in blocks:
                blocks.add(name)
                name = name.rpartition(".")[0]
    found = []
    for name, module in modules.items():
        is_norm = isinstance(module, _torch.BatchNorm) and module.track_running_stats
        if is_norm or _drops(module):
            block = name
            while block not in blocks:
                block = block.rpartition(".")[0]
            layer = name or type(module).__name__
            found.append(ModeLayer(layer, is_norm, references[name], references.get(block, references[name])))
    return found


def _drops(module: nn.Module) -> bool:
    if isinstance(module, _DROPOUTS):
        return vars(module).get("p", 1) > 0  # a property may draw the rate at random
    if isinstance(module, nn.RNNBase):
        return module.dropout > 0 and module.num_layers > 1
    kind: type = type(module)
    if not _calls_dropout(kind):
        return False
    rates = [value for key, value in vars(module).items() if _is_rate(key, value)]
    # Without a rate of its own, its `forward` either has one written in, or calls a dropout layer.
    return any(rates) if rates else not any(isinstance(each, _DROPOUTS) for each in vars(module)["_modules"].values())


def _is_rate(key: str, value: object) -> bool:
    return ("drop" in key or key == "p") and type(value) in (int, float)


@lru_cache(maxsize=1024)
def _calls_dropout(kind: type) -> bool:
    """Whether `forward` looks like `F.dropout(x, p, self.training)`, or like stochastic depth."""
    forward = inspect.getattr_static(kind, "forward", None)
    names = inspect.unwrap(forward).__code__.co_names if inspect.isfunction(forward) else ()
    return "training" in names and any("drop" in name for name in names)
