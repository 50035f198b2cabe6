"""The calls that a step makes on its gradients, in order, each with the gradient's size before and after it."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

from curv._logs.loop_records import CALLS, Call, to_json
from curv._logs.tags import layer_of
from curv._record.backward import RecordedBackward, call_site
from curv._record.readers.base import GradientCall, Reader, ReaderContext, Tags
from curv._record.slots import Slot
from curv._record.source import user_line
from curv._record.step import RecordedStep
from curv._record.tensors import norms, real_values, sample
from curv._record.transfers import Number, Numbers
from curv._torch import sequence_number

_MOST_TENSORS = 512  # of a larger model, an evenly spaced part is read
_MOST_CALLS = 48  # of a step; the middle ones of a longer step are dropped
_MOST_IDLE_READINGS = 64  # between two passes of the run, so that a run that has stopped training costs nothing
_STEPS_WITH_LARGEST = 12
_SIGNS, _NAMED_LAYERS = 256, 3


class _Size(NamedTuple):
    slots: list[Slot]  # that have a gradient
    norms: Numbers
    largest: Number

    def by_slot(self) -> dict[Slot, float]:
        return dict(zip(self.slots, self.norms, strict=True))


@dataclass
class _Noted:
    """A call whose numbers may still be on the accelerator."""

    call: Call
    before: _Size | None
    after: _Size | None = None
    numbers: dict[str, Number] = field(default_factory=dict)  # for fields of `call`
    backward: RecordedBackward | None = None  # if it passed through this model to reach another
    clipped: set[Slot] = field(default_factory=set)  # of the slots in `before`
    left: _Size | None = None  # for a step's first pass: the gradient as the last update, or a clip since, left it


class GradientCallReader(Reader):
    subject = "the calls on the gradients"

    def __init__(self, context: ReaderContext) -> None:
        super().__init__(context)
        self._calls = WeakKeyDictionary[RecordedStep, list[_Noted]]()
        self._before: _Size | None = None  # at the start of the call in progress
        self._before_pass: _Size | None = None
        self._left: tuple[int, _Size | None] = -1, None  # the step that finds these gradients, and their size
        self._signs: dict[Slot, Tensor] = {}  # of a few gradients, after the last pass
        self._sites: dict[object, int] = {}
        self._idle_readings = 0

    def before_backward(self, step: RecordedStep, backward: RecordedBackward) -> None:
        self._before_pass = self._size()

    def after_backward(self, step: RecordedStep) -> None:
        self._idle_readings, backward = 0, step.passes[-1].backward
        for earlier in self._calls.get(step, ()):
            if earlier.backward and earlier.backward.is_used:
                earlier.call = earlier.call._replace(is_for_other=True)
        site = self._sites.setdefault(call_site(), len(self._sites))
        call = Call("backward", user_line(), site=site, is_shared=backward.runs > 1)
        noted = _Noted(call, self._before_pass, self._size())
        noted.backward = backward if call.is_shared and self._has_last_layer(backward) else None
        noted.left = self._left[1] if self._left[0] == self.context.step_number() else None
        self._before_pass, self._left = None, (-1, None)
        # From both ends: a multi-task method may replace only the gradients of the trunk.
        slots = noted.after.slots if noted.after else []
        self._signs = self._read_signs([*slots[:2], *slots[len(slots) // 2 :][:1], *slots[-2:]])
        self._add(step, noted)

    def before_call(self, step: RecordedStep) -> None:
        self._before = self._size()

    def after_call(self, step: RecordedStep, call: GradientCall) -> None:
        before, self._before = self._before, None
        if before is None or (call.name == "zero_grad" and not before.slots):
            return
        given = set(map(id, call.parameters or ()))
        if given and given.isdisjoint(map(id, self.context.trained.parameters())):
            return
        after = before if call.name == "unscale" else self._size()
        noted = _Noted(Call(call.name, user_line(), is_empty=call.parameters == []), before, after)
        if call.number is not None:
            noted.numbers["limit" if call.name == "clip" else "scale"] = self.context.transfers.number(call.number)
        if call.name == "clip":
            self._left = self._left[0], after
            noted.clipped = {slot for slot in before.slots if id(slot()) in given}
        self._add(step, noted)

    def before_update(self, step: RecordedStep, optimizer: Optimizer | None) -> None:
        if optimizer and self.context.trained.is_direct and step.passes and not step.hides_groups:
            noted = _Noted(Call("step", user_line()), self._size())
            now = self._read_signs(list(self._signs))
            flips = [(now[slot] * old < 0).any() for slot, old in self._signs.items() if _are_alike(now.get(slot), old)]
            noted.numbers = {f"flip {k}": self.context.transfers.number(flip.float()) for k, flip in enumerate(flips)}
            self._add(step, noted)

    def after_update(self, step: RecordedStep) -> Tags | None:
        calls, after = self._calls.pop(step, []), self._size()
        self._left, self._signs, self._sites = (self.context.step_number() + 1, after), {}, {}
        self._before_pass = None
        if not (calls and step.is_taken):
            return None
        if calls[-1].call.name != "step":
            calls.append(_Noted(Call("step"), None))
        calls[-1].after = after
        return partial(
            self._write, calls, {each.slot: each.name for each in self.context.trained.description.parameters}
        )

    def _add(self, step: RecordedStep, noted: _Noted) -> None:
        calls = self._calls.setdefault(step, [])
        calls.append(noted)
        if len(calls) > _MOST_CALLS:
            del calls[_MOST_CALLS // 2]

    def _size(self) -> _Size | None:
        self._idle_readings += 1
        if self._idle_readings > _MOST_IDLE_READINGS:
            return None
        slots, transfers = self.context.trained.slots, self.context.transfers
        gradients = _gradients(slots[:: len(slots) // _MOST_TENSORS + 1])
        if not (values := list(gradients.values())):
            return _Size([], [], 0.0)
        is_early = self.context.step_number() < _STEPS_WITH_LARGEST
        largest = transfers.number(norms(values, math.inf).max()) if is_early else math.nan
        return _Size(list(gradients), transfers.numbers(norms(values)), largest)

    def _read_signs(self, slots: list[Slot]) -> dict[Slot, Tensor]:
        return {slot: sample(gradient, _SIGNS).sign() for slot, gradient in _gradients(slots).items()}

    def _has_last_layer(self, backward: RecordedBackward) -> bool:
        """Whether the parameter that the forward pass used last is this run's, as a GAN's discriminator's is."""
        leaves = backward.graph.leaves
        uses = [
            (sequence_number(node), key)
            for node in backward.graph.nodes
            for source, _ in node.next_functions
            if (key := id(getattr(source, "variable", None))) in leaves
        ]
        return bool(uses) and max(uses)[1] in map(id, self.context.trained.parameters())

    def _write(self, calls: list[_Noted], names: dict[Slot, str]) -> dict[str, float]:
        first_pass = next((noted for noted in calls if noted.call.name == "backward"), None)
        if first_pass:
            layers = dict.fromkeys(layer_of(names[slot]) for slot in _kept(first_pass) if slot in names)
            sizes = first_pass.after.by_slot() if first_pass.after else {}
            keeps_all = bool(layers) and all(layer_of(names[k]) in layers for k in names if sizes.get(k))
            first_pass.call = first_pass.call._replace(kept_layers=list(layers)[:_NAMED_LAYERS], keeps_all=keeps_all)
        used = _layers_with_gradient(calls[-1].before, names)
        for noted in calls:
            if noted.call.name == "backward" and used:
                lost = [layer for layer in _layers_with_gradient(noted.after, names) if layer not in used]
                noted.call = noted.call._replace(lost_layers=lost[:_NAMED_LAYERS])
        reached_later = set[Slot]()
        for noted in reversed(calls):
            if noted.clipped and reached_later and reached_later.isdisjoint(noted.clipped):
                noted.call = noted.call._replace(is_for_part=True)
            elif noted.call.name == "backward" and noted is not first_pass and noted.before and noted.after:
                before = noted.before.by_slot()
                reached_later |= {slot for slot, norm in noted.after.by_slot().items() if norm != before.get(slot, 0)}
        self.context.describe(CALLS, to_json([_finished(noted) for noted in calls]))
        return {}


