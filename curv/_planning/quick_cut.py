"""Cutting a batch that fits, for speed alone. Each piece must give what the whole batch gave for its examples."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from curv._budget import Budget
from curv._capture import Capture, TappedPass
from curv._capture.interaction_check import by_example, is_reproduced, pieces_can_tell
from curv._errors import attempt
from curv._graph import graph
from curv._planning.additive import may_add_up
from curv._workload import Batch, Workload


class CutShows(Exception):
    """A piece does not stand for its part of the whole batch."""


class Piece(NamedTuple):
    batch: Batch
    expected: list[Tensor] | None = None  # its outputs and the loss's slopes, as the whole batch had them

    def run(self, capture: Capture) -> TappedPass:
        if self.expected is None:
            return capture.run(self.batch)
        with attempt():
            tapped = capture.run(self.batch)
            with tapped.taps.active():
                if tapped.deterministic and is_reproduced(tapped.objective, self.expected, tapped.precision, True):
                    return tapped
        raise CutShows


def quick_cut(workload: Workload, budget: Budget, batch: Batch, spans: Sequence[slice]) -> list[Piece]:
    """The pieces, after a forward pass of the whole; or none, if comparing them with that would prove nothing."""
    with Capture(workload.fresh(), budget, check=False) as spare, attempt():
        tapped = spare.run(batch)
        # What only a backward pass does would not show.
        is_hooked = any(call[0] == "register_hook" for call in tapped.trace.calls)
        if is_hooked or any(map(graph.is_foreign, tapped.survey.nodes)):
            return []
        if pieces_can_tell(tapped) and may_add_up(tapped.objective, workload):
            with tapped.taps.active():
                whole = by_example(tapped.objective, with_slopes=True)
            return [Piece(batch.select(span), [rows[span] for rows in whole]) for span in spans if whole]
    return []
