"""What an optimizer is, how far it has got, and the diagonal by which an adaptive one divides its update."""

import copy
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from curv._errors import InputError
from curv._torch import as_real, is_sharded

_STALE = 9  # a batch that adds this many times the stored second moment shows that moment to be out of date
_STALE_FROM_STEP = 10  # before it, a moment of a few gradients is often that small by chance
_MAX_BATCH_RATIO = 1000  # of training's batch size to that of a measured batch


class NoStepYet(InputError):
    """The optimizer has no second moments, because it has not taken a step."""


def innermost(optimizer: Any) -> Any:
    """The optimizer itself: accelerate's and Lightning's wrappers both keep it in `.optimizer`."""
    while isinstance(getattr(optimizer, "optimizer", None), optim.Optimizer):
        if isinstance(optimizer, optim.lr_scheduler.LRScheduler):
            break
        optimizer = optimizer.optimizer
    return optimizer


def optimizer_kind(optimizer: optim.Optimizer) -> str:
    """The name of the class of torch.optim that it is or extends. Any other class is named with its package."""
    own = type(optimizer)
    known = (
        kind for kind in own.__mro__ if kind is not optim.Optimizer and kind is getattr(optim, kind.__name__, None)
    )
    return next((kind.__name__ for kind in known), f"{own.__module__.partition('.')[0]}.{own.__name__}")


def steps_taken(optimizer: optim.Optimizer) -> Tensor | float:
    """As its state shows them: infinite if it has a state but no count, and zero if it has no state."""
    state = next(filter(None, optimizer.state.values()), None)
    return state.get("step", math.inf) if isinstance(state, Mapping) else 0.0


def unwrapped(optimizer: Any) -> optim.Optimizer:
    """The innermost optimizer, which must be one whose divisor is known."""
    if not isinstance(optimizer := innermost(optimizer), optim.SGD | optim.Adam | optim.AdamW | optim.RMSprop):
        raise InputError(
            f"curv does not know how {type(optimizer).__name__} scales its update. Pass a torch.optim SGD, "
            "Adam, AdamW or RMSprop, or leave optimizer= out to measure in plain coordinates."
        )
    return optimizer


class Divisor:
    """One parameter's D = √v̂ + ε, in float32 at least. It does not follow the optimizer's later steps."""

    def __init__(self, parameter: Tensor, state: Mapping[str, Any], group: Mapping[str, Any]) -> None:
        self.steps, self._eps = int(state.get("step", 0)), group["eps"]
        parameter = as_real(parameter.detach())
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        # A further step with gradient g would make v̂ into `kept`·v̂ + `gained`·g².
        if "betas" in group:
            beta = float(group["betas"][1])
            self._gained = (1 - beta) / (1 - beta ** (self.steps + 1))
            self._kept = 1 - self._gained
        else:
            self._kept = group["alpha"]
            self._gained = (1 - self._kept) * (self._kept if group["centered"] else 1)
        self._moment = _second_moment(state, group, dtype) if self.steps else torch.zeros_like(parameter, dtype=dtype)
        self._axis: int | None = None  # along which one parameter lies, if there are several

    @property
    def kind(self) -> Hashable:
        """A key that is equal for divisors that can be stacked."""
        moment = self._moment
        return self.steps, self._eps, self._gained, self._kept, moment.shape, moment.dtype, moment.device

    def stacked(self, others: Sequence["Divisor"]) -> "Divisor":
        """The divisor of these parameters together, with each flattened to a row."""
        together = copy.copy(self)
        together._moment, together._axis = as_rows([divisor._moment for divisor in (self, *others)]), 1
        return together

    def on(self, gradient: Tensor | None) -> Tensor:
        """D of the last step, but for coordinates that the optimizer has no record of, such as a new token's.

        Their D is ε, which no step would divide by. They get the D of a step with this `gradient`. A parameter that
        has never had a gradient, and has none now, gets an infinite D, so that D^-½ leaves it out.
        """
        return self.on_squares(None if gradient is None else self._squared(gradient))

    def on_squares(self, squares: Tensor | None, factor: float = 1) -> Tensor:
        """The same for a gradient whose squares are `factor` times these."""
        moment = self._moment if squares is None else self._filled_in(squares, factor)
        divisor = moment.sqrt().add_(self._eps)
        return divisor if self.steps else divisor.masked_fill(moment == 0, torch.inf)

    def remember(self, gradient: Tensor) -> None:
        """Keep what `on(gradient)` gives the unseen coordinates, so that later batches are measured alike."""
        self._moment = self._filled_in(self._squared(gradient), 1)

    def gathered(self) -> "Divisor":
        """The divisor of the whole parameter, if this one is of a shard."""
        if not is_sharded(self._moment):
            return self
        whole = copy.copy(self)
        whole._moment = self._moment.full_tensor()  # type: ignore[attr-defined]
        return whole

    def _squared(self, gradient: Tensor) -> Tensor:
        return as_real(gradient.detach()).to(self._moment.dtype).square()

    def _filled_in(self, squares: Tensor, factor: float) -> Tensor:
        gain = squares * (self._gained * factor)
        unseen = self._is_unseen(gain)
        return torch.where(unseen, gain.add_(self._moment, alpha=self._kept), self._moment)

    def _is_unseen(self, gain: Tensor) -> Tensor:
        """Where the moment is zero, or has all but decayed since a gradient like this one last fed it."""
        if self.steps < _STALE_FROM_STEP:
            return self._moment == 0
        # A batch that is smaller than training's raises all squares alike, which says nothing of any one.
        gained, stored = (each.sum(self._axis, keepdim=True) for each in (gain, self._moment))
        excess = (gained / self._gained / stored).nan_to_num(1).clamp(1, _MAX_BATCH_RATIO)
        return gain > _STALE * excess * self._moment


def as_rows(tensors: Sequence[Tensor]) -> Tensor:
    """Tensors of one shape, each flattened to a row. A lone one is not copied."""
    return (torch.stack(list(tensors)) if len(tensors) > 1 else tensors[0]).reshape(len(tensors), -1)


def _second_moment(state: Mapping[str, Any], group: Mapping[str, Any], dtype: torch.dtype) -> Tensor:
    """v̂, as a new tensor."""
    if "betas" in group:
        moment = as_real(state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]).to(dtype)
        return moment / (1 - float(group["betas"][1]) ** float(state["step"]))
    moment = as_real(state["square_avg"]).to(dtype, copy=True)
    return (moment - as_real(state["grad_avg"]).to(dtype).square()).clamp_min(0) if group["centered"] else moment


def divisors(optimizer: Any, parameters: Mapping[str, Tensor]) -> dict[str, Divisor]:
    """Each parameter's divisor. The result is empty for SGD and for None, which have no preconditioner."""
    if optimizer is None or isinstance(optimizer := unwrapped(optimizer), optim.SGD):
        return {}
    groups = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
    if missing := [name for name, parameter in parameters.items() if id(parameter) not in groups]:
        raise InputError(
            f"The optimizer does not hold {len(missing)} of the parameters, such as {missing[0]!r}. "
            "Pass this model's optimizer, or choose the parameters that it trains with params=."
        )
    if not any(float(state.get("step", 0)) for state in optimizer.state.values()):
        raise NoStepYet(
            f"This {type(optimizer).__name__} has taken no step yet, so it has no preconditioner. "
            "Train for a few steps first, or leave optimizer= out."
        )
    # state is a defaultdict: indexing it would add entries to the user's optimizer.
    return {
        name: Divisor(parameter, optimizer.state.get(parameter, {}), groups[id(parameter)])
        for name, parameter in parameters.items()
    }
