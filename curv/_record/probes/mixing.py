"""Tests whether the model's output for one example depends on the inputs of other examples.

Dependence along an input's first axis is a fault only if that axis holds the examples, and not time or a graph's
nodes. The graph alone cannot tell, so `_why_examples` asks for evidence.
"""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from curv._graph import graph
from curv._graph.graph import Edge, Node
from curv._record.probes.leak import NextInput
from curv._record.probes.notes import SharedByFirstAxis, notes_of
from curv._record.probes.passes import ROUNDING, CannotProbe, GraphInput, ProbedGraph
from curv._torch import shape_of

_SAMPLED = 0.4, 0.85  # quantiles of the outputs. A recurrence leaves the first example alone
_MOST_OUTPUTS, _MOST_INPUTS, _REMEMBERED = 2, 8, 64
_BEFORE_CLASS_LOSS = graph.REARRANGING | graph.kinds("Softmax", "LogSoftmax", "Log")
_SCATTERING = graph.kinds("ScatterAdd", "ScatterReduce", "IndexAdd", "IndexReduce", "SparseAddmm", "SparseMm")
_PERMUTING = graph.kinds("Index", "IndexSelect", "Roll")


class OutputRows(NamedTuple):
    """The last layer's output had this `shape`, and its rows were those of `examples` examples, one after another."""

    shape: tuple[int, ...]
    examples: int


