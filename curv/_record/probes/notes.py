"""What the tracer notes on the nodes of a graph. No note refers to a node, so each is freed with its graph."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from curv._graph.graph import Node
from curv._torch import base_of

_KEY = "curv.notes"
T = TypeVar("T")


class Call(NamedTuple):
    """The torch call that returned this output of the node."""

    output: int
    function: str
    module: int  # the id of the module that made the call
    source: str | None  # the user's line


class Input(NamedTuple):
    """Data that enters the graph here: the ids that an embedding has looked up, or a first layer's input."""

    values: Tensor
    is_ids: bool

    @property
    def batch(self) -> Tensor:
        """The rows that `values` is a transposed or reshaped view of, in their own shape; or else `values`."""
        values, base = self.values, base_of(self.values)
        if base is values or base.ndim < 2 or base.dtype != values.dtype or not base.is_contiguous():
            return values
        extent = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, values.stride(), strict=True))
        first, offset = divmod(int(values.storage_offset() - base.storage_offset()), base[0].numel())
        count, rest = divmod(values.numel(), base[0].numel())
        is_whole_rows = extent == values.numel() and not (offset or rest)
        return base[first : first + count] if is_whole_rows and count in values.shape[:2] else values

    def in_batch_layout(self, each: Tensor) -> Tensor:
        """Rearranges a tensor of the shape of `values` into the shape of `batch`."""
        values, batch = self.values, self.batch
        if batch is values:
            return each
        arranged = torch.zeros(batch.shape, dtype=each.dtype, device=each.device)
        arranged.as_strided(values.shape, values.stride()).copy_(each)
        return arranged


class Target(NamedTuple):
    """This output of the node is a prediction of `values`.

    The output has the shape of `values`, and also an axis of classes if `class_axis` is given. `is_picked` says that it
    holds the scores of the classes `values`, as after `gather`."""

    output: int
    values: Tensor
    source: str | None
    class_axis: int | None = None
    is_picked: bool = False


class Value(NamedTuple):
    """The value of a scalar or a vector, which may be a term of the loss. `site` identifies the code that made it."""

    value: Tensor
    site: int
    source: str | None


class SharedByFirstAxis(NamedTuple):
    """The node adds this input, such as a position embedding, to every slice along its output's first axis."""

    input: int


class RunningStatistic(NamedTuple):
    """The node's value was also used without its gradient, as for a running average."""


def add_note(node: Node, note: object) -> None:
    node.metadata.setdefault(_KEY, []).append(note)


def notes_of(node: Node, kind: type[T]) -> list[T]:
    return [note for note in node.metadata.get(_KEY, ()) if type(note) is kind]


def note_of(node: Node, kind: type[T]) -> T | None:
    return next(iter(notes_of(node, kind)), None)
