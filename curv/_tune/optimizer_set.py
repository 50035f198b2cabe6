"""The optimizers that the user passed to `tune`, stepped together at any learning rate."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from curv import _torch
from curv._errors import InputError
from curv._state.optimizer_state import OptimizerState
from curv._tune.schedule import peak_rate

_SCHEDULE_FREE_PROGRESS = "k", "weight_sum", "lr_max"  # such an optimizer keeps these in its groups, not in its state
_FRAMEWORKS = "accelerate.", "lightning.", "pytorch_lightning."  # their wrappers add nothing to the update


def _base(optimizer: Any) -> Any:
    """The torch optimizer itself, or the one inside a `ScheduleFreeWrapper`, which is no `Optimizer`."""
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
    inner = getattr(given, "optimizer", None)
    is_framework_wrapper = any(kind.__module__.startswith(_FRAMEWORKS) for kind in type(given).__mro__)
    return _listed(inner) if is_framework_wrapper and isinstance(inner, Optimizer) else [given]


class OptimizerSet:
    """One or more optimizers. `rate` is the first parameter group's, and the others keep their proportion to it.

    With `has_schedule`, it is the rate before any scheduler multiplied it."""

    def __init__(self, given: Any, model: nn.Module, has_schedule: bool) -> None:
        self._stepped = _listed(given)
        self.state = OptimizerState(list(map(_base, self._stepped)))
        groups = self.state.groups()
        self.parameters: list[Tensor] = list(
            {id(p): p for g in groups for p in g["params"] if p.requires_grad}.values()
        )
        if set(map(id, self.parameters)).isdisjoint(map(id, model.parameters())):
            raise InputError("The optimizer trains none of this model's parameters. Pass this model's optimizer.")
        self.scheduled = any("initial_lr" in group for group in groups)
        # Early in a warm-up or late in a decay, the rates are near zero, so use `initial_lr` instead.
        self.uses_initial_rates = any(
            float(group.get("lr") or 0) < float(group.get("initial_lr") or 0) / 100 for group in groups
        )
        at_peak = has_schedule or self.uses_initial_rates
        self._rates = [peak_rate(group) if at_peak else float(group.get("lr") or 0) for group in groups]
        self.rate = self._rates[0]
        if not 0 < self.rate < math.inf:
            raise InputError(
                f"The first parameter group needs a positive `lr` to start from, not {groups[0].get('lr')}."
            )
        self.keeps_state = False  # for an optimizer that cannot rebuild its state
        self._has_state = bool(self.state.tensors())

    @property
    def drops_state(self) -> bool:
        """Whether `restart` forgets moments that the user's run will go on with."""
        return self._has_state and not self.keeps_state

    def hooks(self) -> list[Any]:
        """What a training step runs besides the model and the loss: hooks, and the optimizers' own code."""
        on_parameters = [
            read(p) for p in self.parameters for read in (_torch.gradient_hooks, _torch.after_accumulation_hooks)
        ]
        own = [*self.state.other_attributes(), *self._stepped, *map(type, self.state.optimizers)]
        return [*own, *_torch.hooks_on_all_optimizers(), *on_parameters]

    def restart(self) -> None:
        """Forget the moments, which belong to another batch size and rate."""
        self.state.reset(self.keeps_state)
        for optimizer in () if self.keeps_state else self.state.optimizers:
            for group in optimizer.param_groups:
                if "weight_sum" in group:
                    group.update({key: optimizer.defaults.get(key, 0) for key in _SCHEDULE_FREE_PROGRESS})
        for optimizer in self._stepped:
            if callable(train := getattr(optimizer, "train", None)):  # a schedule-free one refuses to step without
                train()

    def step(self, rate: float, gradient: Callable[[], float]) -> float:
        """The loss before one step. `gradient()` fills the gradients and returns the loss."""
        for group, own in zip(self.state.groups(), self._rates, strict=True):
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
