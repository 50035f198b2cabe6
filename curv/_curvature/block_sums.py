"""Accumulates the blocks of VᵀV, where V is the root of the Gauss-Newton matrix, one stack of rows at a time."""

from typing import Any

import torch
from torch import Tensor

from curv._linalg.kronecker import KroneckerFactors, backprop_columns, reached_positions
from curv._rows import Rows, Stacks
from curv._rows.symmetric import mirrored, upper_bands

Key = tuple[str, str]  # a parameter, and the form of its sum


def add_to(sums: dict[Any, Any], key: Any, part: Any) -> None:
    sums[key] = sums[key] + part if key in sums else part


class BlockSums:
    """Call `add` for each stack of a batch, then `end_batch`. `sums` holds `KroneckerFactors`, or lists of `Rows`."""

    def __init__(self, expand: bool) -> None:
        self.sums: dict[Key, Any] = {}
        self._expand, self._stacks = expand, Stacks()
        self._bands: dict[Key, list[Tensor]] = {}
        self._inputs: dict[Key, tuple[Rows, Tensor]] = {}  # any one stack, and the positions that some stack reached
        self._squares: dict[Key, Tensor] = {}
        self._last: tuple[Tensor, list[Tensor]] | None = None

    def add(self, key: Key, rows: Rows) -> None:
        name, form = key
        if form == "rows":
            self._stacks.add(name, rows)
        elif form == "diagonal":
            add_to(self._squares, key, rows.column_sq_sums())
        elif form == "dense":
            self._add_moment(key, rows.dense().T[None])
        else:
            first, reached = self._inputs.get(key, (rows, False))
            self._inputs[key] = first, reached_positions(rows) | reached
            self._add_moment(key, backprop_columns(rows, self._expand))

    def _add_moment(self, key: Key, columns: Tensor) -> None:
        """Adds Σ ccᵀ over the columns c of `columns`, (groups, width, m)."""
        # A bias often repeats its weight's. On an accelerator, finding that out would wait for it at each layer.
        if self._last is None or not columns.is_cpu or not torch.equal(self._last[0], columns):
            self._last = columns.clone(), list(upper_bands(columns))
        if key not in self._bands:
            self._bands[key] = [torch.zeros_like(band) for band in self._last[1]]
        for total, band in zip(self._bands[key], self._last[1], strict=True):
            total += band

    def end_batch(self, share: float) -> None:
        """Adds the batch's sums to `sums`, times `share`."""
        for name, rows in self._stacks.joined().items():
            add_to(self.sums, (name, "rows"), [rows.scaled(share**0.5)])
        for key, bands in self._bands.items():
            moment = mirrored(bands).mul_(share)
            if key in self._inputs:
                add_to(self.sums, key, KroneckerFactors.completed(moment, *self._inputs[key], self._expand))
            else:
                add_to(self.sums, key, KroneckerFactors.dense(moment[0]))
        for key, squares in self._squares.items():
            add_to(self.sums, key, KroneckerFactors.diagonal(squares.mul_(share)))
        self._bands, self._inputs, self._squares, self._last = {}, {}, {}, None
