"""The noise scale during ordinary training."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib import import_module
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from curv import _torch
from curv._checks.rate_advice import RateAdvice, cannot_tell
from curv._distributed import Ranks
from curv._errors import CurvError, InputError
from curv._logs.tags import estimate_tags
from curv._monitor.barrier import LongBarrier
from curv._monitor.log import MonitorLog, parameter_tags
from curv._monitor.noise_tracker import NoiseTracker
from curv._monitor.planner import Planner
from curv._monitor.probe import MonitorProbe
from curv._monitor.rate_tracker import RateTracker
from curv._monitor.saved_state import MonitorState
from curv._monitor.sharpness_log import SharpnessLog
from curv._monitor.step_estimate import NOT_FINITE, SkippedStep, measure
from curv._monitor.time_share import DEFAULT_SHARE, PLANNED, MeasurementSchedule, Overhead, Period
from curv._monitor.window import Window
from curv._monitor.wrappers import require_supported, reshard
from curv._optimizers import Divisor, NoStepYet, divisors, unwrapped
from curv._stats.estimate import Estimate, columns_of, undefined
from curv._workload.parameters import reusable, select_parameters

if TYPE_CHECKING:
    import pandas as pd

_PARAMETER_LOG_STEPS = 10


class Monitor:
    """Follows the simple noise scale, tr Σ / ‖∇L‖² (McCandlish et al. 2018), through a training loop.

    Call `step()` once for each optimizer step, after its last backward pass, on every rank. The gradients
    are not changed. It measures one step in `every`, and estimates from the last `window` measured ones.
    Every `sharpness_every` steps it takes the sharpness of the loss that is being backpropagated. Either period
    may be "auto", which keeps their cost under 5% of the run.
    `params` restricts it to some parameters, and `scaler` is the loop's `GradScaler`. With `optimizer` it gives
    `rate_advice`, and Adam, AdamW or RMSprop also sets its coordinates. With `probe=(batch, loss)` it checks itself on
    that batch, and every `analyze_every` steps logs its report, sharpness and spectral density. Ranks are combined
    unless `distributed=False`, and rank 0 writes to `logdir`, and to wandb if `wandb_project` is given. A compiled
    model is measured by micro-batches or ranks, unless `eager=True` has the measured steps run uncompiled.

    >>> model = nn.Linear(1, 1, bias=False)
    >>> with Monitor(model) as monitor:
    ...     model(torch.tensor([[1.0], [3.0]])).mean().backward()
    ...     monitor.step()
    >>> round(monitor.noise_scale.value, 3)  # a variance of 2, over 1 × 3
    0.667
    """

    _manual_calls, _advises = False, True
    _share, _advance = DEFAULT_SHARE * PLANNED, 0.0

    def __init__(
        self,
        model: nn.Module,
        *,
        logdir: str | os.PathLike[str] | None = None,
        wandb_project: str | None = None,
        every: Period = 1,
        window: int = 100,
        params: str | Iterable[str] | None = None,
        optimizer: Any = None,
        scaler: Any = None,
        probe: tuple[Any, Any] | None = None,
        analyze_every: int | None = None,
        distributed: bool = True,
        sharpness_every: Period | None = None,
        eager: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"`model` must be a torch.nn.Module, not a {type(model).__name__}.")
        kinds = {"every": every} | ({} if sharpness_every is None else {"sharpness_every": sharpness_every})
        periods: dict[str, Any] = {option: value for option, value in kinds.items() if value != "auto"}
        periods |= {"window": window, "analyze_every": 1 if analyze_every is None else analyze_every}
        for option, value in periods.items():
            if not isinstance(value, Integral) or value < 1:
                raise InputError(f"`{option}` counts steps, so it must be a positive integer, not {value!r}.")
        if logdir is None and (wandb_project or analyze_every):
            raise InputError("`wandb_project` and `analyze_every` need a `logdir` to write to.")
        if analyze_every and probe is None:
            raise InputError("`analyze_every` needs `probe=(batch, loss)`, the batch to analyze.")
        if analyze_every and sharpness_every:
            raise InputError("`analyze_every` and `sharpness_every` would both log `hessian/sharpness`. Choose one.")
        if scaler is not None and not hasattr(scaler, "get_scale"):
            raise InputError(f"`scaler` must be a GradScaler, not a {type(scaler).__name__}.")
        self._params = reusable(params)
        self._model, self._ranks = model, Ranks(distributed)
        self._chosen_from: list[tuple[int, bool]] | None = None
        self._parameters: dict[str, Tensor] = {}
        self._parameters = self._choose()
        require_supported(model, self._parameters, self._ranks.count, probed=probe is not None)
        plain = optimizer is None or isinstance(unwrapped(optimizer), torch.optim.SGD)
        self._optimizer, self._scaler = optimizer, scaler
        self._conditions()  # refuses another model's optimizer now, not in the middle of a backward pass
        self._probe = None if probe is None else MonitorProbe(_torch.unwrap(model), probe)
        self._every, self._analyze_every = every, analyze_every
        self._barrier = LongBarrier(self._ranks, needed=bool(analyze_every))
        self._sharpness = SharpnessLog(optimizer, scaler, self._ranks)
        self._overhead = Overhead() if "auto" in kinds.values() else None
        self._state = MonitorState(list(self._parameters), not plain, Window(int(window)))
        self._planner, self._why_undefined = Planner(self._ranks.count), "no step has been measured yet"
        self._label = "total" if params is None else "subset"
        self._eager = eager
        self._tracker: NoiseTracker | None = None  # while a step is measured
        self._attached: NoiseTracker | None = None  # from one measured step to the next
        self._hooks, self._closed = ExitStack(), False
        self._patches = ExitStack()  # kept as long as `_attached`, since patching a class clears Python's method cache
        self._unlogged: list[int] = []  # steps since the parameters' estimates were written
        self._log = MonitorLog(logdir, wandb_project, self._ranks.index == 0)
        if (
            every == "auto"
        ):  # the first interval needs it, and the import would be taken for the cost of every measurement
            import_module("scipy.special")
        self._rate: RateTracker | None = None
        self._listening = ExitStack()  # for `_rate`, until the Monitor is closed
        self._follow_rate(optimizer)
        self._schedule = MeasurementSchedule(kinds, self._ranks, self._share, self._advance)
        self._start_step()

    @property
    def noise_scale(self) -> Estimate:
        """In examples, for the covered parameters together. With `params`, it is that subset's."""
        return self._state.total(self._params) if self._state.window.steps else undefined(self._why_undefined)

    @property
    def noise_scale_tokens(self) -> Estimate:
        """`noise_scale` times the mean number of tokens in an example, without padding."""
        size, window = self.noise_scale, self._state.window
        if not window.steps:
            return size
        if not (tokens := window.tokens_per_example()):
            return undefined("the model's input is not token ids")
        return replace(size, value=size.value * tokens, low=size.low * tokens, high=size.high * tokens)

    @property
    def per_parameter(self) -> dict[str, Estimate]:
        """The noise scale of each covered parameter, by its name without DDP's or the compiler's prefix."""
        state = self._state
        covered = [(index, name) for index, name in enumerate(state.names) if name not in state.left_out]
        return state.window.per_parameter(covered) if state.window.steps else {}

    @property
    def sharpness(self) -> float:
        """The top eigenvalue of the training loss's Hessian, in plain coordinates, when it was last measured."""
        return self._sharpness.last.value

    @property
    def preconditioned_sharpness(self) -> float:
        """The same in `optimizer`'s coordinates, as `curvature(optimizer=)` gives it: of D^-½ H D^-½."""
        return self._sharpness.last.preconditioned

    @property
    def max_learning_rate(self) -> float:
        """The largest rate at which `optimizer` was stable on that step's Hessian. The best rate may be far lower."""
        return self._sharpness.last.rate

    @property
    def rate_advice(self) -> RateAdvice:
        """What to multiply the learning rate by, in another run of the length that this one has so far."""
        return self._rate.advice() if self._rate else cannot_tell("the Monitor has no optimizer", "Pass `optimizer=`.")

    @property
    def left_out(self) -> dict[str, str]:
        """The parameters that the last measurement does not cover, each with the reason."""
        return dict(self._state.left_out)

    @property
    def covered_share(self) -> float:
        """The covered parameters' share of the chosen ones' squared gradient norm, at the last measurement."""
        return self._state.window.steps[-1].covered if self._state.window.steps else math.nan

    @property
    def skipped_steps(self) -> int:
        """Steps that were due but gave no measurement, such as those whose gradients overflowed."""
        return self._state.skipped

    def to_pandas(self) -> "pd.DataFrame":
        """The noise scale with its interval: a row for each covered parameter, then `total`."""
        import pandas as pd

        names, estimates = zip(*self.per_parameter.items(), ("total", self.noise_scale), strict=True)
        rows = [columns_of(noise_scale=estimate) for estimate in estimates]
        return pd.DataFrame(rows, pd.Index(names, name="parameter"))

    @_torch.uncompiled
    def step(self) -> None:
        """End an optimizer step. Clipping and unscaling may come before or after."""
        if self._closed:
            raise CurvError("This Monitor is closed. Make a new one, and resume it with load_state_dict().")
        step = self._state.steps
        try:
            if self._tracker or self._sharpness.listener:
                with self._schedule.timing():
                    self._finish_step(step)
            if self._rate:
                self._rate.end_step()
            if self._probe and self._analyze_every and step % self._analyze_every == 0:
                self._probe.analyze(step, self._log, list(self._parameters), self._optimizer)
                self._barrier.wait()
        except BaseException:
            self._unhook()
            raise
        self._state.steps += 1
        self._schedule.advance()
        self._start_step()

    def state_dict(self) -> dict[str, Any]:
        """The step count, the window and the losses' sums, as builtins with a version. It is the same on all ranks."""
        return self._state.to_dict() | ({"rate": self._rate.to_dict()} if self._rate else {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume between two steps. A state that is refused changes nothing."""
        state = self._state.resumed(state_dict)
        if self._rate:
            self._rate.resume(state_dict.get("rate"))
        self._resume(state)

    def close(self) -> None:
        """Remove the hooks and finish the logs. The estimates stay readable."""
        if not self._closed:
            self._closed = True
            self._end_step()
            self._unhook()
            self._listening.close()
            if self._unlogged:
                self._log.scalars(self._unlogged[-1], lambda: parameter_tags(self.per_parameter))
            self._log.write(lambda run: run.close())
            self._barrier.close()

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __del__(self) -> None:
        """A Monitor that is dropped unclosed, with its model, must not leave torch patched."""
        if "_listening" in vars(self):
            self._end_step()
            self._listening.close()
            self._patches.close()

    def __repr__(self) -> str:
        return f"<Monitor after {self._state.steps} steps: noise scale {self.noise_scale}>"

    def _choose(self) -> dict[str, Tensor]:
        if self._chosen_from != _identities(self._model):
            reshard(self._model)
            chosen = set(select_parameters(self._model, self._params).values())
            self._parameters = {name: p for name, p in _torch.unwrap(self._model).named_parameters() if p in chosen}
            self._chosen_from = _identities(self._model)
        return self._parameters

    def _conditions(self) -> tuple[float, dict[str, Divisor]]:
        scale = 1.0 if self._scaler is None else float(self._scaler.get_scale())
        try:
            return scale, divisors(self._optimizer, self._parameters)
        except NoStepYet:
            return math.nan, {}  # the step is skipped, like one that overflowed

    def _resume(self, state: MonitorState) -> None:
        self._end_step()
        self._state = state
        self._start_step()

    def _continue_at(self, steps: int, read_state: Callable[[], Any], optimizer: Any) -> None:
        """For callbacks: the framework counts the steps, and a checkpoint need not hold a usable state."""
        self._sharpness.optimizer = self._optimizer or optimizer
        self._follow_rate(optimizer)
        with self._log.failure_warns("resume its window from the checkpoint"):
            if saved := read_state():
                self.load_state_dict(saved)
        self._resume(replace(self._state, steps=steps))

    def _follow_rate(self, optimizer: Any) -> None:
        if self._advises and optimizer is not None and not self._rate:
            self._rate = RateTracker(optimizer, self._scaler, self._ranks, self._log)
            self._listening.enter_context(_torch.before_backward(self._rate.listen))

    def _count_epochs(self, begun: int) -> None:
        """For callbacks: repeated data limits the advice on the rate."""
        if self._rate:
            self._rate.epochs = begun

    def _start_step(self) -> None:
        if self._rate:
            self._rate.start_step(self._state.steps)
        noise = self._schedule.is_due("every", self._state.steps)
        sharpness = self._schedule.is_due("sharpness_every", self._state.steps)
        if not noise:
            self._unhook()
        if (noise or sharpness) and not self._closed:
            with self._schedule.timing():
                self._follow_parameters()
                if self._eager:
                    self._hooks.enter_context(_torch.eager)
                if noise:
                    self._start_tracker()
                if sharpness:
                    self._sharpness.start(self._parameters, self._schedule, self._hooks)

    def _follow_parameters(self) -> None:
        with suppress(InputError):  # all may be frozen for a moment, as in a GAN
            self._parameters = self._choose()
        if (names := list(self._parameters)) != self._state.names:
            self._state = replace(self._state, names=names, window=Window(self._state.window.length))

    def _start_tracker(self) -> None:
        if self._attached and list(map(id, self._attached.parameters.values())) != list(
            map(id, self._parameters.values())
        ):
            self._unhook()
        if not self._attached:
            self._attached = NoiseTracker(
                self._model,
                self._parameters,
                self._planner,
                self._conditions,
                manual_calls=self._manual_calls,
                eager=self._eager,
            )
            self._patches.enter_context(_torch.before_backward(self._attached.listen))
        self._tracker = self._attached
        self._tracker.start_step()

    def _unhook(self) -> None:
        if self._attached:
            self._attached.close()
        self._attached = None
        self._patches.close()

    def _finish_step(self, step: int) -> None:
        tracker, sharpness = self._tracker, self._sharpness.listener
        self._end_step()
        if tracker:
            self._measure(step, tracker)
        if sharpness:
            self._sharpness.finish(sharpness, step, self._log, self._schedule)
        if overhead := self._overhead:
            self._log.scalars(step, lambda: {"curv/overhead": overhead.share})

    def _end_step(self) -> None:
        if self._tracker:
            self._tracker.end_step()
        self._tracker = None
        self._hooks.close()

    def _measure(self, step: int, tracker: NoiseTracker) -> None:
        if self._probe and not self._probe.checked:
            with self._ranks.together():
                self._probe.check(list(self._parameters), self._planner)
        state = self._state
        try:
            measurement = measure(self._ranks.gather(tracker.reading()), tracker.sharded)
        except SkippedStep as reason:
            state.skipped += 1
            self._why_undefined = str(reason)
            self._log.scalars(step, lambda: {f"{self._label}/skipped_steps": state.skipped})
            if self._why_undefined != NOT_FINITE:
                self._log.warn_once(f"skips a step: {reason}")
        else:
            state.window.add(measurement.step)
            state.left_out, state.joined = measurement.left_out, state.joined or measurement.joined
            self._log.explain(measurement)
            self._log.scalars(step, lambda: self._scalars(step))

    def _scalars(self, step: int) -> dict[str, float]:
        values = estimate_tags("noise_scale", self.noise_scale)
        values |= {"covered_share": self.covered_share, "skipped_steps": self.skipped_steps}
        if tokens := self._state.window.tokens_per_example():
            values["noise_scale_tokens"] = values["noise_scale"] * tokens
        return {f"{self._label}/{tag}": value for tag, value in values.items()} | self._details(step)

    def _details(self, step: int) -> dict[str, float]:
        self._unlogged.append(step)
        if len(self._unlogged) < _PARAMETER_LOG_STEPS:
            return {}
        self._unlogged.clear()
        return parameter_tags(self.per_parameter)


def _identities(model: nn.Module) -> list[tuple[int, bool]]:
    """A cheap key that changes whenever the set of measured parameters may have changed."""
    tables = [_torch.own_parameters(module).values() for module in _torch.modules_in(model)]
    return [(id(value), value.requires_grad) for table in tables for value in table if value is not None]
