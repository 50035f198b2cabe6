"""Taps on the layers that have a rule, which hand over each call's input and backprops."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from curv._capture.rules import Rule, as_term, rule_for
from curv._errors import CurvError
from curv._rows import Term
from curv._torch import own_parameters, saved_by, shape_of, uncopied
from curv._workload import graph
from curv._workload.parameters import describe

_INDEXING = ("Index", "Gather", "Scatter", "Take", "Put", "Sort", "Topk")


@dataclass(eq=False)
class Call:
    """One run of a layer. It lives as long as the autograd graph of that run."""

    layer_name: str
    layer: nn.Module
    rule: Rule
    names: Mapping[str, str]  # the chosen parameters, from their name in the layer to that in the model
    output_shape: torch.Size
    output_dtype: torch.dtype
    note: Any = None  # what the recorder's `observe` returned
    broadcast: bool = False
    spread: list[Tensor] = field(default_factory=list)  # a broadcast call's backprops, before their sum

    def terms(self, inputs: Tensor | None, backprops: Tensor) -> dict[str, Term]:
        """The terms, by parameter name. Those that the rule cannot give for this call are missing."""
        if inputs is None or inputs.layout != torch.strided:
            return {}
        if inputs.shape[:1] != backprops.shape[:1] or not backprops.numel():
            return {}
        values = self.rule(self.layer, inputs, backprops)
        try:
            return {
                name: as_term(values[local], len(backprops), self.layer.get_parameter(local).numel())
                for local, name in self.names.items()
                if local in values
            }
        except CurvError as error:
            raise CurvError(f"In {describe(self.layer_name, self.layer)}, {error}.") from None


# The input is None if it was overwritten in place after the layer had read it.
Receiver = Callable[[Call, Tensor | None, Tensor], None]


class _Tap(torch.autograd.Function):
    """The identity, as a node of its own. Unlike a tensor hook it survives in-place operations on a
    view, and the input that it saves is recomputed under checkpointing and freed with the graph."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, inputs: Tensor, token: Any, call: Call, receive: Receiver) -> Tensor:
        ctx.call, ctx.receive = call, receive
        ctx.save_for_backward(inputs)
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        call = ctx.call
        spread, call.spread = call.spread, []
        if gradient is not None:
            try:
                inputs = ctx.saved_tensors[0].detach()
            except RuntimeError:
                inputs = None
            with torch.no_grad():
                backprops = sum(spread[1:], spread[0]) if spread else gradient
                if spread and inputs is not None:
                    inputs = inputs.expand(len(backprops), *inputs.shape)
                    if call.output_shape[:1] == (1,) == inputs.shape[1:2]:
                        inputs, backprops = inputs[:, 0], backprops[:, 0]
                ctx.receive(call, inputs, backprops)
        return gradient, None, None, None, None


@dataclass
class Survey:
    """What a forward pass did with the chosen parameters."""

    calls: list[Call]  # those whose first axis can be the batch, or that are broadcast over it
    strays: set[str]  # parameters that are also used where no such call sees it
    reorders: bool  # whether it indexes by a tensor, and so may shuffle the examples of one batch and not another


