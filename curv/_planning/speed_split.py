"""Splits a batch that fits in memory, because smaller passes are faster on the CPU.

Each piece is checked against one forward pass of the whole batch, so the split cannot change the result.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from curv._budget import Budget
from curv._capture import Capture, TappedPass
from curv._capture.interaction_check import by_example, is_reproduced, pieces_are_conclusive
from curv._errors import attempt
from curv._graph import graph
from curv._planning.additive import may_add_up
from curv._workload import Batch, Workload


class PieceMismatch(Exception):
    """A piece gave other outputs than the whole batch did. The caller must start again without splitting."""


class CheckedPiece(NamedTuple):
    """A part of a batch, and the values to check it against if it was split off for speed."""

    batch: Batch
    expected: list[Tensor] | None = None  # its outputs, and the loss's gradients at them, in the whole batch

    def run(self, capture: Capture) -> TappedPass:
        """The piece's tapped pass. Raises `PieceMismatch` if it fails or does not give the `expected` values."""
        if self.expected is None:
            return capture.run(self.batch)
        with attempt():
            tapped = capture.run(self.batch)
            with tapped.taps.active():
                if tapped.deterministic and is_reproduced(tapped.objective, self.expected, tapped.precision, True):
                    return tapped
        raise PieceMismatch


def split_for_speed(workload: Workload, budget: Budget, batch: Batch, spans: Sequence[slice]) -> list[CheckedPiece]:
    """Runs the whole batch forward, and returns a piece for each span. Empty if the pieces could not be verified."""
    with Capture(workload.fresh(), budget, check=False) as spare, attempt():
        tapped = spare.run(batch)
        # Gradient hooks and custom Functions act in the backward pass, which is not compared.
        is_hooked = any(call[0] == "register_hook" for call in tapped.trace.calls)
        if is_hooked or any(map(graph.is_foreign, tapped.survey.nodes)):
            return []
        if pieces_are_conclusive(tapped) and may_add_up(tapped.objective, workload):
            with tapped.taps.active():
                whole = by_example(tapped.objective, with_gradients=True)
            return [CheckedPiece(batch.select(span), [rows[span] for rows in whole]) for span in spans if whole]
    return []
