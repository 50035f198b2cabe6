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
from curv._capture.survey import GraphSurvey
from curv._errors import from_signal_handler
from curv._graph.graph import edge_of, leaves
from curv._monitor.averaging import sampled
from curv._monitor.gradient_norms import gradient_norms
from curv._monitor.live_check import LiveGraph
from curv._monitor.live_hooks import LiveLineage, LiveTaps
from curv._monitor.micro_batch import MicroBatch, outputs_among
from curv._monitor.pass_norms import PassNorms
from curv._monitor.planner import PassPlan, Planner
from curv._monitor.reruns import COMPILED, is_compiled_graph
from curv._monitor.step_estimate import HIDDEN
from curv._monitor.step_norms import RankNorms, StepNorms
from curv._monitor.wrappers import is_fsdp, local_sq_norm
from curv._optimizers import Divisor
from curv._tree import tensors_in
from curv._workload.parameters import describe
from curv._workload.workload import is_borrowed

_NO_CALL = (
    "a backward pass did not go through a call of the model. Call it as model(x), not its `forward` or its parts, "
    "and outside of torch.func, forward mode and compiled functions"
)
_NO_BATCH_AXIS = "the model's inputs hold no tensor with a batch axis"
_NO_COMPILED_CALL = (
    "it cannot see the calls of a model inside compiled code. Give the Monitor what torch.compile returns for the "
    "model, or eager=True"
)
_SHARDED = "the parameters are sharded"
_NOT_ASKED_FOR = "it is not among the `inputs` of backward()"


def is_training(module: nn.Module) -> bool:
    """Whether a call of the module is the user's own, builds a graph, and is no checkpoint's recomputation."""
    return torch.is_grad_enabled() and not _torch.in_backward() and not is_borrowed(module)


