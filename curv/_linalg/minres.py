"""Solves damped linear systems with MINRES. The matrix must be symmetric, but may be indefinite."""

import math

import torch
from torch import Tensor

from curv._errors import CurvError
from curv._linalg.matrix import Matrix, norm
from curv._torch import in_float64


def solve(matrix: Matrix, target: Tensor, damping: float, *, tol: float, max_products: int) -> Tensor:
    """A float64 x with ‖(A + damping·I)x − target‖ ≤ `tol`·‖target‖, verified by one more product."""
    if matrix.capacity < 20:
        raise CurvError(
            f"solve needs 10 float64 vectors of {matrix.size:,} numbers, which do not fit. "
            'Choose fewer params, use kind="kron", or raise memory_limit.'
        )
    target = in_float64(target)
    length = norm(target)
    solution, residual, left, products = torch.zeros_like(target), target, length, 0
    # The recurrence's own residual drifts from the true one, so start again from that while it shrinks.
    while not matrix.agree(left <= tol * length):
        step, used = _minres(matrix, residual, damping, tol * length / 2, max_products - products - 1)
        solution += step
        residual = target - _damped(matrix, solution, damping)
        before, left, products = left, norm(residual), products + used + 1
        stalled = not left < before / 2 or products + 1 >= max_products
        if not matrix.agree(left <= tol * length or not stalled):
            raise CurvError(
                f"solve did not converge: the relative residual is {left / length:.1e} after {products} "
                f"products, and tol is {tol:.1e}. The damped matrix is singular or badly conditioned for "
                f"{matrix.dtype}. Raise damping, tol or max_products."
            )
    return solution


def _damped(matrix: Matrix, vector: Tensor, damping: float) -> Tensor:
    product = matrix.multiply(vector.to(matrix.dtype).to(matrix.device)[None])[0]
    return in_float64(product).add_(vector, alpha=damping)


def _minres(matrix: Matrix, target: Tensor, damping: float, goal: float, steps: int) -> tuple[Tensor, int]:
    """MINRES (Paige and Saunders 1975). Returns the solution and the number of products used.

    SciPy's stops on ‖r‖/(‖A‖‖x‖), which says little about the residual of a lightly damped system.
    """
    residual = norm(target)
    vector = target / residual
    solution, previous, direction, old_direction = (torch.zeros_like(target) for _ in range(4))
    beta, cos, sin, old_cos, old_sin, scale = 0.0, 1.0, 0.0, 1.0, 0.0, 0.0
    for step in range(1, steps + 1):
        product = _damped(matrix, vector, damping).sub_(previous, alpha=beta)
        alpha = float(product @ vector)
        next_beta = norm(product.sub_(vector, alpha=alpha))
        # Apply the last two Givens rotations to the tridiagonal's new column (beta, alpha, next_beta).
        far, near = old_sin * beta, sin * alpha + cos * old_cos * beta
        lower = cos * alpha - sin * old_cos * beta
        pivot = math.hypot(lower, next_beta)
        scale = max(scale, pivot)
        if matrix.agree(pivot <= matrix.eps * scale):  # singular
            return solution, step
        old_cos, old_sin, cos, sin = cos, sin, lower / pivot, next_beta / pivot
        old_direction.mul_(-far).sub_(direction, alpha=near).add_(vector).div_(pivot)
        direction, old_direction = old_direction, direction
        solution.add_(direction, alpha=cos * residual)
        residual *= -sin
        if matrix.agree(abs(residual) <= goal):
            return solution, step
        previous, vector, beta = vector, product.div_(next_beta), next_beta
    return solution, max(steps, 0)