def _gradients(slots: list[Slot]) -> dict[Slot, Tensor]:
    gradients = ((slot, value.grad) for slot in slots if (value := slot()) is not None and value.is_leaf)
    values = ((slot, real_values(gradient)) for slot, gradient in gradients if gradient is not None)
    return {slot: value for slot, value in values if value.numel()}


def _layers_with_gradient(size: _Size | None, names: dict[Slot, str]) -> dict[str, None]:
    by_slot = size.by_slot() if size else {}
    return dict.fromkeys(layer_of(names[slot]) for slot, norm in by_slot.items() if norm != 0 and slot in names)


def _are_alike(first: Tensor | None, second: Tensor) -> bool:
    return first is not None and first.shape == second.shape and first.device == second.device


def _kept(first_pass: _Noted) -> list[Slot]:
    """The parameters that had a gradient before the pass, unless the script has changed it since the last update."""
    before = first_pass.before.by_slot() if first_pass.before else {}
    left = first_pass.left.by_slot() if first_pass.left else before
    return [slot for slot, norm in before.items() if norm != 0 and (left.get(slot) == norm or not math.isfinite(norm))]


def _finished(noted: _Noted) -> Call:
    numbers = {key: float(value) for key, value in noted.numbers.items()}
    fields: dict[str, Any] = {key: value for key, value in numbers.items() if key in Call._fields}
    fields["is_replaced"] = any(value for key, value in numbers.items() if key not in Call._fields)
    for when, size in ("before", noted.before), ("after", noted.after):
        if size:
            fields[f"norm_{when}"], fields[f"largest_{when}"] = math.hypot(*size.norms), float(size.largest)
    return noted.call._replace(**fields)
