"""Helpers for FSDP2, and the check that a model's wrappers are supported."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.parallel import DistributedDataParallel

from curv._errors import InputError
from curv._rows.norms import sq_norm
from curv._torch import is_sharded, unwrap


def is_fsdp(layer: nn.Module) -> bool:
    return hasattr(type(layer), "reshard")


def reshard(model: nn.Module) -> None:
    """A forward pass without a backward pass can leave FSDP2's whole copies in place of the parameters."""
    for layer in filter(is_fsdp, model.modules()):
        layer.reshard()  # type: ignore[operator]


def local_sq_norm(tensor: Any) -> Tensor:
    """The squared norm; for a sharded tensor, this rank's share of it."""
    if not is_sharded(tensor):
        return sq_norm(tensor)
    copies = [tensor.device_mesh.size(axis) for axis, at in enumerate(tensor.placements) if at.is_replicate()]
    return sq_norm(tensor.to_local()) / math.prod(copies)


def require_supported(model: nn.Module, parameters: Mapping[str, Any], ranks: int, probed: bool) -> None:
    sharded = [value for value in parameters.values() if is_sharded(value)]
    sizes = {value.device_mesh.size() for value in sharded}
    tensor_parallel = any(not at.is_replicate() for value in sharded for at in value.placements[:-1])
    if isinstance(unwrap(model), ScriptModule):
        raise InputError("A TorchScript module takes no hooks. Monitor the model as it was before it was scripted.")
    if sizes and probed:
        raise InputError("A probe cannot run on sharded parameters. Leave `probe` out under FSDP2.")
    if tensor_parallel or (sizes and not any(map(is_fsdp, model.modules()))):
        raise InputError("The parameters are distributed by something other than FSDP2, which is not supported.")
    for layer in model.modules():
        if isinstance(layer, DistributedDataParallel):
            sizes.add(layer.process_group.size())
        elif isinstance(layer, nn.DataParallel) and len(layer.device_ids) > 1:
            raise InputError("DataParallel runs copies of the model. Use DistributedDataParallel.")
        elif type(layer).__name__ == "FullyShardedDataParallel":
            raise InputError("The first FSDP flattens the parameters. Use FSDP2 (`fully_shard`).")
    if others := sizes - {ranks}:
        raise InputError(
            f"The model averages its gradients over {others.pop()} ranks, but the monitor would combine {ranks}. "
            "It must span the default process group, with distributed=True."
        )
    for name, value in parameters.items():
        if nn.parameter.is_lazy(value):
            raise InputError(f"`{name}` has no shape until the model has run once.")
