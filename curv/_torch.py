"""Every private torch API, patch and version difference. Start here when a new torch breaks curv."""

import copy
import inspect
import re
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction, checkpoint
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from curv import _plain_forms

BatchNorm = nn.modules.batchnorm._BatchNorm
DDP_OUTPUT_NODE = "_DDPSinkBackward"
MEMBER_TABLES = "_parameters", "_buffers", "_modules"  # keys of a module's `vars`
# A mistake in `keeping_saved` would stop the user's training, so raise this only once its tests pass on a later one.
_CHECKPOINTS_ARE_KNOWN = torch.__version__ < "2.14.0.dev0"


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
    """Keep a module's hook for the block, and out of each copy and pickle of the module."""
    tables = [reference() for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref)]
    hidden = [_hidden_keys(table) for table in tables if table is not None]
    del tables
    for keys in hidden:
        keys.add(handle.id)
    try:
        with handle:
            yield
    finally:
        for keys in hidden:
            keys.discard(handle.id)


def _hidden_keys(table: Any) -> set[int]:
    """`copy` and `pickle` look for `__reduce_ex__` on the instance, so the table itself can stay in place."""
    if "__reduce_ex__" not in vars(table):
        table.__reduce_ex__ = partial(_reduce_without, set(), weakref.ref(table))
    return table.__reduce_ex__.args[0]


