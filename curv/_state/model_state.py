"""Saves and restores a model: its parameters, buffers, submodules, attributes and gradients."""

import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from curv import _torch
from curv._state.reachable import Reachable
from curv._state.undo_log import UndoLog

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_CONTAINERS = list, dict, set, OrderedDict, Counter, defaultdict, deque


def _may_change_in_place(name: str, value: Any) -> bool:
    """Whether each pass needs its own copy of a module's attribute. A private tensor is taken for a cache."""
    if isinstance(value, Tensor):
        return name[0] != "_" and not value.requires_grad
    return type(value) in _CONTAINERS


def _copied(container: Any) -> Any:
    twin = container.copy()
    if isinstance(twin, dict):
        twin.update({key: value.copy() for key, value in twin.items() if type(value) in _CONTAINERS})
    return twin


def _overwrite(current: dict[str, Any], saved: dict[str, Any]) -> None:
    """Makes `current` equal to `saved` without emptying it, as another thread may be reading it."""
    current |= saved
    if len(current) > len(saved):
        for name in current.keys() - saved.keys():
            del current[name]


class ModelState:
    """The present state of the model, and of the modules, tensors and variables `outside` it.

    Nothing large is copied in advance. For `restore` to undo writes to parameters, the user's code must run within
    `undo_log.recording()`."""

    def __init__(self, model: nn.Module, outside: Reachable | None = None) -> None:
        self._model, self._outside = model, outside or Reachable(())
        modules = dict.fromkeys([*model.modules(), *self._outside.modules])
        self._modules = [(module, dict(vars(module)), dict(_torch.own_buffers(module).items())) for module in modules]
        self._tables = [
            (table, dict(table))
            for attributes in map(vars, modules)
            for name in ("_parameters", "_modules")
            if isinstance(table := attributes.get(name), dict)  # not in TorchScript
        ]
        self._mutable = [
            (attributes, name, value)
            for attributes in map(vars, modules)
            for name, value in attributes.items()
            if name not in _OF_EVERY_MODULE and _may_change_in_place(name, value)
        ]
        self.tensors: list[Tensor] = [
            tensor
            for module, _, buffers in self._modules
            for tensor in (*_torch.own_parameters(module).values(), *buffers.values())
            if tensor is not None
        ] + self._outside.tensors
        has_attention = any(isinstance(module, nn.MultiheadAttention) and not module.training for module in modules)
        self.undo_log = UndoLog(self.tensors, self._outside, has_attention)
        for module in modules:
            if not isinstance(_torch.own_parameters(module), dict):  # TorchScript's writes cannot be watched
                for parameter in module.parameters(recurse=False):
                    self.undo_log.keep(parameter)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Undo what the block changes: go back to the state at its start, which need not be the saved one."""
        now = ModelState(self._model, self._outside)
        try:
            now.reset_with_cloned_buffers()
            with now.undo_log.recording():
                yield
        finally:
            now.restore()

    def reset_with_cloned_buffers(self) -> None:
        """Go back to the saved state, with clones for buffers, since an earlier graph may still need its own."""
        self.undo_log.undo()
        self.reset_buffers()

    def reset_buffers(self) -> None:
        """Reset the buffers and attributes to clones of the saved ones, and leave the parameters as they are."""
        copies = {id(b): b.clone() for _, _, buffers in self._modules for b in buffers.values() if b is not None}
        self._reset(lambda buffer: copies.get(id(buffer)))
        for attributes, name, value in self._mutable:
            attributes[name] = value.clone() if isinstance(value, Tensor) else _copied(value)

    def restore(self) -> None:
        self.undo_log.undo()
        self._reset(lambda buffer: buffer)

    def _reset(self, stand_in: Callable[[Tensor | None], Tensor | None]) -> None:
        for table, members in self._tables:
            if not (table or members):
                continue
            if len(table) != len(members) or any(map(operator.is_not, table.values(), members.values())):
                table.clear()
                table.update(members)
        for module, attributes, buffers in self._modules:
            _overwrite(vars(module), attributes)
            if (table := _torch.own_buffers(module)) or buffers:
                for name in set(table.keys()) - buffers.keys():
                    del table[name]
                for name, buffer in buffers.items():
                    table[name] = stand_in(buffer)


@contextmanager
def gradients_set_aside(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Within this, `.grad` starts as None. Afterwards it is put back, and so is `requires_grad`.

    A training step may call `zero_grad` or freeze a layer."""
    saved = [(tensor, tensor.requires_grad, tensor.grad) for tensor in tensors if tensor.is_leaf]
    try:
        for tensor, _, gradient in saved:
            if gradient is not None:
                tensor.grad = None
        yield
    finally:
        for tensor, requires_grad, gradient in saved:
            if tensor.is_leaf:  # unless the step added an activation to it in place
                if tensor.requires_grad != requires_grad:
                    tensor.requires_grad_(requires_grad)
                if tensor.grad is not gradient:
                    tensor.grad = gradient
