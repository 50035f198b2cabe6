"""The diagonal by which an adaptive optimizer divides its update."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, optim

from curv._errors import InputError


class NoStepYet(InputError):
    """The optimizer has no second moments, because it has not taken a step."""


def unwrapped(optimizer: Any) -> optim.Optimizer:
    """The torch optimizer itself: accelerate's and Lightning's wrappers both keep it in `.optimizer`."""
    while isinstance(getattr(optimizer, "optimizer", None), optim.Optimizer):
        if isinstance(optimizer, optim.lr_scheduler.LRScheduler):
            break
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, optim.SGD | optim.Adam | optim.AdamW | optim.RMSprop):
        raise InputError(
            f"curv does not know how {type(optimizer).__name__} scales its update. Pass a torch.optim SGD, "
            "Adam, AdamW or RMSprop, or leave optimizer= out to measure in plain coordinates."
        )
    return optimizer


def denominators(optimizer: Any, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """D = √v̂ + ε of the optimizer's last step, for each parameter, in float32 at least.

    The result is empty for SGD and for None, which have no preconditioner. A parameter that the optimizer
    holds but has never moved (an unused one) gets an infinite D, so that D^-½ leaves it out.
    """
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
        name: _denominator(parameter, optimizer.state.get(parameter, {}), groups[id(parameter)])
        for name, parameter in parameters.items()
    }


def _denominator(parameter: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    if not float(state.get("step", 0)):
        return torch.full_like(parameter, torch.inf, dtype=dtype)
    if "square_avg" in state:
        moment = state["square_avg"].to(dtype)
        if group["centered"]:
            moment = (moment - state["grad_avg"].to(dtype).square()).clamp_min(0)
    else:
        moment = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"].to(dtype)
        moment = moment / (1 - float(group["betas"][1]) ** float(state["step"]))
    return moment.sqrt() + group["eps"]
