"""The shapes in which users hand over data, brought to one."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from curv._errors import InputError
from curv._workload.tree import map_tensors, tensors_in

_FORMS = "A batch is `(inputs, targets)`, or a dict with `labels`"


def take(tensor: Tensor, index: Any) -> Tensor:
    if tensor.is_sparse:
        return tensor.index_select(0, torch.arange(len(tensor))[index].to(tensor.device))
    return tensor[index]


def select_examples(tree: Any, examples: int, index: Any) -> Any:
    """Index the tensors in `tree` that have a batch axis."""
    return map_tensors(lambda tensor: take(tensor, index) if tensor.shape[:1] == (examples,) else tensor, tree)


def is_batch(data: Any) -> bool:
    return isinstance(data, tuple | Mapping) or (isinstance(data, list) and bool(data) and isinstance(data[-1], Tensor))


@dataclass(frozen=True)
class Batch:
    inputs: Any
    targets: Any
    size: int

    @classmethod
    def parse(cls, batch: Any) -> "Batch":
        if isinstance(batch, Batch):
            return batch
        if isinstance(batch, Mapping):
            inputs = dict(batch)
            targets = inputs.pop("labels", None)
        elif isinstance(batch, tuple | list) and len(batch) == 2:
            inputs, targets = (dict(part) if isinstance(part, Mapping) else part for part in batch)
        else:
            length = f" of length {len(batch)}" if isinstance(batch, tuple | list) else ""
            raise InputError(f"{_FORMS}, not a {type(batch).__name__}{length}. Put several inputs in a tuple.")
        lengths, labelled = ([len(t) for t in tensors_in(part) if t.ndim] for part in (inputs, targets))
        if not lengths:
            raise InputError(f"The inputs hold no tensor with a batch axis. {_FORMS}.")
        size = labelled[0] if labelled else lengths[0]
        if size not in lengths:
            raise InputError(
                f"The inputs and targets have different lengths: {lengths[0]} and {size}. "
                "Both need one entry for each example along their first axis."
            )
        if size == 0:
            raise InputError("The batch is empty: it has no examples.")
        return cls(inputs, targets, size)

    def select(self, index: slice | Tensor) -> "Batch":
        inputs, targets = select_examples((self.inputs, self.targets), self.size, index)
        return Batch(inputs, targets, len(range(self.size)[index] if isinstance(index, slice) else index))

    def copied_to(self, device: torch.device) -> "Batch":
        """A copy, because models may overwrite their input."""

        def copied(tensor: Tensor) -> Tensor:
            return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

        inputs, targets = map_tensors(copied, (self.inputs, self.targets))
        return replace(self, inputs=inputs, targets=targets)

    def feed(self, model: nn.Module, with_labels: bool) -> Any:
        """Run the model: tuples and dicts are unpacked, unless its `forward` takes them whole."""
        labels = {"labels": self.targets} if with_labels and self.targets is not None else {}
        args: tuple[Any, ...]
        if isinstance(self.inputs, dict):
            args, kwargs = (), self.inputs | labels
        elif isinstance(self.inputs, tuple | list):
            args, kwargs = tuple(self.inputs), labels
        else:
            args, kwargs = (self.inputs,), labels
        if labels or not isinstance(self.inputs, Tensor):
            if not _accepts(model, args, kwargs) and _accepts(model, (self.inputs,), labels):
                return model(self.inputs, **labels)
            if labels and not _accepts(model, args, kwargs):
                raise InputError("Pass `loss`: it can be left out only for a model that takes `labels`.")
        return model(*args, **kwargs)


def _accepts(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def batches_in(data: Any) -> Iterator[Batch]:
    """`data` is one batch, or any other iterable of batches."""
    if is_batch(data) or isinstance(data, Batch):
        yield Batch.parse(data)
    elif isinstance(data, torch.utils.data.Dataset) and not isinstance(data, Iterable):
        raise InputError("`data` is a Dataset of single examples. Wrap it in a DataLoader.")
    elif isinstance(data, Iterable) and not isinstance(data, Tensor | str):
        yield from map(Batch.parse, data)
    else:
        raise InputError(f"`data` must be a batch or an iterable of batches, not a {type(data).__name__}. {_FORMS}.")
