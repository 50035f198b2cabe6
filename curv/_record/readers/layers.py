"""Each layer's gradient, update and weights: the figures that show where a fault begins."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from curv._logs.tags import SHARD, by_layer, layer_of, layer_shares
from curv._record.readers.base import Reader, Tags
from curv._record.slots import Slot
from curv._record.step import RecordedStep
from curv._record.tensors import norms, real_values, sample
from curv._record.trained import Named
from curv._record.transfers import Numbers
from curv._torch import differences, shard

_FEW = 64
_SAMPLE = 1 << 14  # weights of one tensor; a copy of them all could exhaust the memory of the optimizer's step
_OUTPUTS_FIRST = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention


@dataclass
class _Reading:
    """What has been read of one step."""

    step: RecordedStep
    gradients: list[tuple[list[Slot], Numbers]] = field(default_factory=list)  # norms
    is_unclipped: bool = False
    has_own_gradients: bool = True  # False where the script may have moved them to master weights
    weights: dict[Slot, Tensor] = field(default_factory=dict)  # samples from before the update
    is_from_step_call: bool = False  # whether the samples were taken at an optimizer's step()
    slots: dict[int, Slot] = field(default_factory=dict)  # by the parameters' ids


class _Sampled(NamedTuple):
    slot: Slot
    name: str
    multiple: float  # the parameter's size over its sample's
    usual_sq_norm: int


class LayerReader(Reader):
    subject = "the layers"
    _reading: _Reading | None = None

    def after_backward(self, step: RecordedStep) -> None:
        reading = self._of(step)
        reading.gradients, reading.is_unclipped = [self._gradient_norms(self.context.trained.slots)], True

    def before_update(self, step: RecordedStep, optimizer: Optimizer | None) -> None:
        reading, slots = self._of(step), self.context.trained.slots
        if not reading.weights or (optimizer and not reading.is_from_step_call):  # SAM moves them after its pass
            trained = ((slot, value) for slot in slots if (value := slot()) is not None and value.requires_grad)
            reading.weights = {slot: _sample(value).clone() for slot, value in trained if shard(value).numel()}
            reading.is_from_step_call = optimizer is not None
        if optimizer and step.is_in_backward:  # each gradient exists only for its own optimizer's step
            reading.slots, reading.is_unclipped = reading.slots or {id(slot()): slot for slot in slots}, True
            own = (reading.slots.get(id(value)) for group in optimizer.param_groups for value in group["params"])
            reading.gradients.append(self._gradient_norms(filter(None, own)))
        elif not reading.gradients:
            reading.gradients = [self._gradient_norms(slots)]

    def after_update(self, step: RecordedStep) -> Tags | None:
        reading, self._reading = self._of(step), None
        samples, reading.weights = reading.weights, {}
        sampled, before, after = [], [], []
        for named in self.context.trained.description.parameters if samples else ():
            if (old := samples.get(named.slot)) is not None and (value := named.slot()) is not None:
                new = _sample(value)
                if new.shape == old.shape and new.device == old.device:  # a script may replace a parameter
                    multiple = value.numel() * (1 + value.is_complex()) / new.numel()
                    sampled.append(_Sampled(named.slot, named.name, multiple, _usual_sq_norm(named, value)))
                    before.append(old)
                    after.append(new)
        if not sampled:
            return None
        weights = self.context.transfers.numbers(norms(before))
        updates = self.context.transfers.numbers(norms(differences(after, before)))
        return partial(_tags, reading, sampled, weights, updates, self.context.trained.is_sharded)

    def _of(self, step: RecordedStep) -> _Reading:
        if self._reading is None or self._reading.step is not step:
            self._reading = _Reading(step, has_own_gradients=self.context.trained.is_direct)
        return self._reading

    def _gradient_norms(self, slots: Iterable[Slot]) -> tuple[list[Slot], Numbers]:
        gradients = ((slot, value.grad) for slot in slots if (value := slot()) is not None and value.is_leaf)
        held = {slot: real_values(gradient) for slot, gradient in gradients if gradient is not None}
        return list(held), self.context.transfers.numbers(norms(list(held.values()))) if held else []


def _tags(
    reading: _Reading, sampled: list[_Sampled], weight_norms: Numbers, update_norms: Numbers, is_sharded: bool
) -> dict[str, float]:
    def squares(of_samples: Numbers) -> dict[str, float]:
        return {each.name: norm * norm * each.multiple for each, norm in zip(sampled, of_samples, strict=True)}

    prefix, weights, tags = SHARD if is_sharded else "", squares(weight_norms), {}
    if reading.step.is_taken:
        seen = {slot: norm for slots, each in reading.gradients for slot, norm in zip(slots, each, strict=True)}
        gradients = {each.name: (norm := seen.get(each.slot, 0.0)) * norm for each in sampled}
        if reading.is_unclipped and not (is_sharded or math.isnan(reading.step.scale)):
            tags["train/grad_norm"] = math.sqrt(sum(gradients.values())) / reading.step.scale
        if seen or reading.has_own_gradients:
            tags |= layer_shares(f"{prefix}grad_share", gradients)
        updates = by_layer(squares(update_norms))
        for layer, size in by_layer(weights).items():
            tags[f"{layer}/{prefix}update_ratio"] = math.sqrt(updates[layer] / size) if size else math.nan
    for each in sampled:
        if each.usual_sq_norm:
            tag = f"{layer_of(each.name)}/{prefix}weight_scale"
            tags[tag] = max(math.sqrt(weights[each.name] / each.usual_sq_norm), tags.get(tag, 0.0))
    return tags


def _sample(parameter: Tensor) -> Tensor:
    values = sample(parameter, _SAMPLE)
    return values if values.element_size() >= 4 else values.float()


def _usual_sq_norm(named: Named, parameter: Tensor) -> int:
    """Of a weight that keeps its input's size: variance 1 / fan-in for a matrix, else 1. Zero for what is no weight."""
    key = named.name.rpartition(".")[2]
    if "weight" not in key:  # of unknown layout; a few numbers, such as a temperature, may have any size
        return 0 if "bias" in key or parameter.numel() < _FEW else parameter.numel()
    if key == "weight_g":
        return 0
    if parameter.ndim < 2 or issubclass(named.owner, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm):
        return parameter.numel()
    if issubclass(named.owner, _OUTPUTS_FIRST):
        return parameter.shape[0]
    return parameter.numel() // min(parameter.shape[-2:])  # either may be the fan-in; the smaller raises no false alarm
