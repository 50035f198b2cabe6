"""The Monitor of a script that does not know of it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from curv import _torch
from curv._cli.discovery import Trainee
from curv._monitor.log import MonitorLog, layer_shares
from curv._monitor.monitor import Monitor
from curv._monitor.time_share import MINUTE
from curv._monitor.wrappers import reshard
from curv._workload.workload import is_borrowed


class ScriptMonitor(Monitor):
    """A forward pass is a call of a module that holds all the parameters. Where the script calls their modules one by
    one, it lasts from the first call to the backward pass."""

    _by_hand, _advance = True, MINUTE

    def __init__(self, trainee: Trainee, log: MonitorLog) -> None:
        self._trainee = trainee
        self._opener: nn.Module | None = None
        super().__init__(trainee.model, every="auto", sharpness_every="auto", scaler=trainee.scaler)
        self._log, self._overhead = log, None
        self._label = "total" if trainee.is_whole else "subset"

    def stand_down(self) -> None:
        """Call off the measurement that is under way, and leave no hook behind."""
        self._end_step()
        self._unhook()

    def _choose(self) -> dict[str, Tensor]:
        reshard(self._model)
        trained = {name: value for name, value in self._trainee.parameters.items() if value.requires_grad}
        return trained or self._trainee.parameters

    def _start_watch(self) -> None:
        self._unhook()  # so that these hooks come ahead of the watch's own
        self._hooks.enter_context(_torch.before_backward(self._before_backward))
        self._opener, trained = None, set(map(id, self._parameters.values()))
        for layer in self._model.modules():
            if held := trained.intersection(map(id, layer.parameters())):
                self._keep(layer.register_forward_pre_hook(self._enter, with_kwargs=True))
                if held == trained:
                    self._keep(layer.register_forward_hook(self._leave, always_call=True))
        super()._start_watch()

    def _finish_step(self, step: int) -> None:
        if self._watch and (failure := max(self._ranks.gather(self._watch.failure))):
            self._end_step()
            self._schedule.cancel("every")
            self._log.warn_once(f"stops measuring the noise scale: {failure}")
        super()._finish_step(step)

    def _keep(self, handle: Any) -> None:
        self._hooks.enter_context(_torch.uncopied(handle))

    def _enter(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        training = torch.is_grad_enabled() and not _torch.in_backward() and not is_borrowed(layer)
        if self._watch and self._opener is None and training:
            self._opener = layer
            self._watch._guarded(self._watch.begin, *args, kwargs)

    def _leave(self, layer: nn.Module, args: Any, outputs: Any) -> None:
        if self._watch and self._opener is layer:
            self._opener = None
            self._watch._guarded(self._watch.end, outputs)

    def _before_backward(self, roots: tuple[Any, ...], gradients: tuple[Any, ...]) -> None:
        if self._opener is not None:
            self._leave(self._opener, (), roots)

    def _details(self, step: int) -> dict[str, float]:
        state = self._state
        variances = np.sum([each.variances for each in state.window.steps], 0).clip(min=0).tolist()
        covered = {name: size for name, size in zip(state.names, variances, strict=True) if name not in state.left_out}
        return {"train/batch_size": state.window.steps[-1].examples} | layer_shares("noise_share", covered)
