"""Reading numbers from an accelerator without waiting for it."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

_DELAY = 4  # steps before a value is read; the device has then finished, or still has three steps queued
_DELAY_WITHOUT_EVENTS = 32  # such a device cannot say that a copy is done, so many steps share one wait
_MOST_UNREAD = 1 << 13


class Late:
    """Numbers that are being copied to the host. Reading them blocks until the copy is done."""

    def __init__(self, transfers: "Transfers", tensor: Tensor, event: Any) -> None:
        self._transfers = transfers
        self.tensor: Tensor | None = tensor
        self.event = event
        self.values: list[float] = []

    def __iter__(self) -> Iterator[float]:
        while self.tensor is not None:
            self._transfers.wait_for_oldest()
        return iter(self.values)

    def __float__(self) -> float:
        return float(next(iter(self)))


Number = float | Late
Numbers = Iterable[float]


class Transfers:
    """The copies to the host of one process. They are counted, and arrive in the order in which they started."""

    def __init__(self) -> None:
        self._under_way: deque[Late] = deque()
        self._modules: dict[str, Any] = {}  # such as `torch.cuda`, by device type
        self.started = 0
        self.delay = 0  # the steps after which a value may be read

    def number(self, value: Tensor | float) -> Number:
        """The value of a tensor with one element, as it is now."""
        if not isinstance(value, Tensor):
            return float(value)
        return float(value.item()) if value.is_cpu else self._start(value)

    def numbers(self, vector: Tensor) -> Numbers:
        return vector.tolist() if vector.is_cpu else self._start(vector)

    def have_arrived(self, count: int) -> bool:
        """Whether the first `count` copies can be read without waiting."""
        while self.started - len(self._under_way) < count:
            event = self._under_way[0].event
            if event is None or not event.query():
                return False
            self._receive_oldest()
        return True

    def wait_for_oldest(self) -> None:
        if (event := self._under_way[0].event) is None:
            self._copy_together()
        elif not event.query():
            event.synchronize()
        self._receive_oldest()

    def is_capturing(self) -> bool:
        """Whether a CUDA graph is being captured. A copy would be replayed with it, and a query would abort it."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return True
        return any(getattr(module, "is_current_stream_capturing", bool)() for module in self._modules.values())

    def use(self, device: torch.device) -> Any:
        """The device's module, which `is_capturing` asks from now on."""
        if device.type not in self._modules:
            module = self._modules[device.type] = getattr(torch, device.type, None)
            self.delay = max(self.delay, _DELAY if hasattr(module, "Event") else _DELAY_WITHOUT_EVENTS)
        return self._modules[device.type]

    def _start(self, tensor: Tensor) -> Late:
        module, flat = self.use(tensor.device), tensor.detach().reshape(-1)
        if hasattr(module, "Event"):
            late = Late(self, flat.to("cpu", non_blocking=True), module.Event())
            late.event.record(*([module.current_stream(tensor.device)] if hasattr(module, "current_stream") else []))
        else:
            late = Late(self, flat.to(torch.promote_types(flat.dtype, torch.float32), copy=True), None)
        self._under_way.append(late)
        self.started += 1
        if len(self._under_way) > _MOST_UNREAD:  # passes that lead to no step are never read
            self.wait_for_oldest()
        return late

    def _receive_oldest(self) -> None:
        late = self._under_way.popleft()
        assert late.tensor is not None
        late.values, late.tensor, late.event = late.tensor.tolist(), None, None

    def _copy_together(self) -> None:
        by_device: dict[torch.device, dict[Late, Tensor]] = defaultdict(dict)
        for late in self._under_way:
            if late.event is None and late.tensor is not None:
                by_device[late.tensor.device][late] = late.tensor
        for tensors in by_device.values():
            parts = torch.cat(list(tensors.values())).cpu().split([len(tensor) for tensor in tensors.values()])
            for late, part in zip(tensors, parts, strict=True):
                late.tensor, late.event = part, _Done


class _Done:
    """The event of a copy that has finished."""

    @staticmethod
    def query() -> bool:
        return True
