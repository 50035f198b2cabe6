"""The dropout and BatchNorm layers that are in eval mode during a training step."""

from functools import cache, partial

from torch import nn

from curv import _torch
from curv._logs.loop_records import EVAL_MODE, EvalMode, to_json
from curv._record.mode_layers import ModeLayer, mode_layers
from curv._record.readers.base import Reader, ReaderContext, Tags
from curv._record.source import user_line
from curv._record.step import RecordedStep
from curv._record.trained import Description
from curv._record.transfers import Number
from curv._torch.loop_calls import batch_counter


class EvalModeReader(Reader):
    """Leaves out what is in eval mode on purpose: a layer alone, a frozen block, or a frozen BatchNorm."""

    subject = "the layers' modes"

    def __init__(self, context: ReaderContext) -> None:
        super().__init__(context)
        self._description: Description | None = None
        self._layers: list[ModeLayer] = []
        self._reading: tuple[EvalMode, Number] | None = None  # at the last pass, with a BatchNorm's batch count
        self._eval_lines: dict[str, str | None] = {}  # by layer, the last `eval()` that has reached it

    def after_eval(self, module: nn.Module) -> None:
        if self._layers and isinstance(module, nn.Module):
            inside, line = set(map(id, _torch.modules_in(module))), user_line()
            self._eval_lines |= {each.name: line for each in self._layers if id(each.module()) in inside}

    def after_backward(self, step: RecordedStep) -> None:
        if self._description is not (description := self.context.trained.description):
            self._description, self._layers = description, mode_layers(description)
        off = [each for each in self._layers if _is_in_eval(each.module()) and _is_in_eval(each.block())]
        self._reading = self._read(off) if off else (EvalMode(), 1.0)

    def after_update(self, step: RecordedStep) -> Tags | None:
        reading, self._reading = self._reading, None
        return partial(self._write, *reading) if reading and step.is_taken else None

    def _read(self, off: list[ModeLayer]) -> tuple[EvalMode, Number]:
        trained = {id(each) for each in self.context.trained.parameters() if each.is_leaf and each.grad is not None}

        @cache
        def trained_share(module: nn.Module | None) -> float:
            """1 for a module without parameters."""
            tables = map(_torch.own_parameters, _torch.modules_in(module) if module is not None else ())
            sizes = {id(value): value.numel() for table in tables for value in table.values() if value is not None}
            return sum(sizes[key] for key in sizes.keys() & trained) / total if (total := sum(sizes.values())) else 1.0

        off = [each for each in off if trained_share(each.block()) > 0.5 and trained_share(each.module()) > 0.5]
        if not off:
            return EvalMode(), 1.0
        references = (reference for _, reference in self.context.trained.description.modules)
        modules = (module for reference in references if (module := reference()) is not None)
        owners = (each for each in modules if not trained.isdisjoint(map(id, _torch.own_parameters(each).values())))
        norms = [module for each in off if each.is_norm and (module := each.module()) is not None]
        counter = batch_counter(norms[0]) if norms else None
        source = self._eval_lines.get(off[0].name) or user_line()
        reading = EvalMode(source, len(off) - len(norms), len(norms), off[0].name, all(map(_is_in_eval, owners)))
        return reading, 1.0 if counter is None else self.context.transfers.number(counter)

    def _write(self, reading: EvalMode, batches: Number) -> dict[str, float]:
        self.context.describe(EVAL_MODE, to_json(reading._replace(is_untrained=float(batches) == 0)))
        return {}


def _is_in_eval(module: nn.Module | None) -> bool:
    return module is not None and not module.training
