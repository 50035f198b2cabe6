"""The commonest junction: data times a parameter, perhaps plus another, as `F.linear` and `@` leave it in the graph.

Its node would also multiply for the data's gradient, and a loop over time has two for each step. So its factors are
collected instead, and all that meet the same parameters give one product.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from curv import _torch
from curv._workload import graph
from curv._workload.owners import Owners

# For each kind of node: the name of the data among its arguments, and the slots of the data, the weight and the bias.
_FORMS = {"AddmmBackward0": ("mat1", 1, 2, 0), "MmBackward0": ("self", 0, 1, None)}
_MOST_WAITING = 2**20  # numbers, for one weight


class Product(NamedTuple):
    """By their names. The weight is (inputs, outputs), or if `transposed` the other way round."""

    weight: str
    transposed: bool
    bias: str | None

    @classmethod
    def at(cls, node: graph.Node, slots: Sequence[int], names: Mapping[graph.Node, str]) -> "Product | None":
        """None unless the node is one, and its `slots` lead to the parameters by no other way."""
        if not (form := _FORMS.get(graph.kind_of(node))):
            return None
        (_, _, of_weight, of_bias), sources = form, node.next_functions
        weight, bias = sources[of_weight][0], sources[of_bias][0] if of_bias in slots else None
        if transposed := graph.kind_of(weight) == "TBackward0":
            weight = weight.next_functions[0][0]
        if weight not in names or len(slots) != 1 + (bias is not None) or _torch.saved_by(node, "alpha", 1) != 1:
            return None
        if bias is None:
            return cls(names[weight], transposed, None)
        is_plain = bias in names and bias.variable.shape == _torch.shape_of(node)[1:]
        return cls(names[weight], transposed, names[bias]) if is_plain and _torch.saved_by(node, "beta") == 1 else None


def starts_a_graph(node: graph.Node) -> bool:
    """Whether it is a product whose data takes no gradient, as a cell's input."""
    form = _FORMS.get(graph.kind_of(node))
    return form is not None and node.next_functions[form[1]][0] is None


def data_of(node: graph.Node) -> Tensor:
    return _torch.saved_tensor(node, _FORMS[graph.kind_of(node)][0])


class Overwritten(Exception):
    """A factor has changed while it waited: an addition hands the same backprops to another branch."""


def _version(data: Tensor, backprops: Tensor) -> int:
    return _torch.version_of(data) + _torch.version_of(backprops)


class Factors:
    """The data and backprops of products, until their signed gradients are needed. It gives those by name."""

    def __init__(self, signs: Tensor) -> None:
        self._signs = signs
        # By product, rows and `Owners.outer`, so that they can be stacked.
        self._waiting: dict[tuple[Product, int, int], list[tuple[Tensor, Tensor, int]]] = defaultdict(list)

    def add(self, product: Product, owners: Owners, data: Tensor, backprops: Tensor) -> Iterator[tuple[str, Tensor]]:
        """`owners` are those of the rows."""
        alike = self._waiting[key := (product, data.shape[0], owners.outer)]
        alike.append((data, backprops, _version(data, backprops)))
        if len(alike) * (data.numel() + backprops.numel()) > _MOST_WAITING:
            yield from self._multiplied(*key)

    def pop(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """All that this parameter is still to get, and with it what others get from the same products."""
        for key in [key for key in self._waiting if name in (key[0].weight, key[0].bias)]:
            yield from self._multiplied(*key)

    def _multiplied(self, product: Product, rows: int, outer: int) -> Iterator[tuple[str, Tensor]]:
        alike = self._waiting.pop((product, rows, outer))
        if any(_version(data, backprops) != version for data, backprops, version in alike):
            raise Overwritten("a hook changed a gradient in place")
        *sides, _ = zip(*alike, strict=True)
        data, backprops = (torch.cat(side) if side[1:] else side[0] for side in sides)
        signs = Owners(len(self._signs), len(alike) * outer).weighted(data.new_ones(len(data), 1), self._signs)
        if product.bias:
            yield product.bias, (signs.T @ backprops)[0]
        if data.shape[1] < backprops.shape[1]:
            data = data * signs
        else:
            backprops = backprops * signs
        yield product.weight, backprops.T @ data if product.transposed else data.T @ backprops
