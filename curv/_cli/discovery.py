"""From an optimizer to the model that it trains, among the objects that the script has made."""

import gc
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from curv import _torch
from curv._monitor.wrappers import is_fsdp


class Trainee(NamedTuple):
    model: nn.Module  # the outermost module that holds the parameters, or a container made for them
    parameters: dict[str, Tensor]  # the optimizer's, frozen ones too, by their names in the model
    name: str
    is_whole: bool  # whether the optimizer trains all of the smallest module that holds them
    in_lockstep: bool  # whether DDP or FSDP2 has all ranks take each step together
    is_copied: bool  # by DataParallel, for each forward pass
    scaler: Any


def find_trainee(optimizer: torch.optim.Optimizer) -> Trainee:
    held = {id(parameter): parameter for group in optimizer.param_groups for parameter in group["params"]}
    # By type, because `isinstance` would wake lazy proxies.
    kinds = nn.Module, torch.amp.GradScaler
    objects = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    scalers = (each for each in objects if not isinstance(each, nn.Module) and _torch.is_stepping(each, optimizer))
    modules = [each for each in objects if isinstance(each, nn.Module) and _torch.is_initialised(each)]
    owned = {module: ids for module in modules if (ids := held.keys() & map(id, module.parameters()))}

    complete = sorted((module for module, ids in owned.items() if len(ids) == len(held)), key=_size)
    model = _torch.unwrap(complete[-1]) if complete else _container(owned, held)
    smallest = complete[0] if complete else model
    replicas = [module for module in owned if isinstance(module, DistributedDataParallel)]
    return Trainee(
        model,
        {name: value for name, value in model.named_parameters() if id(value) in held},
        type(model).__name__ if complete else " and ".join(dict(model.named_children())) or "plain tensors",
        all(id(value) in held for value in smallest.parameters() if value.requires_grad),
        any(map(is_fsdp, owned)) or (bool(replicas) and all(map(_torch.needs_every_rank, replicas))),
        any(isinstance(module, nn.DataParallel) and len(module.device_ids) > 1 for module in owned),
        next(scalers, None),
    )


def _size(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())


def _container(owned: dict[nn.Module, set[int]], held: dict[int, Tensor]) -> nn.Module:
    """Holds the fewest modules that have the parameters between them, by their classes' names, and the loose ones."""
    container, missing, names = nn.Module(), set(held), Counter[str]()
    place = {key: index for index, key in enumerate(held)}
    for module in sorted(owned, key=lambda module: (min(map(place.__getitem__, owned[module])), -_size(module))):
        if owned[module] & missing:
            missing -= owned[module]
            name = type(inner := _torch.unwrap(module)).__name__
            names[name] += 1
            container.add_module(name if names[name] == 1 else f"{name}_{names[name]}", inner)
    _torch.own_parameters(container).update({f"tensor_{place[key]}": held[key] for key in held if key in missing})
    return container
