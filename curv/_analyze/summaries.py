"""Computes the statistics of each parameter from its rows, and those of all parameters together."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from curv._analyze.gram import gram_of, mean_sq_norm
from curv._analyze.iterative_measures import iterative_measures
from curv._analyze.kronecker_curvature import kronecker_curvature, without_unused_entries
from curv._linalg.kronecker import has_factors
from curv._rows import Rows
from curv._rows.norms import sq_norm
from curv._stats.moments import CurvatureScalars, CurvatureSpectrum, GradientNoise
from curv._stats.statistics import Quantities, StatisticsOptions, Summary, summarise
from curv._torch import in_float64

_GRADIENTS, _ROOTS = slice(1), slice(1, None)


@dataclass(frozen=True)
class BlockRows:
    """One parameter's rows. The first stack (n, P) is the per-example gradients, and the rest (k·n, P) the root."""

    parameter: Tensor
    rows: Rows
    gradient_mass: float  # summed over the rows
    root_mass: float
    method: str  # "exact", or "kron" or "ekfac" if the rows allow it
    sampled_roots: Rows | None = None  # used for the total, when the other blocks' roots are sampled


@dataclass(frozen=True)
class _AdditiveTerms:
    """The quantities whose value for the whole model is the sum over its parameters."""

    size: int = 0
    param_sq_norm: float = 0
    gradient_mass: float = 0
    root_mass: float = 0
    mean_sq_norm: float = 0
    trace: float = 0

    def __add__(self, other: "_AdditiveTerms") -> "_AdditiveTerms":
        return _AdditiveTerms(
            *(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )


class Summariser:
    """Call `add` for each parameter, then `total` for the whole model, which has `size` numbers in its parameters.

    The gradients are `scale` times the first stack, and H is `scale` / n times VᵀV for the root V. Each spectrum comes
    from the smaller of two matrices: the P × P one, or the Gram matrix of the rows, which sums over parameters. With
    `iterative`, a Kronecker block's `CurvatureScalars` come from its exact rows instead of the approximation.
    """

    def __init__(
        self, options: StatisticsOptions, size: int, scale: float, expand: bool, exact_total: bool, iterative: bool
    ) -> None:
        self._options, self._size, self._scale, self._expand = options, size, scale, expand
        self._exact_total, self._iterative = exact_total, iterative
        self._examples, self._sums = 0, _AdditiveTerms()
        # Kept for the total:
        self._gram: Tensor | None = None
        self._rows: list[Rows] = []  # if the model has fewer parameters than rows
        self._roots: list[Rows] = []  # for `iterative_measures`, as are the gradients
        self._gradients: list[Rows] = []
        self._curvatures: list[CurvatureSpectrum] = []  # if the total is block-diagonal

    def add(self, block: BlockRows) -> tuple[Summary, str]:
        """Returns the block's statistics, and the method that was used."""
        rows = block.rows.in_float64()
        self._examples, count = rows.examples, len(rows) - rows.examples
        method = block.method if has_factors(rows, self._expand) else "exact"
        with_roots = method == "exact" and count < (self._size if self._exact_total else rows.size)
        gram = None
        if with_roots or rows.examples < self._size:
            gram = gram_of(rows if with_roots else rows.take(_GRADIENTS), self._options)
        noise = _noise(rows, gram)
        curvature, measures = self._curvature(rows, gram, method)

        param_sq_norm = float(sq_norm(in_float64(block.parameter.detach())))
        masses = block.gradient_mass, block.root_mass
        sums = _AdditiveTerms(rows.size, param_sq_norm, *masses, noise.mean_sq_norm, measures.trace)
        self._sums += sums
        self._keep_for_total(rows, block.sampled_roots, gram, curvature)
        return summarise(self._quantities(noise, curvature, measures, sums)), method

    def _curvature(self, rows: Rows, gram: Tensor | None, method: str) -> tuple[CurvatureSpectrum, CurvatureScalars]:
        if method != "exact":
            used = without_unused_entries(rows)
            gradients, roots = used.take(_GRADIENTS), used.take(_ROOTS)
            curvature = kronecker_curvature(gradients, roots, self._expand, method == "ekfac")
            if self._iterative:
                return curvature, iterative_measures([gradients], [roots], float(roots.sq_norms().sum()))
        elif gram is None or rows.size <= len(rows) - rows.examples:
            curvature = CurvatureSpectrum.from_columns([rows.take(_ROOTS)], _gradient_columns([rows]))
        else:
            curvature = CurvatureSpectrum.from_gram(gram, rows.examples)
        return curvature, curvature.measures()

    def _keep_for_total(
        self, rows: Rows, sampled_roots: Rows | None, gram: Tensor | None, curvature: CurvatureSpectrum
    ) -> None:
        examples, count = rows.examples, len(rows) - rows.examples
        if gram is not None:
            gram = gram if self._exact_total else gram[:examples, :examples]
            self._gram = gram.clone() if self._gram is None else self._gram.add_(gram)
        if self._size <= (count if self._exact_total else examples):
            self._rows.append(rows)
        if not self._exact_total:
            self._curvatures.append(replace(curvature, lyapunov=None))
            if self._iterative:
                self._gradients.append(rows.take(_GRADIENTS))
                self._roots.append(rows.take(_ROOTS) if sampled_roots is None else sampled_roots.in_float64())

    def total(self, grad_curv: float | None = None) -> Summary:
        """The statistics of all added blocks. A `grad_curv` that is given replaces the one from the sampled rows."""
        examples, sums = self._examples, self._sums
        if self._size <= examples:
            noise = GradientNoise.from_columns(_gradient_columns(self._rows))
        else:
            assert self._gram is not None
            noise = GradientNoise.from_gram(self._gram[:examples, :examples], sums.mean_sq_norm)
        if not self._exact_total:
            curvature = CurvatureSpectrum.block_diagonal(self._curvatures)
        elif self._rows:
            curvature = CurvatureSpectrum.from_columns(
                [r.take(_ROOTS) for r in self._rows], _gradient_columns(self._rows)
            )
        else:
            assert self._gram is not None
            curvature = CurvatureSpectrum.from_gram(self._gram, examples)
        measures = iterative_measures(self._gradients, self._roots, sums.trace) if self._roots else curvature.measures()
        if grad_curv is not None:
            known = grad_curv * examples / self._scale
            # A confident model's sampled labels can miss all curvature. ‖H‖₂ and tr H are at least gᵀHg / ‖g‖².
            top, trace = max(measures.top, known), max(measures.trace, known)
            measures = CurvatureScalars(top, trace, known * noise.mean_sq_norm, measures.along_noise)
        return summarise(self._quantities(noise, curvature, measures, sums))

    def _quantities(
        self, noise: GradientNoise, curvature: CurvatureSpectrum, measures: CurvatureScalars, sums: _AdditiveTerms
    ) -> Quantities:
        gradient, hessian = self._scale, self._scale / self._examples
        return Quantities(
            noise.scaled(gradient),
            curvature.scaled(hessian, gradient),
            measures.scaled(hessian, gradient),
            self._options,
            self._examples,
            sums.size,
            sums.param_sq_norm,
            sums.gradient_mass * gradient**2 / self._examples,
            sums.root_mass * hessian,
        )


def _gradient_columns(blocks: list[Rows]) -> Tensor:
    return torch.cat([rows.take(_GRADIENTS).dense() for rows in blocks], 1)


def _noise(rows: Rows, gram: Tensor | None) -> GradientNoise:
    if gram is None or rows.size <= rows.examples:
        return GradientNoise.from_columns(_gradient_columns([rows]))
    gram = gram[: rows.examples, : rows.examples]
    return GradientNoise.from_gram(gram, mean_sq_norm(rows.take(_GRADIENTS), gram))
