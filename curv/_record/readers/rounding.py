"""For weights that are trained in half precision: how many of the larger ones have never changed.

Counting over the whole run, and not for one update, clears optimizers that round at random or carry the remainder.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from curv._logs.model_tags import ROUNDED
from curv._logs.tags import layer_of
from curv._record.readers.base import ReaderContext, Tags
from curv._record.readers.first_pass import FirstPassReader, in_rows
from curv._record.slots import Slot
from curv._record.step import RecordedStep
from curv._record.tensors import sample
from curv._record.transfers import Numbers

_SAMPLE = 512
_HALF = torch.bfloat16, torch.float16


class _Sample(NamedTuple):
    first: Tensor
    is_large: Tensor  # at least the sample's root mean square; smaller numbers have finer steps
    had_gradient: Tensor


class RoundingReader(FirstPassReader):
    subject = "the rounding of updates"

    def __init__(self, context: ReaderContext) -> None:
        super().__init__(context)
        self._samples: dict[Slot, _Sample] = {}
        self._has_halves = False

    def read(self, step: RecordedStep) -> Tags | None:
        trained = self.context.trained
        if self.readings and not self._has_halves:
            return None
        has_master_weights = bool(trained.optimizer_name) and not trained.is_direct
        halves = [
            (named, value)
            for named in ([] if has_master_weights else trained.description.parameters)
            if (value := named.slot()) is not None and value.dtype in _HALF and "bias" not in named.name
        ]
        self._has_halves = bool(halves)
        if not halves:
            self.context.describe(ROUNDED, {"step": self.context.step_number(), "layers": []})
            return None
        groups = (group for each in trained.optimizers() for group in each.param_groups)
        paused = {id(value) for group in groups if _is_zero(group.get("lr")) for value in group["params"]}
        names, counts = [], []
        for named, value in halves:
            if value.grad is None or value.grad.is_sparse or id(value) in paused:
                continue
            now, gradient = sample(value, _SAMPLE), sample(value.grad, _SAMPLE)
            known = self._samples.get(named.slot)
            if known is None or known.first.shape != now.shape or known.first.device != now.device:
                squares = now.float().square()
                known = _Sample(now.clone(), squares >= 0.999 * squares.mean(), torch.zeros_like(now, dtype=torch.bool))
            counted = known.is_large & known.had_gradient
            counts += [counted.sum(), (counted & (now == known.first)).sum(), known.first.abs().float().mean()]
            self._samples[named.slot] = known._replace(had_gradient=known.had_gradient | (gradient != 0))
            names.append((layer_of(named.name), str(value.dtype).removeprefix("torch.")))
        is_stock = all(type(each).__module__.startswith("torch.optim.") for each in trained.optimizers())
        return partial(self._describe, self.context.step_number(), is_stock, names, self.transfer(counts))

    def _describe(self, step: int, is_stock: bool, names: list[tuple[str, str]], numbers: Numbers) -> dict[str, float]:
        layers = [
            {"layer": name, "dtype": dtype, "counted": counted, "unchanged": unchanged, "size": size}
            for (name, dtype), (counted, unchanged, size) in zip(names, in_rows(numbers, 3), strict=True)
        ]
        self.context.describe(ROUNDED, {"step": step, "layers": layers, "is_stock_optimizer": is_stock})
        return {}


def _is_zero(rate: object) -> bool:
    return isinstance(rate, int | float) and rate == 0
