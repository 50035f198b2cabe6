"""Modules, tensors, optimizers and process groups."""

import copy
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

BatchNorm = nn.modules.batchnorm._BatchNorm
MEMBER_TABLES = "_parameters", "_buffers", "_modules"  # keys of a module's `vars`


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own table of parameters, not a copy."""
    return module._parameters


def modules_in(model: nn.Module) -> list[nn.Module]:
    """Those of `model.modules()`, in another order and without its nested generators."""
    found, seen = [model], {model, None}
    for module in found:
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                found.append(child)  # type: ignore[arg-type]
    return found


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


version_of: Callable[[Tensor], int] = attrgetter("_version")  # how often it has been changed in place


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


def decouples_weight_decay(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
    """Up to torch 2.6, AdamW's groups do not say so."""
    return bool(group.get("decoupled_weight_decay", isinstance(optimizer, torch.optim.AdamW)))


def is_initialised(module: nn.Module) -> bool:
    return vars(module).keys() >= set(MEMBER_TABLES)


def needs_every_rank(ddp: DistributedDataParallel) -> bool:
    """False once `join` lets a rank run out of data, or if the model spans only some ranks."""
    return not ddp._join_config.enable and ddp.process_group.size() == torch.distributed.get_world_size()


def norms_of(tensors: list[Tensor], dtype: torch.dtype | None = None, order: float = 2) -> Sequence[Tensor]:
    """In one call, and on an accelerator in few kernels. They are summed in `dtype`, if it is given."""
    return torch._foreach_norm(tensors, order, dtype=dtype)


def after_accumulation_hooks(tensor: Tensor) -> dict[int, Any] | None:
    return tensor._post_accumulate_grad_hooks


def storage_of(tensor: Tensor) -> int:
    """Identifies the tensor's storage, which its views and its `.data` share; 0 if it has no plain one."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not nn.parameter.is_lazy(tensor)
    if is_plain and tensor.layout == torch.strided and torch._C._has_storage(tensor):
        return tensor.untyped_storage()._cdata
    return 0


def hooks_on_all_optimizers() -> list[Callable[..., Any]]:
    module = sys.modules["torch.optim.optimizer"]
    return [*module._global_optimizer_pre_hooks.values(), *module._global_optimizer_post_hooks.values()]
