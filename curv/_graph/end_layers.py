"""Finds the layers at a graph's two ends: those that take the data, and those that set the output's size."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from curv._graph.affine import (
    ADDING,
    NORMS,
    POOLING,
    PRODUCTS,
    RECTIFIERS,
    RECURRENT,
    SIGMOIDS,
    Affine,
    affine_of,
    is_rescaling,
)
from curv._graph.graph import Ancestry, Node, kind_of, kinds, walk
from curv._graph.loss_part import LossPart, consumers_in

_LAYER_NORM = kinds("NativeLayerNorm")
_LOSSES = kinds("LogSoftmax", "BinaryCrossEntropyWithLogits", "MseLoss", "SmoothL1Loss", "HuberLoss", "Pow", "Abs")
_SHIFTED = ADDING | POOLING | PRODUCTS | kinds("Sub")  # a shift of their input shifts their output


class FirstLayer(NamedTuple):
    layer: Affine
    activation: str  # what follows it: "rectifier", "sigmoid", which includes tanh, or "" for neither


def first_layers(nodes: Sequence[Node]) -> tuple[list[FirstLayer], bool]:
    """The layers whose input depends on no parameter, and whose gradients show that input's size.

    The second result says that there are no others, apart from those whose output is normalised at once.
    """
    is_learnt = Ancestry(lambda node: isinstance(getattr(node, "variable", None), nn.Parameter))
    layers: dict[int, Affine] = {}
    for layer in filter(None, map(affine_of, nodes)):
        # A product that is followed by an addition gives the layer twice, once without its bias.
        if not is_learnt(layer.input[0]) and (layer.bias is not None or id(layer.weight) not in layers):
            layers[id(layer.weight)] = layer
    consumers, found, is_complete = consumers_in(nodes) if layers else {}, [], True
    for layer in layers.values():
        reached = _reached_by_shift(layer.output, consumers)
        is_felt = reached & (RECTIFIERS | SIGMOIDS | RECURRENT | _LOSSES) or (
            reached & _LAYER_NORM and reached & ADDING
        )
        if is_felt and layer.bias is not None:
            activation = "rectifier" if reached & RECTIFIERS else "sigmoid" if reached & (SIGMOIDS | RECURRENT) else ""
            found.append(FirstLayer(layer, activation))
        elif is_felt or not reached & NORMS:
            is_complete = False
    return found, is_complete


def _reached_by_shift(start: Node, consumers: dict[Node, list[Node]]) -> set[str]:
    """The kinds of the nodes after `start`, up to the first on each way that is not linear."""

    def follow(node: Node) -> list[tuple[Node, int]]:
        passes = node is start or is_rescaling(node) or kind_of(node) in _SHIFTED
        return [(each, 0) for each in consumers[node]] if passes else []

    return {
        kind_of(node) for node in walk([(start, 0)], follow=follow) if node is not start or kind_of(node) in RECURRENT
    }


def last_layers(part: LossPart) -> tuple[list[Affine], bool]:
    """The layers after the last normalisation, the head first, and whether they form one chain with no shortcut."""
    layers: dict[int, Affine] = {}
    forks = []

    def follow(node: Node) -> Sequence[tuple[Node, int]]:
        if layer := affine_of(node):
            layers.setdefault(id(layer.weight), layer)
            return [layer.input]
        if not (is_rescaling(node) or kind_of(node) in ADDING | POOLING | RECTIFIERS | SIGMOIDS):
            return ()
        forks.append(sum(source is not None for source, _ in node.next_functions) > 1)
        return node.next_functions

    heads = part.of_kinds(PRODUCTS)
    for _ in walk([(node, 0) for node in heads], follow=follow):
        pass
    return list(layers.values()), len(heads) == 1 and not any(forks)
