"""Detects torch calls that compute a statistic of the batch and apply it to the examples, as `x / x.max()` does.

Whether the examples then interact depends on their values, so each batch needs its own check."""

from typing import Any

import torch
from torch import Tensor

from curv._tree import tensors_in

PIECES = 3  # that the self-check cuts a batch into; interleaved, so that neighbours and the two halves are both parted

# For each function: the position of its `dim` argument, and the default. None stands for all axes.
_REDUCING: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(["max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "median", "nanmedian"], (1, None)),
    **dict.fromkeys(["sum", "nansum", "mean", "nanmean", "prod", "std", "var", "std_mean", "var_mean"], (1, None)),
    **dict.fromkeys(["any", "all", "logsumexp", "count_nonzero"], (1, None)),
    **dict.fromkeys(["norm", "linalg_norm", "linalg_vector_norm", "quantile", "nanquantile"], (2, None)),
    **dict.fromkeys(["unique", "bincount", "histc", "cov", "corrcoef"], (9, None)),
    "mode": (1, -1),
    "kthvalue": (2, -1),
    "topk": (2, -1),
    "unbind": (1, 0),  # as a Python loop over the examples does
}
_MIXING: dict[str, tuple[int, int | None]] = {  # their result has the example axis already
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"], (1, None)),
    **dict.fromkeys(["softmax", "log_softmax", "sort", "argsort"], (1, -1)),
    "normalize": (2, 1),
}
_POOLS = "max_pool", "avg_pool", "lp_pool", "adaptive_max_pool", "adaptive_avg_pool", "fractional_max_pool"
# For each layer: the first axis that it combines values along. It combines along all later axes too.
_LAYERS = {
    **{f"{pool}{n}d{suffix}": -n for pool in _POOLS for n in (1, 2, 3) for suffix in ("", "_with_indices")},
    **{f"{conv}{n}d": -n - 1 for conv in ("conv", "conv_transpose") for n in (1, 2, 3)},
    **dict.fromkeys(["group_norm", "local_response_norm"], 1),
    **dict.fromkeys(["instance_norm", "interpolate"], 2),
}
_OVER_LAST_AXES = {"layer_norm", "rms_norm"}  # their second argument is the shape of those axes
_TO_PYTHON = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__index__", "__float__"}
_TO_PYTHON |= {"equal", "allclose"}
_COMPARING = {"__eq__", "eq", "__ne__", "ne"}
_WATCHED = {*_REDUCING, *_MIXING, *_LAYERS, *_OVER_LAST_AXES, *_TO_PYTHON, "__getitem__"}


class Pooling:
    """Sees each torch call of one pass, and sets `found` if a value pooled from several examples is applied to them.

    A false alarm costs only a forward pass. The reductions of a loss raise none, since their results are never combined
    with a tensor of examples again."""

    def __init__(self, examples: int) -> None:
        self._examples = examples
        self._pooled: dict[int, Tensor] = {}  # by id: what is computed from several examples
        self._counted: dict[int, Tensor] = {}  # by the id of its sum: a mask
        self._reached_python = False
        self.found = False
        self.conditions: list[bool] = []
        """For each mask that is tested as a whole: its `any` and `all` on each of the batch's `PIECES`."""

    def see(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Records one torch call."""
        if self.found or not (name in _WATCHED or self._pooled or self._reached_python):
            return
        inputs, outputs = tensors_in((args, kwargs)), tensors_in([result])
        takes_pooled = any(id(tensor) in self._pooled for tensor in inputs)
        if name in _TO_PYTHON:
            self._reached_python |= takes_pooled or any(map(self._has_examples, inputs))
        elif takes_pooled and name in _COMPARING and len(inputs) == 1 and id(inputs[0]) in self._counted:
            self._note_conditions(self._counted[id(inputs[0])])  # `mask.sum() == mask.numel()` stands for `all`
        elif takes_pooled:
            others = (tensor for tensor in inputs if id(tensor) not in self._pooled)
            self.found = any(map(self._has_examples, others))
            self._pooled |= {id(output): output for output in outputs}
        elif self._reached_python and any(each.requires_grad and self._has_examples(each) for each in outputs):
            self.found = True
        elif inputs and self._has_examples(inputs[0]) and self._spans_examples(name, inputs[0], args, kwargs):
            self._pool(name, inputs[0], outputs)

    def _pool(self, name: str, source: Tensor, outputs: list[Tensor]) -> None:
        """Records that `outputs` are computed from several examples of `source`."""
        is_whole = len(source) == self._examples and not any(output.ndim for output in outputs)
        if is_whole and name in ("any", "all"):
            self._note_conditions(source)
            return
        self.found = name in _MIXING or name in _LAYERS or name in _OVER_LAST_AXES
        self._pooled |= {id(output): output for output in outputs}
        if is_whole and name in ("sum", "count_nonzero") and source.dtype == torch.bool:
            self._counted[id(outputs[0])] = source

    def _note_conditions(self, mask: Tensor) -> None:
        pieces = (mask[start::PIECES] for start in range(PIECES))
        self.conditions += torch.stack([test for piece in pieces for test in (piece.any(), piece.all())]).tolist()

    def _has_examples(self, tensor: Tensor) -> bool:
        return self._example_axis(tensor) is not None

    def _example_axis(self, tensor: Tensor) -> int | None:
        """Guesses the example axis from the shape: the first, which may be flattened with the next, or a later one.

        Leading axes of length 1, as in `x[None]`, are skipped."""
        shape = () if tensor.is_nested else tensor.shape
        first = next((axis for axis, length in enumerate(shape) if length != 1), 0)
        if shape and shape[first] % self._examples == 0 and self._examples not in shape[: first + 2]:
            return first
        return shape.index(self._examples) if self._examples in shape else None

    def _spans_examples(self, name: str, tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether the call reduces along the example axis of `tensor`, or picks one example from it."""
        if name == "__getitem__":  # one example, as in `x - x[0]`
            first = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
            return type(first) is int and len(tensor) == self._examples
        if name not in _WATCHED:
            return False
        if name in _LAYERS or name in _OVER_LAST_AXES:
            last = args[1] if len(args) > 1 else kwargs.get("normalized_shape")
            start = _LAYERS.get(name) or (-len(last) if isinstance(last, tuple | list) else -1)
            return self._example_axis(tensor) in range(tensor.ndim)[start:]
        position, default = _REDUCING.get(name) or _MIXING[name]
        given = args[position] if len(args) > position else default
        axes = next((kwargs[key] for key in ("dim", "dims", "axis") if key in kwargs), given)
        if isinstance(axes, Tensor):  # as in `torch.max(a, b)`
            return False
        if type(axes) is int:
            axes = (axes,)
        if not isinstance(axes, tuple | list) or not axes:
            return True
        return self._example_axis(tensor) in (axis % tensor.ndim for axis in axes)
