"""Finds the example with the largest gradient at a jump of the loss, from the script's own backward pass."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from torch import Tensor

from curv import _torch
from curv._graph import graph
from curv._logs.probe_tags import WORST_EXAMPLE, WORST_SHARE
from curv._record.probes.mixing import OutputRows

_JUMP, _RECENT, _FEWEST = 3, 31, 5
# The argument that holds each kind of layer's input.
_INPUTS = {"AddmmBackward0": "mat1", "MmBackward0": "self", "ConvolutionBackward0": "input"}


class WorstExample:
    """`write` logs tags at the step in progress."""

    def __init__(self, write: Callable[[dict[str, float]], None]) -> None:
        self._write = write
        self._losses: deque[float] = deque(maxlen=_RECENT)
        self._tags: dict[str, float] = {}

    def has_jumped(self, loss: Tensor) -> bool:
        size, self._tags = abs(loss.item()), {}
        has_jumped = len(self._losses) >= _FEWEST and not size <= _JUMP * statistics.median(self._losses)
        if math.isfinite(size):
            self._losses.append(size)
        return has_jumped

    @contextmanager
    def measuring(self, loss: Tensor, rows: OutputRows) -> Iterator[None]:
        """Wraps the backward pass. `rows` says which example each row of the last layer's output belongs to."""
        layers = (node for node in graph.walk([graph.edge_of(loss)]) if graph.kind_of(node) in _INPUTS)
        node = max(layers, key=_torch.sequence_number, default=None)
        shape = _torch.shape_of(node) if node else ()
        has_one_row_each = rows.shape[0] == rows.examples and shape[1:] == rows.shape[1:]
        if node is None or not (has_one_row_each or shape == rows.shape):
            yield
            return
        inputs = None if _torch.has_saved_hooks(node) else _torch.saved_by(node, _INPUTS[graph.kind_of(node)])
        with node.register_prehook(partial(self._see, shape[0] if has_one_row_each else rows.examples, inputs)):
            yield
        if self._tags:
            self._write(self._tags)

    def _see(self, examples: int, inputs: Tensor | None, gradients: Sequence[Tensor | None]) -> None:
        with suppress(Exception):  # it runs inside the script's own pass
            assert gradients[0] is not None
            squares = _row_squares(gradients[0]) * (1 if inputs is None else _row_squares(inputs) + 1)
            squares = squares.reshape(examples, -1).sum(1)
            squares = squares if squares.isfinite().all() else (~squares.isfinite()).double()
            self._tags = {WORST_EXAMPLE: float(squares.argmax()), WORST_SHARE: float(squares.max() / squares.sum())}


def _row_squares(tensor: Tensor) -> Tensor:
    return _torch.in_float64(tensor.detach().flatten(1).float().norm(dim=1)).square()
