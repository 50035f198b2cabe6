"""Walking the autograd graph."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from torch import Tensor

Node = Any
Edge = tuple[Node, int]

# Nodes that keep the elements and their order.
ORDER_PRESERVING = frozenset(
    f"{name}Backward{variant}"
    for name in ("View", "UnsafeView", "ReshapeAlias", "Unsqueeze", "Squeeze", "ToCopy", "Clone", "Alias")
    for variant in range(3)
)
REARRANGING = ORDER_PRESERVING | {"TransposeBackward0", "PermuteBackward0", "SliceBackward0"}


def edge_of(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def kind_of(node: Node) -> str:
    return type(node).__name__


def walk(
    edges: Iterable[Edge],
    stop: Collection[Edge] = (),
    follow: Callable[[Node], Iterable[Edge]] = lambda node: node.next_functions,
) -> Iterator[Node]:
    """Each node that `edges` lead to without crossing an edge in `stop`, once."""
    seen, pending = set(), list(edges)
    while pending:
        node, _ = edge = pending.pop()
        if node is not None and node not in seen and edge not in stop:
            seen.add(node)
            yield node
            pending.extend(follow(node))


def reaches(start: Edge, goals: Collection[Edge], stop: Collection[Edge] = ()) -> set[Edge]:
    """Those of `goals` that `start` leads to without crossing another, or an edge in `stop`."""
    met = {start, *(edge for node in walk([start], {*goals, *stop}) for edge in node.next_functions)}
    return met.intersection(goals)


def leaves(nodes: Iterable[Node]) -> list[Tensor]:
    return [node.variable for node in nodes if kind_of(node) == "AccumulateGrad"]
