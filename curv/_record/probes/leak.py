"""Tests whether a prediction of the next input depends on that input."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from curv._graph.graph import Edge, Node, is_scaling, kind_of
from curv._record.probes.notes import Call, Target, note_of, notes_of
from curv._record.probes.passes import ROUNDING, CannotProbe, GraphInput, ProbedGraph
from curv._record.probes.shifts import Shift, as_sequences, find_shifts
from curv._torch import saved_by, shape_of, storage_of

_MOST_TARGETS, _MOST_INPUTS, _LARGEST_TARGET = 4, 8, 1 << 24
_SAMPLED = 0.1, 0.45, 0.7  # quantiles of time. Several, since a patch or a chunk leaks only within itself


class NextInput(NamedTuple):
    """A prediction whose targets are an input, moved along time."""

    edge: Edge
    target: Target
    input: GraphInput
    shift: Shift


class _Reading(NamedTuple):
    """The shares of one prediction's gradient on the inputs before its label, on the label, and after it."""

    element: tuple[int, ...]
    label: int  # the label's time among the inputs
    earlier: float
    own: float
    later: float


def next_inputs(probed: ProbedGraph) -> list[NextInput]:
    if not (probed.inputs or probed.tracer.opens_inputs):
        raise CannotProbe("with inputs other than token ids, it takes 18 steps, or --steps under 18")
    if not probed.inputs:
        raise CannotProbe("it found no layer at which the data enters the graph")
    targets = [each for node in probed.loss_nodes for each in _targets_at(node)]
    if not targets and any(each.note.is_ids and each.note.values.ndim > 1 for each in probed.inputs):
        raise CannotProbe("it found no labels in the loss")
    targets = [each for each in targets if 1 < each[1].values.numel() <= _LARGEST_TARGET]
    found = []
    for edge, target in sorted(targets, key=lambda each: -each[1].values.numel())[:_MOST_TARGETS]:
        size = probed.loss_gradient(edge)
        is_used, values = (
            _array((size if target.class_axis is None else size.amax(target.class_axis)) > 0),
            _array(target.values),
        )
        for each in probed.inputs[:_MOST_INPUTS]:
            is_same_memory = storage_of(each.note.values) == storage_of(target.values)
            for inputs in _contents(each, probed):
                shifts = find_shifts(_array(inputs), values, is_used, is_same_memory)
                found += [NextInput(edge, target, each, shift) for shift in shifts]
    return found


def probe_leak(probed: ProbedGraph, predictions: list[NextInput]) -> dict[str, Any]:
    for edge in dict.fromkeys(each.edge for each in predictions):
        readings = [(each, list(_read(probed, each))) for each in predictions if each.edge == edge]
        readings = [(each, found) for each, found in readings if found]
        leaks = [(each, [reading for reading in found if _leaks(each, reading, found)]) for each, found in readings]
        # If one input is moved and read causally, it is a decoder's, and an encoder may see the whole sequence.
        if any(each.shift.steps and not found for each, found in leaks):
            continue
        for each, found in leaks:
            if found:
                return {"found": _described(probed, each, max(found, key=lambda one: one.own + one.later))}
    return {}


def _targets_at(node: Node) -> Iterator[tuple[Edge, Target]]:
    """The noted ones. Those that a mask has selected, or that are one-hot, are given as classes by position."""
    for note in notes_of(node, Target):
        masks: Any = saved_by(node, "indices") if kind_of(node) == "IndexBackward0" and note.class_axis == 1 else ()
        if len(masks) == 1 and masks[0].dtype == torch.bool and note.values.ndim == 1:
            values = note.values.new_zeros(masks[0].shape).masked_scatter(masks[0], note.values)
            yield node.next_functions[0], note._replace(values=values, class_axis=values.ndim)
        else:
            yield (node, note.output), note
    if kind_of(node) == "MulBackward0" and is_scaling(node):
        edge, name = next(pair for pair in zip(node.next_functions, ("other", "self"), strict=True) if pair[0][0])
        factor, call = saved_by(node, name), note_of(node, Call)
        for axis in {1, factor.ndim - 1} if factor.ndim > 1 and factor.shape == shape_of(*edge) else ():
            if factor.shape[axis] > 1 and _is_one_hot(factor, axis):
                yield edge, Target(edge[1], factor.long().argmax(axis), call.source if call else None, axis)


def _is_one_hot(tensor: Tensor, axis: int) -> bool:
    return bool(((tensor == 0) | (tensor == 1)).all() and (tensor.sum(axis) <= 1).all())


def _contents(entry: GraphInput, probed: ProbedGraph) -> Iterator[Tensor]:
    """What the input holds at each position: its values, and the ids that it stands for."""
    batch = entry.note.batch
    yield batch
    if not entry.note.is_ids:
        yield from (ids for ids in probed.tracer.frozen_ids if ids.shape == batch.shape[:-1])
        if batch.ndim == 3 and _is_one_hot(batch, -1):
            yield batch.argmax(-1)


def _read(probed: ProbedGraph, prediction: NextInput) -> Iterator[_Reading]:
    """Yields nothing if the prediction does not depend on this input."""
    edge, target, entry, shift = prediction
    matches = shift.matches[np.argsort(shift.matches[:, 1], kind="stable")]
    for example, time, place in (matches[int(quantile * len(matches))] for quantile in _SAMPLED):
        index = tuple(map(int, np.unravel_index(place, target.values.shape)))
        if (axis := target.class_axis) is not None:
            index = *index[:axis], int(target.values[index]), *index[axis:]
        (sizes,) = probed.dependence(edge, index, [entry])
        by_time = as_sequences(_array(sizes * (sizes > ROUNDING)), shift.order)[example].max(1).astype(np.float64)
        if total := by_time.sum():
            label = int(time) + shift.steps
            shares = by_time[:label].sum(), by_time[label], by_time[label + 1 :].sum()
            yield _Reading(index, label, *(float(share / total) for share in shares))


def _leaks(prediction: NextInput, reading: _Reading, all_readings: list[_Reading]) -> bool:
    if prediction.shift.steps:
        return bool(reading.own or reading.later)
    # Labels that equal the inputs are an autoencoder's, unless the model is causal.
    return bool(reading.own and reading.earlier) and not any(each.later for each in all_readings)


def _described(probed: ProbedGraph, prediction: NextInput, reading: _Reading) -> dict[str, Any]:
    edge, _, entry, shift = prediction
    length = as_sequences(np.empty(entry.note.batch.shape, dtype=bool), shift.order).shape[1]
    found = {"position": reading.label - shift.steps, "label": reading.label, "share": reading.own + reading.later}
    if not shift.steps:
        return found | {"function": None, "layer": None, "source": prediction.target.source}
    reaches_label = partial(_reaches, length, reading.label)
    return found | probed.locate(edge, reading.element, entry, reaches_label)


def _reaches(length: int, label: int, is_nonzero: Tensor) -> bool | None:
    """Whether the gradient has spread along time as far as the label. A batch as long as time has one slice."""
    axes = [axis for axis, size in enumerate(is_nonzero.shape) if size == length]
    axes = [axis for axis in axes if axis < is_nonzero.ndim - 1] or axes
    slices = [is_nonzero.movedim(axis, 0).reshape(length, -1).any(1) for axis in axes]
    return any(each.sum() > 1 and each[label:].any() for each in slices) if axes else None


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy()
