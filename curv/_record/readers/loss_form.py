"""The form of the loss, from the names and shapes of the graph's nodes."""

from collections.abc import Sequence
from typing import Any

import torch

from curv._graph.affine import ADDING, PRODUCTS, affine_of, producers, size_of
from curv._graph.broadcasts import broadcast_in
from curv._graph.graph import Node, is_foreign, kind_of, kinds
from curv._graph.loss_part import LossPart, head_of, operation_of, squashed_logits, unnormalised_likelihood
from curv._logs.model_tags import BROADCAST, LOSS_FORM, SQUASHED, UNNORMALISED
from curv._logs.tags import layer_of
from curv._record.readers.base import ReaderContext
from curv._record.readers.first_pass import FirstPassReader
from curv._record.source import user_line
from curv._record.step import RecordedStep
from curv._torch import dtype_of, saved_by, shape_of

# Operations that can turn finite numbers into NaN or infinity.
_FRAGILE = kinds(
    "Log", "Log2", "Log10", "Log1P", "Xlogy", "Logit", "Sqrt", "Exp", "Expm1", "Reciprocal", "Acos", "Asin", "Atanh",
    "Lgamma", "LinalgCholeskyEx", "LinalgInvEx", "LinalgSolveEx",
)  # fmt: skip
_FLAT = kinds("Round", "Sign", "Floor", "Ceil", "Trunc")  # their derivative is zero
_DIV, _POW = kinds("Div"), kinds("Pow")
_FIRST_READINGS, _THEN_EVERY = 2, 4  # of the detailed steps; a script may change its loss later


class LossFormReader(FirstPassReader):
    subject = "the form of the loss"

    def __init__(self, context: ReaderContext) -> None:
        super().__init__(context)
        self._described: set[str] = set()

    def read(self, step: RecordedStep) -> None:
        if self.readings >= _FIRST_READINGS and self.readings % _THEN_EVERY:
            return
        backward = step.passes[-1].backward
        part = LossPart(backward.edges)
        if LOSS_FORM not in self._described:
            head = head_of(part)
            self._describe(
                LOSS_FORM,
                classes=head and head.classes,
                is_plain_mean=bool(head and head.is_plain_mean),
                is_opaque=part.is_opaque,
                picks_outputs=part.picks_outputs,
                is_weighted=part.is_weighted,
                unreached=self._unreached_layers(),
                has_constant_term=any(map(_adds_constant, part.nodes)),
                flat=sorted({operation_of(node) for node in backward.graph.nodes if kind_of(node) in _FLAT}),
                fragile=_fragile_operations(backward.graph.nodes),
            )
        if squashed := squashed_logits(part):
            activation, taker = map(operation_of, squashed)
            self._describe(SQUASHED, activation=activation, taker=taker, **self._output(squashed[0]))
        if found := unnormalised_likelihood(part):
            output = self._output(found.source)
            if found.loss or output["layer"]:  # a critic's scores are no likelihood to the network that it judges
                loss, given = found.loss and operation_of(found.loss), operation_of(found.source)
                self._describe(UNNORMALISED, loss=loss, given=given, is_known=found.is_known, **output)
        if broadcast := broadcast_in(part):
            node, before, after = broadcast
            self._describe(BROADCAST, operation=operation_of(node), before=before, after=after)

    def _describe(self, tag: str, **facts: Any) -> None:
        if tag not in self._described:
            self._described.add(tag)
            self.context.describe(tag, {"step": self.context.step_number(), "source": user_line(), **facts})

    def _unreached_layers(self) -> list[str]:
        """Those that should have a gradient and have none, not even one of zeros."""
        has_gradient: dict[str, bool] = {}
        for named in self.named().values():
            if (value := named.slot()) is not None and value.requires_grad and value.is_leaf:
                layer = layer_of(named.name)
                has_gradient[layer] = has_gradient.get(layer, False) or value.grad is not None
        return [layer for layer, has in has_gradient.items() if not has]

    def _output(self, node: Node) -> dict[str, Any]:
        """The node's shape, and the trained layer that comes last before it."""
        products = producers((node, 0), lambda each: kind_of(each) not in PRODUCTS)
        layer = affine_of(products[0]) if len(products) == 1 else None
        named = layer and self.named().get(id(layer.weight))
        return {"shape": shape_of(node), "layer": named and layer_of(named.name)}


def _adds_constant(node: Node) -> bool:
    return kind_of(node) in ADDING and size_of(node) == 1 and any(source is None for source, _ in node.next_functions)


def _fragile_operations(nodes: Sequence[Node]) -> list[str]:
    found = set()
    for node in nodes:
        kind = kind_of(node)
        exponent = saved_by(node, "exponent") if kind == "PowBackward0" else None
        if (
            kind in _FRAGILE
            or (kind in _DIV and len(node.next_functions) > 1 and node.next_functions[1][0] is not None)
            or (kind in _POW and exponent not in (1, 2, 3, 4))
            or is_foreign(node)
        ):
            found.add(operation_of(node))
        elif kind in PRODUCTS and dtype_of(node) == torch.float16:
            found.add("float16")
    return sorted(found)
