"""The Gram matrix of a parameter's gradient and root rows, computed in float32 when that is accurate enough."""

import torch
from torch import Tensor

from curv._rows import Rows
from curv._stats.statistics import StatisticsOptions

_WIDE = 1024  # with this many columns per row, the matmul dominates and the rows are seldom linearly dependent
_MIN_REMAINDER = 1e-2  # the smallest fraction of a sum that may remain after its terms cancel
_MIN_EIGENVALUE = 1e-3  # of the rows' correlation matrix, whose rounding errors are about 1e-7
_MIN_SQUARE = 1e-20  # well above float32's underflow


def gram_of(rows: Rows, options: StatisticsOptions) -> Tensor:
    """`rows @ rows.T` as float64, (k·n, k·n). The first n rows must be the gradients."""
    if options.precision != torch.float64 and rows.size >= _WIDE * len(rows) and _has_true_float32(rows.device):
        gram = rows.gram(chunk_dtype=torch.float32)
        if _survives_rounding(gram, rows.examples, options.rcond):
            return gram
    return rows.gram()


def mean_sq_norm(gradients: Rows, gram: Tensor) -> float:
    """‖g‖² of the mean gradient: the mean of `gram` = GGᵀ, or from the rows if that sum cancels too much."""
    total, trace = torch.stack([gram.sum(), gram.trace()]).tolist()
    return total / len(gram) ** 2 if total > _MIN_REMAINDER * trace else float(gradients.mean().square().sum())


def _has_true_float32(device: torch.device) -> bool:
    """False if torch is set to round the operands of a float32 matmul, as with TF32."""
    fine = torch.full((128, 128), 1 + 2**-15, dtype=torch.float32, device=device)
    return torch.equal(fine @ torch.eye(128, dtype=torch.float32, device=device), fine)


def _survives_rounding(gram: Tensor, examples: int, rcond: float) -> bool:
    """Whether the gradients' variance is well above float32's rounding, and each eigenvalue of H is either accurate or
    below the `rcond` cutoff.

    `gram` has the gradients in its first `examples` rows, and the root in the rest.
    """
    gram = gram.cpu()
    gradients, roots = gram[:examples, :examples], gram[examples:, examples:]
    noise = gradients.trace() - gradients.sum() / examples
    if not (gram.isfinite().all() and noise > max(_MIN_SQUARE, _MIN_REMAINDER * float(gradients.trace()))):
        return False
    if not len(roots):
        return True
    lengths = roots.diagonal().sqrt().clamp_min(_MIN_SQUARE)
    values = torch.linalg.eigvalsh(roots / lengths / lengths[:, None])
    return bool(roots.trace() > _MIN_SQUARE and ((values > _MIN_EIGENVALUE) | (values.abs() < rcond / 2)).all())
