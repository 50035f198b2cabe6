"""The factors D^-½ that take gradients into the coordinates of an optimizer which divides its step by D."""

from collections.abc import Mapping

from torch import Tensor

from curv._optimizers import Divisor
from curv._torch import as_real


def scales_for(found: Mapping[str, Divisor], gradients: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    """Returns each parameter's flat D^-½ for a step with these gradients."""
    return {name: _settled(divisor, gradients.get(name)).flatten().rsqrt_() for name, divisor in found.items()}


def _settled(divisor: Divisor, gradient: Tensor | None) -> Tensor:
    """Returns D after this step. A coordinate with no history gets at least the parameter's root mean square D.

    After one step such a coordinate's D is small, and tiny if its gradient cancels by chance. But that step is bounded
    whatever D is, and later steps raise D to the usual size, so it does not limit the rate."""
    stored = divisor.on(None)
    if gradient is None:
        return stored
    stepped, used = divisor.on(gradient), as_real(gradient) != 0
    usual = (stepped.where(used, 0).square().sum() / used.sum().clamp_min(1)).sqrt()
    return stepped.where(stepped == stored, stepped.maximum(usual))
