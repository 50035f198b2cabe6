"""Rows with a factor on each column, as in an optimizer's preconditioned coordinates."""

from dataclasses import dataclass, replace
from math import inf
from typing import Any

import torch
from torch import Tensor

from curv._rows.factor import EVERYTHING, Factor
from curv._rows.rows import Rows
from curv._rows.terms import DenseTerm, Layout, LookupTerm, OuterTerm, Term


def scale_columns(rows: Rows, scale: Tensor) -> Rows:
    """`rows` times diag(`scale`), for a `scale` of shape (P,). The result cannot be concatenated with other rows."""
    scale = scale.to(rows.device)
    if all(isinstance(term, DenseTerm | LookupTerm) for term in rows.terms):
        return replace(rows, terms=tuple(_scaled_term(term, scale, rows.dtype) for term in rows.terms))
    return _ScaledRows(rows.terms, rows.stacks, rows.examples, rows.size, rows.dtype, rows.device, scale)


def _scaled_term(term: Term, scale: Tensor, dtype: torch.dtype) -> Term:
    if isinstance(term, DenseTerm):
        return DenseTerm(term.prepared(dtype).values * scale[:, None])
    looked_up = scale.view(term.layout[1:])[term.inputs.values[:, :, :, 0]].mT
    return replace(term, backprops=Factor(term.backprops.matrices() * looked_up))


@dataclass(frozen=True, eq=False)
class _ScaledRows(Rows):
    """A scaled outer product has no factors, so the `scale` is applied to each chunk as it is formed."""

    scale: Tensor

    @property
    def _unscaled(self) -> Rows:
        return Rows(self.terms, self.stacks, self.examples, self.size, self.dtype, self.device)

    @property
    def factored(self) -> OuterTerm | None:
        return None

    @property
    def _shared_cost(self) -> float:
        return inf

    def _pair_cost(self, other: Rows) -> float:
        return inf

    def with_values(self, values: Any) -> Rows:
        return self._unscaled.with_values(values)

    def _write(self, out: Tensor, layout: Layout, span: slice = EVERYTHING) -> Tensor:
        return super()._write(out, layout, span).mul_(self.scale.view(layout)[:, span])

    def take(self, stacks: slice = EVERYTHING, examples: slice = EVERYTHING) -> Rows:
        return scale_columns(self._unscaled.take(stacks, examples), self.scale)

    def moved(self, device: torch.device) -> Rows:
        return scale_columns(self._unscaled.moved(device), self.scale)

    def sq_norms(self, *options: Any) -> Tensor:
        term = self._unscaled.factored
        if options or term is None or term.positions > 1:
            return super().sq_norms(*options)
        left, right = (side.matrices(self.dtype)[..., 0].square() for side in term.sides)
        weights = self.scale.to(self.dtype).square().view(term.layout)
        return (torch.einsum("kngr,glr->kngl", right, weights) * left).sum((2, 3)).flatten()

    def matvec(self, vectors: Tensor) -> Tensor:
        return self._unscaled.matvec(vectors * self.scale.view(-1, *[1] * (vectors.ndim - 1)))

    def rmatvec(self, weights: Tensor) -> Tensor:
        return self._unscaled.rmatvec(weights).mul_(self.scale.view(-1, *[1] * (weights.ndim - 1)))
