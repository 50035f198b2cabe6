"""Autograd edges whose elements map to known examples, and a way to find that map for tensors earlier in the graph."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from curv._graph import graph
from curv._graph.owners import NOBODY, Owners
from curv._rows import coarsest, tolerance, working_dtype
from curv._rows.norms import SKETCH_SIZE, sketching_directions
from curv._torch import dtype_of, shape_of

Key = TypeVar("Key", bound=Hashable)
Cotangent = Sequence[Tensor]  # one tensor for each edge of a cut


@dataclass(frozen=True, eq=False)
class Cut:
    """Edges from which each example's gradient is backpropagated, usually those of the model's outputs.

    `owners` says for each edge which example each of its positions belongs to."""

    edges: list[graph.Edge]
    owners: list[Owners]
    examples: int
    device: torch.device

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [shape_of(*edge) for edge in self.edges]

    def pull(self, cotangent: Cotangent, targets: Sequence[Any], **options: Any) -> tuple[Any, ...]:
        """Backpropagates `cotangent` from the edges, and returns each target's gradient or None. The graph is kept."""
        roots = [GradientEdge(*edge) for edge in self.edges]
        seeds = [part.to(dtype_of(*edge)) for part, edge in zip(cotangent, self.edges, strict=True)]
        return torch.autograd.grad(roots, targets, seeds, retain_graph=True, allow_unused=True, **options)

    def weighted(self, cotangent: Cotangent, weights: Tensor) -> list[Tensor]:
        """Multiplies each example's part of `cotangent` by its entry of `weights`, (examples,)."""
        return [owners.weighted(part, weights) for owners, part in zip(self.owners, cotangent, strict=True)]

    def random(self) -> list[Tensor]:
        """Returns a seeded random cotangent, which is zero only at positions that belong to no example."""
        generator = torch.Generator().manual_seed(0)
        parts = [torch.rand(shape, generator=generator, device="cpu").sub_(0.5) for shape in self.shapes]
        parts = [part.to(self.device, dtype_of(*edge)) for part, edge in zip(parts, self.edges, strict=True)]
        explicit = any(owners.index is not None for owners in self.owners)
        return self.weighted(parts, torch.ones(self.examples, device=self.device)) if explicit else parts


class Site(NamedTuple):
    """A tensor in the graph. Its first `axes` axes index positions, such as batch and time, and the rest features."""

    edge: graph.Edge
    axes: int

    @classmethod
    def of_vectors(cls, edge: graph.Edge, examples: int) -> "Site":
        """Takes the last axis for the features, unless it is the only axis or as long as the batch."""
        shape = shape_of(*edge)
        return cls(edge, len(shape) - (len(shape) > 1 and shape[-1] != examples))


class Found(NamedTuple):
    """The result of `find_owners` for one site."""

    owners: Owners | None  # None if some position is shared
    reached: bool  # whether any backprop is not zero; if none is, `owners` is only a guess


def find_owners(
    cut: Cut, cotangent: Cotangent, sites: Mapping[Key, Site], verify: Mapping[Key, Owners] | None = None
) -> dict[Key, Found]:
    """Finds which example each position of each site belongs to.

    It backpropagates `cotangent`, and again with example i's part times wᵢ. A position that belongs to i alone has its
    gradient scaled by exactly wᵢ, whatever the layout. One with any other ratio is shared by several examples.

    The weights are ± powers of two, so that both passes round alike. There are few of those, so each pass finds one
    digit of the example's number. If the first digits match the layouts in `verify`, the other passes are skipped."""
    precision = coarsest(dtype_of(*edge) for edge in (*cut.edges, *(site.edge for site in sites.values())))
    levels = 1 if precision == torch.float16 else 16  # halving a subnormal number rounds it; a change of sign does not
    choices = torch.tensor([sign * 0.5**level for level in range(levels) for sign in (1, -1)], device=cut.device)
    # Shuffled, so that a periodic pattern among the examples cannot line up with the weights.
    numbers = torch.randperm(cut.examples, generator=torch.Generator().manual_seed(0), device="cpu").to(cut.device)
    plain = _sketches(cut, cotangent, sites)
    codes = {key: torch.zeros(len(sketch), dtype=torch.long, device=cut.device) for key, sketch in plain.items()}
    lost = {key: ~sketch.any(1) for key, sketch in plain.items()}
    shared: set[Key] = set()
    for place in _places(cut.examples, len(choices)):
        digits = numbers // place % len(choices)
        for key, sketch in _sketches(cut, cut.weighted(cotangent, choices[digits]), sites).items():
            digit, exact, negligible = _ratios(plain[key], sketch, choices, tolerance(precision))
            codes[key] += digit * place
            lost[key] |= ~exact
            if not (exact | negligible).all():
                shared.add(key)
        may_verify = place == 1 and levels > 1  # one binary digit is too weak a test
        if may_verify and verify and all(_fits(verify[k], digits, codes[k], lost[k]) for k in sites.keys() - shared):
            return {k: Found(None, True) if k in shared else Found(verify[k], not lost[k].all()) for k in sites}

    def found(key: Key) -> Found:
        if key in shared or (~lost[key] & (codes[key] >= cut.examples)).any():
            return Found(None, True)
        index = numbers.argsort()[codes[key].clamp_max(cut.examples - 1)].masked_fill(lost[key], NOBODY)
        shape = shape_of(*sites[key].edge)[: sites[key].axes]
        return Found(Owners.matching(index.reshape(shape), cut.examples), not lost[key].all())

    return {key: found(key) for key in sites}


