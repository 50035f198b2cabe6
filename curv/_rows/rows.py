"""`Rows`: one parameter's factored rows, with their norms, Gram matrices and matrix-vector products."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import Any

import torch
from torch import Tensor

from curv._rows import paired_gram, pairs
from curv._rows.factor import EVERYTHING
from curv._rows.precision import coarsest, working_dtype
from curv._rows.spans import batched_spans, spans
from curv._rows.symmetric import own_products
from curv._rows.terms import POSITIONS, DenseTerm, Layout, LookupTerm, OuterTerm, Term
from curv._torch import float64_device

_CACHE_CHUNK = 2**20  # elements in a chunk that should stay in the CPU's cache
_MAX_WHOLE_ROW = _CACHE_CHUNK // 2  # up to this size, `column_sq_sums` forms whole rows instead of columns
_PAIRED_BYTES = 2**24  # bytes in a chunk for norms from the factors; it is read once, so need not fit the cache
_ROUND_TRIP = 16  # multiplications that take as long as writing a number and reading it back
_MAX_CANCELLATION = 8  # the largest ratio of a row's `mass` to its squared norm at which float32 is accurate enough
_SHORT_ROW = 2**13  # the longest row whose norm is accurate as one float32 sum
_MATMUL_CHUNK = 2**23  # elements in a chunk that feeds a large matrix product


def _sq_sums(chunks: Iterator[Tensor]) -> Tensor:
    """The sum of the squared rows of all chunks, each (m, P). The first chunk must be the longest."""
    sums = next(chunks).square()
    for chunk in chunks:
        sums[: len(chunk)].addcmul_(chunk, chunk)
    return sums.sum(0)


def by_kind(terms: Iterable[Term]) -> dict[Hashable, list[Any]]:
    groups = defaultdict(list)
    for term in terms:
        groups[term.kind].append(term)
    return groups


@dataclass(frozen=True, eq=False)
class Rows:
    """A (k·n, P) matrix, stored as the sum of `terms`. Row s·n + i belongs to stack s and example i; P is `size`.

    There is at most one term of each kind, and none for an unused parameter. Products are computed in `dtype`,
    chunk by chunk, while the terms keep their own type.
    """

    terms: tuple[Term, ...]
    stacks: int
    examples: int
    size: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, parameter: Tensor, examples: int, terms: Sequence[Term] = ()) -> "Rows":
        """One stack of the parameter's rows, with a term for each of its uses."""
        first, rest = tuple(terms[:1]), terms[1:]
        rows = cls(first, 1, examples, parameter.numel(), working_dtype(parameter.dtype), parameter.device)
        return rows.plus(rest) if rest else rows

    def __len__(self) -> int:
        return self.stacks * self.examples

    def plus(self, terms: Iterable[Term]) -> "Rows":
        """Add the terms of further uses of the parameter. Terms of one kind are concatenated along positions."""
        groups = by_kind((*self.terms, *terms)).values()
        rows = replace(self, terms=tuple(first.joined(rest, POSITIONS) for first, *rest in groups))
        if len({term.layout for term in rows.terms if isinstance(term, OuterTerm)}) > 1:
            return rows.with_values(sum(replace(rows, terms=(term,)).dense() for term in rows.terms))
        return rows

    def with_values(self, values: Any) -> "Rows":
        """Dense rows of the same shape, from `values` with k·n·P elements."""
        return replace(self, terms=(DenseTerm(values.reshape(self.stacks, self.examples, self.size, 1)),))

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    @property
    def factored(self) -> OuterTerm | None:
        """The only term, if the rows have Kronecker structure."""
        return self.terms[0] if len(self.terms) == 1 and isinstance(self.terms[0], OuterTerm) else None

    @property
    def nbytes(self) -> int:
        """The size with convolution patches unfolded, as they are after `concatenate`."""
        return sum(prod(part.shape) * part.dtype.itemsize for term in self.terms for part in term.parts)

    def to(self, dtype: torch.dtype) -> "Rows":
        return replace(self, dtype=dtype)

    def in_float64(self) -> "Rows":
        """The same rows with products in float64, moved to the CPU if their device lacks that type."""
        return self.moved(float64_device(self.device)).to(torch.float64)

    def take(self, stacks: slice = EVERYTHING, examples: slice = EVERYTHING) -> "Rows":
        k, n = len(range(self.stacks)[stacks]), len(range(self.examples)[examples])
        terms = tuple(term.take(stacks, examples) for term in self.terms) if k and n else ()
        return Rows(terms, k, n, self.size, self.dtype, self.device)

    def scaled(self, factors: Tensor | float) -> "Rows":
        """Multiply by a number, or by one factor for each example (n,) or row (k, n)."""
        factors = torch.as_tensor(factors, dtype=self.dtype, device=self.device).expand(self.stacks, self.examples)
        return replace(self, terms=tuple(term.scaled(factors) for term in self.terms))

    def sharing_inputs(self, other: "Rows") -> "Rows":
        """The same rows, using the input tensors of `other` to save memory. Both must be from one forward pass."""
        inputs = {term.kind: term.inputs for term in other._outer}
        terms = (
            replace(term, inputs=inputs[term.kind]) if isinstance(term, OuterTerm) and term.kind in inputs else term
            for term in self.terms
        )
        return replace(self, terms=tuple(terms))

    def moved(self, device: torch.device) -> "Rows":
        return replace(self, terms=tuple(term.moved(device) for term in self.terms), device=device)

    def densified(self) -> "Rows":
        return self.with_values(self.dense())

    def compact(self, keep_factors: bool = False) -> "Rows":
        """The same rows, factored or dense, whichever takes less memory."""
        stored = sum(prod(term.backprops.shape) for term in self._outer)
        if not keep_factors and stored >= len(self) * self.size > 0:
            return self.densified()
        terms = (term.prepared(self.dtype) if isinstance(term, DenseTerm) else term for term in self.terms)
        return replace(self, terms=tuple(terms))

    @property
    def _layout(self) -> Layout:
        return next((term.layout for term in self.terms if isinstance(term, OuterTerm)), (1, self.size, 1))

    def _write(self, out: Tensor, layout: Layout, span: slice = EVERYTHING) -> Tensor:
        """Write a slice of the rows' columns into `out`, (k, n, G, span of L, R)."""
        if not self.terms:
            return out.zero_()
        first, *others = sorted(self.terms, key=lambda term: isinstance(term, LookupTerm))
        first.write(out, layout, span)
        for term in others:
            if isinstance(term, LookupTerm):
                term.add_to(out, span)
            else:
                out += term.write(torch.empty_like(out), layout, span)
        return out

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    @property
    def _by_example(self) -> bool:
        """Whether to form the rows in example-major order, so that one matmul covers an example's stacks."""
        is_product = any(term.positions > 1 and not term.transposed for term in self._outer)
        return self.stacks > 1 and self._layout[0] == 1 and is_product

    @property
    def _term_dtype(self) -> torch.dtype:
        """The type in which to form the rows. More precision than the terms have would gain nothing."""
        return coarsest([self.dtype, *(working_dtype(term.parts[0].dtype) for term in self.terms)])

    def _column_chunks(self, layout: Layout, count: int) -> Iterator[Tensor]:
        """Yield the dense rows by column chunks, (k·n, G, span of L, R). Each overwrites the one before.

        The chunks are sized for `count` rows. `_by_example` gives the order of the rows.
        """
        term_dtype = self._term_dtype
        prepared = replace(self, terms=tuple(term.prepared(term_dtype) for term in self.terms), dtype=term_dtype)
        groups, length, width = layout
        most = _MATMUL_CHUNK // max(1, count * groups * width)
        step = max(1, most // 4, min(most, 128))  # smaller chunks stay in the cache, but thin ones make slow products
        buffer = prepared._empty(len(self) * groups * min(step, length) * width)
        for span in spans(length, step):
            shape = len(self), groups, len(range(length)[span]), width
            chunk = buffer[: prod(shape)].view(shape)
            prepared._write(self._by_stack(chunk), layout, span)
            yield chunk.to(self.dtype)

    def _by_stack(self, chunk: Tensor) -> Tensor:
        """View a chunk from `_column_chunks` as (k, n, ...)."""
        if self._by_example:
            return chunk.unflatten(0, (self.examples, self.stacks)).transpose(0, 1)
        return chunk.unflatten(0, (self.stacks, self.examples))

    def _example_spans(self, numbers: int, extra: int = 0) -> list[slice]:
        stored = sum(prod(part.shape) for term in self.terms for part in term.parts) // self.examples
        return batched_spans(self.examples, numbers // (stored + extra + 1))

    def chunks(self, numbers: int = _MATMUL_CHUNK, extra: int = 0) -> Iterator["Rows"]:
        """Split by examples into parts of about `numbers` elements, counting `extra` of workspace per example."""
        each = self._example_spans(numbers, extra)
        return iter([self]) if len(each) == 1 else (self.take(examples=span) for span in each)

    def _writing_spans(self) -> list[slice]:
        """The slices of examples to form densely at once. A convolution needs larger ones to be fast."""
        if (term := self.factored) and (patches := term.convolution(self.dtype)):
            read = (prod(term.sides[0].shape) + patches.images.numel()) // self.examples
            return batched_spans(self.examples, 2 * _CACHE_CHUNK // (read + patches.scratch(term.sides[0]) + self.size))
        return self._example_spans(_CACHE_CHUNK, self.stacks * self.size)

    def _dense_chunks(self) -> Iterator[Tensor]:
        """Yield the dense rows by chunks of examples, (k, examples, G, L, R). Each overwrites the one before."""
        buffer = None
        for span in self._writing_spans():
            chunk = self.take(examples=span)
            buffer = self._empty(len(chunk) * self.size) if buffer is None else buffer[: len(chunk) * self.size]
            yield chunk._write(buffer.view(self.stacks, chunk.examples, *self._layout), self._layout)

    def dense(self) -> Tensor:
        """The rows as a new (k·n, P) tensor."""
        values = self._empty(self.stacks, self.examples, *self._layout)
        for span in self._example_spans(_CACHE_CHUNK) if self._positions < 2 else self._writing_spans():
            self.take(examples=span)._write(values[:, span], self._layout)
        return values.view(len(self), self.size)

    @cached_property
    def mass(self) -> Tensor:
        """Σₜ ‖backpropₜ‖²‖inputₜ‖² for each row, (k·n,).

        This is its squared norm if positions do not cancel, and so the scale against which rounding error is judged.
        """
        zeros = self._zeros
        parts = (
            sum((t.mass(self.dtype) for t in c.terms), zeros(c.stacks, c.examples))
            for c in self.chunks(2 * _CACHE_CHUNK)
        )
        return self._concatenated(parts)

    def _pair_cost(self, other: "Rows") -> float:
        """The multiplications for one inner product in factored form, or infinity if a term is dense."""
        if not all(isinstance(term, OuterTerm) for term in (*self.terms, *other.terms)):
            return float("inf")
        return sum(pairs.cost(a, b) for a, b in product(self._outer, other._outer))

    @property
    def _outer(self) -> list[OuterTerm]:
        return [term for term in self.terms if isinstance(term, OuterTerm)]

    @property
    def _positions(self) -> int:
        return sum(term.positions for term in self._outer)

    @property
    def _row_cost(self) -> int:
        """The multiplications to form one row densely."""
        return self.size * (1 + sum(term.positions for term in self._outer if not term.inputs.vocabulary))

    def sq_norms(self, on_dense: Callable[[Tensor], None] = lambda rows: None) -> Tensor:
        """Each row's squared norm, (k·n,), from the factors or from the dense rows, whichever is cheaper.

        If dense rows are formed, `on_dense` is called on each chunk of them, (k, examples, P).
        """
        if not self.terms:
            return self._zeros(len(self))
        if (term := self.factored) and term.positions == 1:
            return term.mass(self.dtype).flatten()
        if self._pair_cost(self) < self._row_cost + _ROUND_TRIP * self.size:
            # Three arrays, and room for the freed ones of earlier chunks, which glibc is slow to reuse.
            workspace = self.stacks * 12 * self._layout[0] * self._positions**2
            chunks = self.chunks(_PAIRED_BYTES // self.dtype.itemsize, workspace)
            return self._concatenated(chunk._paired_sq_norms() for chunk in chunks)

        def of_written(values: Tensor) -> Tensor:
            on_dense(values.flatten(2))
            if self.size <= _SHORT_ROW:  # as `ExampleNorms` does, so that a bias gets the same bits by either way
                return torch.linalg.vector_norm(values.flatten(2), dim=2).square_()
            return values.square_().sum((2, 3, 4))  # `norm` loses digits over millions of float32 values

        return self._concatenated(map(of_written, self._dense_chunks()))

    def _concatenated(self, parts: Iterable[Tensor]) -> Tensor:
        """Concatenate parts (k, examples) into (k·n,). Collecting them in a list first would fragment the heap."""
        whole, start = self._empty(self.stacks, self.examples), 0
        for part in parts:
            if part.shape == whole.shape:
                return part.flatten()
            whole[:, start : (start := start + part.shape[1])] = part
            del part
        return whole.flatten()

    def _paired_sq_norms(self) -> Any:
        parts = [pairs.matching_pairs(a, b, self.dtype) for a, b in product(self._outer, repeat=2)]
        return sum(parts[1:], parts[0]).clamp_min_(0)  # terms that cancel can leave a rounding error below zero

    def gram(self, other: "Rows | None" = None, chunk_dtype: torch.dtype | None = None) -> Tensor:
        """The inner products (k·n, k'·n') with the rows of `other`, by default with these rows.

        It takes the cheapest of three ways: dense rows, pairs of positions, or pairs with inputs shared by all stacks.
        Chunks may be multiplied in a lower precision, `chunk_dtype`, and are then summed in `dtype`.
        """
        other = self if other is None else other
        gram = self._zeros(len(self), len(other))
        if not (self.terms and other.terms):
            return gram
        forming = len(self) * self._row_cost + (other is not self) * len(other) * other._row_cost
        written, paired = forming + gram.numel() * self.size, gram.numel() * self._pair_cost(other)
        if other is self and self._shared_cost < min(written, paired) * 0.7:  # the others partly exploit symmetry
            return self._gram_by_shared_inputs(chunk_dtype or self.dtype)
        if paired < written:
            by_example = gram.view(self.stacks, self.examples, other.stacks, other.examples)
            paired_gram.add_pairs(list(product(self._outer, other._outer)), by_example, other is self, _MATMUL_CHUNK)
            return gram
        layout = (self if self._outer else other)._layout
        count = max(len(self), len(other))
        theirs = None if other is self else other.to(chunk_dtype or self.dtype)._column_chunks(layout, count)
        for mine in self.to(chunk_dtype or self.dtype)._column_chunks(layout, count):
            mine = mine.flatten(1)
            gram += own_products(mine) if theirs is None else mine @ next(theirs).flatten(1).T
        return self._by_stack(other._by_stack(gram.T).flatten(0, 1).T).flatten(0, 1)

    @property
    def _shared_cost(self) -> float:
        is_possible = self.stacks > 1 and len(self._outer) == len(self.terms)
        return paired_gram.shared_cost(self._outer, self.stacks, self.examples) if is_possible else float("inf")

    def _gram_by_shared_inputs(self, dtype: torch.dtype) -> Tensor:
        gram = self._zeros(self.stacks, self.examples, self.stacks, self.examples)
        paired_gram.add_shared_pairs(self._outer, gram, dtype, _MATMUL_CHUNK)
        gram = gram.view(len(self), -1)
        # Low precision is inaccurate where a row's positions cancel, so recompute in that case.
        if dtype != self.dtype and not (self.to(dtype).mass <= _MAX_CANCELLATION * gram.diagonal()).all():
            return self._gram_by_shared_inputs(self.dtype)
        return gram

    def column_sq_sums(self) -> Tensor:
        """The sum of the squared rows, (P,)."""
        layout, term = self._layout, self.factored
        if term and term.positions == 1 and not term.inputs.vocabulary:
            backprops = term.backprops.matrices(self.dtype).square().sum(0)[..., 0]
            inputs = term.inputs.matrices(self.dtype).square()[0, ..., 0]
            return torch.einsum(f"ngb,nga->g{'ab' if term.transposed else 'ba'}", backprops, inputs).flatten()
        if isinstance(term, LookupTerm):
            return term.column_sq_sums(self.dtype)
        if self.stacks * self.size <= _MAX_WHOLE_ROW and self._term_dtype == self.dtype:
            return _sq_sums(values.view(-1, self.size) for values in self._dense_chunks())
        sums, start = self._zeros(*layout), 0
        for columns in self._column_chunks(layout, len(self)):
            sums[:, start : (start := start + columns.shape[2])] = columns.square_().sum(0)
        return sums.flatten()

    def column_moments(self) -> tuple[Tensor, Tensor]:
        """The rows' mean, and the sum of their squared distances from it: (P,) each."""
        means, sums, start = self._zeros(*self._layout), self._zeros(*self._layout), 0
        for columns in self._column_chunks(self._layout, len(self)):
            span = slice(start, start := start + columns.shape[2])
            means[:, span] = columns.mean(0)
            sums[:, span] = columns.sub_(means[:, span]).square_().sum(0)
        return means.flatten(), sums.flatten()

    def mean(self) -> Tensor:
        return self.rmatvec(self._zeros(len(self)) + 1 / len(self))

    def matvec(self, vectors: Tensor) -> Tensor:
        """Multiply the rows by `vectors`: (P,) gives (k·n,), and (P, j) gives (k·n, j)."""
        block = vectors.to(self.dtype).reshape(self.size, -1)
        products = self._zeros(self.stacks, self.examples, block.shape[1])
        for span, term in product(self._example_spans(_MATMUL_CHUNK // block.shape[1]), self.terms):
            products[:, span] += term.take(examples=span).matvec(block)
        return products.view(len(self), *vectors.shape[1:])

    def rmatvec(self, weights: Tensor) -> Tensor:
        """Sum the rows with `weights`: (k·n,) gives (P,), and (k·n, j) gives (P, j)."""
        count = weights.shape[1:].numel()
        block = weights.to(self.dtype).reshape(self.stacks, self.examples, count)
        sums = None
        for span, term in product(self._example_spans(max(_MATMUL_CHUNK // count, self.size)), self.terms):
            part = term.take(examples=span).rmatvec(block[:, span])
            sums = part if sums is None else sums.add_(part)
        return (self._zeros(self.size, count) if sums is None else sums).reshape(self.size, *weights.shape[1:])


def second_moment(blocks: Sequence[Rows]) -> Tensor:
    """VᵀV, (P, P), where V is the blocks' rows concatenated along their columns."""
    first, size = blocks[0], sum(rows.size for rows in blocks)
    moment = first._zeros(size, size)
    for span in spans(first.examples, _MATMUL_CHUNK // (first.stacks * size)):
        moment += own_products(torch.cat([rows.take(examples=span).dense() for rows in blocks], 1).T)
    return moment
