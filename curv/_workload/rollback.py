"""Running a user's model and leaving it as found."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import CheckpointFunction

from curv._capture.rules import overwritten_by
from curv._errors import InputError


def reusable(patterns: str | Iterable[str] | None) -> str | list[str] | None:
    """`params` in a form that can be read twice."""
    if patterns is None or isinstance(patterns, str):
        return patterns
    if not isinstance(patterns, Iterable):
        raise InputError(f"`params` takes names or globs, not a {type(patterns).__name__}.")
    return list(patterns)


def select_parameters(model: nn.Module, patterns: str | Iterable[str] | None) -> dict[str, nn.Parameter]:
    """The trainable parameters whose name, or whose module's name, matches a pattern."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    trainable = {name: value for name, value in model.named_parameters() if value.requires_grad}
    trainable = {name: value for name, value in trainable.items() if nn.parameter.is_lazy(value) or value.numel()}
    if not trainable:
        raise InputError("The model has no parameter that requires gradients.")
    if (patterns := reusable(patterns)) is None:
        return trainable
    # A tied weight answers to each of its names, and a wrapped model's to the name without the wrapper.
    aliases = [pair for root in {model, unwrap(model)} for pair in root.named_parameters(remove_duplicate=False)]
    chosen: set[int] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise InputError(f"`params` takes names or globs, not a {type(pattern).__name__}.")
        matches = [
            value for name, value in aliases if f"{name}.".startswith(f"{pattern}.") or fnmatchcase(name, pattern)
        ]
        if not any(value.requires_grad for value in matches):
            found = "only frozen parameters" if matches else "no parameter"
            raise InputError(
                f"The `params` pattern {pattern!r} matches {found}. Names look like {list(trainable)[:4]}."
            )
        chosen.update(map(id, matches))
    if not chosen:
        raise InputError("`params` is empty. Leave it out to choose all trainable parameters.")
    return {name: value for name, value in trainable.items() if id(value) in chosen}


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside `torch.compile` and data-parallel wrappers. A forward through DDP would arm its reducer."""
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    return unwrap(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


class RandomState:
    """A snapshot of the generators that dropout draws from."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._states = [torch.get_rng_state()]
        if device.type != "cpu":
            self._states.append(torch.get_device_module(device).get_rng_state(device))

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(self._states[1], self._device)

    def is_current(self) -> bool:
        return all(map(torch.equal, self._states, RandomState(self._device)._states))

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw from this state, then go on from where the generators were."""
        now = RandomState(self._device)
        self.restore()
        try:
            yield
        finally:
            now.restore()


class ModelState:
    """What a forward pass may change: buffers, plain attributes (a cache and its length), renormalised weights."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [(module, dict(vars(module)), dict(module._buffers.items())) for module in model.modules()]
        self._weights = [(weight, weight.detach().clone()) for m in model.modules() for weight in overwritten_by(m)]

    def lend(self) -> None:
        """Start a pass from this state, on copies of the buffers: an earlier graph may still need its own."""
        copies = {id(b): b.clone() for _, _, buffers in self._modules for b in buffers.values() if b is not None}
        self._reset(lambda buffer: copies.get(id(buffer)))

    def restore(self) -> None:
        self._reset(lambda buffer: buffer)
        for weight, values in self._weights:
            weight.data.copy_(values)

    def _reset(self, stand_in: Callable[[Tensor | None], Tensor | None]) -> None:
        for module, attributes, buffers in self._modules:
            for name in vars(module).keys() - attributes.keys():
                del vars(module)[name]
            vars(module).update(attributes)
            for name in set(module._buffers.keys()) - buffers.keys():
                del module._buffers[name]
            for name, buffer in buffers.items():
                module._buffers[name] = stand_in(buffer)


@contextmanager
def differentiable(device: torch.device) -> Iterator[None]:
    """Eager, with gradients and without autocast, whatever context the caller is in."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if "torch._dynamo" in sys.modules:  # compiled code ignores new hooks; the import takes a second
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def without_reentrant_checkpoints() -> Iterator[None]:
    """Run reentrant checkpoints as plain calls: they hide their graph, and refuse `autograd.grad`."""

    def call(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        return function(*args)

    outermost = "apply" not in vars(CheckpointFunction)
    if outermost:
        CheckpointFunction.apply = call  # type: ignore[method-assign]
    try:
        yield
    finally:
        if outermost:
            del CheckpointFunction.apply
