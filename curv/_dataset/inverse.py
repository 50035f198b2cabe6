"""The damped inverse of EKFAC, which `influence` and the self-influence share."""

from typing import Any

from torch import Tensor

from curv._capture import MAX_EXACT_ROWS
from curv._curvature.block_diagonal import BlockDiagonalBackend
from curv._dataset.passes import DatasetPasses
from curv._distributed import Ranks
from curv._errors import CurvError, InputError
from curv._options import integer, number
from curv._rows import Rows

_RELATIVE_DAMPING = 0.1  # of the mean eigenvalue (Grosse et al. 2023)
_EXACT_ROWS = 10_000  # up to this many rows of the root for all examples together, no labels are drawn


def checked_options(damping: Any, samples: Any, seed: Any) -> tuple[float | None, int | None, int]:
    if damping is not None and not (damping := number("damping", damping)):
        raise InputError("`damping` must be positive, since the Gauss-Newton matrix is singular.")
    return damping, None if samples is None else integer("samples", samples), integer("seed", seed, None)


class DampedInverse:
    """(H + damping·I)⁻¹, one parameter at a time, where H is the EKFAC of the mean loss over all ranks' data."""

    def __init__(self, passes: DatasetPasses, ranks: Ranks, damping: float | None, samples: int | None, seed: int):
        ranks.require_same(damping, "`damping`")
        stacks = max(ranks.gather(passes.root_count))  # each takes a backward pass
        if samples is None and (stacks > MAX_EXACT_ROWS or stacks * passes.examples > _EXACT_ROWS):
            samples = 1
        # Pooling a convolution's positions gives influences that agree less with retraining.
        backend = BlockDiagonalBackend("ekfac", passes, ranks, samples, seed, bounded=True, expand=True)
        spectrum = backend.spectrum(None)
        assert spectrum is not None
        self._blocks, self.dtype = dict(zip(backend.shapes, spectrum.blocks, strict=True)), backend.dtype
        self.nbytes = backend.held_bytes
        self.damping = damping or _RELATIVE_DAMPING * backend.trace(None) / backend.size
        if not self.damping:
            raise CurvError("The loss has no curvature, as with an L1 loss, so H cannot be inverted. Pass a `damping`.")

    def solve(self, name: str, vectors: Tensor) -> Tensor:
        """Multiplies each row of `vectors`, (k, elements of the parameter)."""
        return self._blocks[name].solve(vectors.to(self.dtype), self.damping).to(self.dtype).to(vectors.device)

    def sq_norms(self, name: str, rows: Rows) -> Tensor:
        """The parameter's part of gᵀ(H + damping·I)⁻¹g for each row g."""
        return self._blocks[name].inverse_sq_norms(rows.to(self.dtype), self.damping)
