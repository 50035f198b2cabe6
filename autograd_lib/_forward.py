"""Records one forward pass, and finds the parameters whose gradients the hooks would get wrong in it."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from curv._budget import Budget
from curv._capture import Call, Capture, Taps
from curv._capture.rules import mixes_examples, rule_for
from curv._capture.survey import GraphSurvey
from curv._errors import CurvError
from curv._graph.graph import Edge, edge_of, notes_on
from curv._tree import map_tensors, tensors_in
from curv._workload import Batch, Workload
from curv._workload.parameters import describe


class _Arguments(Batch):
    """A batch whose inputs are the `(args, kwargs)` that the user passed."""

    def feed(self, model: nn.Module, with_labels: bool) -> Any:
        return model(*self.inputs[0], **self.inputs[1])


class ModelCall:
    """One call of the model: its inputs, the number of examples, and the hooked layer calls that led to its output."""

    def __init__(self, taps: Taps, model: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self._model = model
        self._inputs = map_tensors(Tensor.detach, (args, kwargs))
        self.examples = next((len(tensor) for tensor in tensors_in(self._inputs) if tensor.ndim), 1)
        self._has_examples = bool(self._per_example(output))
        self._has_loss = any(tensor.requires_grad and not tensor.ndim for tensor in tensors_in(output))
        self._mark = object()  # put on the outputs' graph nodes, since holding them would keep the graph alive
        for tensor in tensors_in(output):
            if tensor.grad_fn and tensor.shape[:1] == (self.examples,):
                notes_on(tensor)[self._mark, tensor.output_nr] = True
        reasons = ((name, layer, mixes_examples(layer)) for name, layer in model.named_modules())
        self._mixing = [f"{describe(name, layer)}: {reason}" for name, layer, reason in reasons if reason]
        survey = GraphSurvey(taps, [edge_of(tensor) for tensor in tensors_in(output) if tensor.grad_fn]).counting(
            self.examples
        )
        self.calls = set(survey.calls).difference(survey.unplaced)
        self._strays = survey.strays.union(*(call.names.values() for call in survey.unplaced))

    def is_output(self, edge: Edge) -> bool:
        """Whether this graph edge is one of the model's outputs that has a row for each example."""
        node, number = edge
        return node is not None and (self._mark, number) in node.metadata

    def owns(self, call: Call) -> bool:
        """Whether this layer call can belong to this forward pass."""
        return call in self.calls or not self._strays.isdisjoint(call.names.values())

    def _per_example(self, output: Any) -> list[Tensor]:
        tensors = tensors_in(output)
        return [t for t in tensors if t.requires_grad and t.ndim and len(t) % self.examples == 0]

    def faulty(self, names: Collection[str], checked: set[str]) -> set[str]:
        """Those of `names` whose gradients would be wrong. Names not in `checked` are first tested against autograd."""
        if self._mixing:
            raise CurvError(f"The examples interact in {self._mixing[0]}.")
        used = {name for call in self.calls for name in call.names.values()}
        unchecked = set(names) - checked - self._strays
        if unchecked and (self._has_examples or self._has_loss) and self.examples > 1:

            def loss(output: Any, _: Any) -> Tensor:
                return torch.stack([part.sum() for part in self._per_example(output)]).sum()

            def own_loss(inputs: Any) -> Tensor:
                output = self._model(*inputs[0], **inputs[1])
                return next(tensor for tensor in tensors_in(output) if tensor.requires_grad and not tensor.ndim)

            if self._has_examples:
                workload = Workload(self._model, loss, unchecked)
            else:
                workload = Workload(self._model, None, unchecked, own_loss)
            with Capture(workload, Budget(None, workload.device)) as capture:
                tapped = capture.run(_Arguments(self._inputs, None, self.examples))
            self._strays |= capture.general | capture.relaid
            self._strays |= tapped.used - used  # hidden by a reentrant checkpoint
            checked |= tapped.used - self._strays
        return self._strays.intersection(names)

    def refusal(self, name: str) -> CurvError:
        """The error for a parameter that hooks cannot capture."""
        owner = name.rpartition(".")[0]
        layer = self._model.get_submodule(owner)
        cause = "has no rule"
        if rule_for(layer):
            cause = (
                "shares it with another operation, was added after the hooks, runs under a reentrant checkpoint, "
                "or does not have the examples on its first axis"
            )
        return CurvError(
            f"Hooks cannot capture `{name}`: {describe(owner, layer)} {cause}. Skip that layer with "
            "`mark_expensive`, or use `curv.per_example_grads` and `curv.analyze`, which can."
        )
