"""Layer hooks (taps) and lineage for the user's own forward passes. They are off where they could alter results."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from curv import _torch
from curv._capture.taps import Taps
from curv._graph.lineage import Lineage
from curv._workload.workload import is_borrowed

Guard = Callable[..., Any]  # `guard(function, *arguments)` calls the function, and keeps its failure from the user


def with_fast_path(model: nn.Module) -> set[nn.Module]:
    """The modules on which any hook would switch torch's fused inference kernel off."""
    encoders = (layer for layer in model.modules() if isinstance(layer, nn.TransformerEncoderLayer))
    return {layer for encoder in encoders for layer in encoder.modules()}


class LiveTaps(Taps):
    """Taps that ignore calls in a trace, a transform or a checkpoint. With `tapping=False`, no hook is attached."""

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        observe: Callable[[Tensor], Any],
        guard: Guard,
        tapping: bool,
    ) -> None:
        self._guard, self._tapping, self._with_fast_path = guard, tapping, with_fast_path(model)
        self._for_calls: list[tuple[nn.Module, Callable[..., Any]]] = []
        super().__init__(model, parameters, observe=observe, passive=True)

    @property
    def listening(self) -> bool:
        return self.enabled and not (is_borrowed(self.model) or _torch.under_saved_hooks() or _torch.in_backward())

    def attach_for_call(self, hooks: ExitStack) -> None:
        """Tap the layers `with_fast_path` until `hooks` closes, so that evaluation never sees those taps."""
        for layer, hook in self._for_calls:
            super()._attach(layer, hook, hooks)

    def _attach(self, layer: nn.Module, hook: Callable[..., Any], hooks: ExitStack | None = None) -> None:
        if self._tapping:
            hook = _torch.untraced(partial(self._guard, hook))
            if layer in self._with_fast_path:
                self._for_calls.append((layer, hook))
            else:
                super()._attach(layer, hook, hooks)


class LiveLineage(Lineage):
    """Operations in a trace or a transform go unrecorded, so their results count as data."""

    def __init__(self, model: nn.Module, batch: Any, guard: Guard) -> None:
        super().__init__(model, batch)
        self._record = _torch.untraced(partial(guard, Lineage.record))

    @_torch.skipped_by_compiler
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        self._record(self, func, args, kwargs, result)
        return result
