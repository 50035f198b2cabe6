"""Extra backward passes through a traced graph, after the script's own pass."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from curv import _torch
from curv._graph import graph
from curv._graph.graph import Edge, Node
from curv._monitor.reruns import obstacle_to_rerun, rerunning
from curv._record.probes.notes import Call, Input, RunningStatistic, note_of, notes_of
from curv._record.probes.tracer import INPUT_ATTRIBUTE, STATISTICS, Tracer

ROUNDING = 2e-5  # of the largest gradient: an FFT leaves rounding errors where a direct sum gives zeros
_REARRANGING = {
    "view",
    "reshape",
    "flatten",
    "transpose",
    "permute",
    "contiguous",
    "squeeze",
    "unsqueeze",
    "__getitem__",
}


class CannotProbe(Exception):
    """Its text completes "Not checked: ..."."""


class GraphInput(NamedTuple):
    edge: Edge
    note: Input


def obstacle_to_probes(nodes: Sequence[Node], device: torch.device, ranks: int) -> str:
    """Why extra passes could change the run, or "". Unlike a Monitor, probes may run checkpoints and custom code."""
    for node in nodes:
        if graph.kind_of(node) == "CheckpointFunctionBackward":
            return "a checkpoint with use_reentrant=True hides the graph"
        if graph.kind_of(node) == "BackwardHookFunctionBackward":
            return "extra backward passes would run a module's backward hook"

    def is_allowed(node: Node) -> bool:  # on several ranks, custom code may run a collective
        is_custom = graph.is_foreign(node) and ranks == 1 and not graph.kind_of(node).startswith("Compiled")
        is_checkpoint = _torch.is_builtin(node) and _torch.has_saved_hooks(node)
        return (is_custom or is_checkpoint) and not _torch.has_tensor_hook(node)

    obstacle = obstacle_to_rerun([node for node in nodes if not is_allowed(node)], device)
    return obstacle and f"it takes extra backward passes, and {obstacle}"


class ProbedGraph:
    """The graph of one `backward()` call. `parameters` are the trained ones, and `names` the modules' names by id."""

    def __init__(
        self, loss: Tensor, gradient: Tensor, tracer: Tracer, parameters: list[Tensor], names: dict[int, str]
    ) -> None:
        self.root, self.root_gradient, self.device = graph.edge_of(loss), gradient, loss.device
        self.nodes = sorted(graph.walk([self.root]), key=_torch.sequence_number)
        self.tracer, self._names = tracer, names
        used = set(map(id, graph.leaves(self.nodes)))
        self.parameters = [each for each in parameters if id(each) in used]

    @cached_property
    def inputs(self) -> list[GraphInput]:
        """Where data enters: the embeddings' outputs, and the leaves that are no weights."""
        found, trained = [], set(map(id, self.parameters))
        for node in self.nodes:
            if note := note_of(node, Input):
                found.append(GraphInput((node, 0), note))
            for leaf in graph.leaves([node for node, _ in node.next_functions]):
                is_data = not isinstance(leaf, nn.Parameter) and id(leaf) not in trained and leaf.ndim > 1
                edge = next(edge for edge in node.next_functions if getattr(edge[0], "variable", None) is leaf)
                if is_data and all(edge != each.edge for each in found):
                    found.append(GraphInput(edge, getattr(leaf, INPUT_ATTRIBUTE, Input(leaf.detach(), False))))
        return found

    @cached_property
    def is_data(self) -> Callable[[Node], bool]:
        return graph.Ancestry({each.edge[0] for each in self.inputs}.__contains__)

    @cached_property
    def loss_nodes(self) -> list[Node]:
        """The nodes from the loss back to the last layers, with those. A layer combines data with a weight matrix."""
        return list(graph.walk([self.root], follow=lambda node: () if self.is_layer(node) else node.next_functions))

    def is_layer(self, node: Node) -> bool:
        sources = [source for source, _ in node.next_functions if source]
        has_weight = any(not self.is_data(source) and self._has_matrix(source) for source in sources)
        return has_weight and self.is_data(node) and len(_torch.shape_of(node)) > 1

    @cached_property
    def _has_matrix(self) -> Callable[[Node], bool]:
        return graph.Ancestry(lambda node: any(leaf.ndim > 1 for leaf in graph.leaves([node])))

    def pull(self, seeds: Mapping[Edge, Tensor], targets: Sequence[Any], keep: bool = True) -> Sequence[Tensor | None]:
        """Backpropagates a gradient from each edge. The targets are edges or leaves, and no `.grad` changes."""
        roots = [GradientEdge(*edge) for edge in seeds]
        wanted: Any = [each if isinstance(each, Tensor) else GradientEdge(*each) for each in targets]
        return torch.autograd.grad(roots, wanted, list(seeds.values()), retain_graph=keep, allow_unused=True)

    def loss_gradient(self, edge: Edge) -> Tensor:
        """The size of the loss's gradient with respect to each element of this output."""
        (found,) = [self.root_gradient] if edge == self.root else self.pull({self.root: self.root_gradient}, [edge])
        return torch.zeros(_torch.shape_of(*edge), device=self.device) if found is None else found.abs()

    def dependence(self, edge: Edge, index: Sequence[int], inputs: Sequence[GraphInput]) -> list[Tensor]:
        """How strongly one element of an output depends on each element of each input's `batch`, from 0 to 1."""
        seed = torch.zeros(_torch.shape_of(*edge), dtype=_torch.dtype_of(*edge), device=self.device)
        seed[tuple(index)] = 1
        with self._constant_batch_statistics():
            gradients = self.pull({edge: seed}, [each.edge for each in inputs])
        sizes = []
        for (_, note), gradient in zip(inputs, gradients, strict=True):
            if gradient is None:
                sizes.append(torch.zeros(note.batch.shape, device=self.device))
                continue
            size = gradient.abs().amax(-1).float() if note.is_ids else gradient.abs().float()
            if not size.isfinite().all():
                raise CannotProbe("the gradients were not finite")
            sizes.append(note.in_batch_layout(size / size.max().clamp_min(1e-37)))
        return sizes

    def locate(
        self, edge: Edge, index: Sequence[int], start: GraphInput, is_affected: Callable[[Tensor], bool | None]
    ) -> dict[str, str | None]:
        """The call after the last one whose gradient `is_affected`, which answers None for a shape it cannot read."""
        answers: dict[Node, bool | None] = {}

        def see(node: Node, output: int, gradients: Sequence[Tensor | None]) -> None:
            if (gradient := gradients[output]) is not None and not gradient.is_sparse and gradient.any():
                answers[node] = is_affected(gradient.abs() > ROUNDING * gradient.abs().max())

        calls = {node: call for node in self.nodes if (call := note_of(node, Call))}
        with ExitStack() as hooks:
            for node, call in calls.items():
                hooks.enter_context(node.register_prehook(partial(see, node, call.output)))
            self.dependence(edge, index, [start])
        seen = [node for node in calls if node in answers]
        later = seen[max((place + 1 for place, node in enumerate(seen) if answers[node]), default=0) :]
        later = [node for node in later if calls[node].function not in _REARRANGING]
        if (node := min(later, key=lambda node: answers[node] is None, default=None)) is None:
            return {"function": None, "layer": None, "source": None}
        call = calls[node]
        return {"function": call.function.strip("_"), "layer": self._names.get(call.module), "source": call.source}

    def free(self) -> None:
        """Releases what the nodes have saved, as the script's own pass would have."""
        self.pull({self.root: self.root_gradient}, graph.leaves(self.nodes), keep=False)

    @contextmanager
    def unchanged(self, modules: list[nn.Module | None]) -> Iterator[None]:
        """For the probes. A checkpoint runs its modules again in each pass, and a custom Function may do anything."""
        runs_code = any(graph.is_foreign(node) or _torch.has_saved_hooks(node) for node in self.nodes)
        tables = [_torch.own_buffers(module) for module in modules if module is not None] if runs_code else []
        copies = [(each, each.clone()) for table in tables for each in table.values() if each is not None]
        devices = [] if self.device.type == "cpu" else [self.device]
        with (
            rerunning(self.device),
            torch.random.fork_rng(devices, enabled=runs_code, device_type=self.device.type),
            _torch.refusing_nested_backward(partial(CannotProbe, "a custom Function calls backward() itself")),
        ):
            try:
                yield
            finally:
                for buffer, copy in copies:
                    buffer.data.copy_(copy)

    @contextmanager
    def _constant_batch_statistics(self) -> Iterator[None]:
        """Lets no gradient through the statistics of a batch norm, be it torch's own or written by hand."""
        with ExitStack() as hooks:
            for node in self._batch_norms:
                hooks.enter_context(node.register_hook(_passed_on if "BatchNorm" in graph.kind_of(node) else _blocked))
            yield

    @cached_property
    def _batch_norms(self) -> Collection[Node]:
        statistics = [node for node in self.nodes if graph.kind_of(node) in STATISTICS and self.is_data(node)]
        pooling = [node for node in statistics if 0 in _torch.saved_axes(node)]
        is_running = any(notes_of(node, RunningStatistic) for node in pooling)
        return [*(node for node in self.nodes if "BatchNorm" in graph.kind_of(node)), *pooling * is_running]


def _passed_on(inputs: Sequence[Tensor | None], outputs: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return None if inputs[0] is None else outputs[0], *inputs[1:]


def _blocked(inputs: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
    return tuple(None if each is None else torch.zeros_like(each) for each in inputs)
