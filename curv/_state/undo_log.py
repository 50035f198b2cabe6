"""Records what the user's code overwrites, so that it can be put back."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from curv._state.random_state import has_other_threads
from curv._state.reachable import Reachable
from curv._state.variables import Variables
from curv._torch import SharedPatch, function_modes, storage_of
from curv._tree import tensors_in

_ARITHMETIC = "add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
_IN_PLACE_OPERATORS = frozenset(f"__i{name}__" for name in _ARITHMETIC)
_SMALL_ARRAY_BYTES, _SMALL_ARRAYS = 2**16, 64


def overwrites(function: Any) -> bool:
    """Whether a torch function changes its first argument."""
    name = getattr(function, "__name__", "")
    return name in _IN_PLACE_OPERATORS or name.startswith("__set") or (name.endswith("_") and not name.endswith("__"))


@lru_cache(4096)
def _written_positions(function: Any) -> slice | None:
    """Which positional arguments a torch function may change, whatever its options are."""
    if function in (F.batch_norm, F.instance_norm):
        return slice(1, 3)
    return slice(1) if overwrites(function) or function is Tensor.numpy else None


def _written_by(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments that this call may change."""
    if positions := _written_positions(function):
        return (*args, *kwargs.values())[positions]
    if kwargs.get("max_norm"):  # an embedding renormalises its table
        return args[1:2]
    return args[:1] if kwargs.get("inplace") else kwargs.get("out")


class TensorCopy:
    """A tensor's storage and values, so that both an assignment to `.data` and a change in place can be undone."""

    def __init__(self, tensor: Tensor, device: torch.device | None = None) -> None:
        self._tensor, self._data = tensor, tensor.data
        self.values = self._data.to(device or tensor.device, copy=True)

    def restore(self) -> None:
        # Memory that did not change may be read-only. Writing through `.data` leaves the user's graphs usable.
        if not (self._data.is_cpu and torch.equal(self._data, self.values)):
            with torch.inference_mode(self._data.is_inference()):
                self._data.copy_(self.values)
        self._tensor.data = self._data


def _state_arrays(arrays: list[np.ndarray], tensors: list[Tensor]) -> list[np.ndarray]:
    """The NumPy arrays to copy and compare after a pass, since writes to them cannot be intercepted.

    Those are arrays with the size of one parameter or of all together, such as an EMA of the weights. Small arrays
    count too, if no other thread could be filling them. The rest are assumed to be data.
    """
    if not (arrays := [array for array in arrays if array.flags.writeable]):
        return []
    sizes = {id(t): t.numel() for t in tensors if isinstance(t, nn.Parameter) and not nn.parameter.is_lazy(t)}
    like_weights = {*sizes.values(), sum(sizes.values())}
    small = [] if has_other_threads() else [array for array in arrays if array.nbytes <= _SMALL_ARRAY_BYTES]
    return [array for array in arrays if array.size in like_weights][: 8 * len(sizes)] + small[:_SMALL_ARRAYS]


class UndoLog(TorchFunctionMode):
    """Within `recording`, each of `tensors` is copied before its first change, and assignments are noted.

    The variables and NumPy arrays are those of `outside`."""

    def __init__(self, tensors: list[Tensor], outside: Reachable, has_attention: bool) -> None:
        super().__init__()
        self._tensors, self._variables = tensors, outside.variables
        self._arrays = _state_arrays(outside.arrays, tensors)
        self._overwritten: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # each array with its former values
        self._copies: dict[int, TensorCopy] = {}
        self._assigned: dict[tuple[int, Any], tuple[Variables, Any]] = {}
        self._has_attention, self._has_copied_all = has_attention, False

    @property
    def changed(self) -> set[int]:
        """The ids of the tensors that may have changed."""
        return set(self._copies)

    @cached_property
    def _by_storage(self) -> dict[int, dict[int, Tensor]]:
        """Made at the first write, since most passes have none."""
        found: dict[int, dict[int, Tensor]] = defaultdict(dict)
        for tensor in self._tensors:
            if storage := storage_of(tensor):
                found[storage][id(tensor)] = tensor
        return found

    def keep(self, tensor: Tensor, device: torch.device | None = None) -> Tensor:
        """Copy the tensor now, to `device`, unless it has been copied. Returns its original values."""
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = TensorCopy(tensor, device)
        return self._copies[id(tensor)].values

    def keep_all_within(self, nbytes: float) -> None:
        """Copy the other tensors now if they are that small, so that `recording` need not watch each operation."""
        rest = [t for group in self._by_storage.values() for key, t in group.items() if key not in self._copies]
        if sum(tensor.nbytes for tensor in rest) <= nbytes:
            for tensor in rest:
                self.keep(tensor)
            self._has_copied_all = True

    @contextmanager
    def recording(self) -> Iterator[None]:
        before = [variables.read() for variables in self._variables]
        arrays = [(array, array.copy()) for array in self._arrays]
        try:
            with (
                nullcontext() if self._has_copied_all else self,
                _hidden_from_attention if self._has_attention else nullcontext(),
            ):
                yield
        finally:
            for array, former in arrays:
                if array.tobytes() != former.tobytes():
                    self._overwritten.setdefault(id(array), (array, former))
            for variables, values in zip(self._variables, before, strict=True):
                for key, value in variables.changed_since(values):
                    self._assigned.setdefault((id(variables.holder), key), (variables, value))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (kwargs or _written_positions(func)):
            return func(*args)
        kwargs = kwargs or {}
        if (written := _written_by(func, args, kwargs)) is not None:
            is_attribute = func.__name__ == "__set__" and func.__self__.__name__ != "data"
            for tensor in () if is_attribute else tensors_in(written):
                if not torch.is_grad_enabled() or tensor.is_leaf:  # else it is an activation
                    for known in self._by_storage.get(storage_of(tensor), {}).values():
                        self.keep(known)
        return func(*args, **kwargs)

    def undo(self) -> None:
        """Put back all that was recorded. The copies are kept, so it can be called after each pass."""
        while self._overwritten:
            np.copyto(*self._overwritten.popitem()[1])
        for copy in reversed(self._copies.values()):  # where tensors overlap, the oldest copy wins
            copy.restore()
        while self._assigned:
            (_, key), (variables, value) = self._assigned.popitem()
            variables.write(key, value)


@SharedPatch
@contextmanager
def _hidden_from_attention() -> Iterator[None]:
    """Hide the undo log from torch's attention, which under a mode skips its fast path and pads differently."""
    original = torch.overrides.has_torch_function

    def has_torch_function(args: Any) -> bool:
        modes = function_modes()
        if modes and all(isinstance(mode, UndoLog) for mode in modes):
            return any(type(value) not in (Tensor, nn.Parameter, type(None)) for value in args)
        return original(args)

    try:
        torch.overrides.has_torch_function = has_torch_function
        yield
    finally:
        torch.overrides.has_torch_function = original