class Taps:
    """Taps every layer that has a rule and holds one of `parameters`, until `remove`.

    `receive` is called during any backward pass through a tap. A backward pass to `token` runs all
    taps and computes no parameter's gradient. `observe` sees a layer's output before anything
    overwrites it. Forwards under `no_grad`, or while `enabled` is false, are left alone.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        receive: Receiver,
        token: Tensor | None = None,
        observe: Callable[[Tensor], Any] | None = None,
    ) -> None:
        self.enabled = True
        self._receive, self._token, self._observe = receive, token, observe
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self.hooks = ExitStack()
        for layer_name, layer in model.named_modules():
            own = own_parameters(layer).items()
            names = {local: self._names[id(value)] for local, value in own if id(value) in self._names}
            if names and (rule := rule_for(layer)):
                hook = partial(self._tap, layer_name, rule, names)
                # First in line, because a user's hook may change the output.
                self.hooks.enter_context(uncopied(layer.register_forward_hook(hook, prepend=True, with_kwargs=True)))

    def remove(self) -> None:
        self.hooks.close()

    def _tap(
        self,
        name: str,
        rule: Rule,
        names: dict[str, str],
        layer: nn.Module,
        args: Any,
        kwargs: Any,
        output: Any,
    ) -> Tensor | None:
        if not (self.enabled and torch.is_grad_enabled() and isinstance(output, Tensor) and output.requires_grad):
            return None
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if len(tensors) != 1:
            return None
        call = Call(name, layer, rule, names, output.shape, output.dtype)
        if self._observe:
            call.note = self._observe(output.detach())
        return _Tap.apply(output, tensors[0], self._token, call, self._receive)

    def _is_tap(self, node: graph.Node) -> bool:
        return getattr(node, "receive", None) is self._receive

    def _names_in(self, nodes: Iterable[graph.Node]) -> set[str]:
        return {self._names[id(leaf)] for leaf in graph.leaves(nodes) if id(leaf) in self._names}

    def survey(self, outputs: Iterable[Tensor], examples: int) -> Survey:
        """Walk the graph of one forward pass. From then on, its calls that are broadcast over the batch
        (position embeddings) get backprops for each example too."""
        users: dict[graph.Node, list[graph.Node]] = defaultdict(list)

        def around_layers(node: graph.Node) -> Iterable[graph.Edge]:
            edges = node.next_functions[1:2] if self._is_tap(node) else node.next_functions
            for source, _ in edges:
                users[source].append(node)
            return edges

        starts = [graph.edge_of(output) for output in outputs]
        for node, _ in starts:
            users[node].append(None)
        nodes = list(graph.walk(starts, follow=around_layers))
        reorders = any(kind.startswith(_INDEXING) for kind in set(map(graph.kind_of, nodes)))
        survey = Survey([], self._names_in(nodes), reorders)
        for tap in filter(self._is_tap, nodes):
            call, (inside, entrance) = tap.call, (tap.next_functions[:1], tap.next_functions[1:2])
            used = self._names_in(graph.walk(inside, stop=entrance))
            if _follow_broadcasts(tap, users, examples) or call.output_shape[:1] == (examples,):
                survey.calls.append(call)
                survey.strays |= used.symmetric_difference(call.names.values())
            else:
                survey.strays |= used
        return survey


def _follow_broadcasts(tap: graph.Node, users: Mapping[graph.Node, list[graph.Node]], examples: int) -> bool:
    """If the tap's output is only ever spread over the batch, catch its backprops before they are summed."""
    call, found, pending = tap.call, [], [tap]
    while pending and not call.broadcast:
        source = pending.pop()
        for user in users[source]:
            kind = graph.kind_of(user)
            if kind in graph.ORDER_PRESERVING:
                pending.append(user)
                continue
            if kind not in ("AddBackward0", "ExpandBackward0", "RepeatBackward0"):
                return False
            before, after = shape_of(source), shape_of(user)
            first, *rest = (1,) * (len(after) - len(before)) + before or (0,)
            tiled = kind == "RepeatBackward0" and tuple(rest) != after[1:]
            if first != 1 or after[0] != examples or tiled or saved_by(user, "alpha", 1) != 1:
                return False
            found.append((user, rest))
    for user, rest in found:
        user.register_prehook(partial(_catch, call, rest))
    call.broadcast = True
    return True


def _catch(call: Call, shape: list[int], gradients: tuple[Tensor | None, ...]) -> None:
    if (gradient := gradients[0]) is not None:
        examples = len(gradient)
        call.spread.append(gradient.detach().sum_to_size(examples, *shape).reshape(examples, *call.output_shape))
