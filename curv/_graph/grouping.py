"""Guesses which example each element of the unreduced loss belongs to.

The *summands* are the tensors that the loss sums or averages, such as per-token losses. An *anchor* is a module output
shortly before them that has an axis as long as the batch. A guess is returned as a `Cut`: the summands' autograd edges,
each with an `Owners` that maps its elements to examples.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import product
from math import prod

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from curv._errors import attempt
from curv._graph import graph
from curv._graph.cut import Cut
from curv._graph.owners import NOBODY, Owners
from curv._rows import working_dtype
from curv._torch import dtype_of, sequence_number, shape_of

# A guess is (batch axis, method). "in order" reads the examples off a summand's shape. "by reach" traces each element
# back to the anchors, which also works after masking or indexing.
GUESSES = tuple(product((0, 1), ("in order", "by reach")))
Guess = tuple[int, str]


def anchors_of(summands: Collection[graph.Edge], outputs: Collection[graph.Edge], *lengths: int) -> set[graph.Edge]:
    """Returns the module `outputs` nearest to the summands whose first or second axis has one of the `lengths`."""
    used = set(graph.walk(summands))  # skip other nodes, which older versions of torch have freed
    fitting = {edge for edge in outputs if edge[0] in used and any(n in lengths for n in shape_of(*edge)[:2])}
    return set().union(*(graph.reaches(edge, fitting) for edge in summands))


def groupings(
    summands: list[graph.Edge],
    anchors: Collection[graph.Edge],
    examples: int,
    device: torch.device,
    guesses: Collection[Guess] = GUESSES,
) -> Iterator[tuple[Guess, Cut]]:
    """Yields each assignment of `summands` to examples that fits the shapes, likeliest first and unverified."""
    for axis, method in guesses:
        shapes = {edge: shape_of(*edge) for edge in anchors}
        chosen = {
            edge: Owners(examples, prod(shape[:axis]))
            for edge, shape in shapes.items()
            if shape[axis : axis + 1] == (examples,)
        }
        if anchors and not chosen:
            continue
        owners = [_in_order(shape_of(*edge), axis, examples) for edge in summands]
        wanted = [edge for edge, known in zip(summands, owners, strict=True) if not known or method == "by reach"]
        reached = by_reach(wanted, chosen, examples, device) if wanted and chosen else {}
        owners = [reached.get(edge, known) for edge, known in zip(summands, owners, strict=True)]
        if all(owners) and (method == "in order" or reached):
            yield (axis, method), Cut(summands, [each for each in owners if each], examples, device)
    if not anchors and (0, "by reach") in guesses and (cut := _in_creation_order(summands, examples, device)):
        yield (0, "by reach"), cut


def has_one_summand_each(summands: list[graph.Edge], examples: int) -> bool:
    """Whether there is one summand tensor for each example, as for a list of sequences of different lengths."""
    return len(summands) == examples > 3 and any((shape_of(*edge) or (1,))[0] % examples for edge in summands)


def _in_creation_order(summands: list[graph.Edge], examples: int, device: torch.device) -> Cut | None:
    """Assigns summands in the order of their creation, for a step that runs one example or chunk at a time."""
    ordered = sorted(summands, key=lambda edge: sequence_number(edge[0]))
    lengths = [(shape_of(*edge) or (1,))[0] for edge in ordered]
    if len(summands) == examples > 1:
        index = tuple(torch.full((length,), number, device=device) for number, length in enumerate(lengths))
    elif len(summands) < 2 or not sum(lengths) or sum(lengths) % examples:
        return None
    else:
        index = (torch.arange(sum(lengths), device=device) // (sum(lengths) // examples)).split(lengths)
    owners = {edge: Owners(examples, index=part) for edge, part in zip(ordered, index, strict=True)}
    return Cut(summands, [owners[edge] for edge in summands], examples, device)


def source_groupings(
    summands: list[graph.Edge], outputs: Collection[graph.Edge], sources: tuple[int, ...], device: torch.device
) -> Iterator[Cut]:
    """Like `groupings`, for a batch with groups of different sizes, such as `sources = (48, 16)`.

    Those might be labelled and unlabelled examples. A tensor's length shows whether it holds one group or all.
    """
    examples = sum(sources)
    numbers = torch.arange(examples, device=device)
    numbers_for = dict(zip(sources, numbers.split(sources), strict=True)) | {examples: numbers}
    anchors = {}
    for edge in anchors_of(summands, outputs, *numbers_for):
        shape = shape_of(*edge)
        index = numbers_for[shape[0]] if shape[0] in numbers_for else numbers_for[shape[1]].repeat(shape[0])
        anchors[edge] = Owners(examples, index=index)
    reached = by_reach(summands, anchors, examples, device) if anchors else {}
    if all(found := [reached.get(edge) for edge in summands]):
        yield Cut(summands, [owners for owners in found if owners], examples, device)
    lengths = [(shape_of(*edge) or (1,))[0] for edge in summands]
    if all(length in numbers_for for length in lengths):
        yield Cut(summands, [Owners(examples, index=numbers_for[length]) for length in lengths], examples, device)


def agrees_with(anchors: Collection[graph.Edge], owners: Mapping[graph.Edge, Owners]) -> bool:
    """Whether `owners` puts the examples along a single axis of some anchor. True if there are no anchors.

    This rejects a wrong guess that `find_owners` accepts because it gives no position to two examples.
    """
    return not anchors or any(edge in owners and owners[edge].axis_in(shape_of(*edge)) is not None for edge in anchors)


def _in_order(shape: tuple[int, ...], axis: int, examples: int) -> Owners | None:
    """Gives each example an equal slice of `shape`, batch first (`axis` 0) or time first (1). None if it cannot."""
    if examples == 1:
        return Owners(1)
    if axis and shape[1:2] == (examples,):
        return Owners(examples, shape[0])
    if not shape or not shape[0] or shape[0] % examples:
        return None
    return Owners(examples, shape[0] // examples if axis else 1)


def by_reach(
    summands: list[graph.Edge], anchors: Mapping[graph.Edge, Owners], examples: int, device: torch.device
) -> dict[graph.Edge, Owners | None]:
    """Assigns each element of each summand to the example whose anchor elements it depends on.

    For each bit of the example index, a Jacobian-vector product shows which elements depend on the examples with
    that bit set. A summand with an element that depends on two examples gets None. One that depends on no anchor is
    left out."""
    summands = [edge for edge in summands if graph.reaches(edge, anchors)]
    seeds = [torch.zeros(shape_of(*e), dtype=dtype_of(*e), device=device, requires_grad=True) for e in summands]
    index = [torch.zeros_like(seed, dtype=torch.long) for seed in seeds]
    has_one_example = [True] * len(seeds)
    with attempt(), torch.enable_grad():  # the loss may have no second derivative
        roots, targets = ([GradientEdge(*edge) for edge in edges] for edges in (summands, anchors))
        # Double backward: `pulled` is Jᵀ·seeds, so differentiating it by `seeds` gives Jacobian-vector products.
        pulled = torch.autograd.grad(roots, targets, seeds, create_graph=True, allow_unused=True)
        layouts = [owners for owners, part in zip(anchors.values(), pulled, strict=True) if part is not None]
        pulled = tuple(part for part in pulled if part is not None)
        generator = torch.Generator().manual_seed(0)
        noise = [(torch.rand(part.shape, generator=generator, device="cpu") + 1).to(part) for part in pulled]

        def depends_on(chosen: Tensor) -> list[Tensor]:
            tangents = [owners.weighted(part, chosen) for owners, part in zip(layouts, noise, strict=True)]
            pushed = torch.autograd.grad(pulled, seeds, tangents, retain_graph=True, materialize_grads=True)
            return [part.to(working_dtype(part.dtype)).nan_to_num() != 0 for part in pushed]

        order = torch.arange(examples, device=device)
        for bit in range((examples - 1).bit_length()):
            for k, (zero, one) in enumerate(
                zip(*(depends_on(order >> bit & 1 == side) for side in (0, 1)), strict=True)
            ):
                index[k] = (index[k] + (one.long() << bit)).masked_fill(~(zero | one) | (index[k] < 0), NOBODY)
                has_one_example[k] = has_one_example[k] and not (zero & one).any()
        owners = (
            Owners.matching(each, examples) if ok else None for each, ok in zip(index, has_one_example, strict=True)
        )
        return dict(zip(summands, owners, strict=True))
    return {}
