"""Process-wide changes that last for a block: plain forms of fused operations, and full precision."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointFunction

from curv import _plain_forms


class SharedPatch:
    """A process-wide change that lasts while any block holds it. Blocks may end in any order."""

    def __init__(self, patch: Callable[[], AbstractContextManager[Any]]) -> None:
        self._patch, self._undo, self._holders, self._lock = patch, ExitStack(), 0, threading.RLock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._undo.enter_context(self._patch())
            self._holders += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._undo.close()


@SharedPatch
@contextmanager
def without_reentrant_checkpoints() -> Iterator[None]:
    """They hide their graph, and refuse `autograd.grad`."""
    before = vars(CheckpointFunction).get("apply")
    CheckpointFunction.apply = _plain_call  # type: ignore[method-assign]
    try:
        yield
    finally:
        del CheckpointFunction.apply
        if before:
            CheckpointFunction.apply = before  # type: ignore[method-assign]


def _plain_call(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
    return function(*args)


@SharedPatch
@contextmanager
def plain_forms() -> Iterator[None]:
    """Build graphs that can be differentiated twice: fused operations that cannot, or do so wrongly, run plainly."""
    replacements: list[tuple[Any, str, Any]] = [
        (torch, "_weight_norm", _plain_forms.weight_norm),
        (sys.modules["torch.nn.utils.weight_norm"], "_weight_norm", _plain_forms.weight_norm),
        (torch, "ctc_loss", _plain_forms.ctc_loss),
        (torch, "embedding_bag", _plain_forms.embedding_bag),
        (nn.functional, "hardsigmoid", _plain_forms.hardsigmoid),
    ]
    with sdpa_kernel(SDPBackend.MATH), plain_rnns, replaced(replacements):
        yield


@contextmanager
def replaced(replacements: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Each entry is an owner, the name of its attribute, and that one's value for the block."""
    with ExitStack() as undo:
        for owner, name, value in replacements:
            if not isinstance(owner, type):
                undo.callback(setattr, owner, name, getattr(owner, name))
            elif name in vars(owner):  # as it is stored, which `getattr` does not give for a static method
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield


@SharedPatch
def plain_rnns() -> AbstractContextManager[None]:
    """cuDNN's have no backward pass in eval mode, and no second derivative."""
    names = "lstm", "gru", "rnn_tanh", "rnn_relu"
    return replaced((torch._VF, n, partial(_plain_forms.without_cudnn, getattr(torch._VF, n))) for n in names)


@SharedPatch
@contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 has the mantissa of float16, and CUDA's convolutions use it by default.

    From torch 2.9 on there are old and new flags. Reading an old one raises while they disagree, so both are set."""
    backends: Any = torch.backends
    has_new = hasattr(backends.cudnn, "conv")
    new = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn] if has_new else []
    with ExitStack() as undo:
        for owner in (*new, backends.mkldnn.matmul) if has_new else ():  # the old setters also write these
            undo.callback(_set_precision, owner, owner.fp32_precision)
        with suppress(RuntimeError):  # the user has made them disagree
            undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                undo.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        for owner in new:
            if owner.fp32_precision != "none":
                _set_precision(owner, "ieee")
        yield


def _set_precision(owner: Any, precision: str) -> None:
    """A flag that is left alone goes on following its parent."""
    if owner.fp32_precision != precision:
        owner.fp32_precision = precision
