"""Finds and maps the tensors in users' containers.

torch's pytree is not used: it skips dataclasses, and its reference cycles keep graphs alive."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

# `tensors_in` sees the arguments of every torch call in a pass, so the common cases come first.
_PLAIN = {int, float, bool, str, slice, type(None)}
_SEQUENCES, _MAPPINGS = (tuple, list), (dict, Mapping)


def _fields(value: Any) -> dict[str, Any]:
    """Returns the attributes of a dataclass, distribution, graph or other object that holds tensors, and else
    nothing."""
    fields = {} if callable(value) and not hasattr(value, "num_nodes") else getattr(value, "__dict__", {})
    is_record = is_dataclass(value) or isinstance(value, Distribution) or hasattr(value, "num_nodes")  # or a graph
    return fields if is_record or any(isinstance(field, Tensor) for field in fields.values()) else {}


def branches(tree: Any) -> dict[Any, Any]:
    """Returns the entries of a container or the attributes of such an object, by index, key or name."""
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    return dict(tree) if isinstance(tree, Mapping) else {} if isinstance(tree, Tensor) else _fields(tree)


def tensors_in(tree: Any) -> list[Tensor]:
    """Returns all tensors in a nested container, in order."""
    if isinstance(tree, Tensor):
        return [tree]
    if not isinstance(tree, _SEQUENCES):
        tree = (tree if isinstance(tree, _MAPPINGS) else _fields(tree)).values()
    found = []
    for branch in tree:
        if isinstance(branch, Tensor):
            found.append(branch)
        elif type(branch) not in _PLAIN:
            found += tensors_in(branch)
    return found


def map_branches(function: Callable[[Any], Any], tree: Any, records: bool = True) -> Any:
    """Returns a shallow copy of a container with `function` applied to each entry.

    With `records`, the attributes of an object that holds tensors are mapped too."""
    if isinstance(tree, tuple | list):
        mapped = [function(branch) for branch in tree]
        return type(tree)(*mapped) if hasattr(tree, "_fields") else type(tree)(mapped)
    if isinstance(tree, Mapping):
        # A copy of any other mapping could share its storage with the original.
        twin = copy.copy(tree) if isinstance(tree, dict) or hasattr(tree, "__copy__") else {}
        for key, branch in tree.items():
            twin[key] = function(branch)  # type: ignore[index]
        return twin
    if records and (fields := _fields(tree)):
        tree = copy.copy(tree)
        vars(tree).update(map_branches(function, fields))
    return tree


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any, records: bool = True) -> Any:
    """A copy of `tree` with `function` applied to each tensor."""
    if isinstance(tree, Tensor):
        return function(tree)
    return map_branches(lambda branch: map_tensors(function, branch, records), tree, records)


def strided_parts(tensor: Tensor) -> list[Tensor]:
    """The tensor itself, or a sparse one's indices and values."""
    if tensor.layout == torch.strided:
        return [tensor]
    entries = tensor.detach().to_sparse_coo().coalesce()
    return [entries.indices(), entries.values()]
