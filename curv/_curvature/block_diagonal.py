"""The Kronecker, EKFAC and diagonal approximations. They are computed once, and need no data afterwards."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curv._capture import TappedPass
from curv._capture.diagnosis import NotFinite
from curv._curvature.backend import Backend
from curv._curvature.block_sums import BlockSums, Key, add_to
from curv._curvature.kept_rows import KeptRows
from curv._curvature.passes import Passes
from curv._distributed import Ranks
from curv._errors import CurvError
from curv._linalg.blocks import BlockDiagonalMatrix, KroneckerBlock, LowRankBlock, form_of
from curv._linalg.kronecker import KroneckerFactors
from curv._rows import Rows, concatenate

_DECOMPOSITION = 6  # a matrix, its float64 copy, its eigenvectors and LAPACK's workspace, in its own size
_KEPT_SHARE = 1 / 4  # of the memory that is left, for each set of rows that is kept for a later pass
_MAX_DENSE = 4096  # with `bounded`, an exact block has at most the square of this many elements


class BlockDiagonalBackend(Backend):
    """An approximation of the Gauss-Newton matrix with one block for each parameter.

    A parameter without Kronecker factors gets its exact block. With `bounded`, it gets the diagonal if that is large.
    `expand` chooses KFAC-expand even if the loss has one term for each example. `gradients` is filled with the
    `weighted_gradient_rows` of the first pass, if they fit.
    """

    def __init__(
        self,
        kind: str,
        passes: Passes,
        ranks: Ranks,
        samples: int | None,
        seed: int,
        bounded: bool = False,
        expand: bool = False,
        gradients: KeptRows | None = None,
    ) -> None:
        super().__init__(kind, passes, ranks, samples, seed)
        self._bounded, self._workspace = bounded, 0
        counts, per_position = zip(*ranks.gather((passes.root_count, passes.per_position)), strict=True)
        self._stacks, self._expand = samples or max(counts), expand or any(per_position)
        self._roots = partial(passes.roots, samples, seed, self.first_example)
        self._kept_roots, self._gradients = KeptRows(passes.capture.workload, passes.data.examples), gradients
        if kind != "ekfac":  # no other makes a second pass
            self._kept_roots.drop()
        self._diagonal = None
        if kind == "diag":
            self._diagonal = self._column_sums(lambda name, rows: rows.column_sq_sums())
            self._spectrum = self._of_diagonal(self._diagonal)
        else:
            with ranks.together():
                passes.leave_room(_expected_bytes(passes, self._stacks * self.examples, ranks))
            self.held_bytes = passes.nbytes
            self._spectrum = self._kronecker()
        self.held_bytes -= passes.nbytes
        del self._roots, self._kept_roots, self._gradients, self.passes  # frees the copies of the model and the data

    def _of_diagonal(self, diagonal: Tensor) -> BlockDiagonalMatrix:
        blocks = [KroneckerBlock(KroneckerFactors.diagonal(part)) for part in diagonal.split(self.sizes)]
        return BlockDiagonalMatrix(blocks, self.sizes)

    def _column_sums(self, reduce: Callable[[str, Rows], Tensor], names: set[str] | None = None) -> Tensor:
        """Returns the mean over the data of `reduce(name, rows)`, as one (P,) vector."""

        def add(total: Tensor) -> float:
            weight, targets = 0.0, dict(zip(self.shapes, total.split(self.sizes), strict=True))
            if self._kept_roots.is_usable:
                for piece in self.passes.with_progress(self._kept_roots.pieces):
                    for name, rows in piece.rows:
                        targets[name].add_(reduce(name, rows), alpha=piece.weight / piece.size)
                    weight += piece.weight
                return weight
            for tapped, cotangents in self._roots():
                for cotangent in cotangents:
                    for name, sums in tapped.rows(cotangent, reduce, names).items():
                        targets[name].add_(sums, alpha=self.share(tapped.objective))
                weight += tapped.objective.weight
                del tapped, cotangents  # before the next piece's graph is built
            return weight

        return self.mean(add, self.size)

    def _kronecker(self) -> BlockDiagonalMatrix:
        """Sums the factors over all batches and ranks, and builds each parameter's block."""
        with self.ranks.together(), self.passes.pinned():
            local, weight = self._local_sums()
        weight = self.divisor(weight)
        sums: dict[Key, Any] = {}
        for shard in self.ranks.gather(local):
            for key, part in shard.items():
                add_to(sums, key, _moved(part, self.device))
        if len(forms := dict(sums.keys())) < len(sums):
            name = next(name for name, form in sums if forms[name] != form)
            raise CurvError(
                f"`{name}` has Kronecker factors on some batches only, as the model uses it in different ways. "
                'Leave it out with `params`, or use kind="ggn".'
            )
        blocks: dict[str, KroneckerBlock | LowRankBlock] = {}
        for name, size in zip(self.shapes, self.sizes, strict=True):
            total = sums.get((name, forms.get(name, "")))
            if total is None:  # unused
                total = KroneckerFactors.diagonal(torch.zeros(size, dtype=self.dtype, device=self.device))
            if isinstance(total, list):
                blocks[name] = LowRankBlock(concatenate(total).scaled(weight**-0.5))
            else:
                blocks[name] = KroneckerBlock(replace(total, backprops=total.backprops / weight))
        if self.kind == "ekfac":
            self._correct(blocks, {name: s for (name, form), s in sums.items() if form == "kron"})
        return BlockDiagonalMatrix(list(blocks.values()), self.sizes)

    def _local_sums(self) -> tuple[dict[Key, Any], float]:
        """Returns this rank's sums, and the total weight of its batches."""
        sums, weight, reserved = BlockSums(self._expand), 0.0, set()
        count = self._stacks * self.examples

        def add(name: str, rows: Rows) -> None:
            if rows.terms:
                form = form_of(rows, count, self._expand)
                is_large = form != "kron" and min(count, rows.size) * rows.size > _MAX_DENSE**2
                key = name, "diagonal" if self._bounded and is_large else form
                if key not in reserved:
                    self._reserve(*key, rows, count)
                    reserved.add(key)
                sums.add(key, rows.to(self.dtype))
                if form == "kron":
                    self._kept_roots.add(name, rows)

        self._share_room(self.held_bytes)
        for tapped, cotangents in self._roots(self._keep_gradients):
            for cotangent in cotangents:
                # `tapped.rows` would search each stack for NaN, which costs as much as summing it.
                if general := self.shapes.keys() - tapped.fast_rows(cotangent, add):
                    tapped.rows(cotangent, add, general)
            sums.end_batch(self.share(tapped.objective))
            self._kept_roots.end_piece(tapped.objective)
            weight += tapped.objective.weight
            del tapped, cotangents
        _require_finite(sums.sums)
        return sums.sums, weight

    def _keep_gradients(self, tapped: TappedPass) -> None:
        if self._gradients and self._gradients.is_keeping:
            tapped.weighted_gradient_rows(self._gradients.add)
            self._gradients.end_piece(tapped.objective)

    def _share_room(self, needed: float) -> None:
        """Lets the kept rows use some of the memory that is not `needed`."""
        for kept in filter(None, (self._kept_roots, self._gradients)):
            kept.set_room(_KEPT_SHARE * (self.budget.limit - needed))

    def _reserve(self, name: str, form: str, rows: Rows, count: int) -> None:
        """Counts the memory of one parameter's block, and raises if it exceeds the budget."""
        if form == "kron":
            term = rows.factored
            assert term is not None
            inputs = term.inputs.stored_width if self._expand else term.inputs.width
            square = term.layout[0] * (term.backprops.width**2 + inputs**2)
        else:
            square = 0 if form == "diagonal" else min(count, rows.size) ** 2
        kept = self.dtype.itemsize * _block_numbers(square, rows.size, self.ranks)
        if form == "rows":
            kept += 2 * rows.compact().nbytes * count // rows.examples
        self.held_bytes += kept
        self._workspace = max(self._workspace, _DECOMPOSITION * self.dtype.itemsize * square)
        needed = self.held_bytes + self._workspace
        remedy = 'Choose fewer `params`, set `samples=`, use kind="ggn" or "diag"'
        self.budget.require(needed, f"The blocks up to `{name}`", remedy)
        self._share_room(needed)

    def _correct(self, blocks: dict[str, KroneckerBlock | LowRankBlock], factors: dict[str, KroneckerFactors]) -> None:
        """Replaces each block's eigenvalues by the exact diagonal in its eigenbasis (EKFAC), in a second pass."""
        with self.ranks.together():  # one rank decomposes, since rounding can turn a repeated eigenvalue's vectors
            found = {name: part.eigenbasis() for name, part in factors.items() if self.ranks.index == 0}
        bases = {name: _moved(basis, self.device) for name, basis in self.ranks.gather(found)[0].items()}

        def diagonal(name: str, rows: Rows) -> Tensor:
            return bases[name].diagonal(rows) if rows.terms else torch.zeros_like(bases[name].values)

        for name, values in zip(self.shapes, self._column_sums(diagonal, set(bases)).split(self.sizes), strict=True):
            if name in bases:
                blocks[name] = KroneckerBlock(factors[name], replace(bases[name], values=values))

    def multiply(self, vectors: Tensor) -> Tensor:
        return self._spectrum.multiply(vectors)

    def spectrum(self, scale: Tensor | None) -> BlockDiagonalMatrix | None:
        if scale is None:
            return self._spectrum
        return None if self._diagonal is None else self._of_diagonal(self.diagonal(scale))

    def diagonal(self, scale: Tensor | None) -> Tensor:
        diagonal = self._spectrum.diagonal()
        return diagonal if scale is None else diagonal.mul_(scale).mul_(scale)

    def trace(self, scale: Tensor | None) -> float:
        return self._spectrum.power_sum(1) if scale is None else float(self.diagonal(scale).sum())

    def sq_norm(self, scale: Tensor | None) -> float | None:
        spectrum = self.spectrum(scale)
        return None if spectrum is None else spectrum.power_sum(2)


