"""Hooks that follow the user's own forward and backward passes, and change no gradient."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from curv import _torch
from curv._capture.rules import mixes_examples
from curv._capture.survey import Survey
from curv._capture.taps import Call, Taps
from curv._monitor.tally import MicroBatch, Reading, Tally, Trust, Use
from curv._monitor.wrappers import is_fsdp, local_sq_norm
from curv._optimizers import Divisor
from curv._torch import in_compiled_call, is_sharded
from curv._workload.graph import edge_of
from curv._workload.parameters import describe
from curv._workload.tree import tensors_in
from curv._workload.workload import is_borrowed


class Watch:
    """Tallies one optimizer step.

    A forward pass is a call of the model or, with `by_hand`, whatever runs between `begin` and `end`.
    `conditions` gives a step's loss scale and each parameter's divisor, when its first gradient arrives.
    `compiled` says whether the model is compiled; None has it found out.
    """

    _open = False

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        trust: Trust,
        conditions: Callable[[], tuple[float, Mapping[str, Divisor]]],
        *,
        ranks: int,
        by_hand: bool,
        compiled: bool | None,
    ) -> None:
        self._parameters, self._trust, self._conditions, self._ranks = parameters, trust, conditions, ranks
        self.compiled, self._finding_out = compiled, compiled is None
        self._layers = dict(model.named_modules())
        self._running: list[MicroBatch] = []
        self._latest: MicroBatch | None = None
        self._nodes: dict[str, Any] = {}  # a node that nothing holds is dropped with its hooks
        self._forget_backward()
        self._start_tally()

        names = {id(value): name for name, value in parameters.items() if is_sharded(value)}
        self._sharded = {
            names[id(value)]: (layer, local)
            for layer in self._layers.values()
            for local, value in _torch.own_parameters(layer).items()
            if id(value) in names
        }
        self._hooks = hooks = ExitStack()
        self._taps = Taps(model, parameters, observe=self._observe, passive=True)
        self._taps.receive = self._receive
        hooks.callback(self._taps.remove)
        if not by_hand:
            hooks.enter_context(_torch.uncopied(model.register_forward_pre_hook(self._enter, with_kwargs=True)))
            hooks.enter_context(_torch.uncopied(model.register_forward_hook(self._leave, always_call=True)))
        for name, layer in self._layers.items():
            if vars(layer).get("batch_first") is False:
                hooks.enter_context(
                    _torch.uncopied(layer.register_forward_pre_hook(partial(self._check_axes, name), with_kwargs=True))
                )
            if is_fsdp(layer):  # FSDP2 swaps whole parameters in just before this hook
                hooks.enter_context(_torch.uncopied(layer.register_forward_pre_hook(self._hook_gradients)))
        self._open = True

    def begin(self, *inputs: Any) -> None:
        if self._in_backward and not _torch.in_backward():
            self._interrupted()
        reasons = ((name, layer, mixes_examples(layer)) for name, layer in self._layers.items())
        mixing = next((describe(name, layer) for name, layer, reason in reasons if reason), "")
        interaction = f"{mixing} mixes the examples of a batch" if mixing else self._trust.interaction
        self._running.append(MicroBatch(inputs, interaction))
        ddp = _torch.running_ddp()
        if ddp is not None and ddp.process_group.size() != self._ranks:
            self._tally.flaw = "DDP averages over other ranks than the monitor combines"
        self._look_for_compiler()
        self._hook_gradients()

    def end(self, outputs: Any) -> None:
        if not self._running:
            return
        forward, tensors = self._running.pop(), tensors_in(outputs)
        forward.count(tensors)
        self._latest = forward
        if tensors := [tensor for tensor in tensors if tensor.grad_fn]:
            for node in {tensor.grad_fn for tensor in tensors}:
                node.register_prehook(partial(self._reach, forward))  # type: ignore[union-attr]
            if forward.examples and not forward.interaction:
                Survey(
                    self._taps, map(edge_of, tensors), forward.examples
                )  # gives position embeddings their batch axis

    def close(self) -> None:
        self._open = False
        self._hooks.close()
        if self._in_backward:
            self._interrupted()
        self._nodes.clear()
        self._divisors.clear()  # as large as the model: they must not wait for the cycle collector

    def reading(self) -> Reading:
        return self._tally.read(list(self._parameters), self._scale)

    def _enter(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_watching():
            self.begin(*args, kwargs)

    def _leave(self, model: nn.Module, args: Any, outputs: Any) -> None:
        if self._is_watching():
            self.end(outputs)

    def _check_axes(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_watching() and self._running:
            forward = self._running[0]
            if any(map(forward.runs_along_first_axis, tensors_in((args, kwargs))[:1])):
                forward.flaw = (
                    f"{describe(name, layer)} takes the first axis of the model's input for time. "
                    "Put the batch first, and set batch_first=True"
                )

    def _is_watching(self) -> bool:
        return self._open and torch.is_grad_enabled() and not is_borrowed(self._layers[""])

    def _observe(self, output: Tensor) -> MicroBatch | None:
        self._look_for_compiler()
        return self._running[0] if self._running else None

    def _look_for_compiler(self) -> None:
        if self._finding_out:
            self.compiled = self.compiled or in_compiled_call()

    def _hook_gradients(self, *_: Any) -> None:
        """Hook the nodes that write `.grad`, which `autograd.grad` does not run."""
        if not self._is_watching():
            return
        for name, parameter in self._parameters.items():
            if name in self._sharded:
                parameter = getattr(*self._sharded[name])
            if name not in self._nodes and parameter.requires_grad and not is_sharded(parameter):
                node = self._nodes[name] = torch.autograd.graph.get_gradient_edge(parameter).node
                self._hooks.enter_context(node.register_prehook(partial(self._accumulate, name)))

    def _start_tally(self) -> None:
        self._divisors: dict[str, Divisor] = {}
        self._tally, self._scale = Tally(self._trust), 1.0
        self._foreign_gradient = False

    def _forget_backward(self) -> None:
        self._in_backward = False
        self._reached: dict[MicroBatch, None] = {}
        self._uses: dict[str, list[Use]] = defaultdict(list)
        self._norms: dict[str, Tensor] = {}

    def _interrupted(self) -> None:
        if self._norms:
            self._tally.flaw = "a backward pass failed half-way"
        self._forget_backward()

    def _reach(self, forward: MicroBatch | None, *_: Any) -> None:
        if forward:
            self._reached[forward] = None
        if self._open and not self._in_backward:
            self._in_backward = True
            _torch.after_backward(self._finish_backward)

    def _receive(self, call: Call, inputs: Tensor | None, backprops: Tensor) -> None:
        self._reach(call.note)
        forward = call.note or self._latest
        wanted = forward and not forward.interaction
        if self._open and wanted and not _torch.is_vmapped(backprops):
            terms = call.terms(inputs, backprops)
            for name in call.names.values():
                self._uses[name].append(Use(call, len(backprops), terms.get(name)))

    @torch.no_grad()
    def _accumulate(self, name: str, gradients: tuple[Tensor | None, ...]) -> None:
        self._reach(None if self._reached else self._latest)
        uses = self._uses.pop(name, [])
        if (gradient := gradients[0]) is None:
            return
        device = gradient.device.type
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
            if not self._norms:
                self._first_gradient(name)
            weights = None
            if divisor := self._divisors.get(name):  # ranks average, so the optimizer gets this share of the gradient
                weights = divisor.gathered().on(gradient / (self._scale * self._ranks)).rsqrt_()
            self._norms[name] = self._tally.add(name, gradient, weights, uses, list(self._reached))

    def _first_gradient(self, name: str) -> None:
        """See, on this one parameter, whether `.grad` is still what the step's earlier passes left."""
        if name not in self._sharded:
            held, left = float(self._held(name)), float(self._tally.of_gradient.get(name, 0))
            if left and not held:  # the user has thrown those passes away
                self._start_tally()
            elif abs(held - left) > 1e-3 * left:
                self._foreign_gradient = True
        if not self._tally.passes:
            self._scale, divisors = self._conditions()
            self._divisors.update(divisors)

    def _held(self, name: str) -> Any:
        """This rank's share of the squared norm of `.grad`."""
        if (gradient := self._parameters[name].grad) is None:
            return 0
        if divisor := self._divisors.get(name):
            gradient = gradient * divisor.on(gradient / self._scale).rsqrt_()
        return local_sq_norm(gradient)

    @torch.no_grad()
    def _finish_backward(self) -> None:
        tally, norms, reached = self._tally, self._norms, frozenset(self._reached)
        self._forget_backward()
        if not norms:
            return
        alone = not tally.passes and self._ranks == 1
        tally.passes.add(reached)
        held = norms if alone else {name: self._held(name) for name in self._parameters}
        tally.of_gradient = {name: value for name, value in held.items() if isinstance(value, Tensor)}
        if self._foreign_gradient and not alone:
            tally.flaw = "`.grad` held other gradients than this step's. Call step() once for each zero_grad()"
