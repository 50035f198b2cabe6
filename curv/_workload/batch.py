"""Parses the forms of batch that users pass, and selects examples from them."""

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
    """Indexes the first axis of a dense or sparse tensor."""
    if tensor.is_sparse:
        return tensor.index_select(0, torch.arange(len(tensor), device="cpu")[index].to(tensor.device))
    return tensor[index]


def _is_ragged(tree: Any, examples: int) -> bool:
    """Whether `tree` is a list with one entry for each example, as opposed to a list of batched fields."""
    if type(tree) not in (list, tuple) or len(tree) != examples:
        return False
    return {tensor.shape[:1] for tensor in tensors_in(tree)} != {(examples,)}


def select_examples(tree: Any, examples: int, index: Any, fields: bool = False) -> Any:
    """Indexes each tensor or list in `tree` that has one entry for each example.

    `fields` says that the outermost container holds fields, even if it is as long as the batch."""
    if isinstance(tree, Tensor):
        return take(tree, index) if tree.shape[:1] == (examples,) else tree
    if not fields and _is_ragged(tree, examples):
        return type(tree)(tree[number] for number in torch.arange(examples, device="cpu")[index].tolist())
    return map_branches(lambda branch: select_examples(branch, examples, index), tree)


def lengths_in(tree: Any, path: Path = ()) -> dict[Path, int]:
    """Returns each length that could be the number of examples, by its path in the batch, the likeliest first."""
    if isinstance(tree, Tensor):
        return {path: len(tree)} if tree.ndim else {}
    if hasattr(tree, "num_graphs"):
        return {path: int(tree.num_graphs)}
    inner = {at: n for key, branch in branches(tree).items() for at, n in lengths_in(branch, (*path, key)).items()}
    own = {path: len(tree)} if path and type(tree) in (list, tuple) and tree else {}
    return inner | own if len(set(inner.values())) == 1 and len(tree if own else ()) <= 3 else own | inner


def is_batch(data: Any) -> bool:
    """Whether the type of `data` suggests one batch, and not an iterable of batches."""
    return isinstance(data, tuple | Mapping) or (isinstance(data, list) and any(isinstance(x, Tensor) for x in data))


@dataclass(frozen=True)
class Batch:
    """A batch of `size` examples. For a training step, `inputs` is the loader's batch and `targets` is None.

    If it has several sources, such as 48 labelled and 16 unlabelled examples, `sources` holds their sizes."""

    inputs: Any
    targets: Any
    size: int
    sources: tuple[int, ...] = ()
    has_equal_sources: bool = False  # beside one of another length; `size` counts those only once

    def __post_init__(self) -> None:
        if self.size == 0:
            raise InputError("The batch is empty: it has no examples.")

    @classmethod
    def parse(cls, batch: Any) -> "Batch":
        """Splits a batch for a `loss` into inputs and targets. If their lengths differ, the targets give the size."""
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
        """Whether `select` cannot split the batch, because it has several sources or concatenated examples."""
        if self.sources:
            return True
        tensors = tensors_in(self.inputs)
        if not tensors or all(tensor.shape[:1] in ((), (self.size,)) for tensor in tensors):
            return False
        first, last = (set(map(id, tensors_in(self.select(end).inputs))) for end in (slice(1), slice(-1, None)))
        main = tensors[0] if self.targets is not None else max(tensors, key=Tensor.numel)
        return id(main) in first & last

    def require_one_unit(self) -> None:
        """Raises if `size` counts pairs from some sources and single examples from others."""
        if self.has_equal_sources:
            raise InputError(
                "The batch has two sources of one length beside a source of another, so its examples cannot be "
                "counted. Concatenate the two in the batch, and run the model on them in one call. If they are views "
                "of the same examples, add their losses for each example before taking the mean."
            )

    def require_same_length(self, outputs: list[Tensor]) -> None:
        """Raises if the outputs are as long as the inputs, and the targets have another length."""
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
        """Returns the batch of the examples at `index`."""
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
        return replace(self, inputs=inputs, targets=targets, size=len(index), sources=tuple(map(len, rows.values())))

    def copied_to(self, device: torch.device) -> "Batch":
        """Returns a copy on `device`. It always copies, because a model may overwrite its input.

        If part of the batch is on that accelerator already, no tensor moves: sequence lengths must stay on the CPU."""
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
        """Calls the model. Tuples and dicts are unpacked, unless `forward` accepts only the whole container."""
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
    """Whether the function's signature allows these arguments. True for builtins, which have no signature."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError) as error:
        if from_signal_handler(error):
            raise
        return isinstance(error, ValueError)
    return True


def batches_in(data: Any, name: str = "data") -> Iterator[Any]:
    """Returns an iterator over `data`, or raises if it is no iterable of batches. `name` is the argument's."""
    if isinstance(data, torch.utils.data.Dataset) and not isinstance(data, Iterable):
        raise InputError(f"`{name}` is a Dataset of single examples. Wrap it in a DataLoader.")
    if not isinstance(data, Iterable) or isinstance(data, Tensor | str):
        raise InputError(
            f"`{name}` must be a batch or an iterable of batches, not a {type(data).__name__}. {_FORMS}. {USE_STEP}"
        )
    return iter(data)
