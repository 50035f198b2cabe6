"""Combining the ranks of the default process group. With one process, everything here is a no-op."""

import io
import pickle
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from curv._errors import CurvError, InputError
from curv._torch import timeout_of

T = TypeVar("T")
# By default group. Torch holds both, and frees them in `destroy_process_group`.
_cpu_groups: Any = weakref.WeakKeyDictionary()


class _CpuPickler(pickle.Pickler):
    """A pickled tensor keeps its device, so every rank would rebuild it on the sender's accelerator."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.is_cpu:
            return NotImplemented
        tensor = value.detach()
        if tensor.layout == torch.strided and tensor.numel():
            span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            if span < tensor.numel():  # as an input that is spread over the batch, which a copy would multiply
                return Tensor.as_strided, (tensor.as_strided((span,), (1,)).cpu(), tensor.shape, tensor.stride())
        return Tensor.detach, (tensor.cpu(),)


def pickled_for_cpu(value: object) -> bytes:
    """A pickle of `value` from which every tensor loads on the CPU."""
    message = io.BytesIO()
    _CpuPickler(message, pickle.HIGHEST_PROTOCOL).dump(value)
    return message.getvalue()


def _cpu_group() -> Any:
    """A gloo group of all ranks. NCCL would gather objects on the current device, which many scripts never set."""
    world = dist.group.WORLD
    if world not in _cpu_groups:
        _cpu_groups[world] = weakref.ref(dist.new_group(backend="gloo", timeout=timeout_of(world)))
    return _cpu_groups[world]()


class Ranks:
    def __init__(self, enabled: bool = True) -> None:
        joined = enabled and dist.is_available() and dist.is_initialized()
        self.count = dist.get_world_size() if joined else 1
        self.index = dist.get_rank() if joined else 0

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order. With several ranks, the tensors in it arrive on the CPU."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, pickled_for_cpu(value), group=_cpu_group())
        return [pickle.loads(each) for each in values]

    def require_same(self, settings: object, names: str) -> None:
        """Else the ranks would add tensors of different shapes, or wait for each other for ever."""
        first, *others = self.gather(settings)
        if any(other != first for other in others):
            raise InputError(f"All ranks must pass the same {names}.")

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, written into `tensor`."""
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run local work, with no collective in it. If it fails on one rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self.gather(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.gather("")):
            if failure:
                raise CurvError(f"Rank {rank} failed with {failure}")
