"""Takes a scalar loss apart into its reductions, such as `mean`, and the tensors that those add up: the summands."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import torch
from torch import Tensor

from curv._graph import graph
from curv._torch import DDP_OUTPUT_NODE, backward_of, saved_axes, saved_by, shape_of

_ADDING = graph.ORDER_PRESERVING | graph.kinds("Add", "Sub", "Rsub", "Neg", "Permute")
_PIECEWISE_LINEAR = graph.kinds(
    "Clamp", "ClampMin", "ClampMax", "NanToNum", "Abs", "Relu"
)  # as in a clipped loss, or |loss − b| + b
_SUMS = graph.kinds("Sum", "Nansum", "Dot")
_MEANS = graph.kinds("Mean")
_FUSED = graph.kinds(
    *("NllLoss", "NllLoss2D", "MseLoss", "HuberLoss", "SmoothL1Loss", "SoftMarginLoss"),
    *("BinaryCrossEntropy", "BinaryCrossEntropyWithLogits", "MultiMarginLoss", "MultilabelMarginLoss"),
)
_FUSED_KINDS = {1: "mean", 2: "sum"}  # as those nodes record their `reduction`


@dataclass(eq=False)
class Reduction:
    """One term of the loss. `slope` is the loss's derivative with respect to it.

    `kind` is `mean`, `sum` or `norm`; empty if the term is no known reduction; or `weight` for a learned factor of a
    term, whose gradient cannot be split by example."""

    edge: graph.Edge
    slope: Tensor
    kind: str
    is_penalty: bool  # whether it depends on the parameters alone

    @property
    def count(self) -> int:
        """The number of elements that are reduced."""
        sources = [edge for edge in self.edge[0].next_functions if edge[0]] if self.kind else [self.edge]
        return prod(shape_of(*sources[0]))

    @cached_property
    def summands(self) -> list[tuple[graph.Edge, Tensor]]:
        """The tensors whose elements are reduced, each with the loss's gradient with respect to it."""
        return _inputs(self.edge[0], self.slope) if self.kind else [(self.edge, self.slope)]

    @property
    def factor(self) -> float:
        """The constant by which the loss multiplies the plain mean or sum."""
        return float(self.slope.abs().sum() if self.kind == "mean" else self.slope.abs().max())


def reductions_in(
    roots: Sequence[tuple[graph.Edge, Tensor]], examples: int, is_data: Callable[[graph.Node], bool]
) -> list[Reduction]:
    """Walks back from the loss, through sums and constant factors, and returns its terms.

    `roots` holds the loss's edge with its gradient. `is_data` tells whether a node depends on the batch."""
    found: dict[graph.Edge, Reduction] = {}
    pending, starts = list(roots), {edge for edge, _ in roots}
    while pending:
        edge, slope = pending.pop()
        node, data = edge[0], is_data(edge[0])
        may_pass = data and slope.numel() == 1
        if data and graph.kind_of(node) == DDP_OUTPUT_NODE:
            pending.append((node.next_functions[edge[1]], slope))
        elif (may_pass and _is_transparent(node, examples)) or (edge not in starts and _scales_means(node, examples)):
            pending += _inputs(node, slope)
        elif may_pass and _is_squared_norm(node):
            ((norm, slope),) = _inputs(node, slope)
            found[norm] = Reduction(norm, slope, "norm", False)
        elif may_pass and _adds_scalars(node, examples):
            ((stack, _), slopes), *_ = _inputs(node, slope)
            pending += _inputs(stack, slopes)
        elif may_pass and (weight := _learned_weight(node, is_data)):
            found[weight] = Reduction(weight, slope, "weight", True)
            pending += [pair for pair in _inputs(node, slope) if pair[0] != weight]
        elif edge in found:
            found[edge].slope = found[edge].slope + slope
        else:
            reduces = slope.numel() == 1 or (edge not in starts and _reduces_examples(node, examples))
            found[edge] = Reduction(edge, slope, _kind(node) if reduces else "", not data)
    return list(found.values())


def _is_transparent(node: graph.Node, examples: int) -> bool:
    """Whether a scalar's node only adds its inputs, each times a constant."""
    is_linear = graph.kind_of(node) in _ADDING | _PIECEWISE_LINEAR or graph.is_scaling(node)
    return is_linear or _reduces_again(node, examples)