def _block_numbers(square: int, size: int, ranks: Ranks) -> int:
    """The numbers that a block holds, if its matrices have `square` elements and its parameter has `size`."""
    return (2 + ranks.count) * square + 2 * size


def _expected_bytes(passes: Passes, count: int, ranks: Ranks) -> float:
    """What `_reserve` will ask for with `count` rows, as far as the trial shows it."""
    held = workspace = 0.0
    for each in passes.footprints.values():
        rank, itemsize = min(count, each.size), each.dense / max(1, each.size)
        square = each.factor_numbers or (rank**2 if rank * each.size <= _MAX_DENSE**2 else 0)
        held += itemsize * _block_numbers(square, each.size, ranks)
        workspace = max(workspace, itemsize * _DECOMPOSITION * square)
    return held + workspace


def _require_finite(sums: dict[Key, Any]) -> None:
    def total(part: Any) -> Tensor:
        tensors = [rows.mass for rows in part] if isinstance(part, list) else [part.backprops, part.inputs]
        return torch.stack([tensor.sum() for tensor in tensors]).sum()

    totals = torch.stack([*map(total, sums.values())]).tolist() if sums else []
    for (name, _), value in zip(sums, totals, strict=True):
        if not math.isfinite(value):
            raise NotFinite(f"The curvature of `{name}` is NaN or infinite, although the loss is finite.")


def _moved(part: Any, device: torch.device) -> Any:
    if isinstance(part, list):
        return [rows.moved(device) for rows in part]
    return replace(part, **{name: value.to(device) for name, value in vars(part).items() if isinstance(value, Tensor)})
