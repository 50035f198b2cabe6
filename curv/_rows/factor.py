"""A layer's inputs or backprops, as one side of the outer products that make up its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

EVERYTHING = slice(None)


def join(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenate along `axis`, padding the other axes with zeros, which leave the rows unchanged."""
    if len(tensors) == 1:
        return tensors[0]
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
    widest = max(tensors, key=Tensor.element_size)
    new = widest.new_zeros if prod(shape) > sum(map(Tensor.numel, tensors)) else widest.new_empty
    is_transposed = widest.stride(-2) < widest.stride(-1)  # keep the memory order: transposing copies are slow
    joined = new(*shape[:-2], shape[-1], shape[-2]).mT if is_transposed else new(shape)
    for part, tensor in zip(joined.split([t.shape[axis] for t in tensors], axis), tensors, strict=True):
        part[tuple(map(slice, tensor.shape))] = tensor
    return joined


@dataclass(frozen=True, eq=False)
class Factor:
    """One vector for each stack, example, group and position: `values` is (k or 1, n, G, *features, *positions).

    The axes are not flattened, so that a convolution's patches can stay a view of its input. A first axis of 1 is
    shared by all stacks. With `vocabulary` set, `values` is (1, n, 1, 1, T) and holds the indices of one-hot vectors.
    """

    values: Tensor
    position_axes: int = 1
    vocabulary: int | None = None

    @classmethod
    def from_last_axis(cls, values: Tensor) -> "Factor":
        """Wrap a tensor of shape (n, *positions, features)."""
        return cls(values.reshape(1, len(values), 1, -1, values.shape[-1]).mT)

    @property
    def shape(self) -> Sequence[int]:
        return self.values.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def positions(self) -> int:
        return prod(self.shape[-self.position_axes :])

    @property
    def stored_width(self) -> int:
        """The numbers stored for each vector: 1 for indices."""
        return prod(self.shape[3 : -self.position_axes])

    @property
    def width(self) -> int:
        """The length of each vector: the vocabulary's size for indices."""
        return self.vocabulary or self.stored_width

    def take(self, stacks: slice = EVERYTHING, examples: slice = EVERYTHING) -> "Factor":
        shared = len(self.values) == 1
        return Factor(self.values[EVERYTHING if shared else stacks, examples], self.position_axes, self.vocabulary)

    def moved(self, device: torch.device) -> "Factor":
        return Factor(self.values.to(device), self.position_axes, self.vocabulary)

    def matrices(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values as (k or 1, n, G, features, T). Indices are not cast to `dtype`."""
        values = self.values.reshape(*self.shape[:3], self.stored_width, self.positions)
        return values if self.vocabulary or dtype is None else values.to(dtype)

    def columns(self, dtype: torch.dtype) -> Tensor:
        """The vectors as (G, features, k·n·T), with at most one copy."""
        first = -self.position_axes - 2
        values = self.values.movedim((0, 1), (first, first + 1))
        return values.reshape(self.shape[2], self.stored_width, -1).to(dtype)

    def along(self, directions: Tensor) -> Tensor:
        """Project the vectors of the first stack and group on `directions` (features, j), giving (n, T, j)."""
        return self.matrices(directions.dtype)[0, :, 0].mT @ directions

    def weighted_sums(self, weights: Tensor) -> Tensor:
        """Sum the vectors of the first stack and group with `weights` (n, T, j), giving (features, j)."""
        vectors = self.matrices(weights.dtype)[0, :, 0]
        if self.vocabulary:
            sums = weights.new_zeros(self.vocabulary, weights.shape[-1])
            return sums.index_add_(0, vectors.flatten(), weights.flatten(0, 1))
        if vectors.is_contiguous() and self.positions > 1:  # flattening channels-first data would copy it
            return (vectors @ weights).sum(0)
        return (weights.flatten(0, 1).T @ vectors.mT.flatten(0, 1)).T

    def sq_norms(self, dtype: torch.dtype) -> Tensor:
        """Each vector's squared norm, (k or 1, n, G, T)."""
        if self.vocabulary:
            return torch.ones_like(self.values[:, :, :, 0], dtype=dtype)
        if (values := self.matrices()).stride(3) == 1:
            return torch.linalg.vector_norm(values, dim=3, dtype=dtype).square_()
        return values.to(dtype).square().sum(3)  # a norm is slow along any other axis than the innermost

    def joined(self, others: Sequence["Factor"], axis: int) -> "Factor":
        if not others:
            return self
        return Factor(join([f.matrices() for f in (self, *others)], axis), vocabulary=self.vocabulary)


def inner_products(first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
    """The products (..., T, S) of (..., features, T) with (..., features, S). Either may be one-hot indices."""
    if first.is_floating_point() and second.is_floating_point():
        return first.mT @ second
    if first.is_floating_point():
        return inner_products(second, first, dtype).mT
    if second.is_floating_point():
        return second.take_along_dim(first.mT, -2)
    return (first.mT == second).to(dtype)
