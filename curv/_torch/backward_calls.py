"""Listening to the user's `backward()` calls, and finding the hooks that such a pass would run."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from curv._torch.compiler import skipped_by_compiler, untraced
from curv._torch.nodes import in_backward, is_builtin, sequence_number
from curv._torch.patches import SharedPatch, replaced
from curv._torch.saved_hooks import noting_saved_hooks, packed_tensors

_HOOKED, _SCALER = "curv.hooked", "curv.scaler"  # in a node's metadata


def hidden_function() -> str:
    """A custom Function that has changed a view in place inside `before_backward`, and whose graph is still alive.

    That graph shows only a `CopySlices` node in its place."""
    return next((type(node).__name__ for node in _changing_views), "")


def has_node_hook(node: Any) -> bool:
    """Whether the user gave the node a hook, inside `before_backward`. Torch shows them only to a new hook's handle."""
    for register in (node.register_prehook, node.register_hook) if _node_hook_tables else ():
        handle = register(is_builtin)
        handle.remove()
        if not all(map(_is_own_hook, handle.hooks_dict_ref().values())):
            return True
    return False


def _is_own_hook(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("curv.")


def has_tensor_hook(node: Any) -> bool:
    """Whether an output of the node got a gradient hook, or `retain_grad`, inside `before_backward`."""
    return _HOOKED in node.metadata


def has_older_part(nodes: Iterable[Any]) -> bool:
    """Whether some nodes were made before `before_backward` began to note hooks, such as a kept view of a weight.

    Each thread numbers its own nodes, so a low number counts only on a node that comes straight from leaves."""
    first = _first_numbers.get(threading.get_ident(), 0)
    older = [node for node in nodes if node._sequence_nr() < first] if first else []
    return any(all(source is None or not source.next_functions for source, _ in node.next_functions) for node in older)


def scaler_of(loss: Tensor) -> Any:
    """The GradScaler whose `scale` gave this tensor inside `before_backward`, or None."""
    return loss.grad_fn.metadata.get(_SCALER)  # type: ignore[union-attr]


def saves_subclass(node: Any) -> bool:
    """Whether the node saved a tensor whose class has its own `__torch_dispatch__`. Torch 2.6 does not show it.

    Tensors on a device whose backend is written in Python are of such a class too, and do not count."""
    for saved in packed_tensors(node):
        data = getattr(saved, "data", None)
        if not isinstance(data, Tensor) or type(data).__torch_dispatch__ is Tensor.__torch_dispatch__:
            continue
        if data.device.type != torch._C._get_privateuse1_backend_name():
            return True
    return False


class BackwardCall(NamedTuple):
    """The arguments of a `backward()` call."""

    roots: tuple[Any, ...]
    gradients: tuple[Any, ...]
    inputs: tuple[Any, ...]  # the only tensors that get a gradient, if there are any


BackwardListener = Callable[[BackwardCall], AbstractContextManager[Any] | None]
_backward_listeners: list["weakref.ref[BackwardListener]"] = []  # weak, so that an abandoned Monitor can be collected
_first_numbers: dict[int, int] = {}  # for the thread that began the noting, the number of its next node
_node_hook_tables: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_changing_views: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _is_recorded() -> bool:
    """Whether a backward pass would go into a CUDA graph or to compiled autograd."""
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return capturing or getattr(compiler, "compiled_autograd_enabled", False)


def _noting_tensor_hook(method: Callable[..., Any]) -> Callable[..., Any]:
    @skipped_by_compiler
    @wraps(method)
    def noted(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and tensor.grad_fn is not None:
            tensor.grad_fn.metadata[_HOOKED] = True  # type: ignore[index]
        return method(tensor, *args, **kwargs)

    return noted


def _noting_calls() -> AbstractContextManager[None]:
    """Note the calls whose effect on a graph a walk does not show."""
    register = torch.autograd.Function._register_hook
    mark_dirty, scale = FunctionCtx.mark_dirty, torch.amp.GradScaler.scale

    @skipped_by_compiler
    def noted_register(table: Any, hook: Any) -> Any:
        table, handle = register(table, hook)
        if not _is_own_hook(hook):
            _node_hook_tables[id(table)] = table
        return table, handle

    @skipped_by_compiler
    def noted_mark_dirty(ctx: Any, *tensors: Tensor) -> None:
        if any(isinstance(tensor, Tensor) and tensor._is_view() for tensor in tensors):
            _changing_views.add(ctx)
        mark_dirty(ctx, *tensors)

    @skipped_by_compiler
    def noted_scale(scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if not torch.compiler.is_compiling() and isinstance(scaled, Tensor) and scaled.grad_fn is not None:
            scaled.grad_fn.metadata[_SCALER] = scaler  # type: ignore[index]
        return scaled

    _first_numbers.clear()
    _first_numbers[threading.get_ident()] = sequence_number()
    return replaced(
        [
            *((Tensor, name, _noting_tensor_hook(getattr(Tensor, name))) for name in ("register_hook", "retain_grad")),
            (torch.autograd.function._HookMixin, "_register_hook", staticmethod(noted_register)),
            (FunctionCtx, "mark_dirty", noted_mark_dirty),
            (torch.amp.GradScaler, "scale", noted_scale),
        ]
    )


@SharedPatch
@contextmanager
def _patched_backward() -> Iterator[None]:
    run = torch.autograd._engine_run_backward

    def with_listeners(roots: Any, gradients: Any, args: Any, options: Any) -> list[Any] | None:
        """None if it has not run the pass."""
        if not options.get("accumulate_grad") or in_backward() or _is_recorded():
            return None
        backward = BackwardCall(
            tuple(roots), tuple(gradients), tuple(args[2] if args[2:] else options.get("inputs", ()))
        )
        listeners = [reference() for reference in _backward_listeners.copy()]
        contexts = [context for listen in listeners if listen and (context := listen(backward))]
        if not contexts:
            return None
        with ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context)
            return [run(roots, gradients, *args, **options)]

    run_with_listeners = untraced(with_listeners, with_listeners)

    @skipped_by_compiler
    def announced(roots: Any, gradients: Any, *args: Any, **options: Any) -> Any:
        results = run_with_listeners(roots, gradients, args, options)
        return results[0] if results else run(roots, gradients, *args, **options)

    with replaced([(torch.autograd, "_engine_run_backward", announced)]), _noting_calls(), noting_saved_hooks:
        yield


@contextmanager
def before_backward(listen: BackwardListener) -> Iterator[None]:
    """Call `listen` before each `backward()`, with its graph whole. Not `autograd.grad`, nor in a trace or transform.

    If it returns a context manager, the pass runs inside that.
    """
    _backward_listeners.append(reference := weakref.ref(listen))
    try:
        with _patched_backward:
            yield
    finally:
        _backward_listeners.remove(reference)
