"""With several ranks: sums of this rank's weights and inputs, by which the ranks' logs can be compared."""

import sys
import zlib
from functools import partial

import torch
from torch import Tensor

from curv import _torch
from curv._logs.loop_records import INPUT_SUMS, REPLICA, WEIGHT_SUMS, Replica, to_json
from curv._record.backward import RecordedBackward
from curv._record.discovery import named_modules
from curv._record.log_file import rank_and_count
from curv._record.readers.base import Reader, ReaderContext, Tags
from curv._record.step import RecordedStep
from curv._record.tensors import sample
from curv._record.trained import Description, Named
from curv._record.transfers import Number, Numbers
from curv._torch.loop_calls import model_input, unaveraged_parameters

_TENSORS, _OUTSIDE_TENSORS = 16, 4
_INPUTS, _MOST_OTHER_PASSES = 8, 16
_WEIGHTS, _SUMS = 1024, 8  # of each tensor


class ReplicaReader(Reader):
    subject = "the ranks' weights"

    def __init__(self, context: ReaderContext) -> None:
        super().__init__(context)
        self._description: Description | None = None
        self._chosen: list[Named] = []
        self._sums: dict[str, Numbers] = {}
        self._inputs: list[Number] | None = None  # None if a custom Function or a compiled graph hides them
        self._pass_inputs: list[Number] | None = None  # of the pass in progress, which may be another run's
        self._other_passes = 0  # since this run's last one

    def before_backward(self, step: RecordedStep, backward: RecordedBackward) -> None:
        self._other_passes, self._pass_inputs = self._other_passes + 1, None
        if self._other_passes < _MOST_OTHER_PASSES and rank_and_count(self.context.settings)[1] > 1:
            nodes = backward.graph.nodes
            inputs = [value for node in nodes if (value := model_input(node)) is not None][:_INPUTS]
            if inputs or all(map(_torch.is_builtin, nodes)):
                self._pass_inputs = [self.context.transfers.number(_checksum(value)) for value in inputs]

    def after_backward(self, step: RecordedStep) -> None:
        """Weights are read before the update, so that step 0 shows how they started."""
        if rank_and_count(self.context.settings)[1] == 1:
            return
        self._inputs, self._other_passes = self._pass_inputs, 0
        if self._description is not (description := self.context.trained.description):
            self._description = description
            self._choose(description)
        if len(step.passes) == 1 or not self._sums:
            values = ((each.name, each.slot()) for each in self._chosen)
            numbers = self.context.transfers.numbers
            self._sums = {name: numbers(_sums(value)) for name, value in values if value is not None and value.numel()}

    def after_update(self, step: RecordedStep) -> Tags | None:
        sums, self._sums = self._sums, {}
        return partial(self._write, sums, self._inputs) if self._description else None

    def _choose(self, description: Description) -> None:
        values = {each: value for each in description.parameters if (value := each.slot()) is not None}
        trained = [each for each, value in values.items() if value.requires_grad]
        wrappers = [wrapper for reference in description.replicas if (wrapper := reference()) is not None]
        averaged, ignored = set[int](), set[int]()
        for wrapper in wrappers:
            names = unaveraged_parameters(wrapper)
            for prefix, module in named_modules(wrapper.module):
                for key, value in _torch.own_parameters(module).items():
                    (ignored if prefix + key in names else averaged).add(id(value))
        trained = [each for each in trained if id(values[each]) not in ignored]
        outside = [each for each in trained if wrappers and id(values[each]) not in averaged][:_OUTSIDE_TENSORS]
        kind = self._wrapper(description, [each.process_group.size() for each in wrappers], list(values.values()))
        if kind in ("DDP", ""):
            self._chosen = list(dict.fromkeys([*trained[:: -(len(trained) // _TENSORS + 1)][::-1], *outside]))
        layout = zlib.crc32(ascii([(each.name, tuple(value.shape)) for each, value in values.items()]).encode())
        self.context.describe(REPLICA, to_json(Replica(kind, layout, [each.name for each in outside])))

    def _wrapper(self, description: Description, group_sizes: list[int], parameters: list[Tensor]) -> str:
        ranks, fsdp = rank_and_count(self.context.settings)[1], sys.modules.get("torch.distributed.fsdp")
        modules = [reference() for _, reference in description.modules]
        meshes = [each.device_mesh for each in parameters if _torch.is_sharded(each)]  # type: ignore[attr-defined]
        if meshes:
            is_fsdp = fsdp is not None and any(isinstance(each, fsdp.FSDPModule) for each in modules)
            return "FSDP" if is_fsdp and all(mesh.ndim == 1 and mesh.size() == ranks for mesh in meshes) else "other"
        if fsdp is not None and any(isinstance(each, fsdp.FullyShardedDataParallel) for each in modules):
            return "other"
        if group_sizes:
            return "DDP" if set(group_sizes) == {ranks} else "other"
        return "" if torch.distributed.is_available() and torch.distributed.is_initialized() else "other"

    def _write(self, sums: dict[str, Numbers], inputs: list[Number] | None) -> dict[str, float]:
        if inputs is not None:
            self.context.describe(INPUT_SUMS, list(map(float, inputs)))
        self.context.describe(WEIGHT_SUMS, {name: list(values) for name, values in sums.items()})
        return {}


def _checksum(values: Tensor) -> Tensor:
    """It depends on the order, so that one-hot inputs have different ones."""
    flat = sample(values, _WEIGHTS).float().flatten()
    return flat.cumsum(0).sum()


def _sums(parameter: Tensor) -> Tensor:
    return torch.stack([part.sum() for part in sample(parameter, _WEIGHTS).float().flatten().chunk(_SUMS)])
