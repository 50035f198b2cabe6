"""Marks the graph nodes that depend on the batch. Autograd does not record that, since data takes no gradient."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from curv._graph import graph
from curv._torch import own_buffers
from curv._tree import tensors_in

_CONSTANTS = {"arange", "linspace", "eye", "tril_indices", "triu_indices"} | {
    form.format(name) for name in ("zeros", "ones", "empty", "full") for form in ("{}", "{}_like", "new_{}")
}
_FIRST_ARGUMENT_ONLY = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_QUERY_RESULTS = {int, bool, torch.Size, torch.dtype, torch.device}  # most calls only ask for these
_WITH_TENSORS = Tensor, tuple, list
_MARK = "curv.is_data"  # in a node's metadata, which goes with the graph
_TIME_FIRST = "curv.time_first"


def mark_as_data(node: graph.Node) -> None:
    node.metadata[_MARK] = True


def is_data(node: graph.Node) -> bool:
    """Whether the node depends on the batch, going by the marks of `Lineage` and `mark_as_data`."""
    if (mark := node.metadata.get(_MARK)) is not None:
        return mark
    nodes = graph.walk([(node, 0)], follow=lambda node: () if _MARK in node.metadata else node.next_functions)
    return any(node.metadata.get(_MARK, False) for node in nodes)


def time_first_entrances(nodes: Iterable[graph.Node]) -> list[graph.Edge]:
    """Returns the edges at which data enters the graph with its first two axes swapped."""
    return [(node, output) for node in nodes for output in node.metadata.get(_TIME_FIRST, ())]


def _is_swap(source: Tensor, result: Tensor) -> bool:
    """Whether `result` is a view of `source` with the first two axes swapped."""
    if not (source.layout == result.layout == torch.strided and source.ndim == result.ndim > 1):
        return False
    return (
        source.stride()[:2] == result.stride()[1::-1] != result.stride()[:2] and result.shape[:2] == source.shape[1::-1]
    )


class Lineage(TorchFunctionMode):
    """Within `with`, marks the result of each torch call as depending on the batch or not.

    That tells an L2 penalty from a loss, and a table that all examples share from a layer through which they interact.
    A tensor of unknown origin counts as data, unless it is combined with a parameter of the same shape, as a mask
    is."""

    def __init__(self, model: nn.Module, batch: Any) -> None:
        super().__init__()
        self._known: Any = WeakIdKeyDictionary()  # whether a tensor outside the graph is data
        for module in model.modules():
            for value in (*own_buffers(module).values(), *vars(module).values()):
                if isinstance(value, Tensor):
                    self._known[value] = False
        self._swapped: Any = WeakIdKeyDictionary()
        self.following = True
        for tensor in tensors_in(batch):
            self._mark(tensor, True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        self.record(func, args, kwargs, result)
        return result

    def record(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Marks the results of one torch call."""
        if not self.following or type(result) in _QUERY_RESULTS:
            return
        name = getattr(func, "__name__", "")
        changed = args[0] if name == "__setitem__" else result
        if isinstance(changed, _WITH_TENSORS) and (outputs := tensors_in(changed)):
            inputs = tensors_in(args[:1] if name in _FIRST_ARGUMENT_ONLY else (args, kwargs) if kwargs else args)
            origin = False if name in _CONSTANTS else self._origin(inputs, outputs)
            for output in outputs:
                self._mark(output, origin)
            if origin and inputs and inputs[0].grad_fn is None:
                self._follow_axes(inputs[0], outputs)

    def _follow_axes(self, source: Tensor, results: list[Tensor]) -> None:
        """Tracks data whose first two axes were swapped before it entered the graph."""
        was_swapped = bool(self._swapped) and source in self._swapped
        for result in results:
            if result.grad_fn is None and _is_swap(source, result):
                if not was_swapped:
                    self._swapped[result] = True
            elif was_swapped and result.shape[:2] == source.shape[:2]:
                if result.grad_fn is None:
                    self._swapped[result] = True
                else:
                    graph.notes_on(result).setdefault(_TIME_FIRST, []).append(result.output_nr)

    def _origin(self, inputs: list[Tensor], outputs: list[Tensor]) -> bool | None:
        """Whether the results of a call on `inputs` are data, or None if that is unknown."""
        unknown = []
        for tensor in inputs:
            if origin := self._of(tensor):
                return True
            if origin is None:
                unknown.append(tensor)
        shapes = {(), *(tensor.shape for tensor in inputs if tensor.requires_grad)}
        return None if any(tensor.shape not in shapes for tensor in (unknown if inputs else outputs)) else False

    def _of(self, tensor: Tensor) -> bool | None:
        if tensor.grad_fn is not None:
            return is_data(tensor.grad_fn)
        return False if isinstance(tensor, nn.Parameter) else self._known.get(tensor)

    def _mark(self, tensor: Tensor, origin: bool | None) -> None:
        if tensor.grad_fn is None:
            self._known[tensor] = origin
        else:
            notes = graph.notes_on(tensor)
            notes[_MARK] = origin is not False or notes.get(_MARK, False)
