"""The self-check: that the layer rules agree with autograd."""

import torch
from torch import Tensor, nn

from curv._capture.diagnosis import watch_modules
from curv._capture.general import by_example
from curv._capture.tapped_pass import Trace
from curv._capture.taps import describe
from curv._errors import CurvError
from curv._rows import Rows, tolerance

# Distinct for up to eight examples, and exact in floating point, so that both passes round alike.
_WEIGHTS = torch.tensor([1, -0.5, 2, -1, 0.5, -2, 0.25, -0.25])


def failing_parameters(trace: Trace) -> set[str]:
    """Those for which a randomly weighted sum of the rows is not what autograd gives for that weighting.

    An unweighted sum would be right even with a wrong batch axis."""
    names = [name for name in trace.runner.parameters if name in trace.used - trace.general]
    if not names:
        return set()
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(trace.size, generator=generator)
    weights = _WEIGHTS[order % len(_WEIGHTS)]
    if trace.reorders:  # any two examples may be swapped, so no two share a weight
        weights = weights * (1 + order // len(_WEIGHTS) * len(_WEIGHTS) / trace.size)
    weights = weights.to(trace.runner.device, trace.precision)
    cotangent = [torch.randn(output.shape, generator=generator).to(output) for output in trace.outputs]
    weighted = [(by_example(part, trace.size) * weights[:, None].to(part)).view_as(part) for part in cotangent]
    with trace.taps.active():
        parameters = [trace.runner.parameters[name] for name in names]
        gradients = torch.autograd.grad(trace.outputs, parameters, weighted, True, materialize_grads=True)
    expected = dict(zip(names, gradients, strict=True))

    def passes(name: str, rows: Rows) -> bool:
        gradient = expected[name].to_dense().flatten().to(rows.dtype)
        # A true gradient can be zero, as that of attention's key bias is; the mass cannot.
        scale = (rows.mass @ weights.square().to(rows.dtype)).sqrt() + gradient.norm()
        return bool((rows.rmatvec(weights) - gradient).norm() <= tolerance(trace.resolution) * scale)

    return {name for name, passed in trace.fast_rows(cotangent, passes, names).items() if not passed}


def require_visible(trace: Trace) -> None:
    """A parameter that the graph does not reach is unused, unless a custom Function hides its use."""
    unused = {id(value): name for name, value in trace.runner.parameters.items() if name not in trace.used}

    def see(name: str, module: nn.Module, outputs: list[Tensor]) -> None:
        inside_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if inside_function and any(id(value) in unused for value in module.parameters(recurse=False)):
            raise CurvError(
                f"{describe(name, module)} runs inside a custom autograd Function, which hides its graph. "
                "If that is for checkpointing, use `torch.utils.checkpoint`, or switch it off."
            )

    if unused:
        watch_modules(trace.runner, trace.evaluation, trace.evaluation.batch, see)