def _is_squared_norm(node: graph.Node) -> bool:
    if graph.kind_of(node) != "PowBackward0" or saved_by(node, "exponent") != 2:
        return False
    source = node.next_functions[0][0]
    return graph.kind_of(source) == "LinalgVectorNormBackward0" and saved_by(source, "ord") == 2


def _scales_means(node: graph.Node, examples: int) -> bool:
    """Whether the node multiplies means over the examples by constants, as in `losses.mean(0) * weights`."""
    return graph.is_scaling(node) and any(_reduces_examples(source, examples) for source, _ in node.next_functions)


def _reduces_examples(node: graph.Node, examples: int) -> bool:
    """Whether it sums or averages along a first axis of the batch's length, and leaves other axes."""
    is_reduction = graph.kind_of(node) in _SUMS | _MEANS
    return is_reduction and 0 in saved_axes(node) and shape_of(*node.next_functions[0])[0] == examples


def _reduces_again(node: graph.Node, examples: int) -> bool:
    """Whether the node reduces a value that has no example axis left, as in `.mean(0).sum()`."""
    if graph.kind_of(node) not in graph.kinds("Sum", "Mean"):
        return False
    edge = node.next_functions[0]
    while graph.kind_of(edge[0]) in graph.ORDER_PRESERVING and prod(shape_of(*edge)) == 1:
        edge = edge[0].next_functions[0]
    return not shape_of(*edge) or (
        edge == node.next_functions[0] and (_reduces_examples(edge[0], examples) or _scales_means(edge[0], examples))
    )


def _learned_weight(node: graph.Node, is_data: Callable[[graph.Node], bool]) -> graph.Edge | None:
    """Returns the factor or divisor of a product or quotient that depends only on parameters, or None."""
    kind, sources = graph.kind_of(node), node.next_functions
    candidates = sources if kind == "MulBackward0" else sources[1:] if kind == "DivBackward0" else ()
    return next((edge for edge in candidates if edge[0] and not is_data(edge[0])), None)


def _adds_scalars(node: graph.Node, examples: int) -> bool:
    """Whether the node adds a stack of whole loss terms, as in `torch.stack([a, b]).sum()`.

    A stack with one scalar for each example is an ordinary reduction instead."""
    if graph.kind_of(node) not in graph.kinds("Sum", "Mean"):
        return False
    stack, _ = edge = node.next_functions[0]
    if graph.kind_of(stack) != "StackBackward0" or prod(shape_of(*edge)) != len(stack.next_functions):
        return False
    sources = (scalar.next_functions[0] for scalar, _ in stack.next_functions if scalar and scalar.next_functions)
    lengths = [shape_of(*source)[:1] for source in sources if source[0]]
    return len(stack.next_functions) != examples or any(length and length[0] % examples == 0 for length in lengths)


def _kind(node: graph.Node) -> str:
    name = graph.kind_of(node)
    if name in _FUSED:
        return _FUSED_KINDS.get(saved_by(node, "reduction"), "")
    if name == "BmmBackward0" and not all(source for source, _ in node.next_functions):  # `einsum` with constants
        return "sum"
    return "sum" if name in _SUMS else "mean" if name in _MEANS else ""


def shaped(gradient: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshapes a node's gradient to `shape`, summing over broadcast axes as the autograd engine would."""
    return gradient.reshape(shape) if gradient.numel() == prod(shape) else gradient.sum_to_size(shape)


@torch.no_grad()
def _inputs(node: graph.Node, gradient: Tensor) -> list[tuple[graph.Edge, Tensor]]:
    """Runs one node's backward, and returns the edge and gradient of each input."""
    pairs = zip(node.next_functions, backward_of(node, {0: gradient}), strict=True)
    return [(edge, shaped(part, shape_of(*edge))) for edge, part in pairs if edge[0] and part is not None]


def summands_of(reductions: Sequence[Reduction]) -> dict[graph.Edge, Tensor]:
    """Returns the summands that depend on the batch, each with the loss's gradient with respect to it."""
    summands: dict[graph.Edge, Tensor] = {}
    for edge, gradient in (pair for reduction in reductions if not reduction.is_penalty for pair in reduction.summands):
        summands[edge] = summands[edge] + gradient if edge in summands else gradient
    return summands


def learned_weights(reductions: Sequence[Reduction], parameters: Mapping[str, Tensor]) -> list[str]:
    """Returns the names of the parameters that scale a mean or sum over the examples."""
    return graph.names_in(graph.walk(each.edge for each in reductions if each.kind == "weight"), parameters)
