"""Hooks that follow the user's own forward and backward passes, and change no gradient."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from curv import _torch
from curv._capture.rules import may_mix_examples, mixes_examples
from curv._capture.survey import Survey
from curv._capture.taps import Taps
from curv._monitor.backward_pass import BackwardPass
from curv._monitor.gradient_norms import gradient_norms
from curv._monitor.live_check import LiveGraph
from curv._monitor.micro_batch import MicroBatch, outputs_among
from curv._monitor.tally import Reading, Tally
from curv._monitor.trust import Plan, Trust
from curv._monitor.wrappers import is_fsdp, local_sq_norm
from curv._optimizers import Divisor
from curv._workload.graph import edge_of
from curv._workload.lineage import Lineage
from curv._workload.parameters import describe
from curv._workload.tree import tensors_in
from curv._workload.workload import is_borrowed

_NO_CALL = "no backward pass may go around the model. Call it as model(x), not its `forward` or its parts"
_NO_BATCH_AXIS = "the model's inputs hold no tensor with a batch axis"
_HIDDEN = "a custom Function hides its use from the graph"


class Watch:
    """Tallies one optimizer step after another, from `start_step` to `end_step`. Its hooks stay until `close`.

    A forward pass is a call of the model or, with `by_hand`, whatever runs between `begin` and `end`.
    `conditions` gives a step's loss scale and each parameter's divisor, before its first backward pass.
    `compiled` says whether the model is compiled; None has it found out.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        trust: Trust,
        conditions: Callable[[], tuple[float, Mapping[str, Divisor]]],
        *,
        by_hand: bool,
        compiled: bool | None,
    ) -> None:
        self.parameters, self.compiled = parameters, compiled
        self._model, self._trust, self._conditions = model, trust, conditions
        self.sharded = {name: _torch.is_sharded(value) for name, value in parameters.items()}
        self._is_sharded = any(self.sharded.values())
        self._running: list[MicroBatch] = []
        self._lineages: list[Lineage] = []
        self._following = ExitStack()
        self._divisors: Mapping[str, Divisor] = {}
        self._finding_out = False
        self.failure = ""
        self._start_tally()
        self._taps = Taps(model, parameters, observe=self._observe, passive=True)
        self._taps.enabled = False
        layers = dict(model.named_modules())
        self._mixers = {name: layer for name, layer in layers.items() if may_mix_examples(layer)}
        self._swapped = [
            (name, layer, local)
            for layer in layers.values()
            for local, value in _torch.own_parameters(layer).items()
            if (name := self._taps.names.get(id(value))) and _torch.is_sharded(value)
        ]
        if not by_hand:
            self._keep(model.register_forward_pre_hook(self._enter, with_kwargs=True))
            self._keep(model.register_forward_hook(self._leave, always_call=True))
        for name, layer in layers.items():
            if vars(layer).get("batch_first") is False:
                self._keep(layer.register_forward_pre_hook(partial(self._check_axes, name), with_kwargs=True))
            if is_fsdp(layer):
                self._keep(layer.register_forward_pre_hook(self._name_whole_parameters))

    def listen(self, roots: tuple[Any, ...], gradients: tuple[Any, ...]) -> AbstractContextManager[None] | None:
        """For `before_backward`."""
        return self._guarded(self._before_backward, roots, gradients) if self._taps.enabled else None

    def start_step(self) -> None:
        self._start_tally()
        self.failure = ""
        self._finding_out = self.compiled is None
        self._taps.enabled = True

    def end_step(self) -> None:
        self._taps.enabled = False
        self._running.clear()
        self._stop_following()
        self._divisors = {}  # as large as the model

    def close(self) -> None:
        self._taps.remove()

    def begin(self, *inputs: Any) -> None:
        mixing = next((describe(name, layer) for name, layer in self._mixers.items() if mixes_examples(layer)), "")
        ddp = _torch.running_ddp()
        if ddp is not None and ddp.process_group.size() != self._trust.ranks:
            self._tally.flaw = "DDP averages over other ranks than the monitor combines"
        may_rerun = not (self._is_sharded or (ddp is not None and _torch.awaits_static_graph(ddp)))
        self._look_for_compiler()
        follows = self._trust.wants_lineage and may_rerun and not self._running and not _torch.in_backward()
        self._running.append(MicroBatch(inputs, mixing, follows, may_rerun))
        if follows:
            if _torch.compiler_is_loaded():  # it would trace the lineage's mode into any compiled part
                self._following.enter_context(_torch.eager)
            self._lineages.append(Lineage(self._model, inputs).__enter__())

    def end(self, outputs: Any) -> None:
        if self._running:
            batch = self._running.pop()
            if batch.has_lineage:
                self._stop_following()
            batch.end(tensors_in(outputs))

    def reading(self) -> Reading:
        self._tally.flaw = f"measuring it failed with {self.failure}" if self.failure else self._tally.flaw
        reading = self._tally.read(list(self.parameters), self._scale, self._trust.suspects)
        self._trust.end_step(len(reading.sizes), reading.is_finite)
        if self._trust.interaction and not reading.interaction:  # a probe has found it since the step began
            return reading._replace(interaction=self._trust.interaction, by_signs=False)
        return reading

    def _guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        """What fails in a backward pass, for want of memory too, costs the measurement and not the training."""
        try:
            return None if self.failure else work(*args)
        except Exception as error:  # only its text is kept: its traceback would hold the graph
            self.failure = f"{type(error).__name__}: {error}".splitlines()[0]
            return None

    def _keep(self, handle: RemovableHandle) -> None:
        self._taps.hooks.enter_context(_torch.uncopied(handle))

    def _stop_following(self) -> None:
        for lineage in self._lineages:
            lineage.following = False
            self._trust.may_rerun &= not lineage.met_single_use_checkpoint
        self._lineages = [lineage for lineage in self._lineages if not _torch.remove_mode(lineage)]
        self._following.close()

    def _enter(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_watching():
            self.begin(*args, kwargs)

    def _leave(self, model: nn.Module, args: Any, outputs: Any) -> None:
        if self._is_watching():
            self.end(outputs)

    def _check_axes(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_watching() and self._running:
            batch = self._running[0]
            if any(map(batch.runs_along_first_axis, tensors_in((args, kwargs))[:1])):
                batch.flaw = (
                    f"{describe(name, layer)} takes the first axis of the model's input for time. "
                    "Put the batch first, and set batch_first=True"
                )

    def _is_watching(self) -> bool:
        return self._taps.enabled and torch.is_grad_enabled() and not is_borrowed(self._model)

    def _observe(self, output: Tensor) -> MicroBatch | None:
        self._look_for_compiler()
        self._trust.may_rerun &= not _torch.in_single_use_checkpoint()
        return self._running[0] if self._running else None

    def _look_for_compiler(self) -> None:
        if self._finding_out:
            self.compiled = self.compiled or _torch.in_compiled_call()

    def _name_whole_parameters(self, *_: Any) -> None:
        """FSDP2 swaps them in just before this hook, and it is they that the graph holds."""
        self._taps.names |= {id(getattr(layer, local)): name for name, layer, local in self._swapped}

    def _start_tally(self) -> None:
        self._divisors = {}
        self._tally, self._scale = Tally(), 1.0
        self._foreign_gradient = self._uncounted = False

    def _before_backward(
        self, roots: tuple[Any, ...], gradients: tuple[Any, ...]
    ) -> AbstractContextManager[None] | None:
        edges = [edge_of(root) if isinstance(root, Tensor) else root[:2] for root in roots]
        survey = Survey(self._taps, edges)
        if not survey.leaves or is_borrowed(self._model):
            return None
        self._compare_with_earlier_passes(next(iter(survey.leaves)))
        batches = list(dict.fromkeys(call.note for call in survey.taps if call.note))
        batches = batches or list(dict.fromkeys(outputs_among(survey.nodes).values()))
        if not (batches and all(batch.examples for batch in batches)):
            self._tally.flaw, self._uncounted = _NO_BATCH_AXIS if batches else _NO_CALL, True
            return None
        if not self._tally.sizes:
            self._scale, self._divisors = self._conditions()
        live = LiveGraph(survey, list(zip(edges, gradients, strict=True)), batches)
        return self._measuring(survey, self._trust.plan(live, self._model, self.parameters), batches)

    @property
    def _is_alone(self) -> bool:
        """Whether the coming pass is the step's first, on the only rank."""
        return not self._tally.sizes and self._trust.ranks == 1

    def _compare_with_earlier_passes(self, name: str) -> None:
        """See, on this one parameter, whether `.grad` is still what the step's earlier passes left."""
        if self._is_sharded:
            return
        gradient = self._held(name)
        if not (self._tally.sizes or self._uncounted):
            self._foreign_gradient = gradient is not None and bool(local_sq_norm(gradient))
            return
        held, left = 0 if gradient is None else float(local_sq_norm(gradient)), float(self._tally.of_gradient.of(name))
        if not held and (left or self._uncounted):  # the user has thrown those passes away
            self._start_tally()
        elif abs(held - left) > 1e-3 * left:
            self._foreign_gradient = True

    def _held(self, name: str) -> Tensor | None:
        """`.grad`, in the optimizer's coordinates."""
        gradient, divisor = self.parameters[name].grad, self._divisors.get(name)
        if gradient is None or not divisor:
            return gradient
        return _torch.as_real(gradient) * divisor.on(gradient / self._scale).rsqrt_()

    @contextmanager
    def _measuring(self, survey: Survey, plan: Plan, batches: list[MicroBatch]) -> Iterator[None]:
        """Around the user's backward pass, and so also around DDP's and FSDP's averaging of `.grad`."""
        tally, by_signs = self._tally, bool(plan.by_signs)
        absent = [name for name, value in self.parameters.items() if value.grad is None]
        # `.grad` tells a lone pass's gradient only if it starts from nothing.
        needs_gradients = (self._is_alone and len(absent) < len(self.parameters)) or bool(
            plan.left_out or tally.interaction
        )
        excess = self._scale * self._trust.ranks
        norms = BackwardPass(survey, plan, self._divisors, excess, needs_gradients, self._trust.suspects)
        try:
            with ExitStack() as hooks, self._taps.active(partial(self._guarded, norms.receive)):
                for node, hook in norms.prehooks():
                    hooks.enter_context(node.register_prehook(partial(self._guarded, hook)))
                yield
        except BaseException:
            tally.flaw, self._uncounted = "a backward pass failed half-way", True
            raise
        tally.by_signs &= by_signs or not plan.interaction
        self._guarded(self._count, norms, plan, batches, set(survey.leaves), absent)

    @torch.no_grad()
    def _count(
        self, norms: BackwardPass, plan: Plan, batches: list[MicroBatch], used: set[str], absent: list[str]
    ) -> None:
        """`absent` had no `.grad` before the pass."""
        tally, is_alone = self._tally, self._is_alone
        norms.finish()
        tally.add_pass(batches, plan.examples, used)
        tally.of_examples.extend(norms.of_examples)
        tally.of_passes.extend(norms.of_pass)
        tally.by_rules |= norms.by_rules
        tally.left_out |= plan.left_out
        tally.interaction = tally.interaction or plan.interaction
        tally.has_passes &= norms.takes_gradients
        if is_alone and norms.needs_gradients:
            tally.of_gradient = norms.of_pass
        else:
            held = [(name, gradient) for name in self.parameters if (gradient := self._held(name)) is not None]
            tally.of_gradient = gradient_norms(held)
        if self._trust.ranks == 1:  # else another rank may have used them
            hidden = [name for name in absent if name not in used and self.parameters[name].grad is not None]
            tally.left_out |= dict.fromkeys(hidden, _HIDDEN)
        if self._foreign_gradient and not is_alone:
            tally.flaw = "`.grad` held other gradients than this step's. Call step() once for each zero_grad()"