def _reduce_without(keys: set[int], table: Any, protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter([item for item in table().items() if item[0] not in keys])


# Optimizers


def decouples_weight_decay(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
    """Up to torch 2.6, AdamW's groups do not say so."""
    return bool(group.get("decoupled_weight_decay", isinstance(optimizer, torch.optim.AdamW)))


def is_initialised(module: nn.Module) -> bool:
    return vars(module).keys() >= set(MEMBER_TABLES)


def needs_every_rank(ddp: DistributedDataParallel) -> bool:
    """False once `join` lets a rank run out of data, or if the model spans only some ranks."""
    return not ddp._join_config.enable and ddp.process_group.size() == torch.distributed.get_world_size()


def is_stepping(scaler: Any, optimizer: Any) -> bool:
    """Whether the GradScaler has handled this optimizer since its last `update()`."""
    return id(optimizer) in getattr(scaler, "_per_optimizer_states", ())


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without importing the compiler before the first call."""
    return torch._disable_dynamo(function)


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
    """Whether it is one of torch's own that show all they save, unlike custom ones and `CopySlices`."""
    return bool(re.fullmatch(r"\w+Backward\d+|AccumulateGrad", type(node).__name__))


def can_keep_saved(node: Any) -> bool:
    """Whether `keeping_saved` works on it. Older versions do not tell who holds a saved tensor."""
    return all(getattr(saved, "unpack_hook", True) is None or _is_checkpointed(saved) for saved in _saved_in(node))


@contextmanager
def keeping_saved(node: Any) -> Iterator[None]:
    """The node can run within this, and again in the same pass. A checkpoint would hand each tensor over only once."""
    holders = [saved.data for saved in _saved_in(node) if saved.unpack_hook is not None]
    for holder in holders:
        holder.handles = _Unspent(holder.handles)
    try:
        yield
    finally:
        for holder in holders:
            holder.handles = dict(holder.handles)


def saved_tensor(node: Any, argument: str) -> Tensor:
    """For a node that `can_keep_saved`, and is yet to run."""
    if getattr(node, f"_raw_saved_{argument}").unpack_hook is None:
        return saved_by(node, argument)
    with keeping_saved(node):
        return saved_by(node, argument)


class _Unspent(dict[Any, Any]):
    """A checkpoint marks a recomputed tensor as spent by setting its handle to None."""

    def __setitem__(self, backward_pass: Any, handle: Any) -> None:
        if handle is not None:
            super().__setitem__(backward_pass, handle)


def _is_checkpointed(saved: Any) -> bool:
    return _CHECKPOINTS_ARE_KNOWN and type(getattr(saved, "data", None)) is torch.utils.checkpoint._Holder


def _saved_in(node: Any) -> list[Any]:
    found: list[Any] = []
    for field in _saved_fields(node.__class__):
        found += value if isinstance(value := getattr(node, field), tuple) else (value,)
    return found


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


def in_single_use_checkpoint() -> bool:
    """Whether the caller runs in a checkpoint that can recompute only once: a selective one, or one with `debug`."""
    if not torch._C._len_torch_dispatch_stack():
        return False
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__name__ in ("_CachingTorchDispatchMode", "LoggingTensorMode") for mode in modes)


def in_custom_function() -> bool:
    """Whether the caller runs inside the `forward` of a `torch.autograd.Function`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def dual(tensor: Tensor, tangent: Tensor, level: int) -> Tensor:
    """`forward_ad.make_dual`, which would first script formulas for some backward kernels, slowly and with warnings."""
    return torch._make_dual(tensor, tangent, level=level)


def without_tangents() -> AbstractContextManager[None]:
    """As `no_grad`, for forward mode."""
    return torch.autograd.forward_ad._set_fwd_grad_enabled(False)


def is_vmapped(tensor: Tensor) -> bool:
    """As the gradients of `autograd.grad(is_grads_batched=True)` are."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


@contextmanager
def repeatable(node: Any) -> Iterator[None]:
    """Within this, a custom node's backward leaves its state alone. Fused kernels reuse what they saved as scratch."""
    attributes = dict(vars(node))
    copies: list[tuple[Tensor, Tensor]] = []
    raw = node._raw_saved_tensors
    if all(hasattr(saved, "unpack_hook") for saved in raw):
        held = [saved.data for saved in raw if saved.unpack_hook is None]
    else:  # older versions only unpack, which a checkpoint allows here but not twice within a pass
        held = list(node.saved_tensors)

    def keep(gradients: Any) -> None:
        tensors = [*held, *attributes.values()]
        copies.extend(
            (t, t.detach().clone()) for t in tensors if isinstance(t, Tensor) and not isinstance(t, nn.Parameter)
        )

    def restore(*gradients: Any) -> None:
        vars(node).update(attributes)
        while copies:
            tensor, values = copies.pop()
            if not torch.equal(tensor, values):
                tensor.data.copy_(values)

    with node.register_prehook(keep), node.register_hook(restore):
        yield


def remove_mode(mode: TorchFunctionMode) -> bool:
    """Take the mode off the stack, wherever it lies. False if it is not on it, as while its own handler runs."""
    stack = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(stack):
        if other is not mode:
            torch.overrides._push_mode(other)
    return any(other is mode for other in stack)


def norms_of(tensors: list[Tensor]) -> Sequence[Tensor]:
    """In one call, and on an accelerator in few kernels."""
    return torch._foreach_norm(tensors)


def awaits_static_graph(ddp: DistributedDataParallel) -> bool:
    """Whether DDP would take the next backward pass, of any kind, for the one that it records."""
    return ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued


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


def _is_compile_wrapper(frame: FrameType) -> bool:
    code = frame.f_code
    # Older versions call it `_fn`, as they do the wrapper of `torch.compiler.disable`, which has no `cleanups`.
    return code.co_name == "compile_wrapper" or (
        code.co_name == "_fn" and "cleanups" in code.co_varnames and frame.f_globals["__name__"].startswith("torch.")
    )


def in_compiled_call() -> bool:
    """Whether the caller runs inside something that `torch.compile` wraps, also while `eager` holds."""
    frame = inspect.currentframe()
    while frame and not _is_compile_wrapper(frame):
        frame = frame.f_back
    return frame is not None


@contextmanager
def _reentrant_checkpoints_run_by(apply: Callable[..., Any]) -> Iterator[None]:
    """They hide their graph, and refuse `autograd.grad`."""
    before = vars(CheckpointFunction).get("apply")
    CheckpointFunction.apply = apply  # type: ignore[method-assign]
    try:
        yield
    finally:
        del CheckpointFunction.apply
        if before:
            CheckpointFunction.apply = before  # type: ignore[method-assign]


def _plain_call(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
    return function(*args)


def _visible_checkpoint(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
    trained = [isinstance(arg, Tensor) and arg.requires_grad for arg in args]
    if not (any(trained) and torch.is_grad_enabled()):  # then the block's parameters get no gradient
        return super(CheckpointFunction, CheckpointFunction).apply(function, preserve_rng_state, *args)
    # Through a view, the block's gradients for an input are added up first, as they are in a reentrant one.
    args = tuple(arg.view_as(arg) if flag else arg for arg, flag in zip(args, trained, strict=True))
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)


without_reentrant_checkpoints = SharedPatch(partial(_reentrant_checkpoints_run_by, _plain_call))
# This one saves the same memory, for the user's own passes.
with_visible_checkpoints = SharedPatch(partial(_reentrant_checkpoints_run_by, _visible_checkpoint))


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


@SharedPatch
@contextmanager
def lazy_plain_forms() -> Iterator[None]:
    """The same for the user's own forward pass, which must not need more memory than it does without curv."""
    backends = list(torch.nn.attention._cur_sdpa_kernel_backends())
    attention = partial(_plain_forms.lazy_attention, nn.functional.scaled_dot_product_attention, backends)
    with plain_forms, _replaced([(nn.functional, "scaled_dot_product_attention", attention)]):
        yield


@contextmanager
def _replaced(replacements: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Each entry is an owner, the name of its attribute, and that one's value for the block."""
    with ExitStack() as undo:
        for owner, name, value in replacements:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@SharedPatch
def plain_rnns() -> AbstractContextManager[None]:
    """cuDNN's have no backward pass in eval mode, and no second derivative."""
    names = "lstm", "gru", "rnn_tanh", "rnn_relu"
    return _replaced((torch._VF, n, partial(_plain_forms.without_cudnn, getattr(torch._VF, n))) for n in names)


@SharedPatch
def without_tf32() -> AbstractContextManager[None]:
    """TF32 has the mantissa of float16, and CUDA's convolutions use it by default."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(cudnn, "conv"):  # from torch 2.9 on, where reading the old flags raises once the new ones are set
        return _replaced((owner, "fp32_precision", "ieee") for owner in (matmul, cudnn.conv))
    return _replaced((owner, "allow_tf32", False) for owner in (matmul, cudnn))


BackwardListener = Callable[[tuple[Any, ...], tuple[Any, ...]], AbstractContextManager[Any] | None]
_backward_listeners: list["weakref.ref[BackwardListener]"] = []  # weak, so that an abandoned Monitor can be collected
_retaining: Any = WeakIdKeyDictionary()


@SharedPatch
@contextmanager
def _announced_backward() -> Iterator[None]:
    run, retain = torch.autograd._engine_run_backward, Tensor.retain_grad

    def announced(roots: Any, gradients: Any, *args: Any, **options: Any) -> Any:
        if not options.get("accumulate_grad") or in_backward():
            return run(roots, gradients, *args, **options)
        listeners = [reference() for reference in _backward_listeners.copy()]
        contexts = [listen(tuple(roots), tuple(gradients)) for listen in listeners if listen]
        with ExitStack() as stack:
            for context in filter(None, contexts):
                stack.enter_context(context)
            return run(roots, gradients, *args, **options)

    def retain_grad(tensor: Tensor) -> None:
        retain(tensor)
        if not tensor.is_leaf:
            _retaining[tensor] = True

    with _replaced([(torch.autograd, "_engine_run_backward", announced), (Tensor, "retain_grad", retain_grad)]):
        yield


def retaining_gradients() -> list[Tensor]:
    """The living tensors on which `retain_grad` was called inside `before_backward`. Any pass adds to their `.grad`."""
    return list(_retaining.keys())


@contextmanager
def before_backward(listen: BackwardListener) -> Iterator[None]:
    """Call `listen(roots, their gradients)` before each `backward()`, with its graph whole. Not `autograd.grad`.

    If it returns a context manager, the pass runs inside that.
    """
    _backward_listeners.append(reference := weakref.ref(listen))
    try:
        with _announced_backward:
            yield
    finally:
        _backward_listeners.remove(reference)
