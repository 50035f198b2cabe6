"""The base class of the hooks that stay on a model, the calls that pause them, and `module_hook`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn

from curv._capture import Call, Taps
from curv._capture.activity import count_not_positive
from curv._capture.rules import rule_for
from curv._errors import CurvError, InputError
from curv._torch import in_backward, unwrap
from curv._tree import tensors_in

Self = TypeVar("Self", bound="ClassicHooks")
ModuleHook = Callable[[nn.Module, Any, Tensor], object]

# Every hooked layer's output depends on this, so differentiating by it runs all hooks without changing `.grad`.
TOKEN = torch.zeros((), requires_grad=True)


class ClassicHooks(Taps):
    """Calls `forward` and `backward` for each supported layer. The model owns the hooks, which are freed with it."""

    paused: ClassVar[bool] = False
    _installed: ClassVar["WeakSet[ClassicHooks]"] = WeakSet()

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, dict(model.named_parameters()), TOKEN, count_not_positive, passive=True)
        self.receive = self._after_backward

    @classmethod
    def installed(cls: type[Self]) -> list[Self]:
        return [hooks for hooks in cls._installed if isinstance(hooks, cls)]

    @classmethod
    def around(cls: type[Self], module: nn.Module) -> Self | None:
        """The hooks on this module, or on a model that contains it."""
        if not isinstance(module, nn.Module):
            raise InputError(f"The model must be an nn.Module, not a {type(module).__name__}.")
        return next((hooks for hooks in cls.installed() if unwrap(module) in hooks.model.modules()), None)

    @classmethod
    def install(cls, model: nn.Module) -> None:
        if not cls.around(model):
            cls.uninstall(model)
            cls._installed.add(cls(unwrap(model)))

    @classmethod
    def uninstall(cls, model: nn.Module) -> None:
        for hooks in cls.installed():
            if hooks.model in model.modules():
                hooks.remove()

    def remove(self) -> None:
        super().remove()
        self.enabled = False  # silences the hooks in graphs that already exist
        self._installed.discard(self)

    @property
    def listening(self) -> bool:
        return super().listening and not ClassicHooks.paused

    def _tap(self, name: str, rule: Any, names: Any, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if not self.listening:
            return None
        tapped = super()._tap(name, rule, names, layer, args, kwargs, output)
        if not in_backward():  # skip the recomputation of a checkpointed block
            self.forward(layer, tensors_in((args, kwargs))[0].detach(), output if tapped is None else tapped)
        return tapped

    def _after_backward(self, call: Call, inputs: Tensor | None, backprops: Tensor) -> None:
        if self.listening:
            self.backward(call, inputs, backprops.detach())

    def forward(self, layer: nn.Module, inputs: Tensor, output: Tensor) -> None:
        raise NotImplementedError

    def backward(self, call: Call, inputs: Tensor | None, backprops: Tensor) -> None:
        raise NotImplementedError


class RegisteredHooks(ClassicHooks):
    """The hooks of `register`, which call the functions of the open `module_hook` blocks."""

    functions: ClassVar[list[ModuleHook]] = []

    def forward(self, layer: nn.Module, inputs: Tensor, output: Tensor) -> None:
        for function in self.functions:
            function(layer, inputs, output.clone())  # what follows the layer may work in place

    def backward(self, call: Call, inputs: Tensor | None, backprops: Tensor) -> None:
        for function in self.functions:
            function(call.layer, None, backprops)


def enable_hooks() -> None:
    """Resume after `disable_hooks`."""
    ClassicHooks.paused = False


def disable_hooks() -> None:
    """Pause the hooks of all models, in forward and backward passes."""
    ClassicHooks.paused = True


def is_supported(layer: nn.Module) -> bool:
    """Whether the hooks can capture this kind of layer. False for a container.

    >>> is_supported(nn.Linear(3, 2)), is_supported(nn.ReLU()), is_supported(nn.LSTM(3, 2))
    (True, False, False)
    """
    return rule_for(layer) is not None


def register(model: nn.Module) -> None:
    """Let `module_hook` see all the model's supported layers. Calling it twice is harmless."""
    RegisteredHooks.install(model)


@contextmanager
def module_hook(hook: ModuleHook) -> Iterator[None]:
    """Within the block, call `hook(layer, activations, output)` after each registered layer's forward pass,
    and `hook(layer, None, backprops)` when a backward pass reaches its output.

    >>> layer, shapes = nn.Linear(3, 2), []
    >>> register(layer)
    >>> with module_hook(lambda layer, _, values: shapes.append(tuple(values.shape))):
    ...     layer(torch.ones(5, 3)).sum().backward()
    >>> shapes
    [(5, 2), (5, 2)]
    >>> reset()
    """
    if not RegisteredHooks.installed():
        raise CurvError("No model is registered. Call `register(model)` before `module_hook`.")
    RegisteredHooks.functions.append(hook)
    try:
        yield
    finally:
        RegisteredHooks.functions.remove(hook)


def reset() -> None:
    """Remove the hooks of `register` and `add_hooks` from all models, and undo `disable_hooks`."""
    for hooks in ClassicHooks.installed():
        hooks.remove()
    enable_hooks()
