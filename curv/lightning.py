"""`curv.Monitor` as a Lightning callback."""

from pathlib import Path
from typing import Any

from curv._errors import InputError
from curv._logs.folders import new_run_folder
from curv._monitor.callback import checked_options, requires_extra, with_defaults
from curv._monitor.monitor import Monitor

with requires_extra("lightning"):
    from lightning.pytorch import Callback
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
    from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy

__all__ = ["MonitorCallback"]


class _TrainingStepMonitor(Monitor):
    _manual_calls = True  # a `training_step` need not call the module's `forward`


class MonitorCallback(Callback):
    """Takes `curv.Monitor`'s options. Once training has begun, `monitor` holds the estimates and `rate_advice`.

    `logdir` is `{trainer.log_dir}/curv` with the TensorBoard or CSV logger, and otherwise a new folder in
    `{default_root_dir}/runs/curv`. `optimizer=True` stands for the Trainer's own.
    A probe `(batch, None)` runs the module's `training_step`. The state is saved in each checkpoint.

    >>> Trainer(callbacks=[MonitorCallback()]).fit(module, loader)  # doctest: +SKIP
    """

    def __init__(self, **options: Any) -> None:
        self._options = checked_options(options)
        self._saved: dict[str, Any] = {}
        self.monitor: Monitor | None = None

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        # Both wrap the module from outside, where the Monitor's own checks do not look.
        if stage == "fit" and isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy):
            raise InputError(
                f"{type(trainer.strategy).__name__} keeps the gradients to itself, so they cannot be monitored. "
                "Use DDP, or remove the MonitorCallback."
            )

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if len(trainer.optimizers) != 1:
            raise InputError("MonitorCallback follows one optimizer. For several, give each a curv.Monitor.")
        if isinstance(trainer.logger, CSVLogger | TensorBoardLogger):  # only these give each run a folder
            logdir = Path(trainer.log_dir, "curv")
        else:
            logdir = new_run_folder(trainer.default_root_dir, type(module).__name__)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        options = with_defaults(self._options, trainer.optimizers[0], logdir=logdir, scaler=scaler)
        saved = self.state_dict() if trainer.global_step else {}
        self.monitor, self._saved = _TrainingStepMonitor(module, **options), {}
        self.monitor._continue_at(trainer.global_step, lambda: saved, trainer.optimizers[0])

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        if self.monitor and self.monitor._tracker:
            self.monitor._tracker._guarded(self.monitor._tracker.begin, batch)

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        if self.monitor and self.monitor._tracker:
            self.monitor._tracker._guarded(self.monitor._tracker.end, loss)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.on_before_backward(trainer, module, None)  # a step that returns None has no backward pass

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        if self.monitor:
            self.monitor._count_epochs(trainer.current_epoch + 1)
            self.monitor.step()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self.monitor:
            self.monitor.close()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, module)

    def state_dict(self) -> dict[str, Any]:
        return self._saved or (self.monitor.state_dict() if self.monitor else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict
