"""The passes over a dataset that `example_scores` and `influence` make: in order, in eval mode, with a progress bar."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from curv._budget import Budget
from curv._capture.diagnosis import NotFinite
from curv._critical.progress import Progress
from curv._curvature.passes import Passes, Piece
from curv._dataset.bad_example import naming_example
from curv._dataset.order import in_dataset_order
from curv._dataset.order_checks import OrderedData
from curv._distributed import Ranks
from curv._errors import InputError
from curv._planning import RepeatedData
from curv._workload import Workload


class DatasetPasses(Passes):
    """All ranks construct it together. `stage` names the progress bar of the next passes.

    Eval mode keeps dropout and batch statistics out of an example's score."""

    def __init__(
        self, call: str, workload: Workload, data: Any, budget: Budget, check: bool, kind: str, ranks: Ranks
    ) -> None:
        self.stage, self._progress = "curvature", Progress(None, ranks.index > 0, call)
        # For errors in the trial, which runs before the ranks have counted their examples.
        self.first_example, self._name = 0, "`data`" if ranks.count == 1 else "this rank's part of `data`"
        data = in_dataset_order(data, ranks)
        with ranks.together(), ExitStack() as undo:
            for module in workload.modules:  # not `model.eval()`, in which some LoRA layers rewrite their weights
                undo.callback(setattr, module, "training", module.training)
                module.training = False
            super().__init__(workload, data, budget, check, kind)  # its snapshot keeps the modes
        shards = ranks.gather(self.data.examples)
        self.examples, self.first_example, self._name = sum(shards), sum(shards[: ranks.index]), "`data`"
        if not self.examples:
            raise InputError("`data` holds no batches. An iterator that was already used up is one cause.")

    def _read(self, workload: Workload, data: OrderedData) -> RepeatedData:
        return data.read(workload, self.budget)

    @contextmanager
    def pinned(self, shift: Tensor | None = None, queries: RepeatedData | None = None) -> Iterator[None]:
        """Also adds the example's index to an error about NaN. Pass the `queries` for a pass over those."""
        with super().pinned(shift):
            try:
                yield
            except NotFinite as error:
                data, first, name = (queries, 0, "`query`") if queries else (self.data, self.first_example, self._name)
                raise naming_example(error, self.capture.workload, self.pieces_of(data), first, name) from None

    def with_progress(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        with self._progress.bar(self.stage, self.data.examples) as bar:
            for piece in pieces:
                yield piece
                bar.update(piece.size)
