"""From each parameter's rows to its statistics, and to those of all parameters as one block."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from curv._analyze.factored import factored_curvature, without_unused_entries
from curv._analyze.gram import gram_of, mean_sq_norm
from curv._analyze.measuring import measure
from curv._linalg.kronecker import has_factors
from curv._rows import Rows
from curv._rows.norms import sq_norm
from curv._stats.moments import CurvatureScalars, CurvatureSpectrum, GradientNoise
from curv._stats.statistics import Quantities, StatisticsOptions, Summary, summarise
from curv._torch import in_float64

_GRADIENTS, _ROOTS = slice(1), slice(1, None)


@dataclass(frozen=True)
class BlockRows:
    """A parameter's gradients as the first stack of `rows`, and its root as the others."""

    parameter: Tensor
    rows: Rows
    gradient_mass: float  # summed over the rows
    root_mass: float
    method: str  # "exact", or "kron" or "ekfac" if the rows allow it
    drawn: Rows | None = None  # the root that the total takes instead, to match other blocks that are sampled


@dataclass(frozen=True)
class _Sums:
    """What adds up over blocks."""

    size: int = 0
    param_sq_norm: float = 0
    gradient_mass: float = 0
    root_mass: float = 0
    mean_sq_norm: float = 0
    trace: float = 0

    def __add__(self, other: "_Sums") -> "_Sums":
        return _Sums(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


class Summariser:
    """`add` each block, and then ask for the `total`, which has `size` parameters.

    Gradients are `scale` times the rows, and H is `scale` times the mean of the root's outer products. Each matrix
    is taken on its smaller side: P × P, or the Gram matrix of the rows, which adds over blocks. With `measuring`,
    the measures of an H that is approximated come from its rows.
    """

    def __init__(
        self, settings: StatisticsOptions, size: int, scale: float, expand: bool, exact_total: bool, measuring: bool
    ) -> None:
        self._settings, self._size, self._scale, self._expand = settings, size, scale, expand
        self._exact_total, self._measuring = exact_total, measuring
        self._examples, self._sums = 0, _Sums()
        # What the total needs of the blocks, which depends on its shape and method:
        self._gram: Tensor | None = None
        self._rows: list[Rows] = []  # if it has fewer parameters than rows
        self._roots: list[Rows] = []  # with the gradients, if it is measured
        self._gradients: list[Rows] = []
        self._curvatures: list[CurvatureSpectrum] = []  # if it is block-diagonal

    def add(self, block: BlockRows) -> tuple[Summary, str]:
        """The block's summary, and the method that it took."""
        rows = block.rows.in_float64()
        self._examples, count = rows.examples, len(rows) - rows.examples
        method = block.method if has_factors(rows, self._expand) else "exact"
        with_roots = method == "exact" and count < (self._size if self._exact_total else rows.size)
        gram = None
        if with_roots or rows.examples < self._size:
            gram = gram_of(rows if with_roots else rows.take(_GRADIENTS), self._settings)
        noise = _noise(rows, gram)
        curvature, measures = self._curvature(rows, gram, method)

        param_sq_norm = float(sq_norm(in_float64(block.parameter.detach())))
        masses = block.gradient_mass, block.root_mass
        sums = _Sums(rows.size, param_sq_norm, *masses, noise.mean_sq_norm, measures.trace)
        self._sums += sums
        self._keep_for_total(rows, block.drawn, gram, curvature)
        return summarise(self._quantities(noise, curvature, measures, sums)), method

    def _curvature(self, rows: Rows, gram: Tensor | None, method: str) -> tuple[CurvatureSpectrum, CurvatureScalars]:
        if method != "exact":
            used = without_unused_entries(rows)
            gradients, roots = used.take(_GRADIENTS), used.take(_ROOTS)
            curvature = factored_curvature(gradients, roots, self._expand, method == "ekfac")
            if self._measuring:
                return curvature, measure([gradients], [roots], float(roots.sq_norms().sum()))
        elif gram is None or rows.size <= len(rows) - rows.examples:
            curvature = CurvatureSpectrum.from_columns([rows.take(_ROOTS)], _gradient_columns([rows]))
        else:
            curvature = CurvatureSpectrum.from_gram(gram, rows.examples)
        return curvature, curvature.measures()

    def _keep_for_total(
        self, rows: Rows, drawn: Rows | None, gram: Tensor | None, curvature: CurvatureSpectrum
    ) -> None:
        examples, count = rows.examples, len(rows) - rows.examples
        if gram is not None:
            gram = gram if self._exact_total else gram[:examples, :examples]
            self._gram = gram.clone() if self._gram is None else self._gram.add_(gram)
        if self._size <= (count if self._exact_total else examples):
            self._rows.append(rows)
        if not self._exact_total:
            self._curvatures.append(replace(curvature, lyapunov=None))
            if self._measuring:
                self._gradients.append(rows.take(_GRADIENTS))
                self._roots.append(rows.take(_ROOTS) if drawn is None else drawn.in_float64())

    def total(self, grad_curv: float | None = None) -> Summary:
        """`grad_curv` is its value, if that is known better than the rows know it."""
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
        measures = measure(self._gradients, self._roots, sums.trace) if self._roots else curvature.measures()
        if grad_curv is not None:
            known = grad_curv * examples / self._scale
            # A few labels from a confident model can miss all curvature, and no direction is sharper than the top.
            top, trace = max(measures.top, known), max(measures.trace, known)
            measures = CurvatureScalars(top, trace, known * noise.mean_sq_norm, measures.along_noise)
        return summarise(self._quantities(noise, curvature, measures, sums))

    def _quantities(
        self, noise: GradientNoise, curvature: CurvatureSpectrum, measures: CurvatureScalars, sums: _Sums
    ) -> Quantities:
        gradient, hessian = self._scale, self._scale / self._examples
        return Quantities(
            noise.scaled(gradient),
            curvature.scaled(hessian, gradient),
            measures.scaled(hessian, gradient),
            self._settings,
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
