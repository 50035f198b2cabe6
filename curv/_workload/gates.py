"""Finds where the loss of a training step begins, by putting an identity node, a gate, on each module's output."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from curv._graph import graph
from curv._graph.lineage import is_data
from curv._tree import map_tensors
from curv._workload.parameters import describe

_SELECTING = graph.REARRANGING | graph.kinds("Index", "Select", "Expand")


@dataclass
class _Switch:
    closed: bool = False


class _Gate(torch.autograd.Function):
    """An identity whose backward returns no gradient while its switch is closed."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, switch: _Switch) -> Tensor:
        ctx.switch = switch
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return None if ctx.switch.closed else gradient, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent.clone()  # an operation in place after the gate must leave the output's tangent as it was


class Gates:
    """The gates of one forward pass. `outputs` maps each gate's edge to its input and result, `names` to its module.

    Keeping every module's output can double the memory of a pass. So once earlier passes have shown which modules
    `lead_to_loss`, the entries of the others are None."""

    def __init__(self, lead_to_loss: Collection[str]) -> None:
        self.outputs: dict[graph.Edge, tuple[Tensor, Tensor] | None] = {}
        self.names: dict[graph.Edge, str] = {}
        self._lead_to_loss = lead_to_loss
        self._switch, self._depth = _Switch(), 0
        self._losses: set[graph.Node] = set()
        self._follows_loss = graph.Ancestry(self._losses.__contains__)

    @contextmanager
    def on(self, model: nn.Module) -> Iterator[None]:
        """Within the block, gates the outputs of the modules that have parameters."""
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                if next(module.parameters(), None) is not None and not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(self._enter))
                    hooks.enter_context(module.register_forward_hook(partial(self._leave, name), always_call=True))
            yield

    @contextmanager
    def closed(self) -> Iterator[None]:
        """Blocks gradients at all gates, so that a derivative in one output holds the others fixed."""
        before, self._switch.closed = self._switch.closed, True
        try:
            yield
        finally:
            self._switch.closed = before

    def gate(self, name: str | None, tensor: Tensor) -> Tensor:
        """Returns the tensor behind a new gate, or unchanged if it cannot be an input of the loss."""
        node = tensor.grad_fn
        if node is None or not tensor.is_floating_point() or tensor.layout != torch.strided:
            return tensor
        if graph.edge_of(tensor) in self.outputs or not is_data(node) or self._follows_loss(node):
            return tensor
        gated = _Gate.apply(tensor, self._switch)
        is_kept = not (name and self._lead_to_loss) or name in self._lead_to_loss
        self.outputs[graph.edge_of(gated)] = (tensor, gated) if is_kept else None
        if name:
            self.names[graph.edge_of(gated)] = name
        return gated

    def around_loss(self, function: Callable[[Tensor], Tensor], prediction: Tensor, gated: bool) -> Tensor:
        """Calls a loss function on `prediction`.

        If `gated`, the prediction gets a gate first, unless it is only a view or a multiple of a gated output."""
        nodes = graph.walk([graph.edge_of(prediction)], stop=self.outputs)
        if gated and not all(graph.kind_of(node) in _SELECTING or graph.is_scaling(node) for node in nodes):
            prediction = self.gate(None, prediction)
        result = function(prediction)
        self._losses.add(result.grad_fn)
        return result

    def pop_last_before(self, loss: Tensor) -> dict[graph.Edge, tuple[Tensor, Tensor] | None]:
        """Returns the last gates before `loss`, and releases the tensors of all others."""
        outputs, self.outputs = self.outputs, {}
        met = graph.reaches(graph.edge_of(loss), outputs)
        return {edge: each for edge, each in outputs.items() if edge in met}

    def _enter(self, module: nn.Module, args: Any) -> None:
        self._depth += 1

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> Any:
        self._depth -= 1

        def gate(tensor: Tensor) -> Tensor:
            return self.gate(describe(name, module), tensor) if tensor.ndim else tensor

        # Inside the model, a copy of a container could part it from a cache that it is meant to share.
        plain = isinstance(output, Tensor) or type(output) is tuple
        return map_tensors(gate, output, records=not self._depth) if plain or not self._depth else None
