"""The two helpers that scripts written for autograd_lib call."""

import torch
from torch import Tensor

from curv._errors import InputError
from curv._options import number
from curv._rows import coarsest, tolerance
from curv._stats.moments import CurvatureSpectrum, GradientNoise, descending_eigenvalues, lyapunov_spectrum
from curv._stats.statistics import Quantities, StatisticsOptions, summarise
from curv._torch import in_float64


def least_squares(output: Tensor, targets: Tensor) -> Tensor:
    """½‖output − targets‖² for each example, averaged over the examples.

    >>> least_squares(torch.ones(2, 3), torch.zeros(2, 3))
    tensor(1.5000)
    """
    if output.shape != targets.shape or not output.ndim:
        raise InputError(
            "least_squares needs an output and targets of one shape, with the examples first, not "
            f"{tuple(output.shape)} and {tuple(targets.shape)}."
        )
    return (output - targets).square().sum() / (2 * len(output))


def truncated_lyapunov_rho(H: Tensor, sigma: Tensor, *, rcond: float = 1e-6) -> tuple[float, float, Tensor]:
    """`(rho, lyap_erank, eigenvalues of X)` for dense matrices, as docs/statistics.md defines them.

    X solves HX + XH = 2Σ in the span of the eigenvalues of H above `rcond` times the largest. Then
    `lyap_erank` is tr X / ‖X‖₂, and `rho` is P / `lyap_erank`. Both are NaN if X is zero.

    >>> truncated_lyapunov_rho(torch.eye(3), torch.diag(torch.tensor([2.0, 1.0, 0.0])))
    (2.0, 1.5, tensor([2., 1., 0.], dtype=torch.float64))
    """
    H, sigma = torch.as_tensor(H).detach(), torch.as_tensor(sigma).detach()
    if H.ndim != 2 or not H.numel() or not H.shape == H.shape[::-1] == sigma.shape:
        shapes = f"{tuple(H.shape)} and {tuple(sigma.shape)}"
        raise InputError(f"H and sigma must be square matrices of one size, not {shapes}.")
    rcond = number("rcond", rcond, below=1)
    precision = coarsest(m.dtype if m.is_floating_point() else torch.float64 for m in (H, sigma))
    H, sigma = in_float64(H), in_float64(sigma)
    for name, matrix in (("H", H), ("sigma", sigma)):
        if not matrix.isfinite().all() or (matrix - matrix.T).norm() > tolerance(precision) ** 0.5 * matrix.norm():
            raise InputError(f"{name} must be finite and symmetric.")
    values, vectors = torch.linalg.eigh(H)
    rotated = vectors.T @ sigma @ vectors
    curvature = CurvatureSpectrum(
        values.clamp_min(0),
        torch.zeros_like(values),
        rotated.diagonal(),
        lambda kept: lyapunov_spectrum(values[kept], rotated[kept][:, kept]),
    )
    noise = GradientNoise(mean_sq_norm=0, spectrum=descending_eigenvalues(sigma), fisher_l2=0)
    # X depends on none of the example count, the parameters' norm and the rows' masses.
    settings = StatisticsOptions(rcond, 0, precision)
    summary = summarise(Quantities(noise, curvature, curvature.measures(), settings, 1, len(H), 0, 0, 0))
    return summary.values["rho"], summary.values["lyap_erank"], summary.spectra["lyap"]
