"""`add_hooks` and its companions, which store activations and backprops from the user's own passes."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from autograd_lib._forward import ModelCall
from autograd_lib._hooks import ClassicHooks
from autograd_lib._loss import couples_examples
from curv._capture import Call
from curv._capture.survey import GraphSurvey
from curv._errors import CurvError, InteractionError
from curv._graph import graph
from curv._rows import Rows, Stacks, Term
from curv._torch import BackwardCall, before_backward, uncopied
from curv._workload.parameters import describe


class LayerBackprop(NamedTuple):
    """The input and the output gradient of one call of a layer, in one backward pass."""

    call: Call
    inputs: Tensor | None
    backprops: Tensor


class CapturedPasses(ClassicHooks):
    """The hooks of `add_hooks`, with what they stored.

    `gradient_pass` comes from `loss.backward()`, and `root_passes` from `backprop_hess`.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.latest: ModelCall | None = None
        self.gradient_pass: list[LayerBackprop] = []
        self.root_passes: list[list[LayerBackprop]] = []
        self.expand = False  # whether the loss of the root passes has a term for each position
        self.loss_type = "mean"
        self._checked: set[str] = set()
        self._inputs: WeakKeyDictionary[Call, Tensor] = WeakKeyDictionary()
        self._root_pass: list[LayerBackprop] | None = None
        self.hooks.enter_context(uncopied(model.register_forward_hook(self._after_model, with_kwargs=True)))
        self.used_by_loss: set[str] = set()  # the parameters that the loss uses directly, outside their layers
        self.loss_couples = False
        self._couples: dict[tuple[type, ...], bool] = {}  # cached by the types of the loss's graph nodes
        self._listener = self._before_backward  # `before_backward` holds only a weak reference
        self.hooks.enter_context(before_backward(self._listener))

    def _before_backward(self, backward: BackwardCall) -> None:
        """Before the graph is freed, note whether the loss uses parameters directly or couples examples."""
        roots, gradients, _ = backward
        if not (self.listening and self.latest and all(isinstance(root, Tensor) and root.grad_fn for root in roots)):
            return
        edges = list(map(graph.edge_of, roots))
        survey = GraphSurvey(self, edges)
        if self.latest.calls.isdisjoint(survey.calls):
            return
        self.used_by_loss |= survey.strays
        outputs = {edge for node in survey.nodes for edge in node.next_functions if self.latest.is_output(edge)}
        nodes = list(graph.walk(edges, stop=outputs))
        outputs.intersection_update(edge for node in nodes for edge in node.next_functions)
        if outputs and not any(map(graph.is_foreign, nodes)):  # a custom backward may run only once
            if (kinds := tuple(map(type, nodes))) not in self._couples:
                self._couples[kinds] = couples_examples(dict(zip(edges, gradients, strict=True)), outputs)
            self.loss_couples |= self._couples[kinds]

    def _after_model(self, model: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self.listening and torch.is_grad_enabled():
            self.latest = ModelCall(self, model, args, kwargs, output)

    def forward(self, layer: nn.Module, inputs: Tensor, output: Tensor) -> None:
        layer.activations, layer.output = inputs, output.detach().clone()

    def backward(self, call: Call, inputs: Tensor | None, backprops: Tensor) -> None:
        # Copies, because scripts refill their input buffers and scale `backprops_list` in place.
        if inputs is not None and call not in self._inputs:
            self._inputs[call] = inputs.clone()
        inputs = self._inputs.get(call)
        if self._root_pass is None:
            self.gradient_pass.append(LayerBackprop(call, inputs, backprops))
            vars(call.layer).setdefault("backprops_list", []).append(backprops.clone())
        else:
            self._root_pass.append(LayerBackprop(call, inputs, backprops))

    @contextmanager
    def root_pass(self) -> Iterator[list[LayerBackprop]]:
        """Within the block, backprops go to the yielded list instead of `gradient_pass`."""
        self._root_pass = []
        try:
            yield self._root_pass
        finally:
            self._root_pass = None

    def parameters(self, module: nn.Module, with_expensive: bool) -> dict[str, nn.Parameter]:
        """The module's trainable parameters. One that hooks cannot capture raises, unless it is marked expensive."""
        if self.latest is None:
            raise CurvError("No forward pass was captured. Run `model(inputs)` after `add_hooks(model)`.")
        own = set(module.parameters())
        marked = (layer for layer in self.model.modules() if getattr(layer, "expensive", False))
        expensive = {parameter for layer in marked for parameter in layer.parameters()}
        chosen = {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad and parameter in own and (with_expensive or parameter not in expensive)
        }
        faulty = self.latest.faulty(chosen, self._checked)
        for name, parameter in chosen.items():
            if name in faulty and parameter not in expensive:
                raise self.latest.refusal(name)
        return {name: parameter for name, parameter in chosen.items() if name not in faulty}

    @property
    def scale(self) -> int:
        """The factor that turns backprops of the user's loss into those of each example's loss."""
        return self.latest.examples if self.latest and self.loss_type == "mean" else 1

    def gradient_rows(self, parameters: Mapping[str, Tensor]) -> dict[str, Rows]:
        """The rows of the per-example gradients."""
        assert self.latest is not None
        calls = [record.call for record in self.gradient_pass]
        if self.latest.calls.isdisjoint(calls):
            raise CurvError("The last forward pass has no backprops. Call `loss.backward()` after it.")
        if len(set(calls)) < len(calls) or not all(map(self.latest.owns, calls)):
            raise CurvError(
                "The backprops come from more than one pass. Call `clear_backprops(model)`, and then run one "
                "`model(inputs)` and one `loss.backward()`."
            )
        if name := next((name for name in parameters if name in self.used_by_loss), None):
            raise CurvError(
                f"The loss uses `{name}` directly, as a penalty does, and hooks do not see that part of its gradient. "
                "Give the penalty a `backward()` call of its own, or use `curv.per_example_grads` and `curv.analyze`."
            )
        if self.loss_couples:
            raise InteractionError(
                "The loss couples the examples, as contrastive, Dice and root-mean-square losses do, so none has a "
                "gradient of its own. Compute the loss separately for each example."
            )
        found = self._rows(self.gradient_pass, parameters)
        return {name: rows.scaled(self.scale) for name, rows in found.items()}

    def root_rows(self, parameters: Mapping[str, Tensor]) -> dict[str, Rows]:
        """The rows V with H = VᵀV / n."""
        assert self.latest is not None
        if not self.root_passes or self.latest.calls.isdisjoint(a.call for a in self.root_passes[0]):
            raise CurvError("The last forward pass has no curvature. Call `backprop_hess(output, hess_type)`.")
        stacks = Stacks()
        for records in self.root_passes:
            for name, rows in self._rows(records, parameters).items():
                stacks.add(name, rows, keep_factors=True)
        return stacks.joined()

    def _rows(self, records: Collection[LayerBackprop], parameters: Mapping[str, Tensor]) -> dict[str, Rows]:
        assert self.latest is not None
        terms: dict[str, list[Term]] = defaultdict(list)
        for call, inputs, backprops in records:
            names = [name for name in call.names.values() if name in parameters]
            layer = describe(call.layer_name, call.layer)
            if names and inputs is None:
                raise CurvError(f"The input of {layer} was already freed. Use `loss.backward(retain_graph=True)`.")
            given = call.terms(inputs, backprops) if names and call in self.latest.calls else {}
            for name in names:
                if name not in given:
                    raise self.latest.refusal(name)
                terms[name].append(given[name])
        found = {}
        for name, parameter in parameters.items():
            found[name] = Rows.of(parameter, self.latest.examples, terms[name])
            if not found[name].mass.isfinite().all():
                raise CurvError(f"The activations or backprops of `{name}` hold NaN or infinite values.")
        return found


def capture_of(model: nn.Module) -> CapturedPasses:
    if capture := CapturedPasses.around(model):
        return capture
    raise CurvError("The model has no hooks. Call `add_hooks(model)`, and then run it.")


def add_hooks(model: nn.Module) -> None:
    """Start capturing, and undo `disable_hooks`. Calling it twice is harmless.

    On each supported layer, a forward pass then sets `activations` and `output`, and a backward pass
    appends the gradient at the output to `backprops_list`.
    """
    CapturedPasses.install(model)
    ClassicHooks.paused = False


def remove_hooks(model: nn.Module) -> None:
    """Stop capturing. The attributes that were set stay."""
    CapturedPasses.uninstall(model)


def clear_backprops(model: nn.Module) -> None:
    """Forget what `loss.backward()` captured."""
    if capture := CapturedPasses.around(model):
        capture.gradient_pass.clear()
        capture.used_by_loss, capture.loss_couples = set(), False
    for layer in (capture.model if capture else model).modules():
        vars(layer).pop("backprops_list", None)


def clear_hess_backprops(model: nn.Module) -> None:
    """Forget what `backprop_hess` captured."""
    if capture := CapturedPasses.around(model):
        capture.root_passes.clear()


def mark_expensive(layer: nn.Module) -> None:
    """Have `compute_grad1` and `compute_hess` skip the layer, and everything inside it."""
    vars(layer)["expensive"] = True