class NoiseTracker:
    """Sums each optimizer step's squared norms, from `start_step` to `end_step`. Its hooks stay until `close`.

    A forward pass is a call of the model or, with `manual_calls`, whatever runs between `begin` and `end`.
    `conditions` gives a step's loss scale and each parameter's divisor, before its first backward pass.
    `eager` says that nothing runs compiled in these steps.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        planner: Planner,
        conditions: Callable[[], tuple[float, Mapping[str, Divisor]]],
        *,
        manual_calls: bool,
        eager: bool,
    ) -> None:
        compiled = None if eager else _torch.outermost_compiled(model)
        self._model = model = _torch.unwrap(model)
        self.parameters, self._planner, self._conditions = parameters, planner, conditions
        self.sharded = {name: _torch.is_sharded(value) for name, value in parameters.items()}
        self._is_sharded = any(self.sharded.values())
        self._sampled = sampled(parameters) if self._is_sharded or planner.ranks > 1 else []
        self._running: list[MicroBatch] = []
        self._lineages: list[LiveLineage] = []
        self._during_call = ExitStack()
        self._divisors: Mapping[str, Divisor] = {}
        self.failure = ""
        self._reset_totals()
        layers = dict(model.named_modules())
        has_compiled = compiled is not None or (not eager and any(map(_torch.is_compiled, layers.values())))
        self._obstacle = _SHARDED if self._is_sharded else COMPILED if has_compiled else ""
        self._taps = LiveTaps(model, parameters, self._observe, self._guarded, tapping=not self._obstacle)
        self._whole = dict(parameters)  # as the graph holds them
        self._attention = [layer for layer in layers.values() if isinstance(layer, nn.MultiheadAttention)]
        self._mixers = {name: layer for name, layer in layers.items() if may_mix_examples(layer)}
        self._swapped = [
            (name, layer, local)
            for layer in layers.values()
            for local, value in _torch.own_parameters(layer).items()
            if (name := self._taps.names.get(id(value))) and _torch.is_sharded(value)
        ]
        if not manual_calls:
            enter, leave = self.entry_hook(self._enter), self.exit_hook(self._leave)
            self._taps.hooks.enter_context(_torch.around_calls(model if compiled is None else compiled, enter, leave))
        for name, layer in layers.items():
            if vars(layer).get("batch_first") is False:
                check = self.exit_hook(partial(self._check_axes, name))
                self._keep(layer.register_forward_pre_hook(check, with_kwargs=True))
            if is_fsdp(layer):
                self._keep(layer.register_forward_pre_hook(self.exit_hook(self._name_whole_parameters)))

    def entry_hook(self, work: Callable[..., None]) -> Callable[..., None]:
        """Wraps `work` as a hook that never raises and is not compiled.

        The first argument of `work` is why extra backward passes are unsafe for this call, or an empty string.
        """
        return _torch.untraced(partial(self._guarded, work, ""), partial(self._guarded, work, COMPILED))

    def exit_hook(self, work: Callable[..., None]) -> Callable[..., None]:
        """Like `entry_hook`, but `work` gets only the hook's own arguments."""
        return _torch.untraced(guarded := partial(self._guarded, work), guarded)

    def listen(self, backward: _torch.BackwardCall) -> AbstractContextManager[None] | None:
        """The `before_backward` listener. Returns a context to run the user's backward pass in, or None."""
        return self._guarded(self._before_backward, backward) if self._taps.enabled else None

    def start_step(self) -> None:
        self._reset_totals()
        self.failure = ""
        self._taps.enabled = True

    def end_step(self) -> None:
        self._taps.enabled = False
        self._running.clear()
        self._stop_following()
        self._divisors = {}  # as large as the model

    def close(self) -> None:
        self._taps.remove()

    def begin(self, *inputs: Any, obstacle: str = "") -> None:
        if self._running:  # a model that calls itself
            self._running.append(self._running[0])
            return
        mixing = next((describe(name, layer) for name, layer in self._mixers.items() if mixes_examples(layer)), "")
        ddp = _torch.running_ddp()
        if ddp is not None and ddp.process_group.size() != self._planner.ranks:
            self._totals.skip_reason = "DDP averages over other ranks than the monitor combines"
        obstacle = self._obstacle or obstacle
        follows = self._planner.wants_lineage and not obstacle and self._allows_function_mode()
        self._running.append(MicroBatch(inputs, mixing, follows, obstacle))
        self._taps.attach_for_call(self._during_call)
        if follows:
            self._lineages.append(LiveLineage(self._model, inputs, self._guarded).__enter__())

    def end(self, outputs: Any) -> None:
        if self._running:
            batch = self._running.pop()
            if not self._running:
                self._stop_following()
                batch.end(tensors_in(outputs))

    def reading(self) -> RankNorms:
        self._totals.skip_reason = (
            f"measuring it failed with {self.failure}" if self.failure else self._totals.skip_reason
        )
        reading = self._totals.read(list(self.parameters), self._scale, self._planner.failed_rules)
        self._planner.end_step(len(reading.sizes), reading.is_finite)
        if self._planner.interaction and not reading.interaction:  # a probe has found it since the step began
            return reading._replace(interaction=self._planner.interaction, by_signs=False)
        return reading

    def _guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        """Call `work`. An error in it, such as out of memory, ends this step's measurement and not the training."""
        try:
            return None if self.failure else work(*args)
        except Exception as error:  # only its text is kept: its traceback would hold the graph
            if from_signal_handler(error):
                raise
            self.failure = f"{type(error).__name__}: {error}".splitlines()[0]
            return None

    def _allows_function_mode(self) -> bool:
        """A function mode turns off fused attention in evaluation, and makes compiled functions compile again."""
        return all(layer.training for layer in self._attention) and _torch.may_recompile()

    def _keep(self, handle: RemovableHandle) -> None:
        self._taps.hooks.enter_context(_torch.uncopied(handle))

    def _stop_following(self) -> None:
        for lineage in self._lineages:
            lineage.following = False
        self._lineages = [lineage for lineage in self._lineages if not _torch.remove_mode(lineage)]
        self._during_call.close()

    def _enter(self, obstacle: str, model: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_tracking():
            self.begin(*args, kwargs, obstacle=obstacle)

    def _leave(self, model: nn.Module, args: Any, outputs: Any) -> None:
        if self._is_tracking():
            self.end(outputs)

    def _check_axes(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_tracking() and self._running:
            batch = self._running[0]
            if any(map(batch.runs_along_first_axis, tensors_in((args, kwargs))[:1])):
                batch.skip_reason = (
                    f"{describe(name, layer)} takes the first axis of the model's input for time. "
                    "Put the batch first, and set batch_first=True"
                )

    def _is_tracking(self) -> bool:
        return self._taps.enabled and is_training(self._model)

    def _observe(self, output: Tensor) -> MicroBatch | None:
        return self._running[0] if self._running else None

    def _name_whole_parameters(self, *_: Any) -> None:
        """Registers the unsharded parameters that FSDP2 has just swapped in, since the graph holds those."""
        for name, layer, local in self._swapped:
            if not _torch.is_sharded(whole := getattr(layer, local)):
                self._taps.names[id(whole)], self._whole[name] = name, whole

    def _reset_totals(self) -> None:
        self._divisors = {}
        self._totals, self._scale = StepNorms(), 1.0
        self._foreign_gradient = self._uncounted = False

    def _before_backward(self, backward: _torch.BackwardCall) -> AbstractContextManager[None] | None:
        edges = [edge_of(root) if isinstance(root, Tensor) else root[:2] for root in backward.roots]
        survey = GraphSurvey(self._taps, edges)
        if not survey.leaves or is_borrowed(self._model):
            return None
        self._compare_with_earlier_passes(next(iter(survey.leaves)))
        batches = list(dict.fromkeys(call.note for call in survey.taps if call.note))
        batches = batches or list(dict.fromkeys(outputs_among(survey.nodes).values()))
        if not (batches and all(batch.examples for batch in batches)):
            no_call = _NO_COMPILED_CALL if any(map(is_compiled_graph, survey.nodes)) else _NO_CALL
            self._totals.skip_reason, self._uncounted = _NO_BATCH_AXIS if batches else no_call, True
            return None
        if not self._totals.sizes:
            self._scale, self._divisors = self._conditions()
        live = LiveGraph(survey, list(zip(edges, backward.gradients, strict=True)), batches)
        plan = self._planner.plan(live, self.parameters)
        if backward.inputs:
            asked = set(map(id, backward.inputs))
            asked |= set(map(id, leaves(each[0] for each in backward.inputs if not isinstance(each, Tensor))))
            passed_over = [name for name, leaf in survey.leaves.items() if id(leaf.variable) not in asked]
            plan.left_out |= dict.fromkeys(passed_over, _NOT_ASKED_FOR)
        return self._measuring(survey, plan, batches)

    @property
    def _is_first_pass_on_only_rank(self) -> bool:
        """Whether the coming pass is the step's first, on the only rank."""
        return not self._totals.sizes and self._planner.ranks == 1

    def _compare_with_earlier_passes(self, name: str) -> None:
        """See, on this one parameter, whether `.grad` is still what the step's earlier passes left."""
        if self._is_sharded:
            return
        gradient = self._preconditioned_grad(name)
        if not (self._totals.sizes or self._uncounted):
            self._foreign_gradient = gradient is not None and bool(local_sq_norm(gradient))
            return
        held, left = 0 if gradient is None else float(local_sq_norm(gradient)), float(self._totals.of_gradient.of(name))
        if not held and (left or self._uncounted):  # the user has thrown those passes away
            self._reset_totals()
        elif abs(held - left) > 1e-3 * left:
            self._foreign_gradient = True

    def _preconditioned_grad(self, name: str) -> Tensor | None:
        """The parameter's `.grad`, preconditioned if the optimizer is adaptive."""
        gradient, divisor = self.parameters[name].grad, self._divisors.get(name)
        if gradient is None or not divisor:
            return gradient
        return _torch.as_real(gradient) * divisor.on(gradient / self._scale).rsqrt_()

    @contextmanager
    def _measuring(self, survey: GraphSurvey, plan: PassPlan, batches: list[MicroBatch]) -> Iterator[None]:
        """Around the user's backward pass, and so also around DDP's and FSDP's averaging of `.grad`."""
        totals, by_signs = self._totals, bool(plan.by_signs)
        absent = [name for name, value in self.parameters.items() if value.grad is None]
        # `.grad` equals a single pass's gradient only if it was None before, and no hook clears it afterwards.
        has_hooks = any(map(_torch.after_accumulation_hooks, self.parameters.values()))
        is_grad_unusable = self._is_first_pass_on_only_rank and (len(absent) < len(self.parameters) or has_hooks)
        needs_gradients = is_grad_unusable or bool(plan.left_out or totals.interaction)
        excess = self._scale * self._planner.ranks
        norms = PassNorms(
            survey, plan, self._divisors, excess, needs_gradients, self._planner.failed_rules, self._whole
        )
        try:
            with ExitStack() as hooks, self._taps.active(partial(self._guarded, norms.receive)):
                for register, hook in norms.hooks():
                    hooks.enter_context(register(partial(self._guarded, hook)))
                if self._sampled:
                    self._guarded(hooks.enter_context, self._checking_ranks(survey, plan))
                yield
        except BaseException:
            totals.skip_reason, self._uncounted = "a backward pass failed half-way", True
            raise
        totals.by_signs &= by_signs or not plan.interaction
        self._guarded(self._add_pass, norms, plan, batches, {*survey.leaves, *norms.arrivals}, absent)

    @contextmanager
    def _checking_ranks(self, survey: GraphSurvey, plan: PassPlan) -> Iterator[None]:
        """Notes what shows whether the ranks' gradients are independent, and are then averaged."""
        totals, collectives = self._totals, _torch.CollectiveRecorder()
        with ExitStack() as hooks:
            for name in self._sampled:
                if (parameter := self._whole[name]).requires_grad:
                    hooks.enter_context(parameter.register_hook(partial(self._guarded, totals.sample.add_pass, name)))
            if self._planner.ranks > 1 and not plan.by_rules:  # rules are for graphs of torch's own nodes only
                hooks.enter_context(collectives.recording(survey.nodes))
            yield
        if collectives.node_name:
            totals.skip_reason = f"{collectives.node_name}, or a hook on it, exchanges gradients between the ranks"

    @torch.no_grad()
    def _add_pass(
        self, norms: PassNorms, plan: PassPlan, batches: list[MicroBatch], used: set[str], absent: list[str]
    ) -> None:
        """Adds a finished pass to the step's totals. `absent` names the parameters that had no `.grad` before it."""
        totals, is_alone = self._totals, self._is_first_pass_on_only_rank
        norms.finish()
        totals.add_pass(batches, plan.examples, used)
        totals.of_examples.extend(norms.of_examples)
        totals.of_passes.extend(norms.of_pass)
        totals.by_rules |= norms.by_rules
        totals.left_out |= plan.left_out
        totals.in_parts.update(name for name, count in norms.arrivals.items() if count > 1)
        for name in self._sampled:
            totals.sample.set_gradient(name, self.parameters[name])
        totals.interaction = totals.interaction or plan.interaction
        totals.has_passes &= norms.takes_gradients
        if is_alone and norms.needs_gradients:
            totals.of_gradient = norms.of_pass
        else:
            held = [
                (name, gradient)
                for name in self.parameters
                if (gradient := self._preconditioned_grad(name)) is not None
            ]
            totals.of_gradient = gradient_norms(held)
        if self._planner.ranks == 1:  # else another rank may have used them
            hidden = [name for name in absent if name not in used and self.parameters[name].grad is not None]
            totals.left_out |= dict.fromkeys(hidden, HIDDEN)
        if self._foreign_gradient and not is_alone:
            totals.skip_reason = "`.grad` held other gradients than this step's. Call step() once for each zero_grad()"
