"""The self-check: that the layer rules agree with autograd."""

import torch
from torch import Tensor, nn

from curv._capture.diagnosis import watch_modules
from curv._capture.general import by_example
from curv._capture.tapped_pass import TappedPass
from curv._errors import CurvError
from curv._rows import Rows, tolerance
from curv._torch import in_custom_function
from curv._workload.parameters import describe

# Distinct for up to eight examples, and exact in floating point, so that both passes round alike.
_WEIGHTS = torch.tensor([1, -0.5, 2, -1, 0.5, -2, 0.25, -0.25])


def failing_parameters(tapped: TappedPass) -> set[str]:
    """Those for which a randomly weighted sum of the rows is not what autograd gives for that weighting.

    An unweighted sum would be right even with a wrong batch axis."""
    names = [name for name in tapped.workload.parameters if name in tapped.used - tapped.general]
    if not names:
        return set()
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(tapped.size, generator=generator)
    weights = _WEIGHTS[order % len(_WEIGHTS)]
    if tapped.reorders:  # any two examples may be swapped, so no two share a weight
        weights = weights * (1 + order // len(_WEIGHTS) * len(_WEIGHTS) / tapped.size)
    weights = weights.to(tapped.workload.device, tapped.precision)
    cotangent = [torch.randn(output.shape, generator=generator).to(output) for output in tapped.outputs]
    weighted = [(by_example(part, tapped.size) * weights[:, None].to(part)).view_as(part) for part in cotangent]
    with tapped.taps.active():
        parameters = [tapped.workload.parameters[name] for name in names]
        gradients = torch.autograd.grad(tapped.outputs, parameters, weighted, True, materialize_grads=True)
    expected = dict(zip(names, gradients, strict=True))

    def passes(name: str, rows: Rows) -> bool:
        gradient = expected[name].to_dense().flatten().to(rows.dtype)
        # A true gradient can be zero, as that of attention's key bias is; the mass cannot.
        scale = (rows.mass @ weights.square().to(rows.dtype)).sqrt() + gradient.norm()
        return bool((rows.rmatvec(weights) - gradient).norm() <= tolerance(tapped.resolution) * scale)

    return {name for name, passed in tapped.fast_rows(cotangent, passes, names).items() if not passed}


def require_visible(tapped: TappedPass) -> None:
    """A parameter that the graph does not reach is unused, unless a custom Function hides its use."""
    unused = {id(value): name for name, value in tapped.workload.parameters.items() if name not in tapped.used}

    def see(name: str, module: nn.Module, outputs: list[Tensor]) -> None:
        if in_custom_function() and any(id(value) in unused for value in module.parameters(recurse=False)):
            raise CurvError(
                f"{describe(name, module)} runs inside a custom autograd Function, which hides its graph. "
                "If that is for checkpointing, use `torch.utils.checkpoint`, or switch it off."
            )

    if unused:
        watch_modules(tapped.workload, tapped.evaluation, tapped.evaluation.batch, see)
