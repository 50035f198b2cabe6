"""The self-check: that the layer rules agree with autograd."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from curv._capture.diagnosis import watch_modules
from curv._capture.general import flat_gradients
from curv._capture.tapped_pass import TappedPass
from curv._errors import CurvError
from curv._rows import DenseTerm, OuterTerm, Rows, is_half, tolerance
from curv._rows.norms import sketching_directions, sq_norm
from curv._torch import in_custom_function
from curv._workload import Cotangent
from curv._workload.parameters import describe

# Distinct for up to eight examples, and exact in floating point, so that both passes round alike.
_WEIGHTS = 1, -0.5, 2, -1, 0.5, -2, 0.25, -0.25
_SKETCHED_ABOVE = 2**14  # multiplications for one example's row
_FAINTEST = 2.0**24  # beyond this factor from 1, the squares of an example's backprops may leave float32's range


def add_up(
    rows: Rows, weights: Tensor, gradient: Tensor, precision: torch.dtype, total: Tensor | None = None
) -> bool | None:
    """Whether the rows, each times its weight, add up to `gradient`. None if all is zero, or not finite.

    `total` is their sum, if it is known already."""
    outer, weights = [term for term in rows.terms if isinstance(term, OuterTerm)], weights.to(rows.dtype)
    work = rows.size * sum(term.positions for term in outer)
    if total is None and len(outer) == len(rows.terms) and work > _SKETCHED_ABOVE and outer[0].layout[0] == 1:
        error = _sketched_error(rows, weights, gradient.reshape(outer[0].layout[1:]))
    else:
        error = sq_norm(gradient.flatten() - (rows.rmatvec(weights) if total is None else total))
    error, scale = torch.stack([error, sq_norm(gradient)]).sqrt_().tolist()
    # Autograd adds up a convolution's bias gradient pixel by pixel, so its own error grows with their number.
    summands = sum(term.values.shape[-1] for term in rows.terms if isinstance(term, DenseTerm)) * rows.examples
    slack = max(tolerance(precision), tolerance(rows.dtype) * summands**0.5 / 8)
    if not error < slack * scale:  # a true gradient can be zero, as that of attention's key bias is; the mass cannot
        scale += float((rows.mass @ weights.square()).sqrt())
    return error <= slack * scale if 0 < scale < torch.inf else None


def _sketched_error(rows: Rows, weights: Tensor, gradient: Tensor) -> Tensor:
    """‖EV‖² for a few random directions V estimates ‖E‖², and spares forming the rows' sum."""
    directions = sketching_directions(gradient.shape[1], rows.device, rows.dtype)
    error = gradient.to(rows.dtype) @ directions
    for chunk in rows.chunks():
        each, weights = weights.split([len(chunk), len(weights) - len(chunk)])
        for term in chunk.terms:
            assert isinstance(term, OuterTerm)
            left, right = term.sides
            error -= left.weighted_sums(right.along(directions) * each[:, None, None])
    return sq_norm(error)


def row_verdicts(
    tapped: TappedPass, names: Collection[str], distinct: bool, with_norms: bool = False
) -> dict[str, bool | None]:
    """Whether a randomly weighted sum of each parameter's rows is what autograd gives for that weighting.

    An unweighted sum would be right even with a wrong batch axis. With `distinct`, no two examples share a weight.
    `with_norms` checks the gradient's own rows where they show as much as random ones, and keeps their norms.
    """
    chosen = {name: value for name, value in tapped.workload.parameters.items() if name in names}
    if not chosen:
        return {}
    order = torch.randperm(tapped.size, generator=torch.Generator().manual_seed(0), device="cpu")
    weights = torch.tensor(_WEIGHTS, device="cpu")[order % len(_WEIGHTS)]
    if distinct:
        weights = weights * (1 + order // len(_WEIGHTS) * len(_WEIGHTS) / tapped.size)
    telling = _telling_gradient(tapped) if with_norms else None
    cotangent, levelling = telling or (tapped.cut.random(), 1)
    weights = weights.to(tapped.workload.device, tapped.precision) * levelling
    with tapped.taps.active():
        gradients = flat_gradients(tapped.cut, tapped.cut.weighted(cotangent, weights), list(chosen.values()))
    expected, norms = dict(zip(chosen, gradients, strict=True)), {}
    del gradients

    def judge(name: str, rows: Rows) -> bool | None:
        total = None
        if telling:
            norms[name], total = _norms_and_total(rows, weights)
        return add_up(rows, weights, expected.pop(name), tapped.precision, total)

    verdicts = tapped.fast_rows(cotangent, judge, chosen)
    if False not in verdicts.values():
        tapped.checked_sq_norms = norms
    return verdicts


def _norms_and_total(rows: Rows, weights: Tensor) -> tuple[Tensor, Tensor | None]:
    """The squared norms of one stack; and its weighted sum, where they write the rows out anyway."""
    total, left = None, weights.to(rows.dtype)

    def add(written: Tensor) -> None:
        nonlocal total, left
        each, left = left.tensor_split([written.shape[1]])
        total = each @ written[0] if total is None else total.addmv_(written[0].T, each)

    return rows.sq_norms(add), total


def _telling_gradient(tapped: TappedPass) -> tuple[Cotangent, Tensor] | None:
    """The gradient's cotangent if it reaches all that a random one would, and factors that level its examples.

    Without those, a fault could hide in an example that the model already fits. They are powers of 16, which leave
    the `_WEIGHTS` distinct."""
    if len(tapped.cut.edges) > 1 or is_half(tapped.precision):
        return None
    cotangent, penalties = tapped.gradient()
    magnitudes = tapped.cut.owners[0].flat(cotangent[0].abs())
    if penalties or not magnitudes.numel():
        return None
    largest = magnitudes.amax(1)
    if not ((magnitudes.amin(1) > 0) & (largest > 1 / _FAINTEST) & (largest < _FAINTEST)).all():
        return None
    return cotangent, largest.log2().div_(4).round_().mul_(-4).exp2_().to(tapped.precision)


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
