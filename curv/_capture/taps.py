"""Taps: identity nodes on the outputs of layers, which report each call's input and backprops in a backward pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from curv._capture.rules import Rule, as_term, position_axes, rule_for
from curv._errors import CurvError
from curv._graph.owners import Owners
from curv._rows import Term
from curv._rows.terms import POSITIONS
from curv._torch import own_parameters, uncopied
from curv._workload.parameters import describe
from curv._workload.workload import is_borrowed


@dataclass(eq=False)
class Call:
    """One run of a layer. It lives as long as the autograd graph of that run."""

    layer_name: str
    layer: nn.Module
    rule: Rule
    names: Mapping[str, str]  # for the chosen parameters: name in the layer -> name in the model
    output_shape: torch.Size
    output_dtype: torch.dtype
    note: Any = None  # what the taps' `observe` returned
    owners: Owners | None = None  # each position's example; None if the first axis is the batch
    broadcast: bool = False  # whether all examples share the output, as with a position embedding
    spread: list[Tensor] = field(default_factory=list)  # a broadcast call's backprops, before their sum

    @property
    def axes(self) -> int:
        """How many leading axes of the output the layer processes independently: 2 for (n, T, features)."""
        return position_axes(self.rule, self.layer, len(self.output_shape))

    def terms(self, inputs: Tensor | None, backprops: Tensor) -> dict[str, Term]:
        """Applies the layer's rule. Returns a term for each parameter that the rule can handle in this call."""
        axes = 1 if self.owners is None or self.broadcast else self.axes
        if inputs is None or inputs.layout != torch.strided or inputs.shape[:axes] != backprops.shape[:axes]:
            return {}
        if self.owners is None:
            return self._by_rule(inputs, backprops) if backprops.numel() else {}
        count = prod(backprops.shape[:axes])
        inputs, backprops = (self.owners.grouped(t.reshape(count, *t.shape[axes:])) for t in (inputs, backprops))
        if position_axes(self.rule, self.layer, backprops.ndim) > 1:
            return self._by_rule(inputs, backprops)
        # The rule takes one image of each example at a time.
        first, *rest = map(self._by_rule, inputs.unbind(1), backprops.unbind(1))
        return {name: term.joined([terms[name] for terms in rest], POSITIONS) for name, term in first.items()}  # type: ignore[misc]

    def _by_rule(self, inputs: Tensor, backprops: Tensor) -> dict[str, Term]:
        values, own = self.rule(self.layer, inputs, backprops), own_parameters(self.layer)
        try:
            return {
                name: as_term(values[local], len(backprops), own[local].numel())
                for local, name in self.names.items()
                if local in values
            }
        except CurvError as error:
            raise CurvError(f"In {describe(self.layer_name, self.layer)}, {error}.") from None


# The input is None if it was overwritten in place after the layer had read it.
Receiver = Callable[[Call, Tensor | None, Tensor], None]


class _Tap(torch.autograd.Function):
    """The identity, as an autograd node.

    Unlike a tensor hook, it survives in-place operations on a view. The input that it saves is recomputed under
    checkpointing, and freed with the graph.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, inputs: Tensor, token: Any, call: Call, taps: "Taps") -> Tensor:
        ctx.call, ctx.taps = call, taps
        ctx.save_for_backward(inputs)
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        call, receive = ctx.call, ctx.taps.receive
        spread, call.spread = call.spread, []
        if gradient is not None and receive is not None:
            try:
                inputs = ctx.saved_tensors[0].detach()
            except RuntimeError:
                inputs = None
            with torch.no_grad() if torch.is_grad_enabled() else nullcontext():
                backprops = sum(spread[1:], spread[0]) if spread else gradient
                if spread and inputs is not None:
                    inputs = inputs.expand(len(backprops), *inputs.shape)
                    if call.output_shape[:1] == (1,) == inputs.shape[1:2]:
                        inputs, backprops = inputs[:, 0], backprops[:, 0]
                receive(call, inputs, backprops)
        return gradient, None, None, None, None


def is_tap(node: Any) -> bool:
    return isinstance(getattr(node, "call", None), Call)


class Taps:
    """Puts a tap on every layer that has a rule and holds one of `parameters`, until `remove` is called.

    While `enabled`, forward passes with gradients are tapped, and `observe` is called on each output before an in-place
    operation can change it. Every backward pass through a tap calls `receive`, if that is set. Backpropagating to
    `token` runs all taps without computing any parameter's gradient. `passive` taps record the user's own passes and
    ignore curv's.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        token: Tensor | None = None,
        observe: Callable[[Tensor], Any] | None = None,
        passive: bool = False,
    ) -> None:
        self.model, self.token, self.enabled = model, token, passive
        self.receive: Receiver | None = None
        self.names = {id(parameter): name for name, parameter in parameters.items()}
        self.hooks = ExitStack()
        self._observe, self.passive = observe, passive
        for layer_name, layer in model.named_modules():
            own = own_parameters(layer).items()
            names = {local: self.names[id(value)] for local, value in own if id(value) in self.names}
            is_real = not any(value.is_complex() for _, value in own if value is not None)
            if names and is_real and (rule := rule_for(layer)):
                self._attach(layer, partial(self._tap, layer_name, rule, names))

    def _attach(self, layer: nn.Module, hook: Callable[..., Any], hooks: ExitStack | None = None) -> None:
        # Prepended, because a user's hook may change the output.
        handle = layer.register_forward_hook(hook, prepend=True, with_kwargs=True)
        (hooks or self.hooks).enter_context(uncopied(handle) if self.passive else handle)

    def remove(self) -> None:
        self.hooks.close()

    @property
    def listening(self) -> bool:
        return self.enabled and not (self.passive and is_borrowed(self.model))

    @contextmanager
    def active(self, receive: Receiver | None = None) -> Iterator[None]:
        """Enables the taps and sets `receive`. Backward passes need it too, since they rerun checkpointed blocks."""
        before = self.enabled, self.receive
        self.enabled, self.receive = True, receive
        try:
            yield
        finally:
            self.enabled, self.receive = before

    def _tap(
        self, name: str, rule: Rule, names: dict[str, str], layer: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> Tensor | None:
        if not (self.listening and torch.is_grad_enabled() and isinstance(output, Tensor) and output.requires_grad):
            return None
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if len(tensors) != 1:
            return None
        call = Call(name, layer, rule, names, output.shape, output.dtype)
        if self._observe:
            call.note = self._observe(output)
        return _Tap.apply(output, tensors[0], self.token, call, self)
