"""Finds the `nn.Module` that holds given parameters, by searching the script's live objects."""

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, compress, starmap
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from curv import _torch


class Place(NamedTuple):
    """Where a model holds a parameter."""

    parameter: Tensor
    name: str
    owner: nn.Module
    key: str  # in the owner


class FoundModel(NamedTuple):
    module: nn.Module  # the outermost one that holds the parameters, unwrapped, or a container made for them
    name: str
    is_container: bool
    places: dict[int, Place]  # of the module's parameters, by id, in its order
    trainable: set[int]  # the ids of those that take gradients, in the smallest module that holds the parameters
    replicas: list[DistributedDataParallel]
    is_copied: bool  # by DataParallel, for each forward pass


def find_model(parameters: Sequence[Tensor]) -> FoundModel:
    held = {id(parameter): parameter for parameter in parameters}
    owned = _owners(held)
    complete = sorted((module for module, ids in owned.items() if len(ids) == len(held)), key=_size)
    module = _torch.unwrap(complete[-1]) if complete else _container(owned, held)
    smallest = complete[0] if complete else module
    return FoundModel(
        module,
        type(module).__name__ if complete else " and ".join(_children(module)) or "plain tensors",
        not complete,
        _places(module),
        {key for key, place in _places(smallest).items() if place.parameter.requires_grad},
        [each for each in owned if isinstance(each, DistributedDataParallel)],
        any(isinstance(each, nn.DataParallel) and len(each.device_ids) > 1 for each in owned),
    )


def all_modules() -> list[nn.Module]:
    kinds, pending = set(), [nn.Module]
    while pending:
        kinds.add(kind := pending.pop())
        pending += (each for each in type.__subclasses__(kind) if each not in kinds)
    # No Python code runs while the list of all objects exists. Else another thread could get a turn, and its
    # `tuple(generator)` would fail on finding a second reference to the tuple that it is still filling.
    objects: list[Any] = []
    fill, clear = map(objects.extend, starmap(gc.get_objects, [()])), starmap(objects.clear, [()])
    found = list(chain(fill, compress(objects, map(kinds.__contains__, map(type, objects))), clear))
    modules = (module for module in found if module is not None and _torch.is_initialised(module))
    return [module for module in modules if not _torch.is_compilers_own(module)]


def _owners(held: dict[int, Tensor]) -> dict[nn.Module, set[int]]:
    """The modules that hold any of these parameters, at any depth, with the ids of those that they hold."""
    known: dict[int, set[int]] = {}
    return {module: ids for module in all_modules() if (ids := _owned_by(module, held, known))}


def _owned_by(module: nn.Module, held: dict[int, Tensor], known: dict[int, set[int]]) -> set[int]:
    if id(module) not in known:
        own = known[id(module)] = held.keys() & map(id, list(_torch.own_parameters(module).values()))
        for child in _children(module).values():
            own |= _owned_by(child, held, known)
    return known[id(module)]


def _children(module: nn.Module) -> dict[str, nn.Module]:
    """From the module's table: `children` and `named_parameters` may be the script's own, with side effects."""
    children = list(vars(module)["_modules"].items())
    return {name: child for name, child in children if isinstance(child, nn.Module) and _torch.is_initialised(child)}


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, with the prefix of its parameters' names, and before its children."""
    seen, pending = set(), [("", model)]
    while pending:
        prefix, module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield prefix, module
            pending += reversed([(f"{prefix}{name}.", child) for name, child in _children(module).items()])


def _places(model: nn.Module) -> dict[int, Place]:
    places: dict[int, Place] = {}
    for prefix, module in named_modules(model):
        for key, value in list(_torch.own_parameters(module).items()):
            if value is not None:
                places.setdefault(id(value), Place(value, prefix + key, module, key))
    return places


def _size(module: nn.Module) -> int:
    return sum(1 for _ in named_modules(module))


def _container(owned: dict[nn.Module, set[int]], held: dict[int, Tensor]) -> nn.Module:
    """A stand-in model that holds the modules with these parameters, named by class, and parameters of no module."""
    container, missing, names = nn.Module(), set(held), Counter[str]()
    place = {key: index for index, key in enumerate(held)}
    for module in sorted(owned, key=lambda module: (min(map(place.__getitem__, owned[module])), -_size(module))):
        if owned[module] & missing:
            missing -= owned[module]
            name = type(inner := _torch.unwrap(module)).__name__
            names[name] += 1
            vars(container)["_modules"][name if names[name] == 1 else f"{name}_{names[name]}"] = inner
    _torch.own_parameters(container).update({f"tensor_{place[key]}": held[key] for key in held if key in missing})
    return container
