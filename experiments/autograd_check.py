"""`--autograd_check`: recomputes a report's statistics with plain autograd, and compares."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor, nn
from torch.func import functional_call, grad, vjp, vmap

import curv

# The model computes in float32, and the two ways add up in different orders.
TOLERANCE = 1e-3


def check_report(report: curv.Report, model: nn.Module, inputs: Tensor, labels: Tensor) -> float:
    """Return the largest relative error in a report on cross-entropy, or raise if it is above `TOLERANCE`.

    The gradient's statistics are checked in every block, and the curvature's where it is exact.
    """
    blocks = [(name, report[name], [name]) for name in report] + [("total", report.total, list(report))]
    worst = 0.0
    for label, block, names in blocks:
        expected = _statistics(*_as_function(model, names), inputs, labels, curvature=block.method == "exact")
        for statistic, value in expected.items():
            if not math.isclose(block[statistic], value, rel_tol=TOLERANCE, abs_tol=1e-12):
                raise curv.CurvError(
                    f"--autograd_check: {statistic} of {label} is {block[statistic]:.6g}, "
                    f"but plain autograd gives {value:.6g}"
                )
            worst = max(worst, abs(block[statistic] - value) / max(abs(value), 1e-12 / TOLERANCE))
    return worst


def _as_function(model: nn.Module, names: list[str]) -> tuple[Callable[[Tensor, Tensor], Tensor], Tensor]:
    """The logits as a function of the named parameters in one flat vector, and that vector."""
    fixed = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def logits(flat: Tensor, inputs: Tensor) -> Tensor:
        parts = flat.split([fixed[name].numel() for name in names])
        chosen = {name: part.view_as(fixed[name]) for name, part in zip(names, parts, strict=True)}
        return functional_call(model, fixed | chosen, inputs)

    return logits, torch.cat([fixed[name].flatten() for name in names])


def _statistics(
    logits: Callable[[Tensor, Tensor], Tensor], flat: Tensor, inputs: Tensor, labels: Tensor, curvature: bool
) -> dict[str, float]:
    # One batched forward pass, as in the report: another order of sums could flip a ReLU near zero.
    outputs, pull = vjp(lambda p: logits(p, inputs), flat)[:2]
    _, push = vjp(lambda u: pull(u)[0], torch.zeros_like(outputs))[:2]
    loss_gradient = grad(lambda z: F.cross_entropy(z, labels, reduction="sum"))
    residuals, pull_loss = vjp(loss_gradient, outputs.double())[:2]

    one_hot = torch.eye(len(labels), device=flat.device)
    gradients = vmap(lambda row: pull(row[:, None] * residuals.float())[0], chunk_size=64)(one_hot).double()
    mean = gradients.mean(0)
    centred = gradients - mean
    values = {
        "grad_fro": mean.norm().item(),
        "sigma_l2": torch.linalg.eigvalsh(centred @ centred.T)[-1].item() / len(labels),
    }
    if not mean.any():
        return values
    values["diversity"] = (gradients.square().sum(1).mean() / mean.square().sum()).item()

    def hessian_times(vector: Tensor) -> Tensor:
        return pull(pull_loss(push(vector.to(flat))[0].double())[0].float())[0].double() / len(labels)

    if curvature:
        operator = LinearOperator(
            (len(flat), len(flat)), lambda v: hessian_times(torch.tensor(v)).cpu().numpy(), dtype=float
        )
        direction = mean / mean.norm()
        values["grad_curv"] = (direction @ hessian_times(direction)).item()
        values["H_l2"] = eigsh(operator, k=1, v0=direction.cpu().numpy(), tol=1e-6)[0].item()
    return values
