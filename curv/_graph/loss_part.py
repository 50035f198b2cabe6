"""The part of a graph between the model's last products and the loss, and what it shows about the logits."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch.autograd.function import BackwardCFunction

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
    is_copying,
    is_rescaling,
    producers,
    size_of,
)
from curv._graph.graph import Edge, Node, is_scaling, kind_of, kinds, walk
from curv._torch import saved_axes, saved_by, shape_of

_SOFTMAX, _LOG_SOFTMAX, _SIGMOID = kinds("Softmax"), kinds("LogSoftmax"), kinds("Sigmoid")
_NLL = kinds("NllLoss", "NllLoss2D", "CtcLoss")
_BINARY = kinds("BinaryCrossEntropyWithLogits", "LogSigmoid")
_LOGARITHMS = kinds("Log", "BinaryCrossEntropy")
_LOG_SUM_EXP, _EXP = kinds("Logsumexp"), kinds("Exp")
_AROUND_PROBABILITIES = kinds("Clamp", "ClampMin", "Rsub")
_LINEAR = ADDING | kinds("Sub", "Rsub", "Neg", "Mean", "Sum")
_PICKING = kinds("Gather", "Index", "Mul")
_SCORES = PRODUCTS | RECTIFIERS | RECURRENT | NORMS | kinds("Tanh", "Embedding") | {"AccumulateGrad"}
_ERRORS = kinds("MseLoss", "SmoothL1Loss", "HuberLoss", "Sub")
_MEAN = 1  # torch's number for reduction="mean"


class LossPart:
    """Its `nodes` include the products at which it ends."""

    def __init__(self, roots: Sequence[Edge]) -> None:
        self.roots = roots
        self.nodes = list(walk(roots, follow=lambda node: () if _ends_model(node) else node.next_functions))
        self.consumers = consumers_in(self.nodes)

    def of_kinds(self, wanted: frozenset[str]) -> list[Node]:
        return [node for node in self.nodes if kind_of(node) in wanted]

    def after(self, node: Node) -> list[Node]:
        """The nodes on all ways from this one to the loss."""
        return list(walk([(node, 0)], follow=lambda each: [(other, 0) for other in self.consumers[each]]))[1:]

    @property
    def is_opaque(self) -> bool:
        """Whether compiled code or a custom Function hides how the loss ends."""
        is_hidden = any(isinstance(node, BackwardCFunction) for node in self.nodes)
        return is_hidden and not self.of_kinds(PRODUCTS)

    @property
    def picks_outputs(self) -> bool:
        """Whether it takes some outputs by index, as the loss of a policy or of action values does."""
        return bool(self.of_kinds(kinds("Gather", "Index"))) and not self.of_kinds(_NLL | _BINARY)

    @property
    def is_weighted(self) -> bool:
        """Whether its elements are multiplied by constants, such as advantages."""
        return any(is_scaling(node) and size_of(node) > 1 for node in self.of_kinds(kinds("Mul")))


class Head(NamedTuple):
    """The output of the model. `classes` is 0 for a regression, and 2 for a single logit."""

    classes: int
    is_plain_mean: bool  # whether the loss is this one cross-entropy, averaged, so that guessing gives log(classes)
    layer: Affine | None


def consumers_in(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    consumers: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for source, _ in node.next_functions:
            consumers[source].append(node)
    return consumers


def operation_of(node: Node) -> str:
    """Such as `Softmax`."""
    return kind_of(node).partition("Backward")[0]


def head_of(part: LossPart) -> Head | None:
    """None unless the loss has exactly one cross-entropy, or else exactly one error."""
    takers = [node for node in _logit_takers(part) if kind_of(node) not in _LOG_SUM_EXP]
    takers = [node for node in takers if not set(part.after(node)).intersection(takers)]
    if len(found := takers or part.of_kinds(_ERRORS)) != 1:
        return None
    node, classes = found[0], 2 if takers else 0
    if kind_of(node) in _SOFTMAX | _LOG_SOFTMAX:
        classes = shape_of(node)[saved_axes(node)[0]] if shape_of(node) else 0

    def passes(each: Node) -> bool:
        is_picking = kind_of(each) in _PICKING  # as of one action's value
        return (is_copying(each) and not (is_picking and not takers)) or kind_of(each) in _LOG_SOFTMAX

    layers = producers(node.next_functions[0], passes)
    later = [each for each in [node, *part.after(node)] if kind_of(each) not in _LOG_SOFTMAX | _SIGMOID]
    later = [each for each in later if not is_rescaling(each)]
    is_plain = bool(takers) and len(later) == 1 and saved_by(later[0], "reduction") == _MEAN
    return Head(classes, is_plain, affine_of(layers[0]) if len(layers) == 1 else None)


def squashed_logits(part: LossPart) -> tuple[Node, Node] | None:
    """An activation that bounds what should be logits, and the node that takes them."""
    for taker in _logit_takers(part):
        # A scaled tanh or sigmoid is a deliberate cap, and a pooled ReLU is SqueezeNet's design.
        ways: dict[frozenset[str], Callable[[Node], bool]] = {
            _SOFTMAX: lambda node: is_rescaling(node) or kind_of(node) in ADDING | POOLING
        }
        if kind_of(taker) not in _LOG_SUM_EXP:  # which also serves as a smooth maximum
            ways |= {SIGMOIDS: is_copying, kinds("Relu"): is_rescaling}
        if kind_of(taker) in _BINARY:
            ways[_LOG_SOFTMAX | kinds("LogSigmoid")] = is_copying
        for bounded, passes in ways.items():
            found = producers(taker.next_functions[0], passes)
            if found and all(kind_of(node) in bounded for node in found):
                return found[0], taker
    return None


class Unnormalised(NamedTuple):
    """A likelihood that is given something other than log-probabilities."""

    loss: Node | None  # None for one that is written by hand
    source: Node
    is_known: bool  # if not, only a negative loss can show that the source gives no log-probabilities


def unnormalised_likelihood(part: LossPart) -> Unnormalised | None:
    if part.of_kinds(_LOG_SUM_EXP | _EXP):  # the normaliser is written by hand
        return None
    for loss in part.of_kinds(_NLL):
        later = part.after(loss)
        if not all(map(_is_linear, later)):
            continue
        found = producers(loss.next_functions[0], lambda node: is_rescaling(node) or kind_of(node) in ADDING | POOLING)
        if found and all(kind_of(node) in _SCORES | _SOFTMAX | _SIGMOID for node in found):
            return Unnormalised(loss, min(found, key=lambda node: kind_of(node) == "AccumulateGrad"), True)
        keeps_sign = all(is_copying(node) or kind_of(node) in kinds("Div", "Mean", "Sum") for node in later)
        if found and keeps_sign and not part.of_kinds(_LOG_SOFTMAX | _LOGARITHMS | _BINARY):
            return Unnormalised(loss, found[0], False)
    others = [node for node in part.nodes if not _is_linear(node) and kind_of(node) != "AccumulateGrad"]
    layer = affine_of(others[0]) if len(others) == 1 else None
    if layer and layer.weight.numel() > layer.fan_in and any(size_of(node) > 1 for node in part.of_kinds(_PICKING)):
        return Unnormalised(None, others[0], False)
    return None


def _ends_model(node: Node) -> bool:
    return kind_of(node) in PRODUCTS or kind_of(node) in RECURRENT


def _is_linear(node: Node) -> bool:
    return is_rescaling(node) or kind_of(node) in _LINEAR


def _logit_takers(part: LossPart) -> list[Node]:
    """The nodes whose first input should be logits. A softmax or sigmoid counts if its logarithm is taken."""

    def passes(node: Node) -> bool:
        return is_copying(node) or kind_of(node) in _AROUND_PROBABILITIES | ADDING

    logged = [each for node in part.of_kinds(_LOGARITHMS) for each in producers(node.next_functions[0], passes)]
    by_hand = [node for node in dict.fromkeys(logged) if kind_of(node) in _SOFTMAX | _SIGMOID]
    return part.of_kinds(_LOG_SOFTMAX | _BINARY | _LOG_SUM_EXP) + by_hand
