"""The layer rules: each computes per-example gradients from a layer's input and backprops.

Both tensors have the examples on their first axis. A rule returns `{}` for a call that it cannot handle, such as one
without a batch axis. Those parameters then take the general route.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curv import _torch
from curv._errors import CurvError, InputError
from curv._rows import ConvGeometry, DenseTerm, Factor, LookupTerm, OuterTerm, Patches, working_dtype

Rule = Callable[[Any, Tensor, Tensor], dict[str, Any]]

_RULES: dict[type, Rule] = {}


def register_rule(*layer_types: type[nn.Module]) -> Callable[[Rule], Rule]:
    """Give a layer kind the fast route.

    The rule gets `(layer, inputs, backprops)`: the layer's first argument and the gradient at its
    output, both with n examples on the first axis. It returns, for each of the layer's parameters by
    name, either the per-example gradients `(n, *shape)`, or a pair `(left, right)` of shapes
    `(n, ..., rows)` and `(n, ..., columns)`, whose outer products add up to those of a matrix. Only a
    pair allows Kronecker mode; `left` holds the backprops. The self-check tests the rule like any other.

    >>> class Scale(nn.Module):
    ...     def __init__(self, width):
    ...         super().__init__()
    ...         self.gain = nn.Parameter(torch.ones(width))
    ...     def forward(self, x):
    ...         return x * self.gain
    >>> @register_rule(Scale)
    ... def scale_rule(layer, inputs, backprops):
    ...     return {"gain": torch.einsum("n...d,n...d->nd", inputs, backprops)}
    """
    if not layer_types or not all(isinstance(kind, type) and issubclass(kind, nn.Module) for kind in layer_types):
        raise InputError("register_rule takes nn.Module classes, as in `@register_rule(MyLayer)`.")

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(layer_types, rule))
        return rule

    return register


def rule_for(layer: nn.Module) -> Rule | None:
    """The rule of the layer's class, or of a base class whose computation it has not overridden."""
    if "forward" in vars(layer):
        return None
    for kind in type(layer).__mro__:
        if rule := _RULES.get(kind) or _hugging_face_rule(kind):
            return rule
        if "forward" in vars(kind) or "_conv_forward" in vars(kind):
            break
    return None


def _hugging_face_rule(kind: type) -> Rule | None:
    # By name: curv must not import the library, and each of its models has a norm class of its own.
    if not kind.__module__.startswith("transformers."):
        return None
    if kind.__name__.endswith(("RMSNorm", "T5LayerNorm")):
        return _scaled_norm
    return _transposed_linear if kind.__name__ == "Conv1D" else None


def position_axes(rule: Rule, layer: nn.Module, rank: int) -> int:
    """How many leading axes of an output with `rank` axes the layer processes independently: 2 for (n, T, features)."""
    if rule is _layer_norm:
        return rank - len(layer.normalized_shape)  # type: ignore[arg-type]
    return rank - 1 if rule in (_linear, _transposed_linear, _embedding, _scaled_norm) else min(rank, 1)


def is_linear(rule: Rule) -> bool:
    return rule is _linear or rule is _transposed_linear


def is_layer_norm(rule: Rule) -> bool:
    return rule is _layer_norm


def may_mix_examples(layer: nn.Module) -> bool:
    """Whether `mixes_examples` can be true of this layer type, in some mode or with some option."""
    return isinstance(layer, _torch.BatchNorm | nn.Embedding | nn.EmbeddingBag)


def mixes_examples(layer: nn.Module) -> str | None:
    """Why this layer makes the examples of a batch depend on each other, and the remedy, if it does."""
    if isinstance(layer, _torch.BatchNorm) and layer.running_mean is None:
        return "it always normalises over the batch. Use GroupNorm or LayerNorm, or track running statistics"
    if isinstance(layer, _torch.BatchNorm) and layer.training:
        return "it normalises over the batch in training mode. Call `model.eval()` first, or use GroupNorm"
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.scale_grad_by_freq:
        return "it scales its gradient by counts over the batch. Set `scale_grad_by_freq=False`"
    return None


