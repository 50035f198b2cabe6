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


def term_sources(model: nn.Module, params: Patterns, capture: Capture, data: Any, ranks: Ranks) -> dict[str, Source]:
    """Call it within `with capture`, which has the user's own loss or step. The sources share their batches."""
    given, budget = capture.workload, capture.budget
    function = given.loss_function or given.training_step
    if function is None:
        return {}

    def workload_of(choose: Callable[[dict[str, Tensor]], Tensor]) -> Workload:
        def chosen(*arguments: Any) -> Tensor:
            return choose(_terms_in(function(*arguments)))

        loss, step = (chosen, None) if given.loss_function else (None, chosen)
        return Workload(model, loss, params, step, precise=False)

    seen: list[str] = []

    def total(terms: dict[str, Tensor]) -> Tensor:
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
    return {name: Source(Capture(workload_of(_picker(name)), budget, capture.check), batches, True) for name in names}


def _terms_in(result: Any) -> dict[str, Tensor]:
    """Returns the entries that can be losses: differentiable, and a scalar or one value for each example."""
    entries = result.items() if isinstance(result, Mapping) else [("loss", getattr(result, "loss", result))]
    terms = {name: x for name, x in entries if isinstance(x, Tensor) and x.requires_grad and x.ndim <= 1}
    if not terms:
        raise InputError("The loss or step returned no differentiable scalar. Look for a `detach` or an `item`.")
    return terms


def _picker(name: str) -> Callable[[dict[str, Tensor]], Tensor]:
    def pick(terms: dict[str, Tensor]) -> Tensor:
        if name not in terms:
            raise InputError(f"The term {name!r} is missing or constant on some batches. Return it on all of them.")
        return terms[name]

    return pick
