"""Walks the autograd graph. A node is a `grad_fn`, and an edge is a node with the number of one of its outputs."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from curv._torch import function_of

Node = Any
Edge = tuple[Node, int]


def kinds(*operations: str) -> frozenset[str]:
    """Returns the class names of these operations' nodes, such as `MulBackward0` and `MulBackward1` for `Mul`."""
    return frozenset(f"{name}Backward{variant}" for name in operations for variant in range(4))


# Nodes that keep the elements and their order.
ORDER_PRESERVING = kinds("View", "UnsafeView", "ReshapeAlias", "Unsqueeze", "Squeeze", "ToCopy", "Clone", "Alias")
REARRANGING = ORDER_PRESERVING | kinds("Transpose", "Permute", "Slice")
_PRODUCTS, _QUOTIENTS = kinds("Mul"), kinds("Div")


def edge_of(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def notes_on(tensor: Tensor) -> dict[Any, Any]:
    """Returns the metadata of the tensor's `grad_fn`, a dict that lives as long as the graph."""
    return edge_of(tensor)[0].metadata


def kind_of(node: Node) -> str:
    return type(node).__name__


def is_foreign(node: Node) -> bool:
    """Whether the node belongs to a custom `autograd.Function` that is not one of curv's own."""
    return isinstance(node, BackwardCFunction) and not function_of(node).__module__.startswith("curv.")


def is_scaling(node: Node) -> bool:
    """Whether the node multiplies or divides by a constant."""
    kind, variables = kind_of(node), [source is not None for source, _ in node.next_functions]
    return sum(variables) == 1 and (kind in _PRODUCTS or (kind in _QUOTIENTS and variables[0]))


def walk(
    edges: Iterable[Edge],
    stop: Collection[Edge] = (),
    follow: Callable[[Node], Iterable[Edge]] = attrgetter("next_functions"),
) -> Iterator[Node]:
    """Yields each node behind `edges` once, without crossing an edge in `stop`."""
    seen, pending = set(), list(edges)
    while pending:
        node, _ = edge = pending.pop()
        if node is not None and node not in seen and edge not in stop:
            seen.add(node)
            yield node
            pending.extend(follow(node))


def reaches(start: Edge, goals: Collection[Edge], stop: Collection[Edge] = ()) -> set[Edge]:
    """Returns the `goals` that a walk from `start` meets first. It goes past no goal and no edge in `stop`."""
    met = {start, *(edge for node in walk([start], {*goals, *stop}) for edge in node.next_functions)}
    return met.intersection(goals)


class Ancestry:
    """Tells whether a node, or any that it leads to, passes `test`. Each node is visited once over all calls."""

    def __init__(self, test: Callable[[Node], bool]) -> None:
        self._test = test
        self._known: dict[Node, bool] = {None: False}

    def __call__(self, node: Node) -> bool:
        known, pending = self._known, [node]
        while pending:
            last = pending[-1]
            if last in known:
                pending.pop()
            elif self._test(last):
                known[last] = True
            elif unknown := [source for source, _ in last.next_functions if source not in known]:
                pending += unknown
            else:
                known[last] = any(known[source] for source, _ in last.next_functions)
        return known[node]


def leaves(nodes: Iterable[Node]) -> list[Tensor]:
    """Returns the leaf tensors, such as parameters, whose `.grad` these nodes accumulate."""
    return [node.variable for node in nodes if kind_of(node) == "AccumulateGrad"]


def names_in(nodes: Iterable[Node], parameters: Mapping[str, Tensor]) -> list[str]:
    """Returns the names of the `parameters` whose `.grad` these nodes accumulate."""
    reached = set(map(id, leaves(nodes)))
    return [name for name, parameter in parameters.items() if id(parameter) in reached] if reached else []
