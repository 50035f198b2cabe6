"""How the weights start: the gain of the layers that set the output's size, and layers whose units are all alike."""

import math
from functools import partial

import torch
from torch import Tensor

from curv._graph.affine import Affine, affine_of
from curv._graph.end_layers import last_layers
from curv._graph.loss_part import LossPart
from curv._logs.model_tags import GAINS, IDENTICAL_UNITS
from curv._logs.tags import layer_of
from curv._record.backward import RecordedBackward
from curv._record.readers.base import Tags
from curv._record.readers.first_pass import FirstPassReader, in_rows
from curv._record.step import RecordedStep
from curv._record.tensors import norms, real_values
from curv._record.transfers import Numbers
from curv._torch import sequence_number

_SECOND_READING = 4  # the detailed step by which a layer that starts at zero on purpose has a gradient
_FEWEST_UNITS = 4
_MOST_LAYERS = 32  # next to the data; a constant start is given to a whole model, so these show it
_ALIKE = 1e-4  # of the weights' size; equal rows of a product may round differently


class InitialWeightsReader(FirstPassReader):
    subject = "the initial weights"

    def read(self, step: RecordedStep) -> Tags | None:
        if self.context.trained.is_sharded or self.readings not in (0, _SECOND_READING):
            return None
        return (self._identical_units if self.readings else self._gains)(step.passes[-1].backward)

    def _gains(self, backward: RecordedBackward) -> Tags:
        """A layer's gain is the size of its outputs for inputs of size 1: its weights' RMS times √fan-in."""
        found, is_chain = last_layers(LossPart(backward.edges))
        named, first_uses = self.named(), _first_uses(backward)
        layers = [first_uses.get(id(layer.weight), layer) for layer in found if id(layer.weight) in named]
        sizes = self._numbers([real_values(layer.weight) for layer in layers])
        shapes = [(layer_of(named[id(each.weight)].name), each.fan_in, each.weight.numel()) for each in layers]
        return partial(self._describe_gains, self.context.step_number(), shapes, sizes, is_chain)

    def _describe_gains(
        self, step: int, shapes: list[tuple[str, int, int]], sizes: Numbers, is_chain: bool
    ) -> dict[str, float]:
        layers = [
            {"layer": name, "fan_in": fan_in, "gain": size * math.sqrt(fan_in / count)}
            for (name, fan_in, count), size in zip(shapes, sizes, strict=True)
            if count and math.isfinite(size)
        ]
        self.context.describe(GAINS, {"step": step, "layers": layers, "is_chain": is_chain})
        return {}

    def _identical_units(self, backward: RecordedBackward) -> Tags:
        """Units with equal weights and equal gradients stay equal."""
        layers = _first_uses(backward)
        names, units, tensors = list[str](), list[int](), list[Tensor]()
        for key, named in self.named().items():
            if (layer := layers.get(key)) is None or (gradient := layer.weight.grad) is None or gradient.is_sparse:
                continue
            count = layer.weight.numel() // max(layer.fan_in, 1)
            if count >= _FEWEST_UNITS and count in layer.weight.shape and len(names) < _MOST_LAYERS:
                names.append(layer_of(named.name))
                units.append(count)
                for tensor in map(real_values, (layer.weight, gradient)):
                    lowest, highest = torch.aminmax(tensor, dim=layer.weight.shape.index(count))
                    tensors += [highest - lowest, highest]
        return partial(self._describe_units, self.context.step_number(), names, units, self._numbers(tensors))

    def _describe_units(self, step: int, names: list[str], units: list[int], sizes: Numbers) -> dict[str, float]:
        rows = zip(names, units, in_rows(sizes, 4), strict=True)
        layers = [
            {"layer": name, "units": count, "is_zero": size == 0}
            for name, count, (spread, size, gradient_spread, gradient_size) in rows
            if spread <= _ALIKE * size < math.inf and gradient_spread <= _ALIKE * gradient_size
        ]
        self.context.describe(IDENTICAL_UNITS, {"step": step, "layers": layers})
        return {}

    def _numbers(self, tensors: list[Tensor]) -> Numbers:
        return self.context.transfers.numbers(norms(tensors)) if tensors else []


def _first_uses(backward: RecordedBackward) -> dict[int, Affine]:
    """Each weight's earliest call. A loss that holds derivatives uses it again transposed, with another fan-in."""
    layers = filter(None, map(affine_of, backward.graph.nodes))
    return {id(each.weight): each for each in sorted(layers, key=lambda each: -sequence_number(each.output))}
