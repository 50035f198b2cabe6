"""What the user trains, in a form that can be run any number of times."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from curv import _torch
from curv._errors import InputError
from curv._rows import working_dtype
from curv._workload.batch import Batch, batches_in
from curv._workload.loss import Loss, LossFunction
from curv._workload.objective import Objective
from curv._workload.parameters import Patterns, select_parameters
from curv._workload.rollback import ModelState, RandomState, differentiable

TrainingStep = Callable[[Any], Any]

# Not a ContextVar, which autograd's device threads would not see when they rerun a checkpointed block.
open_workloads: list["Workload"] = []


def is_borrowed(module: nn.Module) -> bool:
    """Whether curv itself is running the module, so that hooks which follow the user's passes stand aside."""
    return any(module in workload.modules for workload in open_workloads)


@dataclass(eq=False)
class Evaluation:
    batch: Batch
    objective: Objective
    random_state: RandomState  # as it was before the pass

    @property
    def outputs(self) -> list[Tensor]:
        return self.objective.outputs


class Workload:
    """A model, its chosen parameters and its loss. It runs inside `with`, after which the model is as found.

    The autocast that is on when it is made applies to the model alone. With `precise`, the loss is computed in
    float64. It may be entered while it is open.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: LossFunction | None,
        params: Patterns = None,
        training_step: TrainingStep | None = None,
        precise: bool = True,
    ) -> None:
        self.parameters = select_parameters(model, params)
        self.model = _torch.unwrap(model)
        self.modules = set(self.model.modules())
        first = next(iter(self.parameters.values()))
        for name, parameter in self.parameters.items():
            if nn.parameter.is_lazy(parameter):
                raise InputError(f"`{name}` has no shape yet. Run the model once first.")
            if parameter.is_complex() or parameter.device != first.device or _torch.is_sharded(parameter):
                raise InputError(f"Parameters must be real, unsharded and on one device, and `{name}` is not.")
        self.device = first.device
        self._loss_function, self._training_step = loss, training_step
        kind = self.device.type
        self._autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self._start(precise)

    def _start(self, precise: bool) -> None:
        self.precise = precise
        dtype = torch.float64 if precise else working_dtype(next(iter(self.parameters.values())).dtype)
        self._loss = Loss(self._loss_function, dtype)
        self._entries: list[tuple[ModelState, ExitStack]] = []

    def fresh(self, precise: bool | None = None) -> "Workload":
        """A closed copy that has learnt nothing about the loss, for trials on too few examples to learn from."""
        twin = copy.copy(self)
        twin._start(self.precise if precise is None else precise)
        return twin

    def __enter__(self) -> "Workload":
        with ExitStack() as stack:
            stack.enter_context(differentiable(self.device))
            open_workloads.append(self)
            stack.callback(open_workloads.remove, self)
            stack.callback(RandomState(self.device).restore)
            found = ModelState(self.model)
            stack.callback(found.restore)
            self._entries.append((found, stack.pop_all()))
        return self

    def __exit__(self, *error: object) -> None:
        self._entries.pop()[1].close()

    @property
    def cleanup(self) -> ExitStack:
        """Closed when the innermost `with` ends."""
        return self._entries[-1][1]

    def batch(self, batch: Any) -> Batch:
        """One batch as the user's loader yields it."""
        return Batch.parse(batch)

    def batches(self, data: Any) -> Iterator[Batch]:
        """`data` is one batch, or an iterable of batches."""
        return batches_in(data)

    def forward(self, batch: Batch, with_labels: bool = False) -> Any:
        self._entries[-1][0].lend()
        with ExitStack() as stack:
            stack.enter_context(_torch.without_reentrant_checkpoints)
            if self._autocast:  # a cached cast made under the caller's `no_grad` would have no gradient
                stack.enter_context(torch.autocast(self.device.type, self._autocast, cache_enabled=False))
            return batch.feed(self.model, with_labels)

    def evaluate(self, batch: Batch) -> Evaluation:
        """The model and the loss. The random state moves on, as in the user's own loop."""
        random_state = RandomState(self.device)
        return Evaluation(batch, self._loss.objective(self.forward, batch.copied_to(self.device)), random_state)

    def replay(self, evaluation: Evaluation, batch: Batch) -> Objective:
        """Another batch, with the dropout masks of `evaluation`."""
        with evaluation.random_state.replayed():
            return self.evaluate(batch).objective
