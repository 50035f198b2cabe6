"""Makes a source of each named term that a loss or training step returns."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from curv._capture import Capture
from curv._dataset.source import Source
from curv._distributed import Ranks
from curv._errors import InputError
from curv._planning import RepeatedData, Trial
from curv._workload import Patterns, Workload


def term_sources(
    model: nn.Module, params: Patterns, capture: Capture, data: Any, ranks: Ranks
) -> tuple[dict[str, Source], list[str]]:
    """Returns the sources, which share their batches, and the names of the numbers that have no gradient.

    Call it within `with capture`, which has the user's own loss or step."""
    given, budget = capture.workload, capture.budget
    function = given.loss_function or given.training_step
    if function is None:
        return {}, []

    def workload_of(choose: Callable[[Any], Tensor]) -> Workload:
        def chosen(*arguments: Any) -> Tensor:
            return choose(function(*arguments))

        loss, step = (chosen, None) if given.loss_function else (None, chosen)
        return Workload(model, loss, params, step, precise=False)

    seen: list[str] = []
    numbers: dict[str, None] = {}

    def total(result: Any) -> Tensor:
        terms = _terms_in(result)
        numbers.update((name, None) for name, value in _entries(result).items() if _is_number(value))
        seen.extend(name for name in terms if name not in seen)
        first, *others = (term.mean() if term.ndim else term for term in terms.values())
        return sum(others, first)

    with ranks.together(), Capture(workload_of(total), budget, check=False) as whole:
        batches = RepeatedData(whole.workload, data, budget)
        if batches.widest:
            Trial.run(whole, batches.widest, rows=False, roots=False)
    names = next(filter(None, ranks.gather(seen)), [])
    if not names:
        raise InputError("`data` holds no batches. An iterator that was already used up is one cause.")
    captures = {name: Capture(workload_of(_picker(name)), budget, capture.check) for name in names}
    sources = {name: Source(each, batches, True) for name, each in captures.items()}
    return sources, [name for name in numbers if name not in sources]


def _entries(result: Any) -> Mapping[str, Any]:
    return result if isinstance(result, Mapping) else {"loss": getattr(result, "loss", result)}


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, Tensor) and value.is_floating_point() and value.numel() == 1)


def _terms_in(result: Any) -> dict[str, Tensor]:
    """Returns the entries that can be losses: differentiable, and a scalar or one value for each example.

    Beside a scalar "loss", the latter are taken for predictions."""
    entries = _entries(result)
    most_axes = 0 if getattr(entries.get("loss"), "ndim", None) == 0 else 1
    terms = {name: x for name, x in entries.items() if isinstance(x, Tensor) and x.requires_grad}
    terms = {name: x for name, x in terms.items() if x.ndim <= most_axes}
    if not terms:
        raise InputError("The loss or step returned no differentiable scalar. Look for a `detach` or an `item`.")
    return terms


def _picker(name: str) -> Callable[[Any], Tensor]:
    def pick(result: Any) -> Tensor:
        if name not in (terms := _terms_in(result)):
            raise InputError(f"The term {name!r} is missing or constant on some batches. Return it on all of them.")
        return terms[name]

    return pick
