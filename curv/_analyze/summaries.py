"""From each parameter's rows to its statistics, and to those of all parameters as one block."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from curv._analyze.factored import factored_curvature, without_unused_entries
from curv._linalg.kronecker import has_factors
from curv._rows import Rows
from curv._stats.moments import Curvature, Noise
from curv._stats.statistics import Quantities, Settings, Summary, summarise

_GRADIENTS, _ROOTS = slice(1), slice(1, None)


@dataclass(frozen=True)
class BlockRows:
    """A parameter's gradients as the first stack of `rows`, and its root as the others."""

    rows: Rows
    param_sq_norm: float
    gradient_mass: float  # summed over the rows
    root_mass: float
    method: str  # "exact", or "kron" or "ekfac" if the rows allow it


can_factor = has_factors


def summarise_blocks(
    blocks: Iterable[BlockRows],
    settings: Settings,
    *,
    size: int,
    scale: float,
    expand: bool,
    exact_total: bool,
) -> tuple[list[tuple[Summary, str]], Summary]:
    """Each block's summary with the method used, and the total's, which has `size` parameters.

    Gradients are `scale` times the rows, and H is `scale` times the mean of the root's outer products.
    Gram matrices add over parameters, so one block's rows are gone before the next one's are needed.
    """
    results, parts, narrow = [], [], []
    gram_sum: Tensor | None = None

    def quantities(noise: Noise, curvature: Curvature, size: int, *sums: float) -> Quantities:
        param_sq_norm, gradient_mass, root_mass = sums
        masses = gradient_mass * scale**2 / examples, root_mass * scale / examples
        scaled = noise.scaled(scale), curvature.scaled(scale / examples, scale)
        return Quantities(*scaled, settings, examples, size, param_sq_norm, *masses)

    for block in blocks:
        rows = block.rows.to(torch.float64)
        examples, count = rows.examples, len(rows) - rows.examples
        method = block.method if block.method == "exact" or has_factors(rows, expand) else "exact"
        # Each matrix is taken on its smaller side: P × P, or the Gram matrix of the rows.
        with_roots = method == "exact" and count < (size if exact_total else rows.size)
        gram = rows.gram() if with_roots else rows.take(_GRADIENTS).gram() if examples < size else None
        noise = _noise([rows], gram)
        if method == "exact":
            curvature = _exact_curvature([rows], gram)
        else:
            used = without_unused_entries(rows)
            curvature = factored_curvature(used.take(_GRADIENTS), used.take(_ROOTS), expand, method == "ekfac")
        sums = block.param_sq_norm, block.gradient_mass, block.root_mass
        results.append((summarise(quantities(noise, curvature, rows.size, *sums)), method))

        parts.append((noise.mean_sq_norm, None if exact_total else replace(curvature, lyapunov=None), sums))
        if gram is not None:
            gram = gram if exact_total else gram[:examples, :examples]
            gram_sum = gram.clone() if gram_sum is None else gram_sum.add_(gram)
        if size <= (count if exact_total else examples):
            narrow.append(rows)
        del block, rows, gram, curvature

    sq_norms, curvatures, all_sums = zip(*parts, strict=True)
    if size <= examples:
        noise = _noise(narrow, None)
    else:
        assert gram_sum is not None
        noise = Noise.from_gram(gram_sum[:examples, :examples], sum(sq_norms))
    if not exact_total:
        curvature = Curvature.block_diagonal(curvatures)
    elif narrow:
        curvature = _exact_curvature(narrow, None)
    else:
        assert gram_sum is not None
        curvature = Curvature.from_gram(gram_sum, examples)
    return results, summarise(quantities(noise, curvature, size, *map(sum, zip(*all_sums, strict=True))))


def _gradient_columns(blocks: list[Rows]) -> Tensor:
    return torch.cat([rows.take(_GRADIENTS).dense() for rows in blocks], 1)


def _noise(blocks: list[Rows], gram: Tensor | None) -> Noise:
    rows = blocks[0]
    if gram is None or rows.size <= rows.examples:
        return Noise.from_columns(_gradient_columns(blocks))
    mean_sq_norm = float(rows.take(_GRADIENTS).mean().square().sum())
    return Noise.from_gram(gram[: rows.examples, : rows.examples], mean_sq_norm)


def _exact_curvature(blocks: list[Rows], gram: Tensor | None) -> Curvature:
    rows = blocks[0]
    if gram is None or rows.size <= len(rows) - rows.examples:
        return Curvature.from_columns([rows.take(_ROOTS) for rows in blocks], _gradient_columns(blocks))
    return Curvature.from_gram(gram, rows.examples)
