"""Every private torch API, patch and version difference. Start here when a new torch breaks curv."""

import copy
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, partial, wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.hooks import RemovableHandle

from curv import _plain_forms

Function = TypeVar("Function", bound=Callable[..., Any])

BatchNorm = nn.modules.batchnorm._BatchNorm
DDP_OUTPUT_NODE = "_DDPSinkBackward"
MEMBER_TABLES = "_parameters", "_buffers", "_modules"  # keys of a module's `vars`
_FRAMES: Any = torch._C._dynamo.eval_frame
_HOOKED, _SCALER = "curv.hooked", "curv.scaler"  # in a node's metadata
_SHOWS_SAVED_HOOKS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")  # torch 2.6 does not


# Modules and tensors


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own table of parameters, not a copy."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The module's own table of buffers, not a copy."""
    return module._buffers


def with_parameters(module: nn.Module, **values: Tensor) -> nn.Module:
    """A shallow copy of the module that holds these tensors instead."""
    twin = copy.copy(module)
    twin._parameters = module._parameters | values  # type: ignore[assignment]
    return twin


def convolution_padding(layer: Any) -> list[int]:
    """As `F.pad` takes it, also for the uneven kind of padding="same"."""
    return layer._reversed_padding_repeated_twice


def unbatched_axes(instance_norm: Any) -> int:
    return instance_norm._get_no_batch_dim()


