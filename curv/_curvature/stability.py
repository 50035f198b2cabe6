"""How an optimizer's momentum, weight decay and parameter groups move its largest stable learning rate.

Around a quadratic with Hessian H, the first mode to diverge flips its sign at every step. Putting that mode
into the update gives `lr · λmax(gain · D⁻¹(H + l2) + decay) < 2` (Cohen et al. 2022, with weight decay added).
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from curv._errors import InputError
from curv._optimizers import unwrapped


class Response(NamedTuple):
    """One parameter's terms in the formula above. `gain` and `decay` include its group's share of the rate."""

    gain: float = 1.0
    l2: float = 0.0
    decay: float = 0.0


def responses(optimizer: Any, parameters: Mapping[str, Tensor]) -> list[Response]:
    """Each parameter's response, in units of the largest group's rate. No optimizer is gradient descent."""
    if optimizer is None:
        return [Response() for _ in parameters]
    groups = unwrapped(optimizer).param_groups
    rates = [float(group["lr"]) for group in groups]
    if not any(rates):  # the first step of a warm-up
        rates = [float(group.get("initial_lr") or 1) for group in groups]
    found = {
        id(parameter): _response(group, rate / max(rates))
        for group, rate in zip(groups, rates, strict=True)
        for parameter in group["params"]
    }
    if found.keys().isdisjoint(map(id, parameters.values())):
        raise InputError("The optimizer holds none of the chosen parameters. Pass this model's optimizer.")
    return [found.get(id(parameter), Response(gain=0.0)) for parameter in parameters.values()]


def _response(group: dict[str, Any], share: float) -> Response:
    if "betas" in group:
        beta = float(group["betas"][0])
        gain = (1 - beta) / (1 + beta)
    elif beta := group["momentum"]:
        gain = (1 + 2 * beta if group.get("nesterov") else 1 - group.get("dampening", 0)) / (1 + beta)
    else:
        gain = 1.0
    if group.get("decoupled_weight_decay"):
        return Response(share * gain, decay=share * group["weight_decay"])
    return Response(share * gain, l2=group["weight_decay"])
