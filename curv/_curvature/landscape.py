"""The gradient and the loss along chosen directions, at the weights of an operator. Directions are rows, (k, P)."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from curv._curvature.backend import Backend
from curv._curvature.passes import Passes
from curv._errors import InputError, attempt
from curv._linalg.matrix import inner, norm
from curv._workload.gradient import step_gradient

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_POINTS = 21


def _passes(backend: Backend) -> Passes:
    if not hasattr(backend, "passes"):
        raise InputError(
            f'kind="{backend.kind}" keeps no data, so it has no gradient or loss. Pass these vectors to an operator '
            'of kind="ggn" or "hessian".'
        )
    return backend.passes


def _gradient(backend: Backend) -> Tensor:
    """The gradient (P,) of the mean loss."""
    passes = _passes(backend)
    with passes.pinned():
        parts = step_gradient(map(passes.evaluate, passes), passes.capture.parameters, backend.ranks)
    gradient = torch.cat([part.flatten().to(backend.dtype) for part in parts.values()])
    return gradient.mul_(backend.ranks.count / backend.examples) if backend.is_summed else gradient


def alignment(backend: Backend, scale: Tensor | None, directions: Tensor) -> Tensor:
    """The squared cosine of D^-½g with each direction, where `scale` is D^-½. NaN if either vector is zero."""
    gradient = _gradient(backend).mul_(1 if scale is None else scale)
    lengths = torch.tensor([norm(each) for each in directions], dtype=torch.float64, device="cpu")
    return (inner(directions, gradient) / lengths / norm(gradient)).square().to(backend.dtype).to(backend.device)


def _loss(backend: Backend, shift: Tensor | None) -> float:
    """The mean loss with the weights moved by `shift`. It may be NaN or infinite."""
    passes, total, weight = _passes(backend), 0.0, 0.0
    with backend.ranks.together(), passes.pinned(shift):
        for piece in passes:
            objective = passes.capture.workload.evaluate(piece).objective
            total, weight = total + float(objective.mean.detach()) * objective.weight, weight + objective.weight
            del objective  # before the next piece's graph is built
    totals, weights = zip(*backend.ranks.gather((total, weight)), strict=True)
    return sum(totals) / sum(weights)


def _checked(distances: Any) -> list[float]:
    with attempt():
        if all(map(math.isfinite, numbers := list(map(float, distances)))) and numbers:
            return numbers
    raise InputError(f"`distances` must be a sequence of finite numbers, not {distances!r}.")


def losses_along(backend: Backend, directions: Tensor, distances: Any) -> Tensor:
    """The mean loss (k, m) at θ + t·v, for each direction v and each of m distances t, as float64 on the CPU."""
    distances = _checked(distances)
    backend.ranks.require_same(distances, "`distances`")
    losses = [[_loss(backend, direction * distance) for distance in distances] for direction in directions]
    return torch.tensor(losses, dtype=torch.float64, device="cpu")


def figure(backend: Backend, directions: Tensor, curvatures: Tensor, distances: Any, ax: "Axes | None") -> "Figure":
    """Plots the loss along each direction, and the parabola with its slope and its entry of `curvatures`."""
    from matplotlib.figure import Figure

    level, values = _loss(backend, None), curvatures.tolist()
    if distances is None:
        radius = math.sqrt(2 * (abs(level) or 1) / (max(map(abs, values)) or 1))
        distances = np.linspace(-radius, radius, _POINTS)
    steps = np.sort(_checked(distances))
    losses, slopes = losses_along(backend, directions, steps).tolist(), inner(directions, _gradient(backend)).tolist()
    if ax is None:
        ax = Figure(figsize=(6.4, 3.6), layout="constrained").subplots()
    for measured, slope, value in zip(losses, slopes, values, strict=True):
        (line,) = ax.plot(steps, measured, label=f"λ = {value:.3g}")
        ax.plot(steps, level + slope * steps + value * steps**2 / 2, "--", color=line.get_color(), linewidth=0.8)
    ax.set(xlabel="distance along the eigenvector", ylabel="loss", title="Solid: the loss. Dashed: its quadratic model")
    ax.legend()
    root = ax.get_figure(root=True)
    assert root is not None
    return root
