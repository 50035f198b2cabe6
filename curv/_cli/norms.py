"""Each layer's gradient, update and weights in one step: the cheap figures that show where a fault begins."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from curv import _torch
from curv._monitor.log import by_layer, layer_of, layer_shares
from curv._rows import working_dtype

_FEW = 64
_SAMPLE = 1 << 14  # weights of one tensor; a copy of them all could exhaust the memory of the optimizer's step


class Norms(NamedTuple):
    """Squared norms, by parameter."""

    gradients: dict[str, float]
    weights: dict[str, float]  # before the update
    updates: dict[str, float]


class NormMeter:
    def __init__(self, model: nn.Module, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        self._units = {name: _usual_sq_norm(model, name, value) for name, value in parameters.items()}
        self._before: dict[str, Tensor] = {}
        self._gradients: dict[str, float] | None = None

    def before_update(self) -> None:
        trained = {name: value for name, value in self._parameters.items() if value.requires_grad}
        samples = {name: _sample(value) for name, value in trained.items() if _local(value).numel()}
        self._before = {name: sample.to(working_dtype(sample.dtype), copy=True) for name, sample in samples.items()}

    def after_backward(self, scale: float) -> None:
        """Before the script clips or unscales the gradients."""
        gradients = {name: _local(value.grad) for name, value in self._parameters.items() if value.grad is not None}
        self._gradients = {name: value / scale**2 for name, value in _sq_norms(gradients).items()}

    def after_update(self) -> tuple[Norms, float | None]:
        """The step's norms, and that of its whole gradient if it was seen before any clipping."""
        whole = self._gradients is not None and not any(map(_torch.is_sharded, self._parameters.values()))
        if self._gradients is None:
            self.after_backward(1.0)
        before, seen, self._before, self._gradients = self._before, self._gradients or {}, {}, None
        changes = {name: _sample(self._parameters[name]) - values for name, values in before.items()}
        weights, updates = _sq_norms(before), _sq_norms(changes)
        for name, values in before.items():
            for sums in (weights, updates):
                sums[name] *= self._parameters[name].numel() / len(values)
        gradients = {name: seen.get(name, 0.0) for name in before}
        return Norms(gradients, weights, updates), math.sqrt(sum(gradients.values())) if whole else None

    def tags(self, norms: Norms) -> dict[str, float]:
        tags, updates = layer_shares("grad_share", norms.gradients), by_layer(norms.updates)
        for layer, size in by_layer(norms.weights).items():
            tags[f"{layer}/update_ratio"] = math.sqrt(updates[layer] / size) if size else math.nan
        return tags | self.scale_tags(norms)

    def scale_tags(self, norms: Norms) -> dict[str, float]:
        tags: dict[str, float] = {}
        for name, size in norms.weights.items():
            if unit := self._units[name]:
                tag = f"{layer_of(name)}/weight_scale"
                tags[tag] = max(math.sqrt(size / unit), tags.get(tag, 0.0))
        return tags


def _usual_sq_norm(model: nn.Module, name: str, parameter: Tensor) -> int:
    """Of a weight that keeps its input's size: variance 1 / fan-in for a matrix, else 1. Zero for what is no weight."""
    owner, _, local = name.rpartition(".")
    if "weight" not in local:  # of unknown layout; a few numbers, such as a temperature, may have any size
        return 0 if "bias" in local or parameter.numel() < _FEW else parameter.numel()
    if local == "weight_g":
        return 0
    elementwise = isinstance(model.get_submodule(owner), nn.Embedding | nn.EmbeddingBag | nn.LayerNorm)
    return parameter.numel() if elementwise or parameter.ndim < 2 else len(parameter)


def _local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.is_sparse:
        return tensor.coalesce().values()
    tensor = tensor.to_local() if _torch.is_sharded(tensor) else tensor  # type: ignore[attr-defined]
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _sample(parameter: Tensor) -> Tensor:
    """Evenly spaced weights, at a stride that visits every column."""
    flat = _local(parameter).reshape(-1)
    stride = -(-len(flat) // _SAMPLE)
    while math.gcd(stride, len(flat)) > 1:
        stride += 1
    return flat[::stride]


def _sq_norms(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """With one wait for the device."""
    if not tensors:
        return {}
    norms = _torch.norms_of(list(tensors.values()))
    values = torch.stack([norm.to(norms[0].device) for norm in norms]).tolist()
    return {name: value * value for name, value in zip(tensors, values, strict=True)}
