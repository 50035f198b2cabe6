"""From an optimizer and any Hessian product to the largest stable learning rate.

Around a quadratic with Hessian H, the first mode to diverge flips its sign at every step. Putting that mode
into the update gives `lr · λmax(gain · D⁻¹(H + l2) + decay) < 2` (Cohen et al. 2022, with weight decay added).
The noise of a batch of B independent terms excites all directions, and sets a second limit on the rate,
`lr · tr(drift · D⁻¹H) / B < 2`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from curv._capture.preconditioning import scales_for
from curv._errors import InputError
from curv._linalg import hutchinson
from curv._linalg.matrix import Matrix
from curv._optimizers import Divisor, unwrapped
from curv._torch import decouples_weight_decay

SETTLED_STEPS = 100  # before this many steps, an adaptive optimizer's second moments are unreliable
_PEAK_OVER_MEAN = 1.4  # of the loss that noise adds during a run; fitted on the digits in benchmarks/stable_rate.py


class Response(NamedTuple):
    """How an optimizer treats one parameter. All fields but `l2` include its group's rate over the largest rate."""

    gain: float = 1.0  # the step that a gradient of alternating sign causes, for a rate of 1
    drift: float = 1.0  # the same for a constant gradient
    l2: float = 0.0
    decay: float = 0.0


@dataclass(frozen=True)
class UpdateRule:
    """How an optimizer moves the chosen parameters, in units of the largest learning rate among their groups."""

    responses: Sequence[Response]
    sizes: Sequence[int]
    maximizing: frozenset[bool] = frozenset({False})
    caveat: str = ""
    """A warning that the rate is not yet reliable, or empty."""

    @classmethod
    def of(cls, optimizer: Any, parameters: Mapping[str, Tensor]) -> "UpdateRule":
        """Reads the rule from an optimizer, or gives gradient descent for None. Parameters outside it get a gain of
        0."""
        sizes = [parameter.numel() for parameter in parameters.values()]
        if optimizer is None:
            return cls([Response() for _ in sizes], sizes)
        optimizer, chosen = unwrapped(optimizer), [id(parameter) for parameter in parameters.values()]
        groups = [group for group in optimizer.param_groups if not set(map(id, group["params"])).isdisjoint(chosen)]
        if not groups:
            raise InputError("The optimizer holds none of the chosen parameters. Pass this model's optimizer.")
        rates = [float(group["lr"]) for group in groups]
        if not any(rates):  # the first step of a warm-up
            rates = [float(group.get("initial_lr") or 1) for group in groups]
        found = {
            id(parameter): _response(group, rate / max(rates), decouples_weight_decay(optimizer, group))
            for group, rate in zip(groups, rates, strict=True)
            for parameter in group["params"]
        }
        responses = [found.get(key, Response(gain=0.0, drift=0.0)) for key in chosen]
        maximizing = frozenset(bool(group.get("maximize")) for group in groups)
        return cls(responses, sizes, maximizing, _caveat(optimizer, parameters))

    @property
    def sign(self) -> int:
        """−1 if the optimizer climbs the loss, and so descends its negative."""
        if len(self.maximizing) > 1:
            raise InputError(
                "Some of the optimizer's groups maximize and others minimize, so no one curvature sets their rate. "
                "Choose one side with `params`."
            )
        return -1 if True in self.maximizing else 1

    def sharpness(self, hessian: Matrix, scale: Tensor | None, factor: float) -> Matrix:
        """gain · D⁻¹(factor · H + l2) + decay, made symmetric. `scale` is D^-½."""
        gain = self._spread("gain", hessian)
        if scale is not None:
            gain.mul_(scale).mul_(scale)
        shift = self._spread("l2", hessian).mul_(gain).add_(self._spread("decay", hessian))
        core = _between(hessian, gain.sqrt_())
        return replace(
            core,
            multiply=lambda vectors: core.multiply(vectors).mul_(factor).addcmul_(vectors, shift),
            capacity=core.capacity - 1,
        )

    def noise_weights(self, hessian: Matrix, scale: Tensor | None) -> Tensor:
        """The diagonal S for which tr(S H S) = tr(drift · D⁻¹H)."""
        root = self._spread("drift", hessian).sqrt_()
        return root if scale is None else root.mul_(scale)

    def _spread(self, term: str, like: Matrix) -> Tensor:
        """Returns one field of `responses` for each coordinate, as (P,)."""
        flat = like.empty(1)[0]
        for part, response in zip(flat.split(list(self.sizes)), self.responses, strict=True):
            part.fill_(getattr(response, term))
        return flat


def _response(group: Mapping[str, Any], share: float, decoupled: bool) -> Response:
    if "betas" in group:
        beta = float(group["betas"][0])
        gain, drift = (1 - beta) / (1 + beta), 1.0
    elif beta := group["momentum"]:
        intake = 1 - group.get("dampening", 0)
        gain = (1 + 2 * beta if group.get("nesterov") else intake) / (1 + beta)
        drift = intake / (1 - beta) if beta < 1 else math.inf
    else:
        gain = drift = 1.0
    if decoupled:
        return Response(share * gain, share * drift, decay=share * group["weight_decay"])
    return Response(share * gain, share * drift, l2=group["weight_decay"])


def _caveat(optimizer: torch.optim.Optimizer, parameters: Mapping[str, Tensor]) -> str:
    """Returns a warning if an adaptive optimizer has taken too few steps, and else an empty string."""
    steps = max(int(optimizer.state.get(parameter, {}).get("step", 0)) for parameter in parameters.values())
    if isinstance(optimizer, torch.optim.SGD) or steps >= SETTLED_STEPS:
        return ""
    return (
        f"{type(optimizer).__name__}'s state is too young to trust, after {steps} step{'s' * (steps != 1)}: its second "
        "moments and the curvature still move fast, and the largest stable rate can be far too high. "
        f"Measure again after {SETTLED_STEPS} steps, or use `curv.tune`"
    )


def _between(matrix: Matrix, diagonal: Tensor) -> Matrix:
    """S A S, for the diagonal S."""
    return replace(
        matrix,
        multiply=lambda vectors: matrix.multiply(vectors * diagonal).mul_(diagonal),
        capacity=matrix.capacity - 2,
    )


def flat_scale(found: Mapping[str, Divisor], gradients: Mapping[str, Tensor | None]) -> Tensor | None:
    """Returns D^-½ for a step with these gradients, as (P,), or None if the optimizer has no divisor D."""
    return torch.cat([*scales_for(found, gradients).values()]) if found else None


def estimated_trace(matrix: Matrix, diagonal: Tensor, products: int, generator: torch.Generator) -> float:
    """tr(S A S), by Hutch++."""
    return float(hutchinson.deflated_sum(_between(matrix, diagonal), hutchinson.trace_sample, products, generator)[0])


def rate_from(top: float, noise: float = 0.0) -> float:
    """Returns the largest rate within both limits, from λmax and the noise's trace over B. It may be infinite.

    The limits are combined in quadrature. A plain sum would hold only if the sharpest direction had the whole trace."""
    total = math.hypot(max(top, 0), _PEAK_OVER_MEAN * max(noise, 0))
    return 2 / total if total else math.inf
