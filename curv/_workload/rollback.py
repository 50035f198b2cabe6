"""Running a user's model and leaving it as found."""

import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from curv import _torch
from curv._rows.precision import without_autocast
from curv._workload.tree import map_branches, tensors_in

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_CONTAINERS = list, dict, defaultdict, deque


class RandomState:
    """The generators that dropout and augmentation draw from: torch's, Python's and NumPy's global ones."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._states = [torch.get_rng_state()]
        self._python, self._numpy = random.getstate(), np.random.get_state()
        if device.type != "cpu":
            self._states.append(torch.get_device_module(device).get_rng_state(device))

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(self._states[1], self._device)

    def is_current(self) -> bool:
        now = RandomState(self._device)
        numpy = _comparable(self._numpy) == _comparable(now._numpy)
        return numpy and self._python == now._python and all(map(torch.equal, self._states, now._states))

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw from this state, then go on from where the generators were."""
        now = RandomState(self._device)
        self.restore()
        try:
            yield
        finally:
            now.restore()


def _comparable(state: Any) -> Any:
    """NumPy's state is a tuple with an array, or for a generator other than its default a dict."""
    return state.tobytes() if isinstance(state, np.ndarray) else map_branches(_comparable, state, records=False)


def _overwritten_by(layer: nn.Module) -> list[Tensor]:
    """The parameters that the layer's forward pass changes in place."""
    return [layer.weight] if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm else []


def _may_change_in_place(name: str, value: Any) -> bool:
    """A metric adds to its tensors, and a training step may append to a list. A private tensor is mostly a cache."""
    if isinstance(value, Tensor):
        return name[0] != "_" and not value.requires_grad
    return type(value) in _CONTAINERS


def _copied(container: Any) -> Any:
    twin = container.copy()
    if isinstance(twin, dict):
        twin.update({key: value.copy() for key, value in twin.items() if type(value) in _CONTAINERS})
    return twin


class _BeforeWrites(TorchFunctionMode):
    """Shows `see` each tensor that is about to be changed in place."""

    def __init__(self, see: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._see = see

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and overwrites(func):
            for tensor in tensors_in(args[0]):
                self._see(tensor)
        return func(*args, **(kwargs or {}))


def overwrites(function: Any) -> bool:
    """Whether a torch function changes its first argument."""
    name = getattr(function, "__name__", "")
    return name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))


class ModelState:
    """What a forward pass may change: buffers, plain attributes (a cache and its length), renormalised weights."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [
            (module, dict(vars(module)), dict(_torch.own_buffers(module).items())) for module in model.modules()
        ]
        self._mutable = [
            (attributes, name, value)
            for attributes in map(vars, model.modules())
            for name, value in attributes.items()
            if name not in _OF_EVERY_MODULE and _may_change_in_place(name, value)
        ]
        self._model = model
        self._overwritten: dict[Tensor, tuple[Tensor, Tensor]] = {}
        self._weights = [(weight, weight.detach().clone()) for m in model.modules() for weight in _overwritten_by(m)]

    def lend(self) -> None:
        """Start a pass from this state, on copies of the buffers: an earlier graph may still need its own."""
        copies = {id(b): b.clone() for _, _, buffers in self._modules for b in buffers.values() if b is not None}
        self._reset(lambda buffer: copies.get(id(buffer)))
        for attributes, name, value in self._mutable:
            attributes[name] = value.clone() if isinstance(value, Tensor) else _copied(value)

    def guarding_weights(self) -> TorchFunctionMode:
        """Within this, a parameter is copied before it is changed, as a step changes an averaged teacher's."""
        by_address = {p.data_ptr(): p for p in self._model.parameters() if p.numel() and p.layout == torch.strided}

        def keep(tensor: Tensor) -> None:
            is_candidate = tensor.grad_fn is None and tensor.layout == torch.strided
            parameter = by_address.get(tensor.data_ptr()) if is_candidate else None
            if parameter is not None and parameter not in self._overwritten:
                self._overwritten[parameter] = parameter.data, parameter.detach().clone()

        return _BeforeWrites(keep)

    def restore(self) -> None:
        self._reset(lambda buffer: buffer)
        for weight, values in self._weights:
            weight.data.copy_(values)

    def _reset(self, stand_in: Callable[[Tensor | None], Tensor | None]) -> None:
        while self._overwritten:
            parameter, (storage, values) = self._overwritten.popitem()
            parameter.data = storage.copy_(values)
        for module, attributes, buffers in self._modules:
            for name in vars(module).keys() - attributes.keys():
                del vars(module)[name]
            vars(module).update(attributes)
            for name in set(_torch.own_buffers(module).keys()) - buffers.keys():
                del _torch.own_buffers(module)[name]
            for name, buffer in buffers.items():
                _torch.own_buffers(module)[name] = stand_in(buffer)


@contextmanager
def differentiable(device: torch.device) -> Iterator[None]:
    """Eager, with gradients, and without autocast or TF32, whatever context the caller is in."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(without_autocast(device))
        if device.type == "cuda":
            stack.enter_context(_torch.without_tf32)
        if _torch.compiler_is_loaded():
            stack.enter_context(_torch.eager)
        yield
