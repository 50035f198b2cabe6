"""The shapes in which users hand over data, brought to one."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from curv._errors import InputError, from_signal_handler
from curv._tree import branches, map_branches, map_tensors, tensors_in

_FORMS = "With `loss`, a batch is `(inputs, targets)`, or a dict with `labels`"
USE_STEP = "For any other code, pass `training_step=lambda batch: ...`, which returns the loss of the loader's batch."
Path = tuple[Any, ...]


def take(tensor: Tensor, index: Any) -> Tensor:
    if tensor.is_sparse:
        return tensor.index_select(0, torch.arange(len(tensor), device="cpu")[index].to(tensor.device))
    return tensor[index]


def _is_ragged(tree: Any, examples: int) -> bool:
    """Whether it is a list with an entry for each example, not one of fields that each hold all examples."""
    if type(tree) not in (list, tuple) or len(tree) != examples:
        return False
    return {tensor.shape[:1] for tensor in tensors_in(tree)} != {(examples,)}


def select_examples(tree: Any, examples: int, index: Any, fields: bool = False) -> Any:
    """Index what has an entry for each example. With `fields`, the outermost container is known not to."""
    if isinstance(tree, Tensor):
        return take(tree, index) if tree.shape[:1] == (examples,) else tree
    if not fields and _is_ragged(tree, examples):
        return type(tree)(tree[number] for number in torch.arange(examples, device="cpu")[index].tolist())
    return map_branches(lambda branch: select_examples(branch, examples, index), tree)


def lengths_in(tree: Any, path: Path = ()) -> dict[Path, int]:
    """What could be the number of examples, the likeliest first, by its place in the batch."""
    if isinstance(tree, Tensor):
        return {path: len(tree)} if tree.ndim else {}
    if hasattr(tree, "num_graphs"):
        return {path: int(tree.num_graphs)}
    inner = {at: n for key, branch in branches(tree).items() for at, n in lengths_in(branch, (*path, key)).items()}
    own = {path: len(tree)} if path and type(tree) in (list, tuple) and tree else {}
    return inner | own if len(set(inner.values())) == 1 and len(tree if own else ()) <= 3 else own | inner


def is_batch(data: Any) -> bool:
    return isinstance(data, tuple | Mapping) or (isinstance(data, list) and any(isinstance(x, Tensor) for x in data))


@dataclass(frozen=True)
class Batch:
    """Under a training step, `inputs` is the loader's batch as it came, and there are no `targets`.

    `sources` has the lengths of its groups of examples, if there are several. They add up to `size`."""

    inputs: Any
    targets: Any
    size: int
    sources: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.size == 0:
            raise InputError("The batch is empty: it has no examples.")

    @classmethod
    def parse(cls, batch: Any) -> "Batch":
        """A batch for a `loss`. Its targets have the say where the inputs are packed or have time first."""
        if isinstance(batch, Batch):
            return batch
        if isinstance(batch, Mapping):
            inputs = dict(batch)
            targets = inputs.pop("labels", None)
        elif isinstance(batch, tuple | list) and len(batch) == 2:
            inputs, targets = (dict(part) if isinstance(part, Mapping) else part for part in batch)
        else:
            length = f" of length {len(batch)}" if isinstance(batch, tuple | list) else ""
            raise InputError(f"{_FORMS}, not a {type(batch).__name__}{length}. {USE_STEP}")
        if not any(tensor.ndim for tensor in tensors_in(inputs)):
            raise InputError(f"The inputs hold no tensor with a batch axis. {_FORMS}. {USE_STEP}")
        given, labelled = list(lengths_in(inputs).values()), list(lengths_in(targets, ("targets",)).values())
        common = [length for length in labelled if length in given]
        return cls(inputs, targets, (common or [len(t) for t in tensors_in(targets) if t.ndim] or given)[0])

    @property
    def is_packed(self) -> bool:
        """Whether it cannot be cut: `select` would drop a source, or leave whole the nodes of packed graphs."""
        if self.sources:
            return True
        tensors = tensors_in(self.inputs)
        if not tensors or all(tensor.shape[:1] in ((), (self.size,)) for tensor in tensors):
            return False
        first, last = (set(map(id, tensors_in(self.select(end).inputs))) for end in (slice(1), slice(-1, None)))
        main = tensors[0] if self.targets is not None else max(tensors, key=Tensor.numel)
        return id(main) in first & last

    def require_same_length(self, outputs: list[Tensor]) -> None:
        """Inputs that are longer than the targets are packed, unless the outputs are just as long."""
        lengths = [len(tensor) for tensor in tensors_in(self.inputs) if tensor.ndim]
        if (
            lengths
            and not self.sources
            and self.size not in lengths
            and all(
                output.shape[:1] == (lengths[0],)
                and (self.size == 1 or output.shape[1:2] != (self.size,) or output.ndim == 2)
                for output in outputs
            )
        ):
            raise InputError(
                f"The inputs and targets have different lengths: {lengths[0]} and {self.size}. "
                "Both need one entry for each example along their first axis."
            )

    def select(self, index: slice | Tensor) -> "Batch":
        if self.sources:
            return self._select_from_sources(torch.arange(self.size, device="cpu")[index])
        inputs = select_examples(self.inputs, self.size, index, fields=True)
        size = len(range(self.size)[index] if isinstance(index, slice) else index)
        return Batch(inputs, select_examples(self.targets, self.size, index), size)

    def _select_from_sources(self, index: Tensor) -> "Batch":
        starts = zip(self.sources, accumulate(self.sources, initial=0), strict=False)
        rows = {length: index[(start <= index) & (index < start + length)] - start for length, start in starts}

        def selected(tensor: Tensor) -> Tensor:
            return take(tensor, rows[len(tensor)]) if tensor.ndim and len(tensor) in rows else tensor

        inputs, targets = map_tensors(selected, (self.inputs, self.targets))
        return Batch(inputs, targets, len(index), tuple(map(len, rows.values())))

    def copied_to(self, device: torch.device) -> "Batch":
        """A copy, because models may overwrite their input.

        A batch that is partly on an accelerator is placed already: lengths, for one, must stay on the CPU.
        """
        copies: dict[int, Tensor] = {}
        placed = device.type != "cpu" and any(t.device == device for t in tensors_in((self.inputs, self.targets)))

        def copied(tensor: Tensor) -> Tensor:
            # A loss may differentiate in the very tensor that the model got.
            if id(tensor) not in copies or not tensor.requires_grad:
                twin = tensor.detach().to(tensor.device if placed else device, copy=True)
                copies[id(tensor)] = twin.requires_grad_(tensor.requires_grad)
            return copies[id(tensor)]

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
            if not accepts(model.forward, *args, **kwargs) and accepts(model.forward, self.inputs, **labels):
                return model(self.inputs, **labels)
            if labels and not accepts(model.forward, *args, **kwargs):
                raise InputError(f"Pass `loss`: it can be left out only for a model that takes `labels`. {USE_STEP}")
        return model(*args, **kwargs)


def accepts(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    """Whether the signature allows this call. torch's own functions have none, and pass."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError) as error:
        if from_signal_handler(error):
            raise
        return isinstance(error, ValueError)
    return True


def batches_in(data: Any) -> Iterator[Any]:
    """The entries of what is not itself one batch."""
    if isinstance(data, torch.utils.data.Dataset) and not isinstance(data, Iterable):
        raise InputError("`data` is a Dataset of single examples. Wrap it in a DataLoader.")
    if not isinstance(data, Iterable) or isinstance(data, Tensor | str):
        raise InputError(
            f"`data` must be a batch or an iterable of batches, not a {type(data).__name__}. {_FORMS}. {USE_STEP}"
        )
    return iter(data)
