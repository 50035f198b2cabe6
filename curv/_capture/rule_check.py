"""The self-check of the layer rules: a weighted sum of their rows must equal autograd's gradient."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from curv._capture.diagnosis import watch_modules
from curv._capture.general_route import flat_gradients
from curv._capture.tapped_pass import TappedPass
from curv._errors import CurvError
from curv._rows import DenseTerm, OuterTerm, Rows, is_half, tolerance
from curv._rows.norms import sketching_directions, sq_norm
from curv._torch import in_custom_function
from curv._workload import Cotangent
from curv._workload.parameters import describe

# Distinct for up to eight examples, and exact in floating point, so that both passes round alike.
_WEIGHTS = 1, -0.5, 2, -1, 0.5, -2, 0.25, -0.25
_SKETCHED_ABOVE = 2**14  # above this many multiplications per row, the error is estimated from a sketch
_MAX_SCALE = 2.0**24  # beyond this factor from 1, the squares of an example's backprops may leave float32's range


def add_up(
    rows: Rows, weights: Tensor, gradient: Tensor, precision: torch.dtype, total: Tensor | None = None
) -> bool | None:
    """Whether `weights @ rows` equals `gradient` up to rounding. None if both are zero, or not finite.

    `weights` is (n,), and `gradient` has P elements. `total` is `weights @ rows`, if it is already known.
    """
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
    if not error < slack * scale:  # the true gradient can be zero (attention's key bias), so also allow for rounding
        scale += float((rows.mass @ weights.square()).sqrt())
    return error <= slack * scale if 0 < scale < torch.inf else None


def _sketched_error(rows: Rows, weights: Tensor, gradient: Tensor) -> Tensor:
    """Estimates ‖E‖² for E = `gradient` − `weights @ rows` as ‖EV‖², with a few random directions V.

    That avoids forming the sum of the rows. `gradient` is the weight's gradient as a matrix.
    """
    directions = sketching_directions(gradient.shape[1], rows.device, rows.dtype)
    error = gradient.to(rows.dtype) @ directions
    for chunk in rows.chunks():
        each, weights = weights.split([len(chunk), len(weights) - len(chunk)])
        for term in chunk.terms:
            assert isinstance(term, OuterTerm)
            left, right = term.sides
            error -= left.weighted_sums(right.along(directions) * each[:, None, None])
    return sq_norm(error)


def rules_match_autograd(
    tapped: TappedPass, names: Collection[str], distinct: bool, with_norms: bool = False
) -> dict[str, bool | None]:
    """For each parameter in `names`, whether its rule agrees with autograd. None if all its rows are zero.

    Each example gets its own weight, because the plain sum of the rows is right even with a wrong batch axis. The
    weights repeat after eight examples unless `distinct`. With `with_norms`, the loss's gradient replaces the random
    cotangent where it can, and the rows' norms are stored in `tapped.checked_sq_norms`.
    """
    chosen = {name: value for name, value in tapped.workload.parameters.items() if name in names}
    if not chosen:
        return {}
    order = torch.randperm(tapped.size, generator=torch.Generator().manual_seed(0), device="cpu")
    weights = torch.tensor(_WEIGHTS, device="cpu")[order % len(_WEIGHTS)]
    if distinct:
        weights = weights * (1 + order // len(_WEIGHTS) * len(_WEIGHTS) / tapped.size)
    own_gradient = _gradient_for_check(tapped) if with_norms else None
    cotangent, equalising = own_gradient or (tapped.cut.random(), 1)
    weights = weights.to(tapped.workload.device, tapped.precision) * equalising
    with tapped.taps.active():
        gradients = flat_gradients(tapped.cut, tapped.cut.weighted(cotangent, weights), list(chosen.values()))
    expected, norms = dict(zip(chosen, gradients, strict=True)), {}
    del gradients

    def matches(name: str, rows: Rows) -> bool | None:
        total = None
        if own_gradient:
            norms[name], total = _norms_and_total(rows, weights)
        return add_up(rows, weights, expected.pop(name), tapped.precision, total)

    results = tapped.fast_rows(cotangent, matches, chosen)
    if False not in results.values():
        tapped.checked_sq_norms = norms
    return results


def _norms_and_total(rows: Rows, weights: Tensor) -> tuple[Tensor, Tensor | None]:
    """The rows' squared norms (n,), and `weights @ rows` (P,) if computing the norms formed the rows densely."""
    total, left = None, weights.to(rows.dtype)

    def add(written: Tensor) -> None:
        nonlocal total, left
        each, left = left.tensor_split([written.shape[1]])
        total = each @ written[0] if total is None else total.addmv_(written[0].T, each)

    return rows.sq_norms(add), total


def _gradient_for_check(tapped: TappedPass) -> tuple[Cotangent, Tensor] | None:
    """The loss's cotangent, and factors (n,) that bring each example's part to a similar size.

    None if the cotangent has a zero, which could hide a fault. So could an example with a tiny gradient, without the
    factors. They are powers of 16, so their products with `_WEIGHTS` stay distinct.
    """
    if len(tapped.cut.edges) > 1 or is_half(tapped.precision):
        return None
    cotangent, penalties = tapped.gradient()
    magnitudes = tapped.cut.owners[0].flat(cotangent[0].abs())
    if penalties or not magnitudes.numel():
        return None
    largest = magnitudes.amax(1)
    if not ((magnitudes.amin(1) > 0) & (largest > 1 / _MAX_SCALE) & (largest < _MAX_SCALE)).all():
        return None
    return cotangent, largest.log2().div_(4).round_().mul_(-4).exp2_().to(tapped.precision)


def require_no_hidden_parameters(tapped: TappedPass) -> None:
    """Raises if a parameter looks unused only because its layer runs inside a custom autograd Function."""
    unused = {id(value): name for name, value in tapped.workload.parameters.items() if name not in tapped.used}

    def see(name: str, module: nn.Module, outputs: list[Tensor]) -> None:
        if in_custom_function() and any(id(value) in unused for value in module.parameters(recurse=False)):
            raise CurvError(
                f"{describe(name, module)} runs inside a custom autograd Function, which hides its graph. "
                "If that is for checkpointing, use `torch.utils.checkpoint`, or switch it off."
            )

    if unused:
        watch_modules(tapped.workload, tapped.evaluation, tapped.evaluation.batch, see)
