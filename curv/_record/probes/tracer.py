"""Notes on the autograd graph what a forward pass does: where data and targets enter, and which line made each node."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from curv import _torch
from curv._errors import from_signal_handler
from curv._graph import graph
from curv._record.probes.notes import (
    Call,
    Input,
    RunningStatistic,
    SharedByFirstAxis,
    Target,
    Value,
    add_note,
    note_of,
)
from curv._record.source import user_line

STATISTICS = graph.kinds("Mean", "Var", "Std", "VarMean", "StdMean")
INPUT_ATTRIBUTE = "_curv_input"  # of a leaf that stands in for a first layer's input
# Calls whose first argument is data. `addmm` has it second.
_PRODUCTS = {"matmul", "__matmul__", "mm", "addmm"}
_LAYERS = {
    *("linear", "conv1d", "conv2d", "conv3d", "layer_norm", "rms_norm", "group_norm", "batch_norm"),
    *("multi_head_attention_forward", "lstm", "gru", "rnn_tanh", "rnn_relu"),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
}
_CLASS_LOSSES = {"cross_entropy", "nll_loss"}
_COMPARISONS = {"sub", "__sub__", "__rsub__", "kl_div", "binary_cross_entropy", "binary_cross_entropy_with_logits"}
_ADDITIONS = {"add", "add_", "__add__", "__radd__", "__iadd__"}
_MOST_IDS = 16


class Tracer(TorchFunctionMode):
    """With `opens_inputs`, a trained layer whose input takes no gradient gets a stand-in that does.

    The script never holds that stand-in, and the layer's output would have taken a gradient anyway.

    Attributes:
        first_node: the sequence number of the first node that it can have seen.
        batch_sizes: the numbers of examples that the script was seen to draw.
        frozen_ids: the ids that frozen embeddings have looked up.
        error: what ended the tracing, if anything did.
    """

    def __init__(self, opens_inputs: bool) -> None:
        super().__init__()
        self.opens_inputs, self.is_active, self._process = opens_inputs, True, os.getpid()
        self.first_node = _torch.sequence_number()
        self.batch_sizes: set[int] = set()
        self.frozen_ids: deque[Tensor] = deque(maxlen=_MOST_IDS)
        self.error: Exception | None = None

    @_torch.skipped_by_compiler
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self.is_active or os.getpid() != self._process or _torch.in_transform():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if self.opens_inputs and (name in _LAYERS or name in _PRODUCTS):
            args = self._guarded(_with_open_input, name, args, kwargs) or args
        result = func(*args, **kwargs)
        self._guarded(self._note, name, [*args, *kwargs.values()], result)
        return result

    def _guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            with _torch.without_function_modes():
                return action(*args)
        except Exception as error:
            if from_signal_handler(error):
                raise
            self.error, self.is_active = error.with_traceback(None), False
            return None

    def _note(self, name: str, args: list[Any], result: Any) -> None:
        tensors = [each for each in args if isinstance(each, Tensor) and not each.is_nested]
        output = result[0] if isinstance(result, tuple) and result else result
        if not isinstance(output, Tensor) or output.is_nested:
            return
        if output.grad_fn is None or not torch.is_grad_enabled():
            return self._note_constant(name, args, tensors, output)
        node = output.grad_fn
        if name == "__get__" or note_of(node, Call) is not None:
            return
        frame, source = sys._getframe(1), user_line()
        add_note(node, Call(output.output_nr, name, id(_torch.calling_module(frame)), source))
        if output.ndim <= 1:
            add_note(node, Value(output.detach().clone(), _site(frame), source))
        if (ids := _looked_up(name, args, tensors)) is not None:
            add_note(node, Input(ids, is_ids=True))
        elif name in _ADDITIONS and output.ndim == 3 and len(tensors) == 2:
            for place, each in enumerate(tensors):
                if each.shape in (output.shape[1:], (1, *output.shape[1:])) and output.shape[0] > 1:
                    add_note(node, SharedByFirstAxis(place))
        else:
            _note_target(name, args, tensors, output)

    def _note_constant(self, name: str, args: list[Any], tensors: list[Tensor], output: Tensor) -> None:
        if name == "embedding" and torch.is_grad_enabled():
            self.frozen_ids.append(tensors[0])
        elif name == "randint" and output.ndim == 1:
            self.batch_sizes.add(len(output))
        elif name == "__getitem__" and (count := _drawn_rows(args[1])):
            self.batch_sizes.add(count)
        for node, _ in (graph.edge_of(each) for each in tensors if each.grad_fn):
            while graph.kind_of(node) in graph.ORDER_PRESERVING:
                node = node.next_functions[0][0]
            if graph.kind_of(node) in STATISTICS:
                add_note(node, RunningStatistic())


def _with_open_input(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
    """The arguments with a stand-in for the data, or None. A checkpoint would not run the same calls again."""
    data = args[place] if (place := int(name == "addmm")) < len(args) else None
    if type(data) is not Tensor or data.requires_grad or not torch.is_grad_enabled() or _torch.under_saved_hooks():
        return None
    if data.is_nested or data.layout != torch.strided or data.is_inference():
        return None
    trained = [each for each in _flat([*args, *kwargs.values()]) if isinstance(each, Tensor) and each.requires_grad]
    if name in _PRODUCTS:  # in `adjacency @ features`, the constant is not the data
        trained = [each for each in trained if _torch.base_of(each).is_leaf]
    if not (trained and data.is_floating_point() and data.ndim > 1):
        return None
    leaf = data.detach().requires_grad_()
    setattr(leaf, INPUT_ATTRIBUTE, Input(data, is_ids=False))
    return [leaf if each is data else each for each in args]


def _flat(values: Iterable[Any]) -> list[Any]:
    return [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]


def _looked_up(name: str, args: list[Any], tensors: list[Tensor]) -> Tensor | None:
    """The ids, if the call is an embedding or `table[ids]`."""
    if name == "embedding":
        return tensors[0]
    is_table = name == "__getitem__" and len(tensors) == 2 and tensors[0].is_leaf and tensors[0].ndim == 2
    return tensors[1] if is_table and tensors[1].dtype in (torch.int32, torch.int64) else None


def _note_target(name: str, args: list[Any], tensors: list[Tensor], output: Tensor) -> None:
    if name in ("gather", "take_along_dim", "__getitem__"):
        index = _flat(args[1:])[-1] if name == "__getitem__" else tensors[-1]
        if isinstance(index, Tensor) and index.dtype == torch.int64 and index.shape == output.shape:
            add_note(output.grad_fn, Target(output.output_nr, index, user_line(), is_picked=True))
    elif (name in _CLASS_LOSSES or name in _COMPARISONS or name.endswith("_loss")) and len(tensors) > 1:
        target, prediction = sorted(tensors[:2], key=lambda each: each.requires_grad)
        if target.requires_grad or prediction.grad_fn is None:
            return
        if name in _CLASS_LOSSES and not target.is_floating_point() and prediction.ndim > 1:
            add_note(prediction.grad_fn, Target(prediction.output_nr, target, user_line(), class_axis=1))
        elif target.shape == prediction.shape:
            add_note(prediction.grad_fn, Target(prediction.output_nr, target, user_line()))


def _drawn_rows(index: Any) -> int:
    """How many rows an index such as `data[rows]` draws. Zero for a run of consecutive ones, which may be time."""
    rows = index[0] if isinstance(index, tuple) and index else index
    rows = rows.tolist() if isinstance(rows, Tensor | np.ndarray) and rows.ndim == 1 else rows
    is_drawn = isinstance(rows, list) and len(rows) > 1 and type(rows[0]) is int
    return len(rows) if is_drawn and (np.abs(np.diff(rows)) != 1).any() else 0


def _site(frame: FrameType | None) -> int:
    """Identifies the place in the code, also within a line."""
    places = []
    while frame:
        places.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return hash(tuple(places))
