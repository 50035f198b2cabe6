"""Chooses the steps that are probed, and keeps the probes and their failures away from the script."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from curv import _torch
from curv._errors import from_signal_handler
from curv._graph.custom_functions import make_repeatable
from curv._graph.graph import leaves
from curv._logs.probe_tags import LEAK, MIXING, TERMS
from curv._record.log_file import rank_and_count
from curv._record.probes.leak import next_inputs, probe_leak
from curv._record.probes.mixing import MixingProbe
from curv._record.probes.notes import Call, note_of
from curv._record.probes.passes import CannotProbe, ProbedGraph, obstacle_to_probes
from curv._record.probes.terms import TermsProbe
from curv._record.probes.tracer import Tracer
from curv._record.probes.worst_example import WorstExample
from curv._record.readers.base import Reader, ReaderContext
from curv._record.readers.time_share_monitor import TrialMonitorReader
from curv._record.step import RecordedStep

# From 16 on these are no detailed steps, at which other readers look at the graph. Only then are inputs opened.
_LEAK_STEPS = 1, 2, 16, 17, 128
_OPEN_FROM = 16
_TRACED_STEPS = 1, 2, 4, 8, 16, 17, 32, 64, 128, 192, 256, 384, *(512 << power for power in range(20))
_FREE_SECONDS, _TIME_SHARE = 1.5, 0.5  # after which, of the training's time, probes are skipped
_PATIENCE = 3  # steps, for which a trace waits for its backward pass
_FAILED_IN_TRACE = "was probing the step at which the script failed. If it runs under `python`, the fault is curv's"
_SHARDED = "the model is sharded; try it on one process"
_tracing = threading.Lock()  # one run at a time is traced


class ProbeReader(Reader):
    """Traces the forward pass of a few steps, and probes its graph once the script's own backward pass is over."""

    subject = "the probes"

    def __init__(self, context: ReaderContext) -> None:
        super().__init__(context)
        self._due, self._thread = list(_TRACED_STEPS), threading.get_ident()
        self._tracer: Tracer | None = None
        self._traced_step, self._wants_leaks = 0, False
        self._results: dict[str, dict[str, Any]] = {}
        self._mixing, self._terms = MixingProbe(), TermsProbe()
        self._worst, self._has_one_pass = WorstExample(lambda tags: context.write(context.step_number(), tags)), False
        self._monitor = TrialMonitorReader(context)
        self._started, self._spent = time.monotonic(), 0.0
        self._trace, self._listening, self._listener = ExitStack(), ExitStack(), self._listen

    def after_step(self, step: RecordedStep, number: int) -> None:
        if number == 0:  # and no sooner: a run that is merged into another before its first step is never closed
            self._listening.enter_context(_torch.before_backward(self._listener))
        self._has_one_pass = len(step.passes) == 1
        if self._tracer and not (self._tracer.is_active and number < self._traced_step + _PATIENCE):
            self._end_trace()
        if self._due and (reason := self._why_not_traced(step)):
            self._due = []
            self._refuse(reason)
        is_due = bool(self._due) and self._due[0] <= number + 1
        self._monitor.after_trial_step(step, number, is_next_free=not (is_due or self._tracer))
        if is_due and not self._tracer and _tracing.acquire(blocking=False):
            self._trace.callback(_tracing.release)
            self._start_trace(self._due.pop(0), number + 1)

    def after_other_step(self, is_discarded: bool) -> None:
        self._monitor.after_other_step(is_discarded)
        if self._tracer and self._thread == threading.get_ident() and not self._tracer.is_active:
            self._end_trace()

    def close(self) -> None:
        if self._tracer and hasattr(sys, "last_value"):
            self.context.note(_FAILED_IN_TRACE)
        self._end_trace()
        self._monitor.close()
        self._listening.close()

    def _why_not_traced(self, step: RecordedStep) -> str:
        if self.context.trained.optimizer_name and not step.is_called:  # one uncompiled step would be misread
            return "the optimizer's step is compiled; set TORCHDYNAMO_DISABLE=1 for the trial"
        return _SHARDED if self.context.trained.is_sharded else ""

    def _start_trace(self, planned: int, step: int) -> None:
        trained = time.monotonic() - self._started - self._spent
        self._wants_leaks = planned in _LEAK_STEPS and not all(map(self._is_found, (LEAK, MIXING)))
        lacks_answer = self._wants_leaks and not all(map(self._is_answered, (LEAK, MIXING)))
        if self._spent > _FREE_SECONDS + _TIME_SHARE * trained and not lacks_answer:
            return self._trace.close()
        is_short = 0 < self.context.settings.steps <= _OPEN_FROM + 1
        self._tracer = Tracer(opens_inputs=self._wants_leaks and (planned >= _OPEN_FROM or is_short))
        self._traced_step, self._thread = step, threading.get_ident()
        if _torch.compiler_is_loaded():
            self._trace.enter_context(_torch.script_uncompiled())
        self._trace.enter_context(_torch.noting_batch_sizes(self._tracer.batch_sizes.add))
        self._trace.enter_context(_torch.between_backward_calls(self._tracer))

    def _end_trace(self) -> None:
        tracer, self._tracer = self._tracer, None
        if tracer:
            tracer.is_active = False
            if tracer.error:
                self._refuse(_failure(tracer.error))
        self._trace.close()

    # The script's backward pass

    def _listen(self, call: _torch.BackwardCall) -> AbstractContextManager[None] | None:
        loss = call.roots[0]
        if threading.get_ident() != self._thread or _torch.in_transform():
            return None
        try:
            if len(call.roots) > 1 or not isinstance(loss, Tensor) or loss.numel() != 1 or loss.grad_fn is None:
                raise CannotProbe("backward() was called on something other than one number")
            if _torch.is_sharded(loss):
                raise CannotProbe(_SHARDED)
            has_jumped = self._has_one_pass and self._worst.has_jumped(loss)
            if self._tracer and self._tracer.is_active and (probed := self._graph_to_probe(call, self._tracer)):
                return self._probing(probed, loss)
            return self._worst.measuring(loss, self._mixing.rows) if has_jumped and self._mixing.rows else None
        except Exception as error:
            if self._tracer:
                self._tracer.is_active = False
            self._refuse(_failure(error))
            return None

    def _graph_to_probe(self, call: _torch.BackwardCall, tracer: Tracer) -> ProbedGraph | None:
        """None for a pass that is another run's, or whose forward pass came before the trace."""
        trained = self.context.trained
        names = {id(module()): name for name, module in trained.description.modules if name}
        probed = ProbedGraph(call.roots[0], call.gradients[0], tracer, trained.parameters(), names)
        if not (probed.parameters and any(note_of(node, Call) for node in probed.nodes)):
            return None
        has_other_weights = len(probed.parameters) < sum(
            isinstance(each, nn.Parameter) for each in leaves(probed.nodes)
        )
        if has_other_weights and _torch.sequence_number(probed.nodes[0]) < tracer.first_node:  # a GAN's generator
            return None
        tracer.is_active = False
        if obstacle := obstacle_to_probes(probed.nodes, probed.device, rank_and_count(self.context.settings)[1]):
            raise CannotProbe(obstacle)
        make_repeatable(call.roots[0])
        return probed

    @contextmanager
    def _probing(self, probed: ProbedGraph, loss: Tensor) -> Iterator[None]:
        with _torch.keeping_graph(loss) as retains:
            yield
        started = time.monotonic()
        try:
            with probed.unchanged([module() for _, module in self.context.trained.description.modules]):
                self._probe(probed)
                if not any(retains):
                    probed.free()
        except Exception as error:
            self._refuse(_failure(error))
        self._spent += time.monotonic() - started

    # The results

    def _probe(self, probed: ProbedGraph) -> None:
        self._record(TERMS, partial(self._terms, probed, self.context.step_number()))
        if self._wants_leaks:
            predictions = cache(partial(next_inputs, probed))
            self._record(LEAK, lambda: probe_leak(probed, predictions()))
            self._record(MIXING, lambda: self._mixing(probed, predictions()))

    def _record(self, tag: str, probe: Callable[[], dict[str, Any]]) -> None:
        """The first finding stays, and a reason replaces no answer."""
        if self._is_found(tag):
            return
        try:
            result = probe()
        except Exception as error:
            result = {"reason": _failure(error)}
        if "reason" not in result or not self._is_answered(tag):
            self._results[tag] = {"step": self.context.step_number(), **result}
            self.context.describe(tag, self._results[tag])

    def _refuse(self, reason: str) -> None:
        for tag in (LEAK, MIXING, TERMS):
            self._record(tag, lambda: {"reason": reason})

    def _is_found(self, tag: str) -> bool:
        return "found" in self._results.get(tag, ())

    def _is_answered(self, tag: str) -> bool:
        return "reason" not in self._results.get(tag, {"reason": ""})


def _failure(error: Exception) -> str:
    if from_signal_handler(error):
        raise error
    if isinstance(error, CannotProbe):
        return str(error)
    text = str(error).partition("\n")[0][:160].encode(errors="replace").decode()
    return f"curv's probe failed with {type(error).__name__}: {text}"
