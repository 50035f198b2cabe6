"""The `compute_*` calls, which set gradients, Hessians and statistics as attributes of the parameters."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from autograd_lib._capture import capture_of
from autograd_lib._matrices import KroneckerHessian, Preconditioner, dense_hessian
from curv._analyze.summaries import BlockRows, Summariser
from curv._budget import Budget
from curv._capture.activity import Activity
from curv._errors import InputError
from curv._linalg.kronecker import has_factors
from curv._report.report import Block
from curv._rows import Rows, coarsest, stack
from curv._stats.statistics import StatisticsOptions

_RCOND, _LMB = 1e-6, 1e-3
_NOT_IN_FACTORED = ("H_rank", "iH_l2", "iH_fro", "fisher_l2", "rho_rank")


class Stats(Block):
    """A `curv.Block` whose statistics are attributes too."""

    def __getattr__(self, name: str) -> float:
        if name not in vars(self).get("_values", ()):
            raise AttributeError(name)
        return self[name]


def _require_memory(sizes: Iterable[tuple[Rows, int]], what: str, remedy: str) -> None:
    """Raise if the results would not fit. `sizes` pairs each parameter's rows with its result's element count."""
    if sizes := list(sizes):
        total = sum(count * rows.dtype.itemsize for rows, count in sizes)
        Budget(None, sizes[0][0].device).require(total, what, remedy)


def compute_grad1(model: nn.Module, loss_type: str = "mean") -> None:
    """Set `param.grad1` to the per-example gradients, `(n, *param.shape)`, after `loss.backward()`.

    `loss_type` says whether that loss was the `"mean"` or the `"sum"` of the examples' losses. The
    statistics calls assume the one that was given last.

    >>> import torch
    >>> from autograd_lib import add_hooks
    >>> layer = nn.Linear(2, 1)
    >>> add_hooks(layer)
    >>> layer(torch.tensor([[1.0, 2.0], [3.0, 4.0]])).mean().backward()
    >>> compute_grad1(layer)
    >>> layer.weight.grad1.tolist()
    [[[1.0, 2.0]], [[3.0, 4.0]]]
    """
    if loss_type not in ("mean", "sum"):
        raise InputError(f"`loss_type` must be 'mean' or 'sum', not {loss_type!r}.")
    capture = capture_of(model)
    capture.loss_type = loss_type
    parameters: dict[str, Any] = capture.parameters(model, with_expensive=False)
    gradients = capture.gradient_rows(parameters)
    sizes = ((rows, len(rows) * rows.size) for rows in gradients.values())
    _require_memory(sizes, "The per-example gradients", "Use a smaller batch or `mark_expensive`")
    for name, rows in gradients.items():
        parameters[name].grad1 = rows.dense().view(len(rows), *parameters[name].shape)


def compute_hess(model: nn.Module, method: str = "exact", attr_name: str = "hess") -> None:
    """Set each parameter's `attr_name` to its Gauss-Newton Hessian, after `backprop_hess`.

    `"exact"` gives a P × P tensor. `"kron"` gives Kronecker factors, whose `expand()` is that tensor.
    """
    if method not in ("exact", "kron"):
        raise InputError(f"`method` must be 'exact' or 'kron', not {method!r}.")
    capture = capture_of(model)
    parameters = capture.parameters(model, with_expensive=False)
    roots = capture.root_rows(parameters)
    dense = (rows for rows in roots.values() if method == "exact" or not has_factors(rows, capture.expand))
    _require_memory(((r, r.size**2) for r in dense), "The dense Hessians", "Use `mark_expensive` or method='kron'")
    for name, rows in roots.items():
        hessian = dense_hessian(rows) if method == "exact" else KroneckerHessian._of(rows, capture.expand)
        setattr(parameters[name], attr_name, hessian)


def compute_stats(model: nn.Module) -> None:
    """Set `param.stats` to the exact statistics, as in `curv.analyze`, and `param.pre` to H⁺.

    It needs `loss.backward(retain_graph=True)` and `backprop_hess`.
    """
    _compute_stats(model, "exact", ())


def compute_stats_factored(model: nn.Module) -> None:
    """Like `compute_stats`, with a Kronecker approximation of each weight's H.

    It leaves out `H_rank`, `iH_l2`, `iH_fro`, `fisher_l2` and `rho_rank`.
    """
    _compute_stats(model, "kron", _NOT_IN_FACTORED)


def _compute_stats(model: nn.Module, method: str, left_out: tuple[str, ...]) -> None:
    capture = capture_of(model)
    parameters: dict[str, Any] = capture.parameters(model, with_expensive=True)
    gradients, roots = capture.gradient_rows(parameters), capture.root_rows(parameters)
    if not parameters:
        return
    exact = (rows for rows in roots.values() if method == "exact" or not has_factors(rows, capture.expand))
    largest = sorted(((rows, 12 * min(len(rows), rows.size) ** 2) for rows in exact), key=lambda pair: pair[1])
    _require_memory(largest[-1:], "The exact statistics", "Use a smaller batch or `compute_stats_factored`")

    activity = Activity()
    for record in capture.gradient_pass:
        activity.watch(*record)
    dtypes = [p.dtype for p in parameters.values()] + [a.call.output_dtype for a in capture.gradient_pass]
    settings = StatisticsOptions(_RCOND, _LMB, coarsest(dtypes))
    size = sum(parameter.numel() for parameter in parameters.values())
    summariser = Summariser(settings, size, 1, capture.expand, exact_total=False, iterative=False)
    for name, parameter in parameters.items():
        parts = gradients[name], roots[name]
        gradient_mass, root_mass = (float(rows.mass.sum()) for rows in parts)
        summary, used = summariser.add(BlockRows(parameter, stack(parts), gradient_mass, root_mass, method))
        averages, reasons = activity.of(name, capture.scale)
        values = {key: value for key, value in (summary.values | averages).items() if key not in left_out}
        reasons = {key: reason for key, reason in (summary.reasons | reasons).items() if key in values}
        parameter.stats = Stats(values, summary.spectra, used, reasons, parameter.numel(), "fast")
        parameter.pre = Preconditioner(roots[name], used == "kron", capture.expand, settings)
