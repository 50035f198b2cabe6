"""The user's optimizers as one black box, which can be restarted at any rate and given back as found."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from curv._errors import InputError, from_signal_handler
from curv._torch import hooks_on_all_optimizers
from curv._tree import map_tensors, tensors_in

_SCHEDULE_FREE_PROGRESS = "k", "weight_sum", "lr_max"  # such an optimizer keeps these in its groups, not in its state


def _base(optimizer: Any) -> Any:
    """What holds the groups and the state. A `ScheduleFreeWrapper` takes steps of its own around that."""
    return optimizer if isinstance(optimizer, Optimizer) else getattr(optimizer, "base", None)


def _listed(given: Any) -> list[Optimizer]:
    """The optimizers in a list, in a wrapper, or in what Lightning's `configure_optimizers` returns."""
    if isinstance(given, Mapping):
        return _listed(given.get("optimizer"))
    if isinstance(given, tuple | list) and given:
        with_schedulers = isinstance(given[0], tuple | list)
        return [one for item in (given[0] if with_schedulers else given) for one in _listed(item)]
    if not isinstance(_base(given), Optimizer):
        raise InputError(f"`optimizer` must be a torch optimizer or a list of them, not {given!r}.")
    inner = getattr(given, "optimizer", None)  # as accelerate and Lightning wrap it
    return _listed(inner) if isinstance(inner, Optimizer) else [given]


def configured_by(model: nn.Module) -> Any:
    """A LightningModule's optimizers: its Trainer's if it has them, or else new ones."""
    if not hasattr(model, "configure_optimizers"):
        raise InputError("Pass `optimizer=`: the one that you train with, or a list of them.")
    if not getattr(model, "automatic_optimization", True):
        raise InputError(
            "This module steps its own optimizers. Pass `optimizer=`, and a `training_step=` that does not."
        )
    try:
        trainer: Any = model.trainer
    except (AttributeError, RuntimeError) as error:  # Lightning raises the latter when none is attached
        if from_signal_handler(error):
            raise
        trainer = None
    try:
        return getattr(trainer, "optimizers", None) or model.configure_optimizers()  # type: ignore[operator]
    except RuntimeError as error:
        if from_signal_handler(error):
            raise
        raise InputError(f"`configure_optimizers` failed outside a Trainer ({error}). Pass `optimizer=`.") from error


class Optimizers:
    """`rate` is the first parameter group's. The other groups keep their proportion to it."""

    def __init__(self, given: Any, model: nn.Module) -> None:
        self._stepped = _listed(given)
        self.each: list[Optimizer] = list(map(_base, self._stepped))
        self._found = [dict(vars(optimizer)) for optimizer in self.each]
        groups = self._groups()
        self.parameters: list[Tensor] = list(
            {id(p): p for g in groups for p in g["params"] if p.requires_grad}.values()
        )
        if set(map(id, self.parameters)).isdisjoint(map(id, model.parameters())):
            raise InputError("The optimizer trains none of this model's parameters. Pass this model's optimizer.")
        self.scheduled = any("initial_lr" in group for group in groups)
        # Early in a warm-up or late in a decay, the rates tell neither where to start nor the groups' proportion.
        self.unwound = any(float(group.get("lr") or 0) < float(group.get("initial_lr") or 0) / 100 for group in groups)
        key = "initial_lr" if self.unwound else "lr"
        self._rates = [float(group.get(key, group.get("lr")) or 0) for group in groups]
        self.rate = self._rates[0]
        if not 0 < self.rate < math.inf:
            raise InputError(
                f"The first parameter group needs a positive `lr` to start from, not {groups[0].get('lr')}."
            )
        self.keeps_state = False  # for an optimizer that cannot rebuild its state

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.each for group in optimizer.param_groups]

    def attachments(self) -> list[Any]:
        """All that a step can reach apart from the groups and the state: hooks, and a subclass's own attributes."""
        own = [value for found in self._found for name, value in found.items() if name not in ("state", "param_groups")]
        return [*own, *self._stepped, *map(type, self.each), *hooks_on_all_optimizers()]

    def own_state(self) -> list[Tensor]:
        return [tensor for found in self._found for tensor in tensors_in(list(found["state"].values()))]

    @contextmanager
    def borrowed(self, offload: bool) -> Iterator[None]:
        """Branches get groups and states of their own, so the user's are never written to."""
        with ExitStack() as stack:
            for optimizer, found in zip(self.each, self._found, strict=True):
                stack.callback(vars(optimizer).update, found)
                stack.callback(vars(optimizer).clear)
            for tensor in self.own_state() if offload else ():
                stack.callback(_move, tensor, tensor.device)
                _move(tensor, torch.device("cpu"))
            yield

    def restart(self) -> None:
        """Forget the moments, which belong to another batch size and rate."""
        for optimizer, found in zip(self.each, self._found, strict=True):
            vars(optimizer).update(found)
            optimizer.param_groups = [
                {key: value if key == "params" else map_tensors(torch.clone, value) for key, value in group.items()}
                for group in found["param_groups"]
            ]
            optimizer.state = defaultdict(dict)
            for parameter, state in found["state"].items() if self.keeps_state else ():
                optimizer.state[parameter] = _copied_for(parameter, state)
            for group in optimizer.param_groups:
                if "weight_sum" in group and not self.keeps_state:
                    group.update({key: optimizer.defaults.get(key, 0) for key in _SCHEDULE_FREE_PROGRESS})
        for optimizer in self._stepped:
            if callable(train := getattr(optimizer, "train", None)):  # a schedule-free one refuses to step without
                train()

    def step(self, rate: float, gradient: Callable[[], float]) -> float:
        """The loss before one step. `gradient()` fills the gradients and returns the loss."""
        for group, own in zip(self._groups(), self._rates, strict=True):
            group["lr"] = own * rate / self.rate
        loss = gradient()
        if math.isfinite(loss):
            for optimizer in self._stepped:
                optimizer.step(*([gradient] if _needs_closure(type(optimizer)) else []))  # type: ignore[arg-type]
        return loss


@cache
def _needs_closure(kind: type[Optimizer]) -> bool:
    closure = inspect.signature(kind.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _move(tensor: Tensor, device: torch.device) -> None:
    tensor.data = tensor.data.to(device)


def _copied_for(parameter: Tensor, state: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to(parameter.device if tensor.ndim else tensor.device, copy=True), state)
