"""Finds nonlinear operations after a model's last trained layer. The Gauss-Newton matrix omits their curvature."""

from collections.abc import Sequence

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from curv._graph import graph

_PIECEWISE_LINEAR = graph.REARRANGING | graph.kinds(
    *("Add", "Sub", "Rsub", "Neg", "Sum", "Mean", "Cat", "Stack", "Expand", "Repeat", "T", "Flip", "Roll"),
    *("Select", "Index", "IndexSelect", "Gather", "Split", "SplitWithSizes", "Unbind", "MaskedFill", "Where"),
    *("Relu", "LeakyRelu", "Hardtanh", "Clamp", "ClampMin", "ClampMax", "Abs", "Max", "Min", "Amax", "Amin"),
    *("Maximum", "Minimum", "NativeDropout", "ConstantPadNd", "AdaptiveAvgPool2D", "AvgPool2D", "MaxPool2DWithIndices"),
)
_WEIGHT_VIEWS = graph.REARRANGING | graph.kinds("T", "Expand")


def ends_nonlinearly(output: Tensor) -> bool:
    """Whether an operation with curvature, such as `log_softmax`, comes after the last use of a parameter."""
    nodes = graph.walk([graph.edge_of(output)], follow=_before_linear)
    return any(not (_is_linear(node) or _is_parameter(node) or _uses_parameter(node)) for node in nodes)


def _before_linear(node: graph.Node) -> Sequence[graph.Edge]:
    return node.next_functions[:1] if _is_tap_or_gate(node) else node.next_functions if _is_linear(node) else ()


def _is_tap_or_gate(node: graph.Node) -> bool:
    return isinstance(node, BackwardCFunction) and not graph.is_foreign(node)


def _is_linear(node: graph.Node) -> bool:
    return _is_tap_or_gate(node) or graph.kind_of(node) in _PIECEWISE_LINEAR or graph.is_scaling(node)


def _is_parameter(node: graph.Node) -> bool:
    while graph.kind_of(node) in _WEIGHT_VIEWS:
        node = node.next_functions[0][0]
    return graph.kind_of(node) == "AccumulateGrad"


def _uses_parameter(node: graph.Node) -> bool:
    return len(node.next_functions) > 1 and any(_is_parameter(source) for source, _ in node.next_functions)
