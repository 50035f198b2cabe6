"""Finds a loss that pairs each example's output with every example's target, and then only averages the pairs."""

import math
from typing import NamedTuple

from curv._graph.affine import is_copying, producers, size_of
from curv._graph.graph import ORDER_PRESERVING, Edge, Node, kind_of, kinds
from curv._graph.loss_part import LossPart
from curv._torch import shape_of

_PAIRING = kinds("Sub", "Rsub", "Mul", "Div", "MseLoss", "SmoothL1Loss", "HuberLoss")
_SUMS = kinds("Mean", "Sum")
# A deliberate table of pairs goes on to something else: a minimum along an axis, a margin, a kernel or a softmax.
_AVERAGING = _PAIRING | _SUMS | ORDER_PRESERVING | kinds("Add", "Neg", "Pow", "Abs", "Sqrt", "Minimum", "Where")
_EXPAND, _UNSQUEEZE = kinds("Expand"), kinds("Unsqueeze")


class Broadcast(NamedTuple):
    node: Node
    before: tuple[int, ...]
    after: tuple[int, ...]


def broadcast_in(part: LossPart) -> Broadcast | None:
    found = []
    for node in part.of_kinds(_PAIRING):
        edges = _sources(node)
        after = max([shape_of(node), *(shape_of(*edge) for edge in edges)], key=math.prod)
        operands = [_unexpanded(edge) for edge in edges]
        is_square = len(after) > 1 and after[0] == after[1] > 1
        if not is_square or any(size_of(*edge) * after[0] != math.prod(after) for edge in operands):
            continue
        origins = [set(producers(edge, is_copying)) for edge in operands]
        if len(origins) == 2 and origins[0] & origins[1]:  # outputs are compared with each other, so pairs are meant
            return None
        is_parameter = all(kind_of(origin) == "AccumulateGrad" for each in origins for origin in each)
        has_new_axis = len(after) > 2 and any(kind_of(source) in _UNSQUEEZE for source, _ in operands)
        if not (is_parameter or has_new_axis) and _is_only_averaged(part, node, after):
            found.append(Broadcast(node, shape_of(*operands[0]), after))
    return found[-1] if found else None


def _unexpanded(edge: Edge) -> Edge:
    return edge[0].next_functions[0] if kind_of(edge[0]) in _EXPAND else edge


def _is_only_averaged(part: LossPart, node: Node, shape: tuple[int, ...]) -> bool:
    """Whether no later node can tell one pair from another."""
    later = [each for each in part.after(node) if any(size_of(*edge) > 1 for edge in _sources(each))]
    if not all(kind_of(each) in _AVERAGING for each in later):
        return False
    # A sum along one of the square's axes that is then weighted or bent is an aggregation, as in attention.
    sums = [each for each in later if kind_of(each) in _SUMS and size_of(each) > 1 and shape_of(each)[:2] != shape[:2]]
    rest = (other for each in sums for other in part.after(each) if size_of(other) > 1)
    return all(kind_of(each) in _SUMS | ORDER_PRESERVING | kinds("Neg", "Sqrt") for each in rest)


def _sources(node: Node) -> list[Edge]:
    return [edge for edge in node.next_functions if edge[0] is not None]
