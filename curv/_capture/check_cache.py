"""Caches the self-check's result between calls, so that a training loop pays for it once.

The key describes all that the result depends on: the modules, their hooks and settings, the loss's code, the batch's
shapes, and the operations that the pass ran.
"""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from curv._capture.rules import rule_for
from curv._capture.tapped_pass import TappedPass
from curv._errors import attempt
from curv._graph.owners import Owners
from curv._torch import gradient_hooks, hooks_on, hooks_on_all_modules, is_sharded, own_buffers, own_parameters
from curv._tree import tensors_in
from curv._workload import Workload

_MAX_RESULTS = 64  # cached for one model
_MAX_ITEMS = 64  # longer containers are not described item by item
_DEPTH = 3
_PLAIN = bool, int, float, str, type(None), torch.dtype


class SelfCheckResult(NamedTuple):
    """What the self-check found for one key."""

    general: frozenset[str]  # the parameters that take the general route
    layouts: tuple[Owners | None, ...] | None  # one for each call; None if they must be found for each batch


# Keys hold weak references, so the cache keeps no model alive and cannot confuse a new object with a freed one.
_results: "weakref.WeakKeyDictionary[nn.Module, dict[Hashable, SelfCheckResult]]" = weakref.WeakKeyDictionary()


class SelfCheckCache:
    """One model's cached results. Create it before curv adds its hooks, since hooks are part of the key."""

    def __init__(self, workload: Workload, check: bool) -> None:
        self._known = _results.setdefault(workload.model, {})
        gates: list[Tensor] = []
        modules = [
            (_describe_module(module, _DEPTH, gates), (rule := rule_for(module)) and weakref.ref(rule))
            for module in workload.model.modules()
        ]
        parameters = [
            (name, id(value), value.shape, value.dtype, len(gradient_hooks(value) or ()))
            for name, value in workload.parameters.items()
        ]
        loss = workload.given_step if workload.loss_function is None else workload.loss_function
        code = tuple(_describe(each, _DEPTH + 1, gates) for each in (loss, *hooks_on_all_modules()))
        self._setting = (
            tuple(modules),
            tuple(parameters),
            code,
            _zeros_in(gates),
            workload.autocast,
            workload.device,
            workload.precise,
            check,
        )

    def _key(self, tapped: TappedPass) -> Hashable:
        batch = tapped.evaluation.batch
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in tensors_in((batch.inputs, batch.targets)))
        calls = tuple(call.output_shape for call in tapped.survey.calls)
        trace = tuple(tapped.trace.calls), tuple(tapped.trace.pooling.conditions), _zeros_in(tapped.trace.factors)
        ran = tapped.survey.structure, tapped.objective.kinds, tapped.deterministic
        return self._setting, shapes, calls, trace, ran

    def get(self, tapped: TappedPass) -> SelfCheckResult | None:
        return self._known.get(self._key(tapped))

    def add(self, tapped: TappedPass, result: SelfCheckResult) -> None:
        if tapped.trace.orders:  # a sort may move the examples of one batch and not of another
            return
        if len(self._known) >= _MAX_RESULTS:
            del self._known[next(iter(self._known))]
        self._known[self._key(tapped)] = result


def _zeros_in(gates: Iterable[Tensor]) -> Hashable:
    """A hash of which elements are zero. A zero factor hides code from the check, so the key must change with it."""
    alike = defaultdict(list)
    for gate in {id(gate): gate for gate in gates}.values():
        if gate.layout == torch.strided and not (gate.is_meta or gate.is_quantized or is_sharded(gate)):
            alike[gate.device, gate.dtype].append(gate.detach().flatten())
    return tuple(hash((torch.cat(each) == 0).cpu().numpy().tobytes()) for each in alike.values())


def _describe_module(module: nn.Module, depth: int, gates: list[Tensor]) -> Any:
    """The part of the key for one module: its identity, `forward`, public attributes and hooks."""
    public = [(name, _describe(value, depth - 1, gates)) for name, value in vars(module).items() if name[0] != "_"]
    hooks = [_describe(hook, depth - 1, gates) for hook in hooks_on(module)]
    for table in own_parameters(module), own_buffers(module):
        own = (value for name, value in table.items() if value is not None and name != "bias")
        gates += (value for value in own if not nn.parameter.is_lazy(value) and value.numel() in (1, *value.shape))
    # A torch loss module is often created for each call, so it is identified by its type and options.
    identity = type(module) if type(module).__module__ == nn.MSELoss.__module__ else weakref.ref(module)
    code = _describe(inspect.getattr_static(type(module), "forward"), 0, gates)
    return identity, code, *public, *hooks


def _describe(value: Any, depth: int, gates: list[Tensor]) -> Any:
    """A hashable description of `value`, followed `depth` levels deep. A tensor is described by its shape alone.

    Tensors that could switch code off by being zero are appended to `gates`: scalars, and a module's own vectors.
    """
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Tensor):
        if value.numel() == 1:
            gates.append(value)
        return value.shape
    if depth:
        if isinstance(value, nn.Module):
            return _describe_module(value, depth, gates)
        if (parts := _parts(value)) is not None:
            return getattr(value, "__code__", type(value)), *(_describe(part, depth - 1, gates) for part in parts)
    fields = getattr(value, "__dict__", {}) if depth and not isinstance(value, ModuleType | type) else {}
    inside = [_describe(field, depth - 1, gates) for field in fields.values()]
    if type(value).__weakrefoffset__ and isinstance(value, Hashable):
        with attempt():  # a field of it may have no hash
            hash(reference := weakref.ref(value))
            return reference, *inside
    return type(value), id(value), *inside


def _parts(value: Any) -> list[Any] | None:
    """The values that a function, method, partial or small container refers to. None for anything else."""
    if isinstance(value, FunctionType):
        cells = []
        for cell in value.__closure__ or ():
            with attempt():  # it is not bound yet
                cells.append(cell.cell_contents)
        named = [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
        return [*cells, *named, *(value.__defaults__ or ())]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, tuple | list | Mapping) and len(value) <= _MAX_ITEMS:
        return list(value.values() if isinstance(value, Mapping) else value)
    return None
