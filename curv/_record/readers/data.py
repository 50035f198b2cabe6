"""What the gradients show about the data, which curv never sees: the size of the inputs, and each batch's labels."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch

from curv._graph.affine import Affine, is_rescaling, producers
from curv._graph.end_layers import first_layers
from curv._graph.loss_part import LossPart, head_of
from curv._logs.model_tags import FIRST_LAYERS, HEAD, TOP_CLASS, TOP_CLASS_EXCESS
from curv._logs.tags import layer_of
from curv._record.readers.base import Tags
from curv._record.readers.first_pass import FirstPassReader, in_rows
from curv._record.slots import Slot
from curv._record.step import RecordedStep
from curv._record.tensors import norms, real_values
from curv._record.transfers import Numbers
from curv._torch import shape_of

_INPUT_READINGS = 5
_MOST_INPUTS = 16


class _Input(NamedTuple):
    weight: Slot
    bias: Slot
    facts: dict[str, Any]


class InputReader(FirstPassReader):
    """A weight's gradient is Σ δ xᵀ and its bias's is Σ δ, so their ratio is about the size of the inputs x."""

    subject = "the size of the inputs"
    _inputs: list[_Input] | None = None
    _first_step, _is_complete = 0, False

    def read(self, step: RecordedStep) -> Tags | None:
        if self.readings >= _INPUT_READINGS:
            return None
        if self._inputs is None:
            self._inputs, self._first_step = self._find(step), self.context.step_number()
        layers, tensors = [], []
        for weight, bias, facts in self._inputs:
            gradients = [_gradient(weight), _gradient(bias)]
            if (value := bias()) is not None and all(each is not None for each in gradients):
                layers.append(facts)
                tensors += [*gradients, real_values(value)]
        return partial(self._describe, step, layers, self.context.transfers.numbers(norms(tensors)) if tensors else [])

    def _find(self, step: RecordedStep) -> list[_Input]:
        named, found = self.named(), []
        layers, self._is_complete = first_layers(step.passes[-1].backward.graph.nodes)
        for layer, activation in layers[:_MOST_INPUTS]:
            if (weight := named.get(id(layer.weight))) and (bias := named.get(id(layer.bias))):
                facts = {"layer": layer_of(weight.name), "fan_in": layer.fan_in, "activation": activation}
                found.append(_Input(weight.slot, bias.slot, facts | {"gradients": []}))
        return found

    def _describe(self, step: RecordedStep, layers: list[dict[str, Any]], sizes: Numbers) -> dict[str, float]:
        for facts, (weight, bias, bias_size) in zip(layers, in_rows(sizes, 3), strict=True):
            facts.setdefault("starts_at_zero", bias_size == 0)
            if math.isfinite((weight + bias) / step.scale) and weight:
                facts["gradients"] = [*facts["gradients"], [weight / step.scale, bias / step.scale]]
        found = [{**each.facts} for each in self._inputs or ()]
        self.context.describe(
            FIRST_LAYERS, {"step": self._first_step, "layers": found, "is_complete": self._is_complete}
        )
        return {}


class LabelReader(FirstPassReader):
    """Under cross-entropy, the last bias's gradient is the mean prediction less each class's share of the batch.

    A single output has two "classes": 1 where the targets are above the predictions, and 0 where they are below.
    """

    subject, reads_every_pass = "the labels", True
    _bias: Slot | None = None

    def read(self, step: RecordedStep) -> Tags | None:
        if not self.readings:
            self._bias = self._find(step)
        if self._bias is None or (gradient := _gradient(self._bias)) is None:
            return None
        values = gradient.flatten()
        lowest, place = (torch.cat([-values, values]) if len(values) == 1 else values).min(0)
        return partial(_label_tags, step, self.transfer([place, lowest]))

    def _find(self, step: RecordedStep) -> Slot | None:
        head = head_of(LossPart(step.passes[-1].backward.edges))
        if not (head and (layer := head.layer) and layer.bias is not None):
            return None
        if layer.bias.numel() not in (head.classes, 1):
            return None
        named = self.named().get(id(layer.bias))
        if named:
            self.context.describe(HEAD, {"layer": layer_of(named.name), "examples": _examples(layer)})
        return named and named.slot


def _gradient(slot: Slot) -> Any:
    value = slot()
    return None if value is None or value.grad is None else real_values(value.grad)


def _label_tags(step: RecordedStep, numbers: Numbers) -> dict[str, float]:
    place, lowest = numbers
    excess = -lowest / step.scale
    return {TOP_CLASS: place, TOP_CLASS_EXCESS: excess} if math.isfinite(excess) else {}


def _examples(head: Affine) -> int:
    """At most the number of independent examples: the head's rows may be positions, whose labels go together."""
    rows = (shape_of(head.output) or (1,))[0]
    shapes = [shape_of(node) for node in producers(head.input, is_rescaling)]
    return min([rows, *(min(shape[:2]) for shape in shapes if len(shape) > 2 and shape[0] != rows)])
