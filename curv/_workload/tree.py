"""Tensors inside users' containers. torch's pytree skips dataclasses, and its cycles keep graphs alive."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor
from torch.distributions import Distribution


def _fields(value: Any) -> dict[str, Any]:
    """The attributes of an object that is a record of tensors; else nothing."""
    fields = {} if callable(value) else getattr(value, "__dict__", {})
    is_record = is_dataclass(value) or isinstance(value, Distribution)
    return fields if is_record or any(isinstance(field, Tensor) for field in fields.values()) else {}


def tensors_in(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if not isinstance(tree, tuple | list):
        tree = (tree if isinstance(tree, Mapping) else _fields(tree)).values()
    return [tensor for branch in tree for tensor in tensors_in(branch)]


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """A copy of `tree` with `function` applied to each tensor."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, tuple | list):
        branches = [map_tensors(function, branch) for branch in tree]
        return type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)
    if isinstance(tree, Mapping):
        twin = copy.copy(tree) if isinstance(tree, dict) else {}
        for key, branch in tree.items():
            twin[key] = map_tensors(function, branch)
        return twin
    if fields := _fields(tree):
        tree = copy.copy(tree)
        vars(tree).update(map_tensors(function, fields))
    return tree
