"""The state of the run's learning-rate schedulers, and the number of epochs."""

from functools import partial
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts

from curv._logs.loop_records import EPOCHS, SCHEDULERS, Scheduler, to_json
from curv._record.readers.base import Reader, ReaderContext
from curv._record.schedulers import NotedScheduler, all_schedulers
from curv._record.step import RecordedStep

_LENGTHS = "T_max", "total_steps", "total_iters", "num_training_steps"
_MOST = 16  # schedulers, and datasets


class SchedulerReader(Reader):
    subject = "the schedulers"

    def __init__(self, context: ReaderContext) -> None:
        super().__init__(context)
        self._states: dict[NotedScheduler, Scheduler] = {}
        self._epochs: dict[NotedScheduler, float] = {}  # the last `last_epoch` that was no integer
        self._other_rates: dict[NotedScheduler, list[float]] = {}  # of other optimizers, when they were first seen
        self._is_alone = True  # no other optimizer has stepped during this run
        self._starts: dict[int, int] = {}  # for the latest datasets, the step at which their pass began
        self._epoch_count, self._epoch_start = 0, -2

    def after_step(self, step: RecordedStep, number: int) -> None:
        if step.is_detailed:
            self._read(number, is_final=False)

    def after_other_step(self, is_discarded: bool) -> None:
        self._is_alone &= not self.context.step_number()

    def after_batches(self, dataset: int, count: int) -> None:
        """A pass is for training if steps are taken during it. Passes that begin together make one epoch."""
        number, starts = self.context.step_number(), self._starts
        if count == 1 or dataset not in starts:
            starts.pop(dataset, None)
            self._starts = dict([*starts.items(), (dataset, number)][-_MOST:])
        elif self._epoch_start + 1 < starts[dataset] < number:
            length = {"steps": starts[dataset] - self._epoch_start} if self._epoch_count else {}
            self._epoch_count, self._epoch_start = self._epoch_count + 1, starts[dataset]
            self.context.describe(EPOCHS, {"count": self._epoch_count, **length})

    def at_end(self) -> None:
        self._read(self.context.step_number(), is_final=True)

    def _read(self, number: int, is_final: bool) -> None:
        # A wrapper, such as SAM or Lookahead, shares its parameter groups with the optimizer inside it.
        groups = {id(group) for optimizer in self.context.trained.optimizers() for group in optimizer.param_groups}
        for optimizer, noted in all_schedulers():
            if noted not in self._states and len(self._states) >= _MOST:
                continue
            is_own = not groups.isdisjoint(map(id, optimizer.param_groups))
            if noted not in self._states and (is_own or self._is_stepped_in_vain(optimizer, noted)):
                base = max(_floats(optimizer, "initial_lr"), default=None)
                self._states[noted] = Scheduler(
                    noted.name, noted.created, None, number, 0, None, base, is_own, *[False] * 2
                )
        for noted, state in self._states.items():
            self._states[noted] = self._updated(noted, state, number, is_final)
        if self._states:
            states = [state for state in self._states.values() if state.is_own or self._is_alone]
            self.context.describe(SCHEDULERS, to_json(states))

    def _is_stepped_in_vain(self, optimizer: Optimizer, noted: NotedScheduler) -> bool:
        if not self._is_alone or (noted not in self._other_rates and len(self._other_rates) >= _MOST):
            return False
        return self._other_rates.setdefault(noted, rates := _floats(optimizer, "lr")) != rates

    def _updated(self, noted: NotedScheduler, state: Scheduler, number: int, is_final: bool) -> Scheduler:
        state = state._replace(stepped=noted.stepped)
        if (scheduler := noted.reference()) is None:
            return state
        epoch = vars(scheduler).get("last_epoch", 0)
        is_given_metric = state.is_given_metric or (isinstance(epoch, Tensor) and epoch.is_floating_point())
        if isinstance(epoch, float) and epoch % 1 and not isinstance(scheduler, CosineAnnealingWarmRestarts):
            is_given_metric |= epoch < self._epochs.get(noted, epoch)
            self._epochs[noted] = epoch
        return state._replace(
            first_epoch=state.first_epoch if number else _whole(epoch) or 0,
            step=number,
            last_epoch=_whole(epoch) or 0,
            length=_length(scheduler),
            is_given_metric=is_given_metric,
            is_final=is_final,
        )


def _floats(optimizer: Optimizer, key: str) -> list[float]:
    """The groups' values, without those that are tensors."""
    return [float(value) for group in optimizer.param_groups if isinstance(value := group.get(key), Real)]


def _length(scheduler: Any) -> int | None:
    """Hugging Face's schedules are `LambdaLR`s of a partial function, which holds the length."""
    arguments = dict(vars(scheduler))
    for function in arguments.get("lr_lambdas", ()):
        arguments |= function.keywords if isinstance(function, partial) else {}
    return next(filter(None, (_whole(arguments.get(name)) for name in _LENGTHS)), None)


def _whole(value: object) -> int | None:
    """None for what is no number, or too large for JSON."""
    return int(float(value)) if isinstance(value, Real) and abs(float(value)) < 2**53 else None
