"""Tests whether a prediction of the next input depends on that input."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from curv._graph.graph import Edge
from curv._record.probes.notes import Target, notes_of
from curv._record.probes.passes import ROUNDING, CannotProbe, GraphInput, ProbedGraph
from curv._record.probes.shifts import Shift, as_sequences, find_shifts
from curv._torch import storage_of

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

    index: tuple[int, ...]
    label: int  # the label's time among the inputs
    earlier: float
    own: float
    later: float


def next_inputs(probed: ProbedGraph) -> list[NextInput]:
    if not probed.inputs:
        raise CannotProbe("it found no layer at which the data enters the graph")
    targets = [((node, note.output), note) for node in probed.loss_nodes for note in notes_of(node, Target)]
    targets = [each for each in targets if 1 < each[1].values.numel() <= _LARGEST_TARGET]
    found = []
    for edge, target in sorted(targets, key=lambda each: -each[1].values.numel())[:_MOST_TARGETS]:
        size = probed.loss_gradient(edge)
        is_used, values = _array((size.amax(1) if target.kind == "classes" else size) > 0), _array(target.values)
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


def _contents(entry: GraphInput, probed: ProbedGraph) -> Iterator[Tensor]:
    """What the input holds at each position: its values, and the ids that it stands for."""
    batch = entry.note.batch
    yield batch
    if not entry.note.is_ids:
        yield from (ids for ids in probed.tracer.frozen_ids if ids.shape == batch.shape[:-1])
        if batch.ndim == 3 and ((batch == 0) | (batch == 1)).all() and (batch.sum(-1) <= 1).all():
            yield batch.argmax(-1)


def _read(probed: ProbedGraph, prediction: NextInput) -> Iterator[_Reading]:
    """Yields nothing if the prediction does not depend on this input."""
    edge, target, entry, shift = prediction
    matches = shift.matches[np.argsort(shift.matches[:, 1], kind="stable")]
    for example, time, place in (matches[int(quantile * len(matches))] for quantile in _SAMPLED):
        index = tuple(map(int, np.unravel_index(place, target.values.shape)))
        if target.kind == "classes":
            index = index[0], int(target.values[index]), *index[1:]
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
    return found | probed.locate(edge, reading.index, entry, reaches_label)


def _reaches(length: int, label: int, is_nonzero: Tensor) -> bool | None:
    """Whether the gradient has spread along time as far as the label. A batch as long as time has one slice."""
    axes = [axis for axis, size in enumerate(is_nonzero.shape) if size == length]
    axes = [axis for axis in axes if axis < is_nonzero.ndim - 1] or axes
    slices = [is_nonzero.movedim(axis, 0).reshape(length, -1).any(1) for axis in axes]
    return any(each.sum() > 1 and each[label:].any() for each in slices) if axes else None


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy()
