"""The Gram matrix of a block's gradient and root rows, in float32 where that loses nothing."""

import torch
from torch import Tensor

from curv._rows import Rows
from curv._stats.statistics import StatisticsOptions

_WIDE = 1024  # columns for each row; from here on the products are most of the work, and the rows seldom dependent
_LEAST_LEFT = 1e-2  # after a cancellation
_LEAST_EIGENVALUE = 1e-3  # of the rows' correlations, whose rounding errors are about 1e-7
_LEAST_SQUARE = 1e-20  # well above float32's underflow


def gram_of(rows: Rows, settings: StatisticsOptions) -> Tensor:
    """In float64, for rows whose first stack is the gradients."""
    if settings.precision != torch.float64 and rows.size >= _WIDE * len(rows) and _has_true_float32(rows.device):
        gram = rows.gram(chunk_dtype=torch.float32)
        if _survives_rounding(gram, rows.examples, settings.rcond):
            return gram
    return rows.gram()


def mean_sq_norm(gradients: Rows, gram: Tensor) -> float:
    """‖g‖², from GGᵀ unless its entries cancel."""
    total, trace = torch.stack([gram.sum(), gram.trace()]).tolist()
    return total / len(gram) ** 2 if total > _LEAST_LEFT * trace else float(gradients.mean().square().sum())


def _has_true_float32(device: torch.device) -> bool:
    """Torch can be set to round the operands of a product, as to TF32."""
    fine = torch.full((128, 128), 1 + 2**-15, dtype=torch.float32, device=device)
    return torch.equal(fine @ torch.eye(128, dtype=torch.float32, device=device), fine)


def _survives_rounding(gram: Tensor, examples: int, rcond: float) -> bool:
    """Whether the gradients differ enough to be centred, and each eigenvalue of H is accurate or cut off."""
    gram = gram.cpu()
    gradients, roots = gram[:examples, :examples], gram[examples:, examples:]
    noise = gradients.trace() - gradients.sum() / examples
    if not (gram.isfinite().all() and noise > max(_LEAST_SQUARE, _LEAST_LEFT * float(gradients.trace()))):
        return False
    if not len(roots):
        return True
    lengths = roots.diagonal().sqrt().clamp_min(_LEAST_SQUARE)
    values = torch.linalg.eigvalsh(roots / lengths / lengths[:, None])
    return bool(roots.trace() > _LEAST_SQUARE and ((values > _LEAST_EIGENVALUE) | (values.abs() < rcond / 2)).all())
