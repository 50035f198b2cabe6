"""The general route: dense rows for any parameter, by backpropagating one example at a time."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import torch
from torch import Tensor

from curv._rows import tolerance
from curv._workload.objective import Cotangent
from curv._workload.workload import Evaluation, Workload

_PIECE = 2  # examples in a forward pass; with one, a `squeeze()` in the model would drop the batch axis


def by_example(tensor: Tensor, examples: int) -> Tensor:
    return tensor.reshape(examples, -1)


def agree(found: Tensor, expected: Tensor, precision: torch.dtype) -> bool:
    """Equal up to rounding at the scale of the largest finite entry."""
    if found.shape != expected.shape or not found.numel():
        return found.shape == expected.shape
    found, expected = found.detach(), expected.detach()
    if torch.equal(found, expected):
        return True
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, expected, rtol=0, atol=tolerance(precision) * scale, equal_nan=True)


class GeneralRoute:
    """A backward pass for each example costs n times the batch. So where the model gives the same outputs
    on pieces of the batch, as it does without dropout, the passes go through those: the cost is then linear."""

    def __init__(self, workload: Workload, evaluation: Evaluation, precision: torch.dtype, deterministic: bool) -> None:
        self._runner, self._evaluation = workload, evaluation
        self._precision, self._deterministic = precision, deterministic

    @cached_property
    def _pieces(self) -> list[tuple[range, list[Tensor]]] | None:
        whole, size = self._evaluation, self._evaluation.batch.size
        if not self._deterministic or size <= 2 * _PIECE:
            return None
        pieces = []
        for part in torch.arange(size).tensor_split(size // _PIECE):
            span = range(int(part[0]), int(part[-1]) + 1)
            try:
                outputs = self._runner.replay(whole, whole.batch.select(part)).outputs
                if not all(
                    agree(
                        by_example(piece, len(span)),
                        by_example(output, size)[span.start : span.stop],
                        self._precision,
                    )
                    for piece, output in zip(outputs, whole.outputs, strict=True)
                ):
                    return None
            except Exception:  # the model or the loss is tied to the batch's size
                return None
            pieces.append((span, outputs))
        return pieces

    def gradients(
        self, cotangent: Cotangent, parameters: Sequence[Tensor], whole_graph: AbstractContextManager[None]
    ) -> Iterator[list[Tensor]]:
        """For each example in turn, a flat row for each parameter. `whole_graph` wraps passes through that."""
        size = self._evaluation.batch.size
        with nullcontext() if self._pieces else whole_graph:
            for span, outputs in self._pieces or [(range(size), self._evaluation.outputs)]:
                for index in span:
                    seeds = [torch.zeros_like(output, memory_format=torch.contiguous_format) for output in outputs]
                    for seed, part in zip(seeds, cotangent, strict=True):
                        by_example(seed, len(span))[index - span.start] = by_example(part, size)[index]
                    rows = torch.autograd.grad(outputs, parameters, seeds, retain_graph=True, materialize_grads=True)
                    yield [row.to_dense().flatten() for row in rows]
