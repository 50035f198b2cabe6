"""Sums from which a block-diagonal VᵀV is made, taken stack by stack so that no more than one is held."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from curv._linalg.kronecker import KroneckerFactors, has_factors
from curv._linalg.spectrum import dense_factors
from curv._rows import Factor, Rows, stack

Key = tuple[str, str]  # a parameter, and the form of its sum
_PANEL = 256


def add_to(sums: dict[Any, Any], key: Any, part: Any) -> None:
    sums[key] = sums[key] + part if key in sums else part


def form_of(rows: Rows, expand: bool, count: int) -> str:
    """What has no Kronecker factors stays exact, on the smaller side of its `count` rows."""
    return "kron" if has_factors(rows, expand) else "rows" if count < rows.size else "dense"


class BlockSums:
    """`add` each stack of a batch, then `end_batch`. `sums` holds `KroneckerFactors`, or lists of `Rows`."""

    def __init__(self, expand: bool) -> None:
        self.sums: dict[Key, Any] = {}
        self._expand = expand
        self._panels: dict[Key, list[Tensor]] = {}
        self._active: dict[Key, tuple[Rows, Tensor]] = {}
        self._stacks: dict[Key, list[Rows]] = {}
        self._last: tuple[Tensor, list[Tensor]] | None = None

    def add(self, key: Key, rows: Rows) -> None:
        if key[1] == "rows":
            earlier, rows = self._stacks.setdefault(key, []), rows.compact()
            earlier.append(rows.sharing_inputs(earlier[0]) if earlier else rows)
        elif key[1] == "dense":
            self._add_moment(key, rows.dense().T[None])
        else:
            assert rows.factored is not None
            backprops = rows.factored.backprops.matrices(rows.dtype)[0]  # (n, G, width, T)
            first, active = self._active.get(key, (rows, None))
            if active is None or not active.all():
                reached = backprops.abs().amax((1, 2)) > 0
                self._active[key] = first, reached if active is None else active | reached
            pooled = backprops if self._expand else backprops.sum(-1, keepdim=True)
            self._add_moment(key, pooled.permute(1, 2, 0, 3).flatten(2))

    def _add_moment(self, key: Key, columns: Tensor) -> None:
        """Σ ccᵀ for (G, width, m), as panels of its upper triangle: near half the work of a full product."""
        if self._last is None or not torch.equal(self._last[0], columns):  # a bias often repeats its weight's
            starts = range(0, columns.shape[1], _PANEL)
            self._last = columns.clone(), [columns[:, i : i + _PANEL] @ columns[:, i:].mT for i in starts]
        if key not in self._panels:
            self._panels[key] = [torch.zeros_like(panel) for panel in self._last[1]]
        for total, panel in zip(self._panels[key], self._last[1], strict=True):
            total += panel

    def end_batch(self, share: float) -> None:
        for key, stacks in self._stacks.items():
            self.sums.setdefault(key, []).append(stack(stacks).scaled(share**0.5))
        for key, panels in self._panels.items():
            moment = _mirrored(panels).mul_(share)
            factors = dense_factors(moment[0]) if key[1] == "dense" else self._input_factor(*self._active[key])
            add_to(self.sums, key, replace(factors, backprops=moment))
        self._panels, self._active, self._stacks, self._last = {}, {}, {}, None

    def _input_factor(self, rows: Rows, active: Tensor) -> KroneckerFactors:
        """Of the backprops, it needs only the positions that any stack reached."""
        assert rows.factored is not None
        term = replace(rows.factored, backprops=Factor(active.to(rows.dtype)[None, :, None, None]))
        return KroneckerFactors.of(replace(rows, terms=(term,)), self._expand)


def _mirrored(panels: list[Tensor]) -> Tensor:
    groups, _, width = panels[0].shape
    matrix = panels[0].new_empty(groups, width, width)
    for start, panel in zip(range(0, width, _PANEL), panels, strict=True):
        matrix[:, start:, start : start + _PANEL] = panel.mT
        matrix[:, start : start + _PANEL, start:] = panel
    return matrix
