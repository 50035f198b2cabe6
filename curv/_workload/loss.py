"""Applying the user's loss to the model's output, in whatever form either comes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from curv._errors import CurvError, InputError
from curv._torch import sequence_number
from curv._workload import graph
from curv._workload.batch import Batch, select_examples
from curv._workload.loss_watcher import LossWatcher
from curv._workload.objective import Objective
from curv._workload.rollback import RandomState
from curv._workload.tree import map_tensors, tensors_in

LossFunction = Callable[[Any, Any], Tensor]


def _map_outputs(function: Callable[[Tensor], Tensor], output: Any) -> Any:
    return map_tensors(lambda tensor: function(tensor) if tensor.is_floating_point() else tensor, output)


def _checked(value: Any, size: int) -> Tensor:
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


def _before_cast(logits: Tensor) -> GradientEdge:
    """Under mixed precision, accelerate returns a float32 copy of the logits that the loss has used."""
    node, _ = graph.edge_of(logits)
    is_cast = graph.kind_of(node) == "ToCopyBackward0"
    return GradientEdge(*node.next_functions[0]) if is_cast else get_gradient_edge(logits)


def _used(value: Tensor, pairs: list[tuple[Tensor, GradientEdge]]) -> tuple[list[Tensor], list[GradientEdge]]:
    met = graph.reaches(graph.edge_of(value), [point[:2] for _, point in pairs])
    if not met:
        raise CurvError(
            "The loss does not depend on a differentiable output of the model. Look for a `detach`, an `argmax` or "
            "a `no_grad`; a model that computes its own loss must also return its `logits`."
        )
    pairs = [pair for pair in pairs if pair[1][:2] in met]
    return [output for output, _ in pairs], [point for _, point in pairs]


class Loss:
    """A user's loss, computed in `dtype`. `None` stands for the model's own, as in Hugging Face models."""

    def __init__(self, function: LossFunction | None, dtype: torch.dtype) -> None:
        if isinstance(function, type) or not (function is None or callable(function)):
            raise InputError(f"`loss` must be a callable such as `nn.CrossEntropyLoss()`, not {function!r}.")
        self._function, self._dtype = function, dtype
        self._reduction: str | None = None
        self._takes_whole_output = type(function).__module__ != nn.MSELoss.__module__
        if not self._takes_whole_output:
            self._reduction = "sum" if function.reduction == "sum" else "mean"  # type: ignore[union-attr]

    def objective(self, forward: Callable[[Batch, bool], Any], batch: Batch) -> Objective:
        """`forward(batch, with_labels)` runs the model."""
        if self._function is None:
            return self._inside_model(forward, batch)
        output = forward(batch, False)
        if isinstance(output, Tensor) or not isinstance(getattr(output, "logits", None), Tensor):
            return self._applied(output, batch)
        if self._takes_whole_output:
            # First the whole, because a loss that means the logits by `output[0]` would also run on them.
            try:
                return self._applied(output, batch)
            except Exception:
                objective = self._applied(output.logits, batch)
                self._takes_whole_output = False
                return objective
        return self._applied(output.logits, batch)

    def _applied(self, output: Any, batch: Batch) -> Objective:
        assert self._function is not None
        pairs = []

        def enter(tensor: Tensor) -> Tensor:
            # A node of its own for each output, even if one is computed from another or the loss overwrites it.
            entered = tensor.to(torch.promote_types(tensor.dtype, self._dtype), copy=True)
            if entered.requires_grad:
                pairs.append((tensor, get_gradient_edge(entered)))
            return entered

        first_node = sequence_number()
        entered = _map_outputs(enter, output)
        with LossWatcher(self._dtype, widen=any(tensor.dtype != self._dtype for tensor, _ in pairs)) as watcher:
            value = _checked(self._function(entered, batch.targets), batch.size)
        return Objective(
            batch.size,
            value,
            *_used(value, pairs),
            watcher.terms,
            partial(self._find_reduction, partial(self._compare_with_duplicate, output, batch)),
            lambda: self._applied(_map_outputs(lambda tensor: tensor.detach().requires_grad_(), output), batch),
            first_node,
        )

    def _inside_model(self, forward: Callable[[Batch, bool], Any], batch: Batch) -> Objective:
        with LossWatcher(self._dtype, widen=False) as watcher:
            output = forward(batch, True)
        if isinstance(output, tuple):  # as with `return_dict=False`
            value, logits = output[0], output[1:2]
        else:
            fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
            value, logits = (
                fields.get("loss"),
                tuple(field for key, field in fields.items() if key.endswith("logits")),
            )
        if not isinstance(value, Tensor) or value.numel() not in (1, batch.size):
            raise InputError("The model returned no `loss`. Pass `loss`, or put `labels` in the batch.")
        value = _checked(value, batch.size)
        pairs = [(tensor, _before_cast(tensor)) for tensor in tensors_in(logits) if tensor.requires_grad]

        def compare(objective: Objective) -> str | None:
            if watcher.terms and all(term.reduction == "mean" for term in watcher.terms):
                return "mean"
            with torch.no_grad(), RandomState(value.device).replayed():
                twice = forward(batch.select(torch.arange(batch.size).repeat(2)), True)
            twice = (
                twice[0] if isinstance(twice, tuple) else twice["loss"] if isinstance(twice, Mapping) else twice.loss
            )
            # Dropout draws other masks for the duplicate, so take the nearer of the two.
            return None if not value else "sum" if twice / value > 2**0.5 else "mean"

        reduction = partial(self._find_reduction, compare)
        return Objective(batch.size, value, *_used(value, pairs), watcher.terms, reduction, None)

    def _find_reduction(self, compare: Callable[[Objective], str | None], objective: Objective) -> str:
        for term in objective.softmax_terms:
            if term.result is objective.value and objective.steps_to(term) <= graph.REARRANGING:
                return term.reduction
        self._reduction = self._reduction or compare(objective)
        return self._reduction or "mean"

    def _compare_with_duplicate(self, output: Any, batch: Batch, objective: Objective) -> str | None:
        """A duplicated batch leaves a mean as it is, and doubles a sum. `None` if the loss is zero either way."""
        assert self._function is not None
        size, index = batch.size, torch.arange(batch.size).repeat(2)

        def value(copies: int, shrink: float) -> float:
            def repeated(tensor: Tensor) -> Tensor:
                tensor = tensor.detach().to(self._dtype).lerp(tensor.new_tensor(0.5, dtype=self._dtype), shrink)
                return torch.cat([tensor] * copies) if tensor.ndim and len(tensor) % size == 0 else tensor

            targets = select_examples(batch.targets, size, index[: copies * size])
            with torch.no_grad(), LossWatcher(self._dtype, widen=True):
                return float(self._function(_map_outputs(repeated, output), targets))  # type: ignore[misc]

        try:
            shrink = 0.0 if objective.value else 0.5  # move away from a perfect fit
            once = value(1, shrink) if shrink else float(objective.value.detach())
            twice = value(2, shrink)
        except (RuntimeError, ValueError, IndexError):  # the loss holds something of the batch's length
            return objective.reduction_in_graph()
        if not once:
            return None
        return {1.0: "mean", 2.0: "sum"}.get(round(twice / once, 3), "neither")
