"""Choosing a model's parameters by name, and naming its modules in messages."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from curv._errors import InputError
from curv._torch import unwrap

Patterns = str | Iterable[str] | None


def describe(name: str, layer: nn.Module) -> str:
    """Names a module for an error message."""
    return f"`{name}` ({type(layer).__name__})" if name else f"the model itself ({type(layer).__name__})"


def reusable(patterns: Patterns) -> str | list[str] | None:
    """Returns `params` in a form that can be iterated more than once."""
    if patterns is None or isinstance(patterns, str):
        return patterns
    if not isinstance(patterns, Iterable):
        raise InputError(f"`params` takes names or globs, not a {type(patterns).__name__}.")
    return list(patterns)


def select_parameters(model: nn.Module, patterns: Patterns) -> dict[str, nn.Parameter]:
    """The trainable parameters whose name, or whose module's name, matches a pattern."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    trainable = {name: value for name, value in model.named_parameters() if value.requires_grad}
    trainable = {name: value for name, value in trainable.items() if nn.parameter.is_lazy(value) or value.numel()}
    if not trainable:
        raise InputError("The model has no parameter that requires gradients.")
    if (patterns := reusable(patterns)) is None:
        return trainable
    # A tied weight answers to each of its names, and a wrapped model's to the name without the wrapper.
    aliases = [pair for root in {model, unwrap(model)} for pair in root.named_parameters(remove_duplicate=False)]
    chosen: set[int] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise InputError(f"`params` takes names or globs, not a {type(pattern).__name__}.")
        matches = [
            value for name, value in aliases if f"{name}.".startswith(f"{pattern}.") or fnmatchcase(name, pattern)
        ]
        if not any(value.requires_grad for value in matches):
            found = "only frozen parameters" if matches else "no parameter"
            raise InputError(
                f"The `params` pattern {pattern!r} matches {found}. Names look like {list(trainable)[:4]}."
            )
        chosen.update(map(id, matches))
    if not chosen:
        raise InputError("`params` is empty. Leave it out to choose all trainable parameters.")
    return {name: value for name, value in trainable.items() if id(value) in chosen}
