"""The damped inverse of EKFAC, which `influence` and the self-influence share."""

from typing import Any

from torch import Tensor

from curv._capture import MAX_EXACT_ROWS
from curv._curvature.block_diagonal import BlockDiagonalBackend
from curv._curvature.kept_rows import KeptRows
from curv._dataset.passes import DatasetPasses
from curv._distributed import Ranks
from curv._errors import CurvError, InputError
from curv._linalg.blocks import KroneckerBlock
from curv._linalg.kronecker import KroneckerBasis
from curv._options import integer, number
from curv._rows import Rows

_RELATIVE_DAMPING = 0.1  # of the mean eigenvalue (Grosse et al. 2023)
_EXACT_ROWS = 10_000  # up to this many rows of the root for all examples together, no labels are drawn


def checked_options(damping: Any, samples: Any, seed: Any) -> tuple[float | None, int | None, int]:
    if damping is not None and not (damping := number("damping", damping)):
        raise InputError("`damping` must be positive, since the Gauss-Newton matrix is singular.")
    return damping, None if samples is None else integer("samples", samples), integer("seed", seed, None)


class DampedInverse:
    """(H + damping·I)⁻¹, one parameter at a time, where H is the EKFAC of the mean loss over all ranks' data.

    Its first pass also fills `gradients`, if they fit."""

    def __init__(
        self,
        passes: DatasetPasses,
        ranks: Ranks,
        damping: float | None,
        samples: int | None,
        seed: int,
        gradients: KeptRows | None = None,
    ) -> None:
        ranks.require_same(damping, "`damping`")
        stacks = max(ranks.gather(passes.root_count))  # each takes a backward pass
        if samples is None and (stacks > MAX_EXACT_ROWS or stacks * passes.examples > _EXACT_ROWS):
            samples = 1
        # Pooling a convolution's positions gives influences that agree less with retraining.
        backend = BlockDiagonalBackend(
            "ekfac", passes, ranks, samples, seed, bounded=True, expand=True, gradients=gradients
        )
        spectrum = backend.spectrum(None)
        assert spectrum is not None
        self._blocks, self.dtype = dict(zip(backend.shapes, spectrum.blocks, strict=True)), backend.dtype
        self.nbytes = backend.held_bytes
        self.damping = damping or _RELATIVE_DAMPING * backend.trace(None) / backend.size
        if not self.damping:
            raise CurvError("The loss has no curvature, as with an L1 loss, so H cannot be inverted. Pass a `damping`.")

    def cheaper_in_eigenbasis(self, gradients: KeptRows, solves: int) -> dict[str, KroneckerBasis]:
        """The parameters' bases for which rotating all `gradients` in costs less than rotating `solves` rows back."""
        bases = {name: block.basis for name, block in self._blocks.items() if isinstance(block, KroneckerBlock)}
        costs = {name: 0.0 for name, basis in bases.items() if basis.inputs is not None and gradients.pieces}
        for name, rows in (each for piece in gradients.pieces for each in piece.rows if each[0] in costs):
            costs[name] += bases[name].factor_cost(rows)
        return {name: bases[name] for name, cost in costs.items() if cost < solves * bases[name].vector_cost}

    def solve(self, name: str, rows: Rows, in_eigenbasis: bool) -> Tensor:
        """Multiplies each row, giving (rows, elements of the parameter). `in_eigenbasis` skips the rotation back."""
        block, rows = self._blocks[name], rows.to(self.dtype)
        if not isinstance(block, KroneckerBlock):
            return block.solve(rows.dense(), self.damping).to(self.dtype).to(rows.device)
        solved = block.basis.rotate_rows(rows).dense().div_(block.values + self.damping)
        return solved if in_eigenbasis else block.basis.rotate(solved, back=True)

    def sq_norms(self, name: str, rows: Rows) -> Tensor:
        """The parameter's part of gᵀ(H + damping·I)⁻¹g for each row g."""
        return self._blocks[name].inverse_sq_norms(rows.to(self.dtype), self.damping)
