"""The Monitor that `curv run --time-share` puts on a script's model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from curv import _torch
from curv._errors import CurvError, from_signal_handler
from curv._logs.tags import layer_shares
from curv._monitor.live_hooks import with_fast_path
from curv._monitor.log import MonitorLog
from curv._monitor.monitor import Monitor
from curv._monitor.noise_tracker import is_training
from curv._monitor.time_share import MINUTE, PLANNED
from curv._monitor.wrappers import reshard

Write = Callable[[int, Mapping[str, float]], None]


class ScriptMonitor:
    """Measures one optimizer's noise scale and sharpness within `share` of the time.

    Scalars go to `write`, and whatever a Monitor would warn of goes to `note`. After a failure it does nothing more.
    Only a signal handler's exception is raised. `optimizer` is None for updates that are written by hand."""

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        *,
        optimizer: Any | None,
        scaler: Any | None,
        share: float,
        first_step: int,
        is_whole: bool,
        combine_ranks: bool,
        write: Write,
        note: Callable[[str], None],
    ) -> None:
        self._log = _ForwardingLog(write, note)
        self._monitor: _PartsMonitor | None = None
        with self._noting_failure():
            self._monitor = _PartsMonitor(model, parameters, scaler, share, is_whole, combine_ranks, self._log)
            self._monitor._continue_at(first_step, lambda: None, optimizer)

    def step(self) -> None:
        """Call it after each of the optimizer's updates."""
        if self._monitor:
            with self._noting_failure():
                self._monitor.step()

    def forget_passes(self) -> None:
        """The backward passes so far were for another optimizer."""
        if self._monitor and self._monitor._sharpness.listener:
            self._monitor._sharpness.listener.forget()

    def pause(self) -> None:
        """Call off the measurement under way and remove all hooks, until the next `step`."""
        if self._monitor:
            with self._noting_failure():
                self._monitor._end_step()
                self._monitor._unhook()

    def close(self) -> None:
        monitor, self._monitor = self._monitor, None
        if monitor:
            with self._noting_failure():
                monitor.close()

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if from_signal_handler(error):
                raise
            cause = str(error) if isinstance(error, CurvError) else f"{type(error).__name__}: {error}"
            self._log.warn_once(f"stopped measuring the noise scale and the sharpness: {cause.rstrip('.')}")
            self.close()


class _ForwardingLog(MonitorLog):
    def __init__(self, write: Write, note: Callable[[str], None]) -> None:
        super().__init__(None, None, leading=True)
        self._write, self._note = write, note

    def scalars(self, step: int, values: Callable[[], Mapping[str, float]]) -> None:
        self._write(step, values())

    def _tell(self, message: str) -> None:
        self._note(message)


class _PartsMonitor(Monitor):
    """For a model that may be called as a whole, or part by part.

    A forward pass is a call of a module that holds all the parameters. Failing that, it lasts from the first call of
    a part to the backward pass."""

    _manual_calls, _advance = True, MINUTE
    _advises = False  # the recorder's own reader does

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        scaler: Any,
        share: float,
        is_whole: bool,
        combine_ranks: bool,
        log: MonitorLog,
    ) -> None:
        self._given, self._share = dict(parameters), share * PLANNED
        self._opener: nn.Module | None = None
        super().__init__(model, every="auto", sharpness_every="auto", scaler=scaler, distributed=combine_ranks)
        self._log, self._label = log, "total" if is_whole else "subset"

    def _choose(self) -> dict[str, Tensor]:
        reshard(self._model)
        return {name: value for name, value in self._given.items() if value.requires_grad} or self._given

    def _start_tracker(self) -> None:
        self._unhook()  # so that this listener comes before the tracker's
        self._hooks.enter_context(_torch.before_backward(self._before_backward))
        super()._start_tracker()
        assert self._tracker
        enter, leave = self._tracker.entry_hook(self._enter), self._tracker.exit_hook(self._leave)
        self._opener, trained = None, set(map(id, self._parameters.values()))
        spared = with_fast_path(self._model) - {self._model}
        for layer in self._model.modules():
            if layer in spared or isinstance(layer, torch.jit.ScriptModule):
                continue
            if held := trained.intersection(map(id, layer.parameters())):
                self._keep(layer.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
                if held == trained:
                    self._keep(layer.register_forward_hook(leave, always_call=True))

    def _finish_step(self, step: int) -> None:
        if self._tracker and (failure := max(self._ranks.gather(self._tracker.failure))):
            self._end_step()
            self._schedule.cancel("every")
            self._log.warn_once(f"stops measuring the noise scale: {failure}")
        super()._finish_step(step)
        if caveat := self._sharpness.last.caveat:
            self._log.warn_once(f"logs `hessian/max_learning_rate`, but {caveat}", "young optimizer")

    def _keep(self, handle: Any) -> None:
        self._hooks.enter_context(_torch.uncopied(handle))

    def _enter(self, obstacle: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if self._tracker and self._opener is None and is_training(layer):
            self._opener = layer
            self._tracker.begin(*args, kwargs, obstacle=obstacle)

    def _leave(self, layer: nn.Module, args: Any, outputs: Any) -> None:
        if self._tracker and self._opener is layer:
            self._opener = None
            self._tracker.end(outputs)

    def _before_backward(self, backward: _torch.BackwardCall) -> None:
        if self._tracker and self._opener is not None:
            self._tracker._guarded(self._leave, self._opener, (), backward.roots)

    def _details(self, step: int) -> dict[str, float]:
        state = self._state
        variances = np.sum([each.variances for each in state.window.steps], 0).clip(min=0).tolist()
        covered = {name: size for name, size in zip(state.names, variances, strict=True) if name not in state.left_out}
        return {"train/batch_size": state.window.steps[-1].examples} | layer_shares("noise_share", covered)
