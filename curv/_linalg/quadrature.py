"""Quadrature rules for a spectrum, from the coefficients of the Lanczos iteration."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_TRIES = 4  # Gauss-Radau orders to try; of two consecutive ones, one nearly always stays within the spectrum


class QuadratureRule(NamedTuple):
    nodes: Tensor  # ascending
    weights: Tensor
    residuals: Tensor  # ‖Av − λv‖ for each node λ and its vector v in the Krylov space


def rule_of(tridiagonal: Tensor, size: int) -> QuadratureRule:
    """The Gauss-Radau rule with a node fixed at zero (Golub 1973), or else the Gauss rule.

    The Gauss rule may represent a cluster at zero by nodes on either side, which looks like a gap. It is used if the
    weight at zero would be under half of one of the `size` eigenvalues, or a node would lie outside the spectrum.
    `tridiagonal` is (steps + 1, steps + 1), with the Lanczos coefficients in its lower triangle.
    """
    steps = len(tridiagonal) - 1
    gauss = _rule(tridiagonal, steps, shift=0.0)
    if not tridiagonal[-1, -2]:  # the Krylov space is exhausted, so the nodes are eigenvalues
        return gauss
    lowest, highest = (gauss.nodes - gauss.residuals)[0], (gauss.nodes + gauss.residuals)[-1]
    slack = 1e-6 * gauss.nodes.abs().max()
    for order in range(steps, max(1, steps - _TRIES), -1):
        if not math.isfinite(pivot := _last_pivot(tridiagonal[:order, :order])):
            continue
        radau = _rule(tridiagonal, order, shift=-pivot)
        zero = radau.nodes.abs().argmin()
        radau.nodes[zero] = 0
        if radau.weights[zero] * size < 0.5:
            break
        if lowest.clamp_max(0) - slack <= radau.nodes[0] and radau.nodes[-1] <= highest.clamp_min(0) + slack:
            return _padded(radau, steps)
    return gauss


def _rule(tridiagonal: Tensor, order: int, shift: float) -> QuadratureRule:
    """The rule from the first `order` Lanczos steps, with `shift` added to the last diagonal entry."""
    jacobi = tridiagonal[:order, :order].clone()
    jacobi[-1, -1] += shift
    nodes, vectors = torch.linalg.eigh(jacobi, UPLO="L")
    return QuadratureRule(
        nodes, vectors[0].square(), vectors[-1].abs() * math.hypot(tridiagonal[order, order - 1], shift)
    )


def _last_pivot(jacobi: Tensor) -> float:
    """The last pivot of the LDLᵀ factorisation. Subtracting it from the last diagonal entry makes `jacobi` singular."""
    pivot = jacobi[0, 0]
    for alpha, beta in zip(jacobi.diagonal()[1:], jacobi.diagonal(-1), strict=True):
        pivot = alpha - beta**2 / pivot
    return float(pivot)


def _padded(rule: QuadratureRule, length: int) -> QuadratureRule:
    """Pad the rule to `length` with zero-weight copies of its largest node."""
    index = torch.arange(length, device="cpu")
    last = len(rule.nodes) - 1
    nodes, weights, residuals = (values[index.clamp_max(last)] for values in rule)
    return QuadratureRule(nodes, weights * (index <= last), residuals)
