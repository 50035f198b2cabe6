"""Forward passes of the user's model and loss, with no hooks."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from curv._capture.taps import probing
from curv._errors import InputError
from curv._monitor.wrappers import is_sharded
from curv._rows import working_dtype
from curv._workload import rollback as state
from curv._workload.batch import Batch
from curv._workload.loss import Loss, LossFunction
from curv._workload.objective import Objective


@dataclass(eq=False)
class Evaluation:
    batch: Batch
    objective: Objective
    random_state: state.RandomState  # as it was before the pass

    @property
    def outputs(self) -> list[Tensor]:
        return self.objective.outputs


class Runner:
    """A context in which the model can be run any number of times, and after which it is as found.

    The caller's autocast applies to the model alone. With `precise`, the loss is computed in float64.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: LossFunction | None,
        params: str | Iterable[str] | None = None,
        precise: bool = True,
    ) -> None:
        self.parameters = state.select_parameters(model, params)
        self.model = state.unwrap(model)
        first = next(iter(self.parameters.values()))
        for name, parameter in self.parameters.items():
            if nn.parameter.is_lazy(parameter):
                raise InputError(f"`{name}` has no shape yet. Run the model once first.")
            if parameter.is_complex() or parameter.device != first.device or is_sharded(parameter):
                raise InputError(f"Parameters must be real, unsharded and on one device, and `{name}` is not.")
        self.device = first.device
        self._loss = Loss(loss, torch.float64 if precise else working_dtype(first.dtype))
        self._entries: list[tuple[state.ModelState, ExitStack]] = []  # it may be entered while it is open
        kind = self.device.type
        self._autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(state.differentiable(self.device))
            stack.callback(probing.reset, probing.set(True))
            stack.callback(state.RandomState(self.device).restore)
            found = state.ModelState(self.model)
            stack.callback(found.restore)
            self._entries.append((found, stack.pop_all()))
        return self

    def __exit__(self, *error: object) -> None:
        self._entries.pop()[1].close()

    @property
    def _cleanup(self) -> ExitStack:
        return self._entries[-1][1]

    def forward(self, batch: Batch, with_labels: bool = False) -> Any:
        self._entries[-1][0].lend()
        with ExitStack() as stack:
            stack.enter_context(state.without_reentrant_checkpoints())
            if self._autocast:  # a cached cast made under the caller's `no_grad` would have no gradient
                stack.enter_context(torch.autocast(self.device.type, self._autocast, cache_enabled=False))
            return batch.feed(self.model, with_labels)

    def evaluate(self, batch: Batch) -> Evaluation:
        """The model and any loss. The random state moves on, as in the user's own loop."""
        random_state = state.RandomState(self.device)
        return Evaluation(batch, self._loss.objective(self.forward, batch.copied_to(self.device)), random_state)

    def replay(self, evaluation: Evaluation, batch: Batch) -> Objective:
        """Another batch, with the dropout masks of `evaluation`."""
        with evaluation.random_state.replayed():
            return self.evaluate(batch).objective
