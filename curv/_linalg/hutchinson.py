"""Traces, diagonals, norms and spectral densities from products with random vectors."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from curv._errors import CurvError
from curv._linalg.matrix import Matrix, extend, inner, norm
from curv._linalg.quadrature import rule_of

_BLOCK = 8

Sampler = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(z, z', Az') -> one sample, where z' is the probe z with the sketch projected out."""


def trace_sample(probe: Tensor, part: Tensor, product: Tensor) -> Tensor:
    return inner(part, product)


def sq_norm_sample(probe: Tensor, part: Tensor, product: Tensor) -> Tensor:
    return torch.tensor(norm(product) ** 2, dtype=torch.float64, device="cpu")


def diagonal_sample(probe: Tensor, part: Tensor, product: Tensor) -> Tensor:
    return probe * product


def deflated_sum(matrix: Matrix, sampler: Sampler, products: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Estimate the sum of `sampler` over an orthonormal basis. Returns it and its 95% interval's half-width.

    This is Hutch++ (Meyer, Musco, Musco and Woodruff 2021): the sum is exact on a sketch of the top eigenvectors, and
    random ±1 probes estimate the rest. Given the sketch, the probes are independent, so Student's interval applies.
    With `products` at least the matrix's size, the whole sum is exact.
    """
    from scipy.special import stdtrit

    width = _block_width(matrix, vectors_each=8)

    def exact(vectors: Tensor) -> Tensor:
        return sum((sampler(v, v, p) for v, p in zip(vectors, matrix.multiply(vectors), strict=True)), zero)

    zero = torch.zeros((), dtype=torch.float64, device="cpu")
    if products >= matrix.size:
        index = torch.arange(matrix.size, device=matrix.device)
        total = sum((exact((rows[:, None] == index).to(matrix.dtype)) for rows in index.split(width)), zero)
        return total, torch.zeros_like(total)

    sketch = matrix.empty(min(products // 4, matrix.capacity // 2))
    for block in sketch.split(width):
        block.copy_(matrix.multiply(matrix.uniform(len(block), generator)))
    for count in range(len(sketch)):
        extend(matrix, sketch, count, generator)
    known = sum(map(exact, sketch.split(width)), zero)

    count, mean, squares = 0, zero, zero
    for size in _blocks(products - 2 * len(sketch), width):
        probes = matrix.signs(size, generator)
        parts = probes - torch.stack([inner(sketch, probe) for probe in probes]).to(probes) @ sketch
        for sample in map(sampler, probes, parts, matrix.multiply(parts)):
            count, deviation = count + 1, sample - mean  # Welford's update
            mean = mean + deviation / count
            squares = squares + deviation * (sample - mean)
    return known + mean, float(stdtrit(count - 1, 0.975)) * (squares / (count * (count - 1))).sqrt()


def quadrature(matrix: Matrix, probes: int, steps: int, generator: torch.Generator) -> tuple[Tensor, ...]:
    """Nodes, weights and residuals, each (probes, steps), of stochastic Lanczos quadrature (Ubaru et al. 2017).

    There is no reorthogonalisation. A node may then appear several times, but its copies share its weight.
    """
    steps = min(steps, matrix.size)
    rules = [
        rule_of(tridiagonal, matrix.size)
        for size in _blocks(probes, _block_width(matrix, vectors_each=4))
        for tridiagonal in _tridiagonals(matrix, matrix.signs(size, generator).div_(matrix.size**0.5), steps)
    ]
    return tuple(map(torch.stack, zip(*rules, strict=True)))


def _tridiagonals(matrix: Matrix, vectors: Tensor, steps: int) -> Tensor:
    """Run Lanczos from each of the unit `vectors`. Returns the lower triangles, (probes, steps + 1, steps + 1)."""
    result = torch.zeros(len(vectors), steps + 1, steps + 1, dtype=torch.float64, device="cpu")
    previous = torch.zeros_like(vectors)
    for j in range(steps):
        products = matrix.multiply(vectors)
        for tridiagonal, product, vector, last in zip(result, products, vectors, previous, strict=True):
            product.sub_(last, alpha=float(tridiagonal[j, j - 1]))
            tridiagonal[j, j] = alpha = float(inner(product, vector))
            beta = norm(product.sub_(vector, alpha=alpha))
            if beta > matrix.eps * tridiagonal.abs().max():
                tridiagonal[j + 1, j] = beta
                product /= beta
            else:  # the Krylov space is exhausted: later nodes get no weight
                product.zero_()
        previous, vectors = vectors, products
    return result


def _block_width(matrix: Matrix, vectors_each: int) -> int:
    """How many probes to multiply at once, if each needs memory for `vectors_each` vectors."""
    if matrix.capacity < vectors_each:
        raise CurvError(
            f"This estimate needs {vectors_each} vectors of {matrix.size:,} numbers, and {matrix.capacity} "
            "fit. Choose fewer params, or raise memory_limit."
        )
    return min(_BLOCK, matrix.capacity // vectors_each)


def _blocks(total: int, width: int) -> Iterator[int]:
    return (min(width, total - start) for start in range(0, total, width))
