"""Per-example gradients, and what follows from them alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from curv._budget import Budget
from curv._capture import Capture, TappedPass
from curv._errors import InputError
from curv._rows import Rows, working_dtype
from curv._workload import Batch, LossFunction, Patterns, Workload, require_targets


def _capture(workload: Workload, check: bool, memory_limit: float | None) -> Capture:
    return Capture(workload, Budget(memory_limit, workload.device), check)


@contextmanager
def _traced(capture: Capture, batch: Any, numbers: Any = None) -> Iterator[TappedPass]:
    """`numbers(n, P)` is the size of the result."""
    batch = Batch.parse(batch)
    if numbers:
        parameters = capture.parameters.values()
        width = max(working_dtype(parameter.dtype).itemsize for parameter in parameters)
        capture.budget.require(
            width * numbers(batch.size, sum(parameter.numel() for parameter in parameters)),
            f"The result for {batch.size} examples",
            "Pass fewer examples, choose fewer `params`, use `per_example_sq_norms`",
        )
    with capture:
        tapped = capture.run(batch)
        require_targets(not tapped.objective.empty)
        yield tapped


def per_example_grads(
    model: nn.Module,
    batch: Any,
    loss: LossFunction | None = None,
    *,
    params: Patterns = None,
    check: bool = True,
    memory_limit: float | None = None,
) -> dict[str, Tensor]:
    """The gradient of each example's loss ℓᵢ, as `{parameter name: (n, *shape)}`.

    For a mean loss their mean is the gradient that `backward()` gives; for a summed or per-example
    loss their sum is. `params` selects by name or glob, and `check=False` skips the self-check.

    >>> model, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.tensor([0, 1, 1, 0, 1])
    >>> per_example_grads(model, (x, y), nn.CrossEntropyLoss())["weight"].shape
    torch.Size([5, 2, 3])
    """
    capture = _capture(Workload(model, loss, params, precise=False), check, memory_limit)
    with _traced(capture, batch, lambda examples, size: examples * size) as tapped:
        return tapped.gradient_rows(lambda name, rows: rows.dense().view(tapped.size, *capture.parameters[name].shape))


def per_example_sq_norms(
    model: nn.Module,
    batch: Any,
    loss: LossFunction | None = None,
    *,
    params: Patterns = None,
    check: bool = True,
) -> dict[str, Tensor]:
    """‖gᵢ‖² for each example, as `{parameter name: (n,)}`, without forming the gradients.

    For a Linear layer that is Σ_ts ⟨b_t, b_s⟩⟨a_t, a_s⟩ over its inputs a and backprops b (Goodfellow 2015).

    >>> model, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.tensor([0, 1, 1, 0, 1])
    >>> per_example_sq_norms(model, (x, y), nn.CrossEntropyLoss())["weight"].shape
    torch.Size([5])
    """
    with _traced(_capture(Workload(model, loss, params, precise=False), check, None), batch) as tapped:
        return tapped.gradient_sq_norms()


def per_example_gram(
    model: nn.Module,
    batch: Any,
    loss: LossFunction | None = None,
    *,
    params: Patterns = None,
    check: bool = True,
    memory_limit: float | None = None,
) -> Tensor:
    """The n × n matrix of inner products ⟨gᵢ, gⱼ⟩ over all chosen parameters, in float64.

    >>> model, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.tensor([0, 1, 1, 0, 1])
    >>> per_example_gram(model, (x, y), nn.CrossEntropyLoss()).shape
    torch.Size([5, 5])
    """
    capture = _capture(Workload(model, loss, params), check, memory_limit)
    with _traced(capture, batch, lambda examples, size: 4 * examples**2) as tapped:
        gram = torch.zeros(tapped.size, tapped.size, dtype=torch.float64, device=capture.device)
        tapped.gradient_rows(lambda name, rows: gram.add_(rows.to(torch.float64).gram()))
        return gram


def gradient_variance(
    model: nn.Module,
    batch: Any,
    loss: LossFunction | None = None,
    *,
    params: Patterns = None,
    check: bool = True,
    memory_limit: float | None = None,
) -> dict[str, Tensor]:
    """The diagonal of Σ: mean (gᵢ − g)² for each coordinate, as `{parameter name: shape}` in float64.

    >>> model, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.tensor([0, 1, 1, 0, 1])
    >>> gradient_variance(model, (x, y), nn.CrossEntropyLoss())["weight"].shape
    torch.Size([2, 3])
    """
    capture = _capture(Workload(model, loss, params), check, memory_limit)
    with _traced(capture, batch, lambda examples, size: 4 * size) as tapped:
        if tapped.size < 2:
            raise InputError("A variance needs at least two examples.")

        def variance(name: str, rows: Rows) -> Tensor:
            rows = rows.to(torch.float64)
            return (rows.column_sq_sums(rows.mean()) / tapped.size).view(capture.parameters[name].shape)

        return tapped.gradient_rows(variance)