def version_of(tensor: Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def gradient_hooks(tensor: Tensor) -> dict[int, Any] | None:
    return tensor._backward_hooks


def float64_device(device: torch.device) -> torch.device:
    """Where float64 work on this device's tensors is done: there, or on the CPU if it has none, as Apple's MPS."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return torch.device("cpu")
    return device


def widest_float(device: torch.device) -> torch.dtype:
    """For work that must stay on the device: float64, or float32 if it has none."""
    return torch.float64 if float64_device(device) == device else torch.float32


def in_float64(tensor: Tensor) -> Tensor:
    """`tensor.double()`, on its `float64_device`."""
    return tensor.to(float64_device(tensor.device)).double()


def as_real(tensor: Tensor) -> Tensor:
    """With complex numbers as pairs, which is how optimizers treat them."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def compiled_inner(model: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper, or else the model."""
    return getattr(model, "_orig_mod", model)


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside `torch.compile` and data-parallel wrappers. A forward through DDP would arm its reducer."""
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    return unwrap(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


def averages_over_all_ranks(ddp: DistributedDataParallel) -> bool:
    """False once `join` was told to average over only the ranks that still have data."""
    return getattr(ddp, "_divide_by_initial_world_size", True)


def hooks_on_all_modules() -> list[Callable[..., Any]]:
    kinds = "forward_pre", "forward", "backward_pre", "backward"
    return [hook for kind in kinds for hook in getattr(nn.modules.module, f"_global_{kind}_hooks").values()]


def hooks_on(module: nn.Module) -> list[Callable[..., Any]]:
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for table in tables for hook in table.values()]


def running_ddp() -> DistributedDataParallel | None:
    return DistributedDataParallel._get_active_ddp_module()


@contextmanager
def uncopied(handle: RemovableHandle) -> Iterator[None]:
    """Keep a module's hook for the block, and out of each copy, pickle and TorchScript form of the module."""
    references = handle.hooks_dict_ref, *handle.extra_dict_ref
    for table in (reference() for reference in references):
        _hidden_keys(table).add(handle.id)
    del table
    try:
        with handle:
            yield
    finally:
        for table in (reference() for reference in references):
            if table is not None:
                (keys := _hidden_keys(table)).discard(handle.id)
                if not keys:
                    del table.__reduce_ex__, table.values


def _hidden_keys(table: Any) -> set[int]:
    """`copy` and `pickle` call the table's `__reduce_ex__`, TorchScript its `values`, and the module its `items`."""
    if "__reduce_ex__" not in vars(table):
        keys, reference = set[int](), weakref.ref(table)
        table.__reduce_ex__ = partial(_reduce_without, keys, reference)
        table.values = lambda: _without(keys, reference).values()
    return table.__reduce_ex__.args[0]


def _without(keys: set[int], table: Any) -> dict[int, Any]:
    return {key: value for key, value in table().items() if key not in keys}


def _reduce_without(keys: set[int], table: Any, protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter(_without(keys, table).items())


def timeout_of(group: Any) -> Any:
    """How long the process group waits in a collective; None if its backend does not say."""
    options = (getattr(group._get_backend(device), "options", None) for device in group._device_types)
    return max((each._timeout for each in options if each is not None), default=None)


# Optimizers


def decouples_weight_decay(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
    """Up to torch 2.6, AdamW's groups do not say so."""
    return bool(group.get("decoupled_weight_decay", isinstance(optimizer, torch.optim.AdamW)))


def is_initialised(module: nn.Module) -> bool:
    return vars(module).keys() >= set(MEMBER_TABLES)


def needs_every_rank(ddp: DistributedDataParallel) -> bool:
    """False once `join` lets a rank run out of data, or if the model spans only some ranks."""
    return not ddp._join_config.enable and ddp.process_group.size() == torch.distributed.get_world_size()


# The autograd graph and its engine


def _metadata(node: Any, output: int) -> Any:
    # The Python side of a custom node can outlive the rest. Old versions then crash below, where this raises.
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        _ = node.next_functions
    return node._input_metadata[output]


def shape_of(node: Any, output: int = 0) -> tuple[int, ...]:
    """The shape of the tensor that the node's operation produced."""
    return tuple(_metadata(node, output).shape)


def function_of(node: Any) -> type:
    """The `torch.autograd.Function` that a custom node belongs to."""
    return node._forward_cls


def dtype_of(node: Any, output: int = 0) -> torch.dtype:
    return _metadata(node, output).dtype


def backward_of(node: Any, gradients: Mapping[int, Tensor]) -> tuple[Tensor | None, ...]:
    """One node's own derivative, from the gradients of some outputs to its `next_functions`. No hook runs."""
    outputs = enumerate(node._input_metadata)
    found = node(*(gradients[k].to(output.dtype) if k in gradients else None for k, output in outputs))
    return found if isinstance(found, tuple) else (found,)


def is_builtin(node: Any) -> bool:
    """Whether it is one of torch's own derivatives, and no custom Function, extension or compiled graph."""
    is_listed = getattr(torch._C._functions, type(node).__name__, None) is type(node)
    return is_listed or node.name() == "torch::autograd::Identity"  # of forward mode's `make_dual`


def hidden_function() -> str:
    """A custom Function that has changed a view in place inside `before_backward`, and whose graph is still alive.

    That graph shows only a `CopySlices` in its stead."""
    return next((type(node).__name__ for node in _changing_views), "")


def has_node_hook(node: Any) -> bool:
    """Whether the user gave the node a hook, inside `before_backward`. Torch shows them only to a new hook's handle."""
    for register in (node.register_prehook, node.register_hook) if _node_hook_tables else ():
        handle = register(is_builtin)
        handle.remove()
        if not all(map(_is_curvs, handle.hooks_dict_ref().values())):
            return True
    return False


def _is_curvs(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("curv.")


def has_tensor_hook(node: Any) -> bool:
    """Whether an output of the node got a gradient hook, or `retain_grad`, inside `before_backward`."""
    return _HOOKED in node.metadata


def saved_tensor_slots(node: Any) -> Sequence[Any]:
    """A custom node's saved tensors, still packed. Each has `register_hooks`."""
    return node._raw_saved_tensors


def scaler_of(loss: Tensor) -> Any:
    """The GradScaler whose `scale` gave this tensor inside `before_backward`, or None."""
    return loss.grad_fn.metadata.get(_SCALER)  # type: ignore[union-attr]


def has_saved_hooks(node: Any) -> bool:
    """Whether unpacking what the node saved runs a hook, as in a checkpoint.

    Where torch does not show that: whether any such hooks have been used inside `before_backward`."""
    if not _SHOWS_SAVED_HOOKS:
        return bool(_saved_hooks_used) or under_saved_hooks()
    for field in _saved_fields(node.__class__):
        value = getattr(node, field)
        if any(saved.unpack_hook is not None for saved in (value if isinstance(value, tuple) else (value,))):
            return True
    return False


def under_saved_hooks() -> bool:
    """Whether a tensor that is saved now goes through a hook."""
    if top := getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None):
        return top(False) is not None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


@cache
def _saved_fields(kind: type) -> list[str]:
    return [field for field in dir(kind) if field.startswith("_raw_saved_")]


def saved_axes(node: Any) -> list[int]:
    """The axes of its first input that the node's operation runs along. Negative ones are stored unsigned."""
    source = node.next_functions[0]
    axes, rank = getattr(node, "_saved_dim", None), len(shape_of(*source) if source[0] else shape_of(node))
    axes = [axes] if isinstance(axes, int) else axes or ()
    return [(axis - 2**64 if axis >= 2**63 else axis) % max(rank, 1) for axis in axes]


def saved_by(node: Any, argument: str, default: Any = None) -> Any:
    """An argument of the node's operation, such as `dim` or `reduction`."""
    return getattr(node, f"_saved_{argument}", default)


def sequence_number(node: Any = None) -> int:
    """When the node was made; by default, the number that the next one will get."""
    return torch.autograd._get_sequence_nr() if node is None else node._sequence_nr()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def in_transform() -> bool:
    """Whether the caller runs under `torch.func`, forward mode, a tracer or a dispatch mode."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def in_custom_function() -> bool:
    """Whether the caller runs inside the `forward` of a `torch.autograd.Function`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def dual(tensor: Tensor, tangent: Tensor, level: int) -> Tensor:
    """`forward_ad.make_dual`, which would first script formulas for some backward kernels, slowly and with warnings."""
    return torch._make_dual(tensor, tangent, level=level)


def without_tangents() -> AbstractContextManager[None]:
    """As `no_grad`, for forward mode."""
    return torch.autograd.forward_ad._set_fwd_grad_enabled(False)


def remove_mode(mode: TorchFunctionMode) -> bool:
    """Take the mode off the stack, wherever it lies. False if it is not on it, as while its own handler runs."""
    stack = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(stack):
        if other is not mode:
            torch.overrides._push_mode(other)
    return any(other is mode for other in stack)


def without_function_modes() -> AbstractContextManager[None]:
    """Within this, no `TorchFunctionMode` sees a call."""
    return torch._C.DisableTorchFunction()


def norms_of(tensors: list[Tensor]) -> Sequence[Tensor]:
    """In one call, and on an accelerator in few kernels."""
    return torch._foreach_norm(tensors)


def awaits_static_graph(ddp_output: Any) -> bool:
    """Whether DDP would take the next backward pass through this node, of any kind, for the one that it records."""
    ddp = ddp_output.ddp_weakref()
    return ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued


def after_accumulation_hooks(tensor: Tensor) -> dict[int, Any] | None:
    return tensor._post_accumulate_grad_hooks


# Patches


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


# Compiled code passes over new hooks.
eager = SharedPatch(lambda: torch.compiler.set_stance("force_eager"))


def compiler_is_loaded() -> bool:
    """If it is not, nothing is compiled, and `eager` would only spend a second on importing it."""
    return "torch._dynamo" in sys.modules


def may_recompile() -> bool:
    """False if the user has made one more compilation an error, or a reason to run eagerly."""
    if not compiler_is_loaded():
        return True
    stance = torch._dynamo.eval_frame._stance.stance
    return stance in ("default", "force_eager") and not torch._dynamo.config.error_on_recompile


def is_compiled(module: nn.Module) -> bool:
    """Whether it is `torch.compile`'s wrapper, or has had its own `compile` called."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def outermost_compiled(model: nn.Module) -> nn.Module | None:
    """Of the model and its wrappers."""
    if is_compiled(model):
        return model
    return outermost_compiled(model.module) if isinstance(model, DistributedDataParallel) else None


@contextmanager
def around_calls(module: nn.Module, before: Callable[..., Any], after: Callable[..., Any]) -> Iterator[None]:
    """Call `before(module, args, kwargs)` and `after(module, args, output)`, outside the module's own `compile`."""
    if (inner := module._compiled_call_impl) is None:
        with (
            uncopied(module.register_forward_pre_hook(before, with_kwargs=True)),
            uncopied(module.register_forward_hook(after, always_call=True)),
        ):
            yield
        return

    def call(*args: Any, **kwargs: Any) -> Any:
        before(module, args, kwargs)
        output = None
        try:
            output = inner(*args, **kwargs)
            return output
        finally:
            after(module, args, output)

    module._compiled_call_impl = call
    try:
        yield
    finally:
        if module._compiled_call_impl is call:
            module._compiled_call_impl = inner


def skipped_by_compiler(function: Function) -> Function:
    """The compiler starts no trace at this function. Unlike `torch.compiler.disable`, it breaks no caller's graph."""
    if hasattr(_FRAMES, "set_code_exec_strategy"):
        actions = _FRAMES._FrameAction.SKIP, _FRAMES._FrameAction.DEFAULT  # for it, and for what it calls
        _FRAMES.set_code_exec_strategy(function.__code__, _FRAMES._FrameExecStrategy(*actions))
    else:
        _FRAMES.skip_code(function.__code__)
    return function


def uncompiled(function: Function) -> Function:
    """`torch.compiler.disable`, without importing the compiler."""

    @skipped_by_compiler
    @wraps(function)
    def run(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args)
        compiler = _FRAMES.set_eval_frame(None)
        try:
            return function(*args)
        finally:
            _FRAMES.set_eval_frame(compiler)

    return cast(Function, run)


def untraced(hook: Callable[..., Any], if_compiled: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """A hook that does nothing in a trace or transform. Between the graphs of compiled code, `if_compiled` runs."""

    @skipped_by_compiler
    def run(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        compiler = _FRAMES.set_eval_frame(None)
        try:
            chosen = hook if compiler is None else if_compiled
            return None if chosen is None or in_transform() else chosen(*args)
        finally:
            _FRAMES.set_eval_frame(compiler)

    return run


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
    with sdpa_kernel(SDPBackend.MATH), plain_rnns, _replaced(replacements):
        yield


@contextmanager
def _replaced(replacements: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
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
    return _replaced((torch._VF, n, partial(_plain_forms.without_cudnn, getattr(torch._VF, n))) for n in names)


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


class Backward(NamedTuple):
    """The arguments of a `backward()` call."""

    roots: tuple[Any, ...]
    gradients: tuple[Any, ...]
    inputs: tuple[Any, ...]  # the only tensors that get a gradient, if there are any


BackwardListener = Callable[[Backward], AbstractContextManager[Any] | None]
_backward_listeners: list["weakref.ref[BackwardListener]"] = []  # weak, so that an abandoned Monitor can be collected
_saved_hooks_used: set[type] = set()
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
    saved_hooks, register = torch.autograd.graph.saved_tensors_hooks, torch.autograd.Function._register_hook
    enter, mark_dirty, scale = saved_hooks.__enter__, FunctionCtx.mark_dirty, torch.amp.GradScaler.scale

    @skipped_by_compiler
    def noted_register(table: Any, hook: Any) -> Any:
        table, handle = register(table, hook)
        if not _is_curvs(hook):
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

    def noted_enter(hooks: Any) -> None:
        _saved_hooks_used.add(type(hooks))
        enter(hooks)

    _saved_hooks_used.clear()
    return _replaced(
        [
            *((Tensor, name, _noting_tensor_hook(getattr(Tensor, name))) for name in ("register_hook", "retain_grad")),
            (torch.autograd.function._HookMixin, "_register_hook", staticmethod(noted_register)),
            (FunctionCtx, "mark_dirty", noted_mark_dirty),
            (torch.amp.GradScaler, "scale", noted_scale),
            *([] if _SHOWS_SAVED_HOOKS else [(saved_hooks, "__enter__", noted_enter)]),
        ]
    )


@SharedPatch
@contextmanager
def _announced_backward() -> Iterator[None]:
    run = torch.autograd._engine_run_backward

    def with_listeners(roots: Any, gradients: Any, args: Any, options: Any) -> list[Any] | None:
        """None if it has not run the pass."""
        if not options.get("accumulate_grad") or in_backward() or _is_recorded():
            return None
        backward = Backward(tuple(roots), tuple(gradients), tuple(args[2] if args[2:] else options.get("inputs", ())))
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

    with _replaced([(torch.autograd, "_engine_run_backward", announced)]), _noting_calls():
        yield


@contextmanager
def before_backward(listen: BackwardListener) -> Iterator[None]:
    """Call `listen` before each `backward()`, with its graph whole. Not `autograd.grad`, nor in a trace or transform.

    If it returns a context manager, the pass runs inside that.
    """
    _backward_listeners.append(reference := weakref.ref(listen))
    try:
        with _announced_backward:
            yield
    finally:
        _backward_listeners.remove(reference)


# Writes and random draws


def storage_of(tensor: Tensor) -> int:
    """Identifies the tensor's storage, which its views and its `.data` share; 0 if it has no plain one."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not nn.parameter.is_lazy(tensor)
    if is_plain and tensor.layout == torch.strided and torch._C._has_storage(tensor):
        return tensor.untyped_storage()._cdata
    return 0


def function_modes() -> list[TorchFunctionMode]:
    return torch.overrides._get_current_function_mode_stack()


def hooks_on_all_optimizers() -> list[Callable[..., Any]]:
    module = sys.modules["torch.optim.optimizer"]
    return [*module._global_optimizer_pre_hooks.values(), *module._global_optimizer_post_hooks.values()]


_SPARE_KEY_NAME = "TESTING_ONLY_GenericMode"  # the one dispatch key that torch gives no meaning
_SPARE_KEY: Any = torch._C._parse_dispatch_key(_SPARE_KEY_NAME)


def redirect_draws(enabled: bool) -> None:
    """Switch `register_redirection` on or off for this thread."""
    torch._C._dispatch_tls_set_dispatch_key_included(_SPARE_KEY, enabled)


@cache
def register_redirection(generator: Callable[[], torch.Generator]) -> list[torch.library.Library]:
    """Have random operators on the CPU default to `generator()`. Unlike a dispatch mode, it slows no other operator.

    The kernels stay registered, since removing one is unsafe while other threads run."""

    def kernel(operator: Any, position: int, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if keys.has(torch.DispatchKey.CPU):
            if len(args) > position:
                args = *args[:position], args[position] or generator(), *args[position + 1 :]
            else:
                kwargs["generator"] = kwargs.get("generator") or generator()
        return operator.redispatch(keys.remove(_SPARE_KEY), *args, **kwargs)

    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, _SPARE_KEY_NAME)
    for schema in torch._C._jit_get_all_schemas():
        names = [argument.name for argument in schema.arguments] if schema.name.startswith("aten::") else []
        if "generator" in names and "device" not in names:  # a factory such as `rand` calls one of the others
            packet = getattr(torch.ops.aten, schema.name.removeprefix("aten::"))
            operator = getattr(packet, schema.overload_name or "default")
            aten.impl(operator, partial(kernel, operator, names.index("generator")), _SPARE_KEY_NAME, with_keyset=True)
    return [everything, aten]
