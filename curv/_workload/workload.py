"""What the user trains, in a form that can be run any number of times."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from curv import _torch
from curv._errors import InputError, attempt
from curv._graph.custom_functions import make_repeatable
from curv._graph.grouping import GUESSES
from curv._rows import working_dtype
from curv._state.model_state import ModelState, gradients_set_aside
from curv._state.random_state import RandomState, draws_undone, rewinder
from curv._state.reachable import Reachable
from curv._tree import branches, tensors_in
from curv._workload.batch import Batch, batches_in, is_batch
from curv._workload.counting import ExampleCounter, in_one_unit, may_hold_sources
from curv._workload.grad_mode import differentiable
from curv._workload.loss import LossFunction, OutputLoss, StepLoss
from curv._workload.objective import Objective
from curv._workload.parameters import Patterns, select_parameters
from curv._workload.step_objective import StepObjective
from curv._workload.trace import Trace
from curv._workload.training_step import TrainingStep, loss_in_output, loss_in_result, shadowed, step_of

# Not a ContextVar, which autograd's device threads would not see when they rerun a checkpointed block.
open_workloads: list["Workload"] = []


def is_borrowed(module: nn.Module) -> bool:
    """Whether curv itself is running the module, so that hooks for the user's own passes should ignore it."""
    return bool(open_workloads) and any(module in workload.modules for workload in open_workloads)


@dataclass(eq=False)
class Evaluation:
    batch: Batch
    objective: Objective
    random_state: RandomState  # as it was before the pass
    may_have_custom_functions: bool = True

    @property
    def outputs(self) -> list[Tensor]:
        return self.objective.outputs


