"""Validates a `training_step`, adapts a LightningModule's, and extracts the loss from the result."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from curv._errors import InputError
from curv._workload.batch import USE_STEP, accepts

TrainingStep = Callable[[Any], Any]
_FORM = "as in `training_step=lambda batch: model(*batch)[1]`"


def step_of(model: nn.Module, loss: object, step: Any) -> TrainingStep | None:
    """Returns the given step, or a LightningModule's own, as a function of the batch. None if there is neither."""
    if step is None:
        if loss is not None or not _has_own_step(model):
            return None
        step = model.training_step
    elif loss is not None:
        raise InputError(f"Pass `loss` or `training_step`, not both. The step computes the loss itself, {_FORM}.")
    if isinstance(step, nn.Module) and not accepts(getattr(step, "forward", step), None):
        raise InputError(f"`training_step` takes the whole batch, {_FORM}. Pass a loss function as `loss`.")
    if getattr(owner := getattr(step, "__self__", None), "automatic_optimization", True) is False:
        raise InputError(f"This `training_step` steps its own optimizers. Pass one that only returns a loss, {_FORM}.")
    if hasattr(owner, "configure_optimizers"):
        index = (0,) if accepts(step, None, 0) else ()
        return lambda batch: _without_logging(owner, step, _transferred(owner, batch), *index)
    if not (callable(step) and accepts(step, None)):
        raise InputError(f"`training_step` must be a function of one argument, the loader's batch, {_FORM}.")
    return step


def _has_own_step(model: nn.Module) -> bool:
    """Whether the model is a LightningModule, and does not compute its loss in `forward` from `labels`."""
    if not (hasattr(model, "training_step") and hasattr(model, "configure_optimizers")):
        return False
    return "labels" not in inspect.signature(model.forward).parameters


def _transferred(module: Any, batch: Any) -> Any:
    """Applies the batch transfer hooks, as Lightning's loop does."""
    for hook in ("on_before_batch_transfer", "on_after_batch_transfer"):
        batch = getattr(module, hook, lambda batch, loader: batch)(batch, 0)
    return batch


def _without_logging(module: Any, step: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the step with `self.log` disabled. It fails outside Lightning's loop, and would log curv's passes."""
    with shadowed(module, "log", _ignore), shadowed(module, "log_dict", _ignore):
        return step(*arguments)


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


@contextmanager
def shadowed(module: nn.Module, method: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Replaces one method of this module within the block."""
    attributes = vars(module)
    own = {method: attributes[method]} if method in attributes else {}
    attributes[method] = stand_in
    try:
        yield
    finally:
        attributes.pop(method, None)
        attributes.update(own)


def loss_in_result(result: Any) -> Tensor:
    """Returns the loss from the result of a training step."""
    value = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
    if not isinstance(value, Tensor):
        raise InputError(
            f'`training_step` must return the loss as a tensor, or a mapping with "loss", {_FORM}; '
            f"it returned a {type(result).__name__}."
        )
    return value


def loss_in_output(output: Any, examples: int) -> Tensor:
    """Returns the loss from the output of a model that takes `labels`."""
    fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    value = output[0] if isinstance(output, tuple) else fields.get("loss")  # a tuple, as with `return_dict=False`
    if not isinstance(value, Tensor) or value.numel() not in (1, examples):
        raise InputError(f"The model returned no `loss`. Pass `loss`, or put `labels` in the batch. {USE_STEP}")
    return value
