"""What a Monitor does with its probe batch: the self-check, and a periodic full analysis."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import escape
from typing import Any

from torch import nn
from torch.optim import SGD

from curv._analyze.entry import analyze
from curv._budget import Budget
from curv._capture.capture import Capture
from curv._curvature.entry import curvature
from curv._curvature.operator import Operator
from curv._errors import CurvError, InputError
from curv._monitor.log import MonitorLog
from curv._monitor.planner import Planner
from curv._optimizers import NoStepYet, unwrapped
from curv._workload import Workload
from curv._workload.batch import Batch, accepts
from curv._workload.training_step import step_of


class MonitorProbe:
    """`probe` is a batch and a function: a loss takes two arguments, and a training step only the batch."""

    def __init__(self, model: nn.Module, probe: Any) -> None:
        if not (isinstance(probe, tuple | list) and len(probe) == 2 and (probe[1] is None or callable(probe[1]))):
            raise InputError(
                "`probe` is `(batch, loss)`, such as `((x, y), F.cross_entropy)`, or `(batch, training_step)`, or "
                "`(batch, None)` for a LightningModule or a model that computes its own loss from `labels`."
            )
        batch: Any = probe[0]
        function: Any = probe[1]
        is_step = function is not None and not accepts(getattr(function, "forward", function), None, None)
        self._loss: Any = None if is_step else function
        self._step: Any = function if is_step else None
        self._model, self._batch = model, batch if step_of(model, self._loss, self._step) else Batch.parse(batch)
        self.checked = False

    def check(self, names: list[str], planner: Planner) -> None:
        """Runs the self-check in the model's current mode. On failure, the Monitor uses its other methods."""
        workload = Workload(self._model, self._loss, _literally(names), self._step, precise=False)
        with _full_precision(self._model), Capture(workload, Budget(None, workload.device)) as capture:
            self._batch = workload.batch(self._batch)
            workload.evaluate(self._batch)  # a probe that cannot run at all is the user's error, so it raises
            try:
                capture.run(self._batch)
            except CurvError as error:
                planner.interaction = f"the probe failed the self-check ({error})"
            for name in sorted(capture.general):
                planner.failed_rules.setdefault(name, "its layer's rule fails the self-check")
        self.checked = True

    def analyze(self, step: int, log: MonitorLog, names: list[str], optimizer: Any) -> None:
        if (run := log.run) is None:
            return
        problem = self._model, self._batch, self._loss
        options: dict[str, Any] = {"training_step": self._step, "params": _literally(names), "distributed": False}
        with _full_precision(self._model):
            with log.failure_warns("log a report"), _evaluating(self._model):
                run.report(step, analyze(*problem, **options))
            # Stability depends on the Hessian in training mode. With BatchNorm, eval mode's can be very different.
            with log.failure_warns("log the sharpness and the spectral density"):
                hessian = curvature(*problem, kind="hessian", **options)
                run.scalars(step, {"hessian/sharpness": hessian.top_eigenvalues(1)[0]})
                run.figure(step, "hessian/density", hessian.density(probes=1, steps=32).plot())
            if optimizer is not None:
                with log.failure_warns("log the largest stable learning rate"), suppress(NoStepYet):
                    hessian = curvature(*problem, kind="hessian", optimizer=optimizer, **options)
                    if not isinstance(unwrapped(optimizer), SGD):
                        run.scalars(step, {"hessian/preconditioned_sharpness": hessian.top_eigenvalues(1)[0]})
                    run.scalars(step, {"hessian/max_learning_rate": _rate(hessian, log)})


def _rate(hessian: Operator, log: MonitorLog) -> float:
    """`max_learning_rate`, warning only once in a run that the optimizer has taken too few steps."""
    rate, caveat = hessian._stable_rate()
    if caveat:
        log.warn_once(f"logs `hessian/max_learning_rate`, but {caveat}", "young optimizer")
    return rate


def _literally(names: list[str]) -> list[str]:
    return [escape(name) for name in names]


@contextmanager
def _full_precision(model: nn.Module) -> Iterator[None]:
    """Without accelerate's mixed precision, under which the statistics that need H⁺ would be NaN."""
    attributes = vars(model)
    if not {"forward", "_original_forward"} <= attributes.keys():
        yield
        return
    mixed, attributes["forward"] = attributes["forward"], attributes["_original_forward"]
    try:
        yield
    finally:
        attributes["forward"] = mixed


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout, and with BatchNorm's running statistics, under which examples do not interact."""
    modes = [(layer, layer.training) for layer in model.modules()]
    try:
        for layer, _ in modes:
            layer.training = False  # not `eval()`, which some layers override to change their weights
        yield
    finally:
        for layer, training in modes:
            layer.training = training