class MixingProbe:
    """Remembers a corner of each input. One that is the same at two steps, such as positions, is no batch."""

    def __init__(self) -> None:
        self._before: list[Tensor] = []
        self.rows: OutputRows | None = None

    def __call__(self, probed: ProbedGraph, predictions: Sequence[NextInput]) -> dict[str, Any]:
        inputs, outputs = self._varying(probed), _outputs(probed)
        if not outputs:
            raise CannotProbe("it found no layer with a weight matrix after the data")
        doubt, is_tested = None, False
        for edge in outputs:
            used = (probed.loss_gradient(edge) > 0).flatten().nonzero()[:, 0]
            places = [int(used[int(quantile * len(used))]) for quantile in _SAMPLED if len(used)]
            indices = [tuple(map(int, np.unravel_index(place, shape_of(*edge)))) for place in places]
            passes = [probed.dependence(edge, index, inputs) for index in indices]
            for entry, *sizes in zip(inputs, *passes, strict=True):
                if not any(size.any() for size in sizes):
                    continue
                is_tested = True
                try:
                    if found := self._judge(probed, edge, indices, entry, sizes, predictions, inputs):
                        return {"found": found}
                except CannotProbe as reason:
                    doubt = str(reason)
        if doubt or not is_tested:
            raise CannotProbe(doubt or "no gradient reached the inputs")
        return {}

    def _varying(self, probed: ProbedGraph) -> list[GraphInput]:
        entries = [each for each in probed.inputs if each.note.batch.ndim][:_MOST_INPUTS]
        before, self._before = self._before, [_corner(each.note.batch).clone() for each in entries]
        if len(before) < len(entries) or not before:
            raise CannotProbe("it did not see the same inputs at two steps")
        varying = [each for each in entries if not any(_agree(each.note.batch, corner) for corner in before)]
        if not varying:
            raise CannotProbe("the inputs were the same at each step")
        return varying

    def _judge(
        self,
        probed: ProbedGraph,
        edge: Edge,
        indices: list[tuple[int, ...]],
        entry: GraphInput,
        sizes: list[Tensor],
        predictions: Sequence[NextInput],
        varying: list[GraphInput],
    ) -> dict[str, Any] | None:
        shape = tuple(entry.note.batch.shape)
        orders = {each.shift.order[0] for each in predictions if each.input is entry and each.shift.steps}
        axis = int(orders == {1} and len(shape) > 1)
        reached = [_reached(size, axis) for size in sizes]
        if max(map(len, reached)) == 1:
            rows = shape_of(*edge)[0] / shape[0]
            if not axis and all(found == [index[0] // rows] for found, index in zip(reached, indices, strict=True)):
                self.rows = OutputRows(shape_of(*edge), shape[0])
            return None
        if _is_deliberate(probed, edge, shape[axis]):
            raise CannotProbe("the model pairs or gathers rows of the batch, as a graph network does")
        has_time = len(shape) > (1 if entry.note.is_ids else 2)
        across = [_reached(size, 1) for size in sizes] if has_time else []
        is_time_first = bool(across) and max(map(len, across)) == 1 and across[0] != across[-1]
        why = "the labels are the inputs, moved along another axis" if len(orders) == 1 and len(shape) > 1 else ""
        may_be_one_sentence = entry.note.is_ids and max(shape) == prod(shape)
        if not (why or may_be_one_sentence):
            why = _why_examples(probed, edge, shape, has_time, is_time_first, varying)
        if not why:
            if is_time_first and shape[1] in probed.tracer.batch_sizes - {shape[0]}:
                return None
            raise CannotProbe("outputs depend on several rows of the input, and nothing shows that those are examples")
        worst = max(range(len(sizes)), key=lambda number: len(reached[number]))
        by_example = sizes[worst].movedim(axis, 0).reshape(shape[axis], -1).amax(1)
        place = probed.locate(edge, indices[worst], entry, partial(_spans_examples, shape[axis], axis))
        share = float(1 - by_example.max() / by_example.sum())
        return {"shape": list(shape), "axis": axis, "reached": len(reached[worst]), "share": share, "why": why, **place}


def _outputs(probed: ProbedGraph) -> list[Edge]:
    """The last layers' outputs. What the loss does with them, as a contrastive one does, is left out."""
    layers = [node for node in probed.loss_nodes if probed.is_layer(node)]
    earlier = set(graph.walk(edge for node in layers for edge in node.next_functions))
    edges = {node: (node, 0) for node in layers if node not in earlier}
    for loss in probed.loss_nodes:  # but a softmax over the wrong axis is the model's
        if graph.kind_of(loss).startswith("NllLoss"):
            node, _ = edge = loss.next_functions[0]
            while graph.kind_of(node) in _BEFORE_CLASS_LOSS:
                node = node.next_functions[0][0]
            if node in edges:
                edges[node] = edge
    return list(edges.values())[:_MOST_OUTPUTS]


def _why_examples(
    probed: ProbedGraph,
    edge: Edge,
    shape: tuple[int, ...],
    has_time: bool,
    is_time_first: bool,
    varying: list[GraphInput],
) -> str:
    """What shows that the input's first axis holds the examples, or ""."""
    drawn, output = probed.tracer.batch_sizes, shape_of(*edge)
    if has_time and shape[1] in drawn - {shape[0]}:
        return ""
    if shape[0] in drawn and not (is_time_first and shape[0] == shape[1]):
        return f"the script drew {shape[0]} examples"
    if not has_time or shape[1] == 1:
        return ""
    if len(output) == 2 and output[0] == shape[0] and not (is_time_first and shape[0] == shape[1]):
        return f"the model gives {shape[0]} predictions"
    is_varying = graph.Ancestry({each.edge[0] for each in varying}.__contains__)
    for node in probed.nodes if shape[0] != shape[1] else ():
        for note in notes_of(node, SharedByFirstAxis):
            if shape_of(node)[:2] == shape[:2] and not is_varying(node.next_functions[note.input][0]):
                return "the position embeddings run along the second axis"
    return ""


def _is_deliberate(probed: ProbedGraph, edge: Edge, examples: int) -> bool:
    """Whether the model combines rows by index or by a constant matrix, or scores all pairs of them."""

    def combines_rows(node: Node) -> bool:
        kind, sources = graph.kind_of(node), node.next_functions
        if kind in _PERMUTING:
            return shape_of(node) == shape_of(*sources[0]) and shape_of(node)[:1] == (examples,)
        return kind in _SCATTERING or (kind == "MmBackward0" and not sources[0][0] and probed.is_data(sources[1][0]))

    shape = shape_of(*edge)
    is_pairwise = shape[0] == examples**2 or shape[:-1] == (examples, examples)
    if is_pairwise and not any(examples in each.note.batch.shape[1:2] for each in probed.inputs):
        return True
    return any(map(combines_rows, filter(probed.is_data, graph.walk([edge]))))


def _reached(sizes: Tensor, axis: int) -> list[int]:
    return (sizes.movedim(axis, 0).reshape(sizes.shape[axis], -1).amax(1) > ROUNDING).nonzero()[:, 0].tolist()


def _spans_examples(examples: int, likely_axis: int, is_nonzero: Tensor) -> bool | None:
    axes = [axis for axis in (likely_axis, 1 - likely_axis) if is_nonzero.shape[axis : axis + 1] == (examples,)]
    return len(_reached(is_nonzero.float(), axes[0])) > 1 if axes else None


def _corner(tensor: Tensor) -> Tensor:
    return tensor[(slice(_REMEMBERED),) * tensor.ndim]


def _agree(tensor: Tensor, corner: Tensor) -> bool:
    """Whether they are equal where both have elements, since the sequences' length may have changed."""
    if tensor.ndim != corner.ndim or tensor.dtype != corner.dtype or tensor.device != corner.device:
        return False
    shared = tuple(slice(min(lengths)) for lengths in zip(tensor.shape, corner.shape, strict=True))
    return torch.equal(tensor[shared], corner[shared])