def _places(examples: int, base: int) -> Iterator[int]:
    """Yields 1, base, base², ...: the value of each digit that is needed to number the examples."""
    place = 1
    while place == 1 or place < examples:
        yield place
        place *= base


def _fits(owners: Owners, digits: Tensor, found: Tensor, lost: Tensor) -> bool:
    """Whether the digits `found` at a site's positions are those that `owners` predicts. `lost` ones are ignored."""
    if owners.index is not None or len(found) % (owners.outer * owners.examples):
        return False
    return bool(((owners.weighted(torch.ones_like(found), digits) == found) | lost).all())


def _ratios(plain: Tensor, weighted: Tensor, choices: Tensor, slack: float) -> tuple[Tensor, Tensor, Tensor]:
    """Matches `weighted / plain`, both (positions, features), with one of `choices` at each position.

    Returns three (positions,) tensors: the index of the nearest choice, whether it matches, and whether the position is
    so small that it may be only rounding."""
    if not len(plain):
        return plain[:, 0].long(), plain[:, 0].bool(), plain[:, 0].bool()
    size = plain.abs().amax(1)
    direction = plain / size[:, None]  # squares of small backprops would underflow
    ratio = ((weighted * direction).sum(1) / (plain * direction).sum(1)).nan_to_num(1, 1, 1)
    level = (-ratio.abs().log2()).round().clamp(0, len(choices) // 2 - 1).long()
    digit = 2 * level + (ratio < 0)
    exact = (weighted / choices[digit][:, None] - plain).abs().amax(1) <= slack * size
    negligible = size.maximum(weighted.abs().amax(1)) <= slack * size.max()
    return digit, exact, negligible


def _sketches(cut: Cut, cotangent: Cotangent, sites: Mapping[Key, Site]) -> dict[Key, Tensor]:
    """Backpropagates `cotangent` and returns each site's gradient as (positions, at most `SKETCH_SIZE`).

    Wider gradients are projected on random directions, since they are too large to keep."""
    sketches: dict[Key, Tensor] = {}

    def see(key: Key, backprops: Tensor | None) -> None:
        shape, axes = shape_of(*sites[key].edge), sites[key].axes
        if backprops is None:
            sketches[key] = torch.zeros(prod(shape[:axes]), 1, device=cut.device)
            return
        vectors = backprops.detach().to_dense().reshape(prod(shape[:axes]), prod(shape[axes:]))
        vectors = vectors.to(working_dtype(vectors.dtype))
        if vectors.shape[1] > SKETCH_SIZE:
            vectors = vectors @ sketching_directions(vectors.shape[1], vectors.device, vectors.dtype)
        sketches[key] = vectors

    # Only the earliest sites are targets, since autograd keeps a target's gradient to the end.
    nodes = {site.edge[0] for site in sites.values()}
    upstream = graph.Ancestry(nodes.__contains__)
    earliest = [key for key, site in sites.items() if not any(upstream(n) for n, _ in site.edge[0].next_functions)]
    with ExitStack() as hooks:
        for key in sites.keys() - earliest:
            node, output = sites[key].edge
            hooks.enter_context(node.register_prehook(partial(_report_gradient, partial(see, key), output)))
        found = cut.pull(cotangent, [GradientEdge(*sites[key].edge) for key in earliest])
    for key, backprops in zip(earliest, found, strict=True):
        see(key, backprops)
    for key in sites.keys() - sketches.keys():
        see(key, None)
    return sketches


def _report_gradient(see: Callable[[Tensor | None], None], output: int, gradients: tuple[Tensor | None, ...]) -> None:
    see(gradients[output])
