"""Gradients are cleared before the optimizer has used them.

With `zero_grad()` inside an accumulation loop, only the last micro-batch counts: the batch is smaller than intended,
and the rest of the work is wasted. With `zero_grad()` between `backward()` and `step()`, nothing is learnt at all.

Adversarial training clears a pass on purpose. So a cleared pass counts only if it comes from the same line as the one
that is kept, or if it alone reaches some layer at every step, as a task's loss reaches its own head.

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
    return _cleared_task(steps)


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


def _cleared_task(steps: dict[int, list[Call]]) -> Finding | None:
    """A layer that only a cleared pass reaches never trains, wherever that pass comes from."""
    lost = [_lost_layers(calls) for calls in steps.values()]
    layer = next((layer for layer in lost[0] if all(layer in each for each in lost)), None)
    if layer is None:
        return None
    (step, calls), backward = next(iter(steps.items())), lost[0][layer]
    return Finding(
        "One loss's gradients are cleared before the optimizer steps",
        f"The backward(){at_line(backward)} gives `{layer}` a gradient, but it is cleared before the step's next "
        "backward(), so that loss trains nothing.",
        "Call zero_grad() once for each step(), and not before each backward().",
        step,
        layer,
        source=(_clearing_after(backward, calls) or backward).source,
    )


def _lost_layers(calls: list[Call]) -> dict[str, Call]:
    """The layers that have no gradient at the update, each with a cleared pass that gave it one."""
    cleared = [first for first, second in pairwise(passes(calls)) if _has_gradient(first) and second.norm_before == 0]
    return {} if calls[-1].is_replaced else {layer: call for call in cleared for layer in call.lost_layers}


def _has_gradient(call: Call) -> bool:
    """Scripts drop a gradient that is not finite on purpose."""
    return 0 < call.norm_after < math.inf and not call.is_for_other


def _clearing_after(backward: Call, calls: list[Call]) -> Call | None:
    later = calls[calls.index(backward) :]
    return next((call for call in later if call.name == "zero_grad" and call.norm_after == 0), None)
