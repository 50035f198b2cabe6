"""The ways to store what one use of a parameter adds to its rows: dense, as outer products, or as lookups.

The three classes have the same methods, which `Rows` calls and documents.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from curv._rows.conv_patches import Patches
from curv._rows.factor import EVERYTHING, Factor, join

Layout = tuple[int, int, int]  # G, L, R
STACKS, EXAMPLES, POSITIONS = 0, 1, -1


@dataclass(frozen=True, eq=False)
class DenseTerm:
    """Rows that are the sum of `values`, (k, n, P, T), over T. For biases, norm layers and layers without a rule."""

    values: Tensor

    @property
    def kind(self) -> Hashable:
        """Terms of the same kind can be concatenated."""
        return "dense"

    @property
    def parts(self) -> list[Tensor]:
        return [self.values]

    def take(self, stacks: slice = EVERYTHING, examples: slice = EVERYTHING) -> "DenseTerm":
        return DenseTerm(self.values[stacks, examples])

    def moved(self, device: torch.device) -> "DenseTerm":
        return DenseTerm(self.values.to(device))

    def prepared(self, dtype: torch.dtype) -> "DenseTerm":
        """The same term, summed over its positions."""
        return self if self.values.shape[-1] == 1 else DenseTerm(self.values.sum(-1, True, dtype=dtype))

    def write(self, out: Tensor, layout: Layout, span: slice) -> Tensor:
        """Write a slice of the rows' columns into `out`, (k, n, G, span of L, R)."""
        values = self.prepared(out.dtype).values
        return out.copy_(values.reshape(*values.shape[:2], *layout)[:, :, :, span])

    def mass(self, dtype: torch.dtype) -> Tensor:
        return torch.linalg.vector_norm(self.values, dim=(2, 3), dtype=dtype).square()

    def matvec(self, vectors: Tensor) -> Tensor:
        return self.prepared(vectors.dtype).values[..., 0].to(vectors.dtype) @ vectors

    def rmatvec(self, weights: Tensor) -> Tensor:
        return self.prepared(weights.dtype).values.flatten(2).flatten(0, 1).to(weights.dtype).T @ weights.flatten(0, 1)

    def scaled(self, factors: Tensor) -> "DenseTerm":
        return DenseTerm(self.values * factors[..., None, None])

    def zeros(self, stacks: int, examples: int) -> "DenseTerm":
        return DenseTerm(self.values.new_zeros(stacks, examples, self.values.shape[2], 1))

    def joined(self, others: Sequence["DenseTerm"], axis: int) -> "DenseTerm":
        return DenseTerm(join([term.values for term in (self, *others)], axis))


@dataclass(frozen=True, eq=False)
class OuterTerm:
    """Rows Σ_t backprops_t ⊗ inputs_t, or with the two sides swapped if `transposed`."""

    backprops: Factor
    inputs: Factor
    transposed: bool = False

    @property
    def sides(self) -> tuple[Factor, Factor]:
        return (self.inputs, self.backprops) if self.transposed else (self.backprops, self.inputs)

    @property
    def layout(self) -> Layout:
        left, right = self.sides
        return left.shape[2], left.width, right.width

    @property
    def positions(self) -> int:
        return self.inputs.positions

    @property
    def kind(self) -> Hashable:
        return self.inputs.vocabulary, self.layout, self.transposed

    @property
    def parts(self) -> list[Factor]:
        return [self.backprops, self.inputs]

    def patches(self, dtype: torch.dtype) -> Patches | None:
        """The right factor, if it holds patches that torch's convolution kernels can multiply in `dtype`."""
        left, right = self.sides
        return right if isinstance(right, Patches) and right.can_convolve(left, dtype) else None

    def convolution(self, dtype: torch.dtype) -> Patches | None:
        """Like `patches`, but only if those kernels are also the fastest way to form the rows."""
        patches = self.patches(dtype)
        return patches if patches and patches.is_quicker_convolved(self.sides[0]) else None

    def _with(self, backprops: Factor, inputs: Factor) -> "OuterTerm":
        return type(self)(backprops, inputs, self.transposed)

    def take(self, stacks: slice = EVERYTHING, examples: slice = EVERYTHING) -> "OuterTerm":
        return self._with(self.backprops.take(stacks, examples), self.inputs.take(stacks, examples))

    def moved(self, device: torch.device) -> "OuterTerm":
        return self._with(self.backprops.moved(device), self.inputs.moved(device))

    def prepared(self, dtype: torch.dtype) -> "OuterTerm":
        """The same term with its patches unfolded, so that repeated calls of `write` do not redo that."""
        left, right = self.sides
        left = Factor(left.matrices(), vocabulary=left.vocabulary)
        right = Factor(right.matrices(dtype))
        return self._with(right, left) if self.transposed else self._with(left, right)

    def write(self, out: Tensor, layout: Layout, span: slice) -> Tensor:
        left, right = self.sides
        if span == EVERYTHING and (patches := self.convolution(out.dtype)):
            return out.copy_(patches.convolved(left.matrices(out.dtype)[0], apart=True).view(out.shape))
        first, second = left.matrices()[:, :, :, span].to(out.dtype), right.matrices(out.dtype)
        if self.positions == 1:
            return torch.mul(first, second.mT, out=out)
        if len(first) == 1:  # else matmul would copy all of the shared side for each span
            return torch.matmul(first, second.mT, out=out)
        if (by_example := out.movedim(0, 2)).is_contiguous():  # one product for all stacks, with no copy after it
            torch.matmul(first.movedim(0, 2).flatten(2, 3), second[0].mT, out=by_example.flatten(2, 3))
            return out
        return out.copy_(torch.einsum("knglt,kngrt->knglr", first, second))

    def mass(self, dtype: torch.dtype) -> Tensor:
        return (self.backprops.sq_norms(dtype) * self.inputs.sq_norms(dtype)).sum((2, 3))

    def matvec(self, vectors: Tensor) -> Tensor:
        """Multiply the rows by `vectors` (P, j), giving (k, n, j)."""
        inputs, backprops = self.inputs.matrices(vectors.dtype)[0], self.backprops.matrices(vectors.dtype)
        matrices = vectors.reshape(*self.layout, -1)
        outputs = torch.einsum(f"g{'ab' if self.transposed else 'ba'}j,ngat->ngbtj", matrices, inputs)
        return torch.einsum("kngbt,ngbtj->knj", backprops, outputs)

    def rmatvec(self, weights: Tensor) -> Tensor:
        """Sum the rows with `weights` (k, n, j), giving (P, j)."""
        if weights.shape[-1] == 1 and (patches := self.patches(weights.dtype)):
            weighted = self.sides[0].matrices(weights.dtype)[0] * weights.view(-1, 1, 1, 1)
            return patches.convolved(weighted, apart=False)[:, None]
        inputs, backprops = self.inputs.matrices(weights.dtype)[0], self.backprops.matrices(weights.dtype)
        mixed = torch.einsum("kngbt,knj->jngbt", backprops, weights)
        return torch.einsum(f"jngbt,ngat->jg{'ab' if self.transposed else 'ba'}", mixed, inputs).flatten(1).T

    def scaled(self, factors: Tensor) -> "OuterTerm":
        return replace(self, backprops=Factor(self.backprops.matrices() * factors[..., None, None, None]))

    def zeros(self, stacks: int, examples: int) -> "OuterTerm":
        backprops, inputs = (
            Factor(f.values.new_zeros(k, examples, self.layout[0], f.stored_width, 1), 1, f.vocabulary)
            for f, k in ((self.backprops, stacks), (self.inputs, 1))
        )
        return self._with(backprops, inputs)

    def joined(self, others: Sequence["OuterTerm"], axis: int) -> "OuterTerm":
        backprops = self.backprops.joined([term.backprops for term in others], axis)
        if axis == STACKS:  # all stacks come from one forward pass
            return self._with(backprops, max((self, *others), key=lambda term: term.positions).inputs)
        return self._with(backprops, self.inputs.joined([term.inputs for term in others], axis))


