"""The general route: dense rows for any parameter, by backpropagating one example at a time."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import torch
from torch import Tensor

from curv._errors import attempt
from curv._graph.cut import Cotangent, Cut
from curv._rows import tolerance
from curv._workload.workload import Evaluation, Workload

_PIECE_SIZE = 2  # examples in a forward pass; with one, a `squeeze()` in the model would drop the batch axis


def agree(found: Tensor, expected: Tensor, precision: torch.dtype) -> bool:
    """Whether two tensors are equal up to rounding in `precision`, relative to the largest finite expected entry."""
    if found.shape != expected.shape or not found.numel():
        return found.shape == expected.shape
    found, expected = found.detach(), expected.detach()
    if torch.equal(found, expected):
        return True
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, expected, rtol=0, atol=tolerance(precision) * scale, equal_nan=True)


class GeneralRoute:
    """Backpropagates each example separately.

    Through the whole batch's graph that costs O(n²). If the model gives the same outputs on pairs of examples, as it
    does without dropout, each pair gets its own small graph, and the cost is O(n).
    """

    def __init__(self, workload: Workload, evaluation: Evaluation, precision: torch.dtype, deterministic: bool) -> None:
        self._workload, self._evaluation = workload, evaluation
        self._precision, self._deterministic = precision, deterministic

    @cached_property
    def _pieces(self) -> list[tuple[range, Cut, Tensor | None]] | None:
        """For each pair: its indices, its `Cut`, and its loss, which keeps the graph alive. None if pairs differ."""
        whole, size = self._evaluation.objective, self._evaluation.batch.size
        if not (self._deterministic and whole.passes_outputs) or size <= 2 * _PIECE_SIZE:
            return None
        expected = whole.outputs_by_example()
        pieces: list[tuple[range, Cut, Tensor | None]] = []
        with attempt():  # the model or the loss may need a fixed batch size
            for part in torch.arange(size, device="cpu").tensor_split(size // _PIECE_SIZE):
                piece = self._workload.replay(self._evaluation, self._evaluation.batch.select(part))
                pairs = zip(piece.outputs_by_example(), expected, strict=True)
                if not all(agree(found, rows[part], self._precision) for found, rows in pairs):
                    return None
                pieces.append((range(int(part[0]), int(part[-1]) + 1), piece.cut, piece.value))
            return pieces
        return None

    def gradients(
        self, cotangent: Cotangent, parameters: Sequence[Tensor], whole_graph: AbstractContextManager[None]
    ) -> Iterator[list[Tensor]]:
        """Yields each example's flat gradients, one for each parameter.

        `whole_graph` is entered if the backward passes use the whole batch's graph.
        """
        whole = self._evaluation.objective.cut
        rows = [owners.flat(part) for owners, part in zip(whole.owners, cotangent, strict=True)]
        with nullcontext() if self._pieces else whole_graph:
            for span, cut, _ in self._pieces or [(range(whole.examples), whole, None)]:
                for index in span:
                    seeds = []
                    for shape, owners, each in zip(cut.shapes, cut.owners, rows, strict=True):
                        alone = each.new_zeros(len(span), each.shape[1])
                        alone[index - span.start] = each[index]
                        seeds.append(owners.unflat(alone, shape))
                    yield flat_gradients(cut, seeds, parameters)


def flat_gradients(cut: Cut, cotangent: Cotangent, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Backpropagates `cotangent` from the cut. Returns a dense, flat gradient for each parameter, zero if unused."""
    found = zip(cut.pull(cotangent, parameters), parameters, strict=True)
    return [(torch.zeros_like(p) if gradient is None else gradient.to_dense()).flatten() for gradient, p in found]
