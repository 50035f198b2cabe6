"""Whether reading a tensor that a node saved would run a hook, as in a checkpoint.

Torch 2.6 does not show that. There, a node counts as hooked if it is older than the last use of such hooks that
`noting_saved_hooks` has seen.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, wraps
from typing import Any

import torch
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks

from curv._torch.compiler import skipped_by_compiler
from curv._torch.nodes import saved_by, sequence_number
from curv._torch.patches import SharedPatch, replaced
from curv._torch.tracebacks import drop_own_frame

_SAVED_TENSOR: Any = torch._C._autograd.SavedTensor
_SHOWS_HOOKS = hasattr(_SAVED_TENSOR, "unpack_hook")
register_own_hooks = _SAVED_TENSOR.register_hooks  # for curv's hooks, which are harmless and so are not noted


class _Uses:
    open_blocks = 0  # in all threads
    next_node = 0  # the sequence number after the last use


def _noted(method: Callable[..., None], opens: int) -> Callable[..., None]:
    @skipped_by_compiler
    @wraps(method)
    def noted(*args: Any, **options: Any) -> None:
        try:
            method(*args, **options)
        except BaseException as error:
            drop_own_frame(error)
            raise
        _Uses.open_blocks = max(_Uses.open_blocks + opens, 0)  # a block may have begun before the noting
        _Uses.next_node = max(_Uses.next_node, torch.autograd._get_sequence_nr())

    return noted


@SharedPatch
def noting_saved_hooks() -> AbstractContextManager[None]:
    """Hold it from before the forward pass whose nodes are asked about."""
    if _SHOWS_HOOKS:
        return nullcontext()
    _Uses.open_blocks = _Uses.next_node = 0
    methods = (
        (saved_tensors_hooks, "__enter__", 1),
        (saved_tensors_hooks, "__exit__", -1),
        (_SAVED_TENSOR, "register_hooks", 0),
    )
    return replaced((owner, name, _noted(getattr(owner, name), opens)) for owner, name, opens in methods)


def under_saved_hooks() -> bool:
    """Whether a tensor that is saved now goes through a hook."""
    if top := getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None):
        return top(False) is not None
    try:
        with disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def has_saved_hooks(node: Any) -> bool:
    """Whether unpacking what the node saved may run a hook."""
    if not _SHOWS_HOOKS:
        return bool(_Uses.open_blocks) or sequence_number(node) < _Uses.next_node or under_saved_hooks()
    return any(saved.unpack_hook is not None for saved in packed_tensors(node))


def saved_without_hooks(node: Any, argument: str) -> Any:
    """`saved_by` for a script's own graph: None if reading the argument may run a hook, or if it is gone."""
    packed = getattr(node, f"_raw_saved_{argument}", None)  # only a tensor has this form
    if packed is not None and (packed.unpack_hook is not None if _SHOWS_HOOKS else has_saved_hooks(node)):
        return None
    try:
        return saved_by(node, argument)
    except RuntimeError:  # freed or overwritten, which the script's own backward pass will report
        return None


def packed_tensors(node: Any) -> list[Any]:
    """What the node saved, without unpacking it."""
    values = [getattr(node, field) for field in _packed_fields(node.__class__)]
    return [saved for value in values for saved in (value if isinstance(value, tuple) else (value,))]


@cache
def _packed_fields(kind: type) -> list[str]:
    return [field for field in dir(kind) if field.startswith("_raw_saved_")]
