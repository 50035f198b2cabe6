"""Runs the user's loss function or training step, and describes the result as an `Objective`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from curv._errors import CurvError, InputError, attempt, from_signal_handler
from curv._graph import graph
from curv._graph.custom_functions import make_repeatable
from curv._graph.grouping import GUESSES
from curv._graph.lineage import Lineage, is_data
from curv._state.random_state import draws_undone
from curv._tree import map_tensors
from curv._workload import mean_or_sum
from curv._workload.batch import USE_STEP, Batch, accepts, select_examples
from curv._workload.gates import Gates
from curv._workload.inference_path import keeping_inference_paths
from curv._workload.loss_watcher import LossWatcher
from curv._workload.objective import Objective
from curv._workload.step_objective import StepObjective
from curv._workload.trace import Trace

LossFunction = Callable[[Any, Any], Tensor]
Forward = Callable[[Batch], Any]


def _map_outputs(function: Callable[[Tensor], Tensor], output: Any) -> Any:
    return map_tensors(lambda tensor: function(tensor) if tensor.is_floating_point() else tensor, output)


def checked(value: Any, size: int) -> Tensor:
    """Returns the loss as a scalar or as (size,), or raises if it is neither."""
    if not isinstance(value, Tensor):
        raise InputError(f"The loss must return a tensor, not a {type(value).__name__}.")
    if value.ndim and len(value) == value.numel() == size:
        return value if value.ndim == 1 else value.flatten()
    if value.numel() != 1:
        raise InputError(
            f"The loss must return a scalar or one loss for each of the {size} examples, not shape "
            f"{tuple(value.shape)}. Sum or average over the other axes."
        )
    return value.squeeze() if value.ndim else value


def _no_gradient() -> CurvError:
    return CurvError(
        "The loss does not depend on a differentiable output of the model. Look for a `detach`, an `argmax` or "
        "a `no_grad`."
    )


class OutputLoss:
    """A loss of the form `function(output, targets)`, computed in `dtype`."""

    def __init__(self, function: LossFunction, dtype: torch.dtype, trace: Trace | None = None) -> None:
        if isinstance(function, type) or not callable(function):
            raise InputError(f"`loss` must be a callable such as `nn.CrossEntropyLoss()`, not {function!r}.")
        self._function, self._dtype, self._trace = function, dtype, trace or Trace()
        self._reduction: str | None = None
        self._takes_whole_output = type(function).__module__ != nn.MSELoss.__module__
        if not self._takes_whole_output:
            self._reduction = "sum" if function.reduction == "sum" else "mean"  # type: ignore[attr-defined]

    def plain(self, output: Any, batch: Batch) -> Tensor:
        """Computes the loss as the user's loop does, with no change of precision."""
        return self._on_output_or_logits(lambda given: checked(self._call(given, batch.targets), batch.size), output)

    def objective(self, output: Any, batch: Batch) -> Objective:
        return self._on_output_or_logits(partial(self._applied, batch=batch), output)

    def _call(self, output: Any, targets: Any) -> Tensor:
        try:
            with self._trace.watched():
                return self._function(output, targets)
        except TypeError as error:
            if from_signal_handler(error) or accepts(self._function, output, targets):
                raise
            raise InputError(f"`loss` is called as `loss(output, targets)`. {USE_STEP}") from error

    def _on_output_or_logits(self, apply: Callable[[Any], Any], output: Any) -> Any:
        """Calls `apply` on the model's output, or on its `.logits` if the loss does not accept the whole."""
        if isinstance(output, Tensor) or not isinstance(getattr(output, "logits", None), Tensor):
            return apply(output)
        if self._takes_whole_output:
            # Try the whole output first: on the logits, a loss that uses `output[0]` would silently take one example.
            with attempt():
                return apply(output)
        result = apply(output.logits)
        self._takes_whole_output = False
        return result

    def _applied(self, output: Any, batch: Batch) -> Objective:
        pairs: list[tuple[Tensor, GradientEdge]] = []
        copies: dict[graph.Edge, Tensor] = {}

        def enter(tensor: Tensor) -> Tensor:
            # A node of its own for each output, even if one is computed from another or the loss overwrites it.
            entered = tensor.to(torch.promote_types(tensor.dtype, self._dtype), copy=True)
            if entered.requires_grad:
                pairs.append((tensor, get_gradient_edge(entered)))
                copies[graph.edge_of(entered)] = entered
            return entered

        entered = _map_outputs(enter, output)
        if pairs:
            batch.require_same_length([tensor for tensor, _ in pairs])
        with LossWatcher(self._dtype, widen=any(tensor.dtype != self._dtype for tensor, _ in pairs)) as watcher:
            value = checked(self._call(entered, batch.targets), batch.size)
        if not value.requires_grad:
            raise _no_gradient()
        met = graph.reaches(graph.edge_of(value), [point[:2] for _, point in pairs])
        used = [pair for pair in pairs if pair[1][:2] in met]
        follows_outputs = graph.Ancestry({node for node, _ in met}.__contains__)
        outputs, points = [tensor for tensor, _ in used], [point for _, point in used]
        find = partial(self._find_reduction, output, batch)
        inner = [copies[point[:2]] for point in points], watcher.terms, watcher.students, watcher.unreduced
        return Objective(batch.size, value, outputs, points, *inner, find, follows_outputs)

    def _find_reduction(self, output: Any, batch: Batch, objective: Objective) -> str:
        """Tells a mean from a sum, by running the loss on a duplicated batch if need be."""

        def copied(copies: int, shrink: float = 0.0) -> tuple[Any, Batch]:
            def repeated(tensor: Tensor) -> Tensor:
                tensor = tensor.detach().to(self._dtype).lerp(tensor.new_tensor(0.5, dtype=self._dtype), shrink)
                tensor = torch.cat([tensor] * copies) if tensor.ndim and len(tensor) % batch.size == 0 else tensor
                return tensor.requires_grad_()

            index = torch.arange(batch.size, device="cpu").repeat(copies)
            targets = select_examples(batch.targets, batch.size, index)
            return _map_outputs(repeated, output), Batch(None, targets, len(index))

        def value_of(copies: int, shrink: float) -> float:
            outputs, twin = copied(copies, shrink)
            with torch.no_grad(), LossWatcher(self._dtype, widen=True):
                return float(self._function(outputs, twin.targets))

        if named := mean_or_sum.named_by_call(objective):
            return named
        if not self._reduction:
            with draws_undone(objective.value.device):
                self._reduction = mean_or_sum.by_values(objective, value_of)
                if self._reduction == "neither":
                    self._reduction = mean_or_sum.by_graphs(lambda copies: self._applied(*copied(copies)))
        return self._reduction or "mean"