def as_term(value: Any, examples: int, size: int) -> DenseTerm | OuterTerm:
    """Converts what a rule returned for a parameter of `size` elements into a term of `Rows`."""
    if isinstance(value, DenseTerm | OuterTerm):
        return value
    if isinstance(value, Tensor) and value.shape[:1] == (examples,) and value.numel() == examples * size:
        return DenseTerm(value.reshape(1, examples, size, 1))
    if isinstance(value, tuple) and len(value) == 2:
        left, right = value
        if left.shape[:-1] == right.shape[:-1] and len(left) == examples and left.shape[-1] * right.shape[-1] == size:
            return OuterTerm(Factor.from_last_axis(left), Factor.from_last_axis(right))
    raise CurvError("its rule must return per-example gradients (n, *shape), or a pair (left, right)")


def _over_last_axes(values: Tensor, size: int) -> DenseTerm:
    """The gradient of a parameter on the last axes: `values` (n, ..., size), summed over the middle axes."""
    return DenseTerm(values.reshape(1, len(values), -1, size).mT)


def _over_channels(values: Tensor) -> DenseTerm:
    """The gradient of a per-channel parameter: `values` (n, channels, ...), summed over the last axes."""
    return DenseTerm(values.reshape(1, *values.shape[:2], -1))


def _widened(values: Tensor) -> Tensor:
    return values.to(working_dtype(values.dtype))


@register_rule(nn.Linear)
def _linear(layer: nn.Module, inputs: Tensor, backprops: Tensor) -> dict[str, Any]:
    if inputs.ndim < 2:
        return {}
    outputs = Factor.from_last_axis(backprops)
    weight = OuterTerm(outputs, Factor.from_last_axis(inputs))
    return {"weight": weight, "bias": DenseTerm(outputs.values[:, :, 0])}


def _transposed_linear(layer: nn.Module, inputs: Tensor, backprops: Tensor) -> dict[str, Any]:
    """Hugging Face's `Conv1D`: a Linear layer whose weight is (in_features, out_features)."""
    terms = _linear(layer, inputs, backprops)
    return terms and terms | {"weight": replace(terms["weight"], transposed=True)}


@register_rule(nn.Embedding)
def _embedding(layer: nn.Embedding, inputs: Tensor, backprops: Tensor) -> dict[str, Any]:
    if inputs.ndim < 1:
        return {}
    if layer.padding_idx is not None:
        backprops = backprops * (inputs != layer.padding_idx)[..., None]
    indices = Factor(inputs.long().reshape(1, len(inputs), 1, 1, -1), vocabulary=layer.num_embeddings)
    return {"weight": LookupTerm(Factor.from_last_axis(backprops), indices, transposed=True)}


def _grouped(layer: Any, images: Tensor) -> Factor:
    """`images` (n, channels, ...) as a factor, with the channels split into the convolution's groups."""
    return Factor(images.unflatten(1, (layer.groups, -1))[None], position_axes=images.ndim - 2)


def _patches(layer: Any, images: Tensor, positions: torch.Size) -> Factor:
    """The patches of `images` that the kernel covers at each of the output's `positions`, as `unfold` gives them."""
    ends = _torch.convolution_padding(layer)
    padding = tuple(ends[::-2])
    if any(ends) and (layer.padding_mode != "zeros" or ends[::2] != ends[1::2]):
        images = F.pad(images, ends, "constant" if layer.padding_mode == "zeros" else layer.padding_mode)
        padding = (0,) * len(padding)
    window = ConvGeometry(layer.groups, layer.kernel_size, layer.stride, layer.dilation, padding, tuple(positions))
    return Patches(images, window)


