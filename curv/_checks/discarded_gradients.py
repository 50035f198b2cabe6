"""Gradients are cleared before the optimizer has used them.

With `zero_grad()` inside an accumulation loop, only the last micro-batch counts: the batch is smaller than intended,
and the rest of the work is wasted. With `zero_grad()` between `backward()` and `step()`, nothing is learnt at all.

A cleared micro-batch counts only if it comes from the same line as the one that is kept, since adversarial training
clears a pass from another line on purpose.

    for batch in micro_batches:                      # bad
        optimizer.zero_grad(); loss(batch).backward()

    optimizer.zero_grad()                            # good
    for batch in micro_batches:
        loss(batch).backward()
"""

import math
from itertools import pairwise

from curv._checks.finding import Answer, Finding
from curv._checks.gradient_steps import FEWEST_STEPS, TOO_FEW, at_line, first_lasting, passes, steps_with_passes
from curv._logs.history import History
from curv._logs.loop_records import Call


def check(history: History) -> Answer:
    steps = steps_with_passes(history)
    if len(steps) < FEWEST_STEPS:
        return TOO_FEW
    for fault in _cleared_before_step, _cleared_between_passes:
        if found := first_lasting({step: fault(calls) for step, calls in steps.items()}):
            return found[1]._replace(step=found[0], is_certain=True)
    return None


def _cleared_before_step(calls: list[Call]) -> Finding | None:
    last = passes(calls)[-1]
    if not (_has_gradient(last) and calls[-1].norm_before == 0):
        return None
    clearing = _clearing_after(last, calls)
    return Finding(
        "Gradients are cleared before the optimizer steps",
        f"The backward(){at_line(last)} gave a gradient of norm {last.norm_after:.3g}, but the step()"
        f"{at_line(calls[-1])} found none.",
        "Put the calls in this order: zero_grad(), backward(), step().",
        source=(clearing or calls[-1]).source,
    )


def _cleared_between_passes(calls: list[Call]) -> Finding | None:
    """A pass from another line may be thrown away on purpose, as in adversarial training."""
    found = passes(calls)
    alike = [(first, second) for first, second in pairwise(found) if first.site == second.site == found[-1].site]
    lost = [first for first, second in alike if _has_gradient(first) and second.norm_before == 0]
    is_restored = any(0 < second.norm_before != first.norm_after for first, second in alike)
    if not lost or is_restored or calls[-1].is_replaced:  # the script has kept gradients elsewhere
        return None
    clearing = _clearing_after(lost[0], calls)
    return Finding(
        "Gradients are cleared between micro-batches",
        f"The backward(){at_line(lost[0])} runs several times in a step, but {len(lost)} of its {len(alike) + 1} "
        "gradients were cleared before the optimizer stepped.",
        "Call zero_grad() once for each step(), outside the loop over micro-batches.",
        source=(clearing or lost[0]).source,
    )


def _has_gradient(call: Call) -> bool:
    """Scripts drop a gradient that is not finite on purpose."""
    return 0 < call.norm_after < math.inf and not call.is_for_other


def _clearing_after(backward: Call, calls: list[Call]) -> Call | None:
    later = calls[calls.index(backward) :]
    return next((call for call in later if call.name == "zero_grad" and call.norm_after == 0), None)