class StepLoss:
    """A loss that `step(batch)` computes together with the model. Its cross-entropy is computed in `dtype`.

    It adds the names of the modules whose outputs the loss uses to `lead_to_loss`."""

    def __init__(
        self, model: nn.Module, parameters: Mapping[str, Tensor], dtype: torch.dtype, lead_to_loss: set[str]
    ) -> None:
        self._model, self._parameters, self._dtype, self._lead_to_loss = model, parameters, dtype, lead_to_loss
        self._reduction: str | None = None
        self.guesses = GUESSES

    def objective(self, step: Forward, batch: Batch, again: Callable[[Batch], Objective]) -> StepObjective | None:
        """Runs the step. Returns None if it must be run again, because the loss uses an output that was not kept.

        `again` evaluates another batch from the same model state."""
        lineage = Lineage(self._model, (batch.inputs, batch.targets))
        gates = Gates(self._lead_to_loss)
        watcher = LossWatcher(self._dtype, False, gates)
        with keeping_inference_paths, gates.on(self._model), lineage, watcher:
            value = checked(step(batch), batch.size)
        if not value.requires_grad:
            raise _no_gradient()
        make_repeatable(value)
        last = gates.pop_last_before(value)
        self._lead_to_loss.update(gates.names[edge] for edge in last if edge in gates.names)
        if len(kept := [pair for pair in last.values() if pair is not None]) < len(last):
            return None
        outputs, entered = [output for output, _ in kept], [gated for _, gated in kept]
        points = [GradientEdge(*edge) for edge in last]
        find = partial(self._find_reduction, again, batch)
        watched = watcher.terms, watcher.students, watcher.unreduced
        common = batch.size, value, outputs, points, entered, *watched, find, is_data
        return StepObjective(*common, gates, self._parameters, self.guesses, batch.sources)

    def _find_reduction(self, again: Callable[[Batch], Objective], batch: Batch, objective: Objective) -> str:
        """Returns `mean` or `sum`. Whether each example has its own term is checked later, on the graph."""
        if named := mean_or_sum.named_by_call(objective):
            return named
        if objective.softmax_terms and all(term.reduction == "mean" for term in objective.softmax_terms):
            return "mean"
        if not self._reduction:
            few = torch.arange(min(batch.size, 2), device="cpu")
            with draws_undone(objective.value.device):
                found = mean_or_sum.by_graphs(lambda copies: again(batch.select(few.repeat(copies))))
            found = mean_or_sum.by_slopes(objective) if found == "neither" else found
            self._reduction = "sum" if found == "sum" else "mean"
        return self._reduction