@register_rule(nn.Conv1d, nn.Conv2d, nn.Conv3d)
def _convolution(layer: Any, inputs: Tensor, backprops: Tensor) -> dict[str, Any]:
    if inputs.ndim != len(layer.kernel_size) + 2:
        return {}
    weight = OuterTerm(_grouped(layer, backprops), _patches(layer, inputs, backprops.shape[2:]))
    return {"weight": weight, "bias": _over_channels(backprops)}


@register_rule(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
def _transposed_convolution(layer: Any, inputs: Tensor, backprops: Tensor) -> dict[str, Any]:
    if inputs.ndim != len(layer.kernel_size) + 2:
        return {}
    patches = _patches(layer, backprops, inputs.shape[2:])
    return {
        "weight": OuterTerm(patches, _grouped(layer, inputs), transposed=True),
        "bias": _over_channels(backprops),
    }


@register_rule(nn.LayerNorm, nn.RMSNorm)
def _layer_norm(layer: Any, inputs: Tensor, backprops: Tensor) -> dict[str, Any]:
    shape = torch.Size(layer.normalized_shape)
    if inputs.ndim <= len(shape):
        return {}
    return {
        "weight": _over_last_axes(layer_normalised(layer, inputs).mul_(backprops), shape.numel()),
        "bias": _over_last_axes(backprops, shape.numel()),
    }


def layer_normalised(layer: Any, inputs: Tensor) -> Tensor:
    """What a LayerNorm or RMSNorm multiplies by its weight, as a new tensor in at least float32."""
    inputs, shape = _widened(inputs), layer.normalized_shape
    if isinstance(layer, nn.RMSNorm):
        return F.rms_norm(inputs, shape, eps=layer.eps)
    # Without a weight, the CPU's kernel takes twice as long.
    return F.layer_norm(inputs, shape, inputs.new_ones(shape), eps=layer.eps)


def _scaled_norm(layer: Any, inputs: Tensor, backprops: Tensor) -> dict[str, Any]:
    """Hugging Face's RMSNorm variants, whose normalised input is found by running the layer at two weights."""
    weight = _torch.own_parameters(layer).get("weight")
    if weight is None or inputs.ndim < 2 or weight.shape != backprops.shape[-1:]:
        return {}

    def output_at(value: float) -> Tensor:
        twin = _torch.with_parameters(layer, weight=_widened(torch.full_like(weight, value)))
        return twin.forward(_widened(inputs))

    # The variants differ in their epsilon, offset and grouping, but all are affine in the weight.
    return {"weight": _over_last_axes((output_at(1) - output_at(0)) * backprops, weight.numel())}


def _channel_affine(normalised: Tensor, backprops: Tensor) -> dict[str, Any]:
    return {"weight": _over_channels(normalised.mul_(backprops)), "bias": _over_channels(backprops)}


@register_rule(nn.GroupNorm)
def _group_norm(layer: nn.GroupNorm, inputs: Tensor, backprops: Tensor) -> dict[str, Any]:
    if inputs.shape[1] != layer.num_channels:
        return {}
    return _channel_affine(F.group_norm(_widened(inputs), layer.num_groups, eps=layer.eps), backprops)


@register_rule(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
def _running_norm(layer: Any, inputs: Tensor, backprops: Tensor) -> dict[str, Any]:
    if mixes_examples(layer) or inputs.shape[1] != layer.num_features:
        return {}
    inputs = _widened(inputs)
    mean, variance = layer.running_mean.to(inputs), layer.running_var.to(inputs)
    return _channel_affine(F.batch_norm(inputs, mean, variance, eps=layer.eps), backprops)


@register_rule(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
def _instance_norm(layer: Any, inputs: Tensor, backprops: Tensor) -> dict[str, Any]:
    if inputs.ndim != _torch.unbatched_axes(layer) + 1:
        return {}
    if layer.track_running_stats and not layer.training:
        return _running_norm(layer, inputs, backprops)
    return _channel_affine(F.instance_norm(_widened(inputs), eps=layer.eps), backprops)
