"""Recognises the nodes of layers that multiply by a weight, and the kinds of node that stand between such layers."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from curv._graph.graph import REARRANGING, Edge, Node, is_scaling, kind_of, kinds, walk
from curv._torch import shape_of

# Nodes whose outputs are elements of their inputs.
COPYING = REARRANGING | kinds(
    "T", "Select", "Index", "IndexSelect", "Gather", "MaskedSelect", "MaskedFill", "Cat", "Stack", "Unbind", "Split",
    "UnsafeSplit", "SplitWithSizes", "Expand", "AsStrided",
)  # fmt: skip
POOLING = kinds(
    "Mean", "Max", "Amax", "MaxPool2DWithIndices", "MaxPool3DWithIndices", "AvgPool2D", "AvgPool3D",
    "AdaptiveAvgPool2D", "AdaptiveMaxPool2D",
)  # fmt: skip
RECTIFIERS = kinds(
    "Relu", "LeakyRelu", "Gelu", "Silu", "Elu", "Celu", "Mish", "Hardswish", "Hardtanh", "Softplus", "PreluKernel"
)
SIGMOIDS = kinds("Tanh", "Sigmoid")
PRODUCTS = kinds("Addmm", "Mm", "Mv", "Bmm", "Baddbmm", "Convolution")
RECURRENT = kinds("MkldnnRnnLayer", "CudnnRnn")
NORMS = kinds("NativeLayerNorm", "NativeBatchNorm", "CudnnBatchNorm", "NativeGroupNorm")
ADDING = kinds("Add")

_OF_WEIGHTS = REARRANGING | kinds("T", "Expand")
# The places of the input, the weight and the bias among a node's sources.
_ARGUMENTS = {
    "AddmmBackward0": (1, 2, 0),
    "MmBackward0": (0, 1, None),
    "MvBackward0": (0, 1, None),
    "ConvolutionBackward0": (0, 1, 2),
}


class Affine(NamedTuple):
    """A layer's call. `output` is the node that gives its output, with the bias added."""

    output: Node
    input: Edge
    weight: Tensor
    bias: Tensor | None
    fan_in: int


def affine_of(node: Node) -> Affine | None:
    """The layer whose output this node gives, if its weight is a leaf of the graph."""
    kind, sources = kind_of(node), node.next_functions
    if kind in _ARGUMENTS:
        data, weight, bias = (sources[place] if place is not None else (None, 0) for place in _ARGUMENTS[kind])
        if (leaf := _leaf(weight)) is None:
            return None
        fan_in = leaf.numel() // shape_of(node)[1] if kind.startswith("Conv") else shape_of(*weight)[0]
        return Affine(node, data, leaf, _leaf(bias), fan_in)
    if kind in ADDING and len(sources) == 2 and (added := _leaf(sources[1])) is not None:
        inner = [affine_of(each) for each in producers(sources[0], is_rearranging) if kind_of(each) in _ARGUMENTS]
        if (
            inner
            and (layer := inner[0])
            and layer.bias is None
            and added.numel() * layer.fan_in == layer.weight.numel()
        ):
            return layer._replace(output=node, bias=added)
    if kind in RECURRENT:
        leaves = [leaf for edge in sources[1:] if (leaf := _leaf(edge)) is not None]
        if leaves and leaves[0].ndim == 2:
            vector = next((leaf for leaf in leaves if leaf.ndim == 1), None)
            return Affine(node, sources[0], leaves[0], vector, leaves[0].shape[1])
    return None


def is_rearranging(node: Node) -> bool:
    return kind_of(node) in _OF_WEIGHTS


def is_copying(node: Node) -> bool:
    return kind_of(node) in COPYING


def is_rescaling(node: Node) -> bool:
    """Whether the node copies elements, or multiplies them by constants, as dropout does."""
    return is_copying(node) or is_scaling(node) or kind_of(node) == "NativeDropoutBackward0"


def producers(edge: Edge, passes: Callable[[Node], bool]) -> list[Node]:
    """The first nodes behind the edge for which `passes` is false."""
    nodes = walk([edge], follow=lambda node: node.next_functions if passes(node) else ())
    return [node for node in nodes if not passes(node)]


def size_of(node: Node, output: int = 0) -> int:
    return math.prod(shape_of(node, output))


def _leaf(edge: Edge) -> Tensor | None:
    found = producers(edge, is_rearranging)
    return found[0].variable if found and kind_of(found[0]) == "AccumulateGrad" else None
