"""Keeps the rows of one pass over the data, so that a later pass need not run the model."""

from typing import NamedTuple

from torch import Tensor

from curv._rows import Patches, Rows
from curv._torch import storage_of, version_of
from curv._workload import Objective, Workload


class KeptPiece(NamedTuple):
    rows: list[tuple[str, Rows]]  # a parameter's name, and one stack
    size: int
    weight: float


class KeptRows:
    """Call `add` for each stack of a piece, then `end_piece`. It keeps the rows of all `examples`, or none.

    It gives up as soon as the pieces so far show that the whole would take more bytes than `set_room` gave it."""

    def __init__(self, workload: Workload, examples: int) -> None:
        self._workload, self._examples = workload, examples
        self.pieces: list[KeptPiece] = []
        self.is_keeping, self.nbytes, self._room, self._seen = True, 0, 0.0, 0
        self._rows: list[tuple[str, Rows]] = []
        self._storages: dict[int, tuple[Tensor, int]] = {}  # a tensor in each, and its version

    def set_room(self, room: float) -> None:
        self._room = room
        if self.nbytes > room:
            self.drop()

    def drop(self) -> None:
        self.is_keeping, self.nbytes, self.pieces, self._rows, self._storages = False, 0, [], [], {}

    def add(self, name: str, rows: Rows) -> None:
        if not self.is_keeping:
            return
        rows = rows.compact(keep_factors=True)
        self._rows.append((name, rows))
        for part in (part for term in rows.terms for part in term.parts):
            tensor = part if isinstance(part, Tensor) else part.images if isinstance(part, Patches) else part.values
            storage = storage_of(tensor)
            if (key := storage or id(tensor)) not in self._storages:  # all stacks share the layer's inputs
                self._storages[key] = tensor, version_of(tensor)
                self.nbytes += tensor.untyped_storage().nbytes() if storage else tensor.nbytes
        if self.nbytes * self._examples > self._room * (self._seen + rows.examples):
            self.drop()

    def end_piece(self, objective: Objective) -> None:
        if self.is_keeping:
            self.pieces.append(KeptPiece(self._rows, objective.size, objective.weight))
            self._rows, self._seen = [], self._seen + objective.size

    @property
    def is_usable(self) -> bool:
        """Whether all rows were kept and are unchanged. A model may refill one tensor with each batch's inputs."""
        is_unchanged = all(version_of(tensor) == version for tensor, version in self._storages.values())
        return self.is_keeping and is_unchanged and not self._workload.changes_tensors
