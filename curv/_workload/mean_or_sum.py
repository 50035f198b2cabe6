"""Tells a loss that averages its examples from one that sums them."""

from collections.abc import Callable
from math import prod

from curv._errors import attempt
from curv._graph import graph
from curv._torch import shape_of
from curv._workload.objective import Objective

_GROWTH = {1.0: "mean", 2.0: "sum"}


def named_by_call(objective: Objective) -> str | None:
    """Returns the `reduction` argument if the whole loss is one cross-entropy, and else None."""
    for term in objective.softmax_terms:
        if term.result is objective.value and objective.steps_to(term.logits) <= graph.REARRANGING:
            return term.reduction
    return None


def by_values(objective: Objective, value_of: Callable[[int, float], float]) -> str | None:
    """Compares the loss with that of a duplicated batch: a mean stays, and a sum doubles. None if both are zero.

    `value_of(copies, shrink)` is the loss of that many copies of the batch, with the outputs moved `shrink` towards
    ½."""
    with attempt():
        shrink = 0.0 if objective.value else 0.5  # move away from a perfect fit
        once = value_of(1, shrink) if shrink else float(objective.value.detach())
        return _GROWTH.get(round(value_of(2, shrink) / once, 3), "neither") if once else None
    return by_slopes(objective)  # the loss holds something of the batch's length


def by_graphs(objective_of: Callable[[int], Objective]) -> str:
    """As `by_values`, but compares the summands' total weight, which random draws do not change."""
    with attempt():
        single, double = objective_of(1), objective_of(2)
        once, twice = single.reductions, double.reductions
        pairs_examples = _widest(double) > 2 * _widest(single)  # as the logits of a contrastive loss do
        if not pairs_examples and [2 * part.count for part in once if part.kind] == [part.count for part in twice]:
            masses = [
                sum(part.factor * (part.count if part.kind == "sum" else 1) for part in parts)
                for parts in (once, twice)
            ]
            return _GROWTH.get(round(masses[1] / masses[0], 3), "neither")
    return "neither"


def _widest(objective: Objective) -> int:
    """Returns the number of elements of the largest tensor inside the loss."""
    nodes = graph.walk([graph.edge_of(objective.value)], stop=objective.edges)
    return max((prod(shape_of(node)) for node in nodes), default=0)


def by_slopes(objective: Objective) -> str:
    """Judges by the loss's final reductions and divisors, where it cannot be run on a duplicated batch."""
    kinds = set()
    for part in objective.reductions:
        divisor = round(1 / part.factor, 3) if part.kind == "sum" and part.factor else None
        is_mean = part.kind == "mean" or (divisor is not None and divisor >= objective.size > 1)
        kinds.add("mean" if is_mean else "sum" if divisor == 1 else "neither")
    return kinds.pop() if len(kinds) == 1 else "neither"