class Workload:
    """A model, its chosen parameters and its loss. It runs inside `with`, after which the model is as found.

    The autocast that is on when it is made applies to the model alone. With `precise`, the loss is computed in
    float64, if the device has it. It may be entered while it is open.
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
            if parameter.is_complex():
                raise InputError(
                    f"Parameters must be real, and `{name}` is complex. Leave it out with `params`, or keep it as real "
                    "pairs and call `torch.view_as_complex` in `forward`."
                )
            if parameter.device != first.device or _torch.is_sharded(parameter):
                raise InputError(
                    f"Parameters must be unsharded and on one device, and `{name}` is not. Choose `params`."
                )
        self.device = first.device
        self.loss_function, self.training_step = loss, step_of(self.model, loss, training_step)
        self.given_step = training_step
        self._wrappers = [
            module for module in (model, _torch.compiled_inner(model)) if isinstance(module, DistributedDataParallel)
        ]
        self._counter = ExampleCounter()
        kind = self.device.type
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self._lead_to_loss: set[str] = set()  # shared with fresh copies: it only spares memory
        self._outside = Reachable([self.model, loss, training_step])
        self.keeps_tf32 = False  # for timing, which needs the user's own settings
        self._changed: set[int] = set()  # the tensors that passes wrote to; shared with fresh copies
        self._entries: list[tuple[ModelState, ExitStack]] = []
        self._start(precise)

    def _start(self, precise: bool) -> None:
        self.precise = precise
        dtype = (
            _torch.widest_float(self.device) if precise else working_dtype(next(iter(self.parameters.values())).dtype)
        )
        self.trace = Trace()
        self._output_loss = None if self.loss_function is None else OutputLoss(self.loss_function, dtype, self.trace)
        self._step_loss = StepLoss(self.model, self.parameters, dtype, self._lead_to_loss)
        self.by_outputs = self._output_loss is not None  # until the loss turns out to need more

    def also_restore(self, hooks: Iterable[Any], ignored: Iterable[Any]) -> None:
        """From the next `with` on, put back the state that `hooks` lead to as well, unless it lies behind `ignored`."""
        self._outside = Reachable([self.model, self.loss_function, self.given_step], hooks, ignored)

    def forget(self) -> None:
        """Drop what it has learnt about the loss."""
        self._start(self.precise)

    def fresh(self, precise: bool | None = None) -> "Workload":
        """A closed copy that has learnt nothing about the loss, for trials on too few examples to learn from."""
        twin = copy.copy(self)
        twin._entries = []
        twin._start(self.precise if precise is None else precise)
        return twin

    def __enter__(self) -> "Workload":
        with ExitStack() as stack:
            stack.enter_context(differentiable(self.device, self.keeps_tf32))
            open_workloads.append(self)
            stack.callback(open_workloads.remove, self)
            stack.enter_context(draws_undone(self.device, self._outside.generators))
            found = ModelState(self.model, self._outside)
            stack.enter_context(gradients_set_aside(found.tensors))
            stack.callback(found.restore)
            self._entries.append((found, stack.pop_all()))
        return self

    def __exit__(self, *error: object) -> None:
        self._changed.update(self.state.undo_log.changed)
        self._entries.pop()[1].close()

    @property
    def changes_tensors(self) -> bool:
        """Whether a pass in an earlier `with` wrote to a weight. Its graph is then wrong once that is put back."""
        return bool(self._changed)

    @property
    def state(self) -> ModelState:
        """As the innermost `with` found it."""
        return self._entries[-1][0]

    @property
    def cleanup(self) -> ExitStack:
        """Closed when the innermost `with` ends."""
        return self._entries[-1][1]

    def batch(self, batch: Any) -> Batch:
        """One batch as the user's loader yields it."""
        if isinstance(batch, Batch):
            return batch
        count = self._counter.for_step if self.training_step else self._counter.for_loss
        return count(batch, self._trial_objective)

    def _trial_objective(self, batch: Batch) -> Objective:
        with self.fresh() as trial:
            return trial.step_objective(batch)

    def is_batch(self, data: Any) -> bool:
        """Whether `data` is one batch, not an iterable of them."""
        if isinstance(data, Batch) or self.training_step is None:
            return isinstance(data, Batch) or is_batch(data)
        parts = data if isinstance(data, tuple | list) and all(isinstance(part, Tensor) for part in data) else ()
        readings: tuple[Any, ...] = ()  # the step knows which is a batch
        if len({(part.shape[1:], part.dtype) for part in parts}) == 1:  # fields, or bare batches
            readings = data, data[0]
        elif may_hold_sources(data):  # or batches, of which the last is short
            readings = data[0], data
        for candidate in readings:
            with attempt(), self.fresh() as trial:
                trial.evaluate(trial.batch(candidate))
                return candidate is data
        is_record = bool(branches(data)) and (hasattr(data, "num_nodes") or not isinstance(data, Iterable))
        return (
            isinstance(data, Tensor) or is_batch(data) or (is_record and not isinstance(data, torch.utils.data.Dataset))
        )

    def batches(self, data: Any, name: str = "data") -> Iterator[Batch]:
        """`data` is one batch, or an iterable of batches. A DataLoader's own generator is rewound with the workload."""
        is_loader = isinstance(data, DataLoader) and self._entries
        for owner in (data, data.sampler, getattr(data.batch_sampler, "sampler", None)) if is_loader else ():
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                self.cleanup.callback(rewinder(generator))
        yield from in_one_unit(map(self.batch, [data] if self.is_batch(data) else batches_in(data, name)))

    def training_loss(self, batch: Batch) -> Tensor:
        """The scalar that the user's own loop descends, on the live model, with nothing restored."""
        batch = batch.copied_to(self.device)
        if self._output_loss is None:
            return self._run(batch).mean()
        output = self._run(batch)
        with self._autocast():
            return self._output_loss.plain(output, batch).mean()

    def _autocast(self) -> AbstractContextManager[Any]:
        """The caller's. A cached cast made under their `no_grad` would have no gradient."""
        return torch.autocast(self.device.type, self.autocast, cache_enabled=False) if self.autocast else nullcontext()

    def _run(self, batch: Batch) -> Any:
        """The model's output if there is a loss function, and else the loss."""
        with ExitStack() as stack:
            stack.enter_context(self._autocast())
            stack.enter_context(self.trace.watched())
            if self.training_step is None:
                output = batch.feed(self.model, with_labels=self._output_loss is None)
                return output if self._output_loss else loss_in_output(output, batch.size)
            for wrapper in self._wrappers:  # the step may call DDP, which would wait for the other ranks
                stack.enter_context(shadowed(wrapper, "forward", wrapper.module.__call__))
            return loss_in_result(self.training_step(batch.inputs))

    def _step(self, batch: Batch) -> Tensor:
        result = self._run(batch)
        return self._output_loss.objective(result, batch).value if self._output_loss else result

    @contextmanager
    def _from_the_start(self) -> Iterator[None]:
        """A pass on the model as it was found, whose graph can be backpropagated any number of times."""
        self.state.reset_with_cloned_buffers()
        with _torch.without_reentrant_checkpoints, _torch.plain_rnns, self.state.undo_log.recording():
            yield

    def step_objective(self, batch: Batch) -> StepObjective:
        """The loss of any form, taken as a training step."""
        random_state = RandomState(self.device)
        with self._from_the_start():
            if objective := self._step_loss.objective(self._step, batch.copied_to(self.device), self.step_objective):
                return objective
        random_state.restore()
        return self.step_objective(batch)

    def evaluate(self, batch: Batch, may_have_custom_functions: bool = True) -> Evaluation:
        """The model and the loss. The random state moves on, as in the user's own loop."""
        random_state = RandomState(self.device)
        if self._output_loss and self.by_outputs:
            placed = batch.copied_to(self.device)
            with self._from_the_start():
                objective = self._output_loss.objective(self._run(placed), placed)
            if objective.has_examples_first and not objective.reached_directly(self.parameters):
                has_custom_functions = may_have_custom_functions and make_repeatable(objective.value)
                return Evaluation(batch, objective, random_state, has_custom_functions)
            del objective
            self.by_outputs = False
            random_state.restore()
        return Evaluation(batch, self.step_objective(batch), random_state)

    def model_outputs(self, batch: Batch) -> list[Tensor]:
        """The differentiable ones, without the loss. Only for a workload that goes `by_outputs`."""
        with self._from_the_start():
            return [output for output in tensors_in(self._run(batch.copied_to(self.device))) if output.requires_grad]

    @contextmanager
    def time_first(self) -> Iterator[None]:
        """Look for the examples on the outputs' second axis: from now on, unless the block fails."""
        before = self.by_outputs, self._step_loss.guesses
        self.by_outputs, self._step_loss.guesses = False, tuple(guess for guess in GUESSES if guess[0])
        try:
            yield
        except BaseException:
            self.by_outputs, self._step_loss.guesses = before
            raise

    def replay(self, evaluation: Evaluation, batch: Batch) -> Objective:
        """Another batch, with the dropout masks of `evaluation`."""
        with evaluation.random_state.replayed():
            # Searching each graph for custom Functions would take a tenth of a recurrent model's time.
            return self.evaluate(batch, evaluation.may_have_custom_functions).objective
