"""One call of the model in the user's loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch import Tensor

from curv._graph import graph
from curv._graph.lineage import mark_as_data
from curv._tree import tensors_in
from curv._workload.batch import lengths_in

_OUTPUT = "curv.micro_batch"  # in a node's metadata: a micro-batch that held its nodes would keep the graph alive


@dataclass(eq=False)
class MicroBatch:
    """Counts the call's examples and tokens, and marks its outputs in the graph."""

    inputs: Any
    mixing: str  # the layer that mixes its examples, as BatchNorm does, if there is one
    has_lineage: bool  # whether `Lineage` marked which of its graph nodes depend on the batch
    obstacle: str  # why its graph may not be rerun, if that is known before it is built
    examples: int = 0
    tokens: Tensor | int = 0
    shapes: tuple[torch.Size, ...] = ()  # of its inputs
    skip_reason: str = ""  # why its examples cannot be counted

    @property
    def second_axes(self) -> set[int]:
        return {shape[1] for shape in self.shapes if len(shape) > 1}

    @property
    def flat_lengths(self) -> set[int]:
        """The first axis's lengths in its inputs, with any number of leading axes flattened."""
        return {length for shape in self.shapes for length in accumulate(shape, mul)}

    @property
    def single_axes(self) -> frozenset[tuple[int, int]]:
        """Its inputs' axes of length 1, each with the input's rank."""
        return frozenset((k, len(shape)) for shape in self.shapes for k, size in enumerate(shape) if size == 1)

    def runs_along_first_axis(self, sequences: Tensor) -> bool:
        """Whether a time-first layer gets the model's input axes unswapped, so that axis 0 is time, not the batch."""
        axes = sequences.shape[:2]
        return sequences.ndim == 3 and axes[0] != axes[1] and any(x.shape[:2] == axes for x in tensors_in(self.inputs))

    def end(self, outputs: Sequence[Tensor]) -> None:
        """Marks the outputs and counts the examples: the length of an input, preferably one as long as an output."""
        for output in outputs:
            if output.grad_fn:
                graph.notes_on(output)[_OUTPUT, output.output_nr] = self
                if not self.has_lineage:
                    mark_as_data(output.grad_fn)
        inputs, self.inputs = self.inputs, ()
        tensors = [tensor for tensor in tensors_in(inputs) if tensor.ndim]
        if not tensors:
            return
        self.shapes = tuple(tensor.shape for tensor in tensors)
        lengths = {len(output) for output in outputs if output.ndim}
        first = next((tensor for tensor in tensors if len(tensor) in lengths), tensors[0])
        named = next((part for part in inputs if isinstance(part, Mapping) and "input_ids" in part), {})
        ids = first if named.get("input_ids") is None else named["input_ids"]
        self.examples = len(ids)
        if len(tensors) > 1 and len(ids) not in lengths:  # a list of images, or packed graphs that know their count
            self.examples = next((length for length in lengths_in(inputs[0]).values() if length in lengths), len(ids))
        if ids.ndim == 2 and ids.dtype in (torch.int32, torch.int64):
            mask: Any = named.get("attention_mask")
            self.tokens = mask.count_nonzero() if getattr(mask, "shape", None) == ids.shape else ids.numel()


def outputs_among(nodes: Sequence[graph.Node]) -> dict[graph.Edge, MicroBatch]:
    marks = ((node, key, value) for node in nodes for key, value in node.metadata.items())
    return {(node, key[1]): value for node, key, value in marks if isinstance(key, tuple) and key[0] == _OUTPUT}
