"""Squared norms of many weighted sums of the same rows, which arrive a few examples at a time."""

from collections import defaultdict

import torch
from torch import Tensor

from curv._rows import Rows, concatenate
from curv._torch import float64_device

CHUNK_NUMBERS = 2**26  # in the rows that are written out at once


class WeightedSums:
    """‖Σᵢ wᵢⱼ rowᵢ‖² for each j. A parameter keeps its rows or its running sums, whichever is smaller."""

    def __init__(self, examples: int, count: int, device: torch.device) -> None:
        self.sq_norms = torch.zeros(count, dtype=torch.float64, device=float64_device(device))
        self._examples, self._seen = examples, 0
        self._weights: list[Tensor] = []
        self._scale = torch.full_like(self.sq_norms, 1e-300)
        self._rows: dict[str, list[Rows]] = defaultdict(list)
        self._sums: dict[str, Tensor] = {}

    def next_examples(self, weights: Tensor) -> None:
        """Take the float64 weights, (examples, count), of the rows that `add` gets next."""
        self._weights.append(weights.to(self._scale))
        self._seen += len(weights)
        # Sums are kept relative to the largest weight so far, which may be too small for float32.
        scale = self._scale.maximum(self._weights[-1].abs().amax(0))
        for sums in self._sums.values():
            sums.mul_((self._scale / scale).to(sums.dtype))
        self._scale = scale

    def add(self, name: str, rows: Rows) -> Tensor:
        """Take one parameter's rows, and return their own squared norms."""
        rows = rows.moved(self.sq_norms.device)
        width = min(rows.size, rows.nbytes // (len(rows) * rows.dtype.itemsize))
        smaller = self._examples * (width + self._examples) < len(self.sq_norms) * rows.size
        keep = name in self._rows or (smaller and name not in self._sums)
        if keep:
            self._rows[name].append(rows := rows.compact())
            norms = rows.sq_norms()
        else:
            norms = self._add_to_sums(name, rows)
        if self._seen == self._examples:
            self.sq_norms += self._from_rows(name) if keep else self._from_sums(name)
        return norms

    def _add_to_sums(self, name: str, rows: Rows) -> Tensor:
        # With several positions, forming the rows once is less work than a weight gradient for each sum.
        dense = rows.factored is None or rows.factored.positions > 1
        weights, norms = (self._weights[-1] / self._scale).to(rows.dtype), []
        for chunk in rows.chunks(CHUNK_NUMBERS, rows.size) if dense else [rows]:
            chunk = chunk.densified() if dense else chunk
            part, weights = chunk.rmatvec(weights[: len(chunk)]), weights[len(chunk) :]
            self._sums[name] = self._sums[name].add_(part) if name in self._sums else part
            norms.append(chunk.sq_norms())
        return torch.cat(norms)

    def _from_sums(self, name: str) -> Tensor:
        squares = sum(part.double().square().sum(0) for part in self._sums.pop(name).split(2**14))
        return squares * self._scale.square()

    def _from_rows(self, name: str) -> Tensor:
        weights = torch.cat(self._weights)
        gram = concatenate(self._rows.pop(name)).to(torch.float64).gram()
        return (weights * (gram @ weights)).sum(0)