class LookupTerm(OuterTerm):
    """An embedding's rows: a transposed outer term whose inputs are one-hot."""

    def write(self, out: Tensor, layout: Layout, span: slice) -> Tensor:
        return self.add_to(out.zero_(), span)

    def add_to(self, out: Tensor, span: slice) -> Tensor:
        """Like `write`, but adds to `out`, and only at the embeddings that were looked up."""
        start, stop, _ = span.indices(self.layout[1])
        indices = self.inputs.values[0, :, 0, 0]
        if span == EVERYTHING and len(out) == 1 and out.is_contiguous():  # faster, and needs no device sync
            places = indices + stop * torch.arange(len(indices), device=indices.device)[:, None]
            vectors = self.backprops.matrices(out.dtype)[0, :, 0].mT.flatten(0, 1)
            return out.view(-1, out.shape[-1]).index_add_(0, places.flatten(), vectors).view(out.shape)
        examples, positions = ((indices >= start) & (indices < stop)).nonzero(as_tuple=True)
        backprops = self.backprops.matrices()[:, :, 0].permute(1, 3, 0, 2)[examples, positions].to(out.dtype)
        entries = out[:, :, 0].permute(1, 2, 0, 3)
        entries.index_put_((examples, indices[examples, positions] - start), backprops, accumulate=True)
        return out

    def matvec(self, vectors: Tensor) -> Tensor:
        outputs = vectors.reshape(*self.layout[1:], -1)[self.inputs.values[0, :, 0, 0]]
        return torch.einsum("knbt,ntbj->knj", self.backprops.matrices(vectors.dtype)[:, :, 0], outputs)

    def rmatvec(self, weights: Tensor) -> Tensor:
        mixed = torch.einsum("knbt,knj->ntbj", self.backprops.matrices(weights.dtype)[:, :, 0], weights)
        sums = mixed.new_zeros(*self.layout[1:], weights.shape[-1])
        return sums.index_add_(0, self.inputs.values.flatten(), mixed.flatten(0, 1)).flatten(0, 1)

    def column_sq_sums(self, dtype: torch.dtype) -> Tensor:
        """The sum of the squared rows, (P,). Its cost grows with the tokens, not with the vocabulary."""
        indices, backprops = self.inputs.values[0, :, 0, 0], self.backprops.matrices(dtype)[:, :, 0].mT
        ordered, order = indices.sort()
        # Before squaring, add up each example's repeats of a token at one of their positions.
        places = order.gather(1, torch.searchsorted(ordered, indices.contiguous()))
        places += self.positions * torch.arange(len(places), device=places.device)[:, None]
        sums = backprops.new_zeros(self.layout[1:])
        for stack in backprops.flatten(1, 2):
            merged = stack.new_zeros(stack.shape).index_add_(0, places.flatten(), stack)
            sums.index_add_(0, indices.flatten(), merged.square_())
        return sums.flatten()

    def used_part(self) -> "LookupTerm":
        """The term restricted to the embeddings that some example looks up. All rows are zero elsewhere."""
        used, indices = self.inputs.values.unique(return_inverse=True)
        return replace(self, inputs=Factor(indices, vocabulary=len(used)))


Term = DenseTerm | OuterTerm
