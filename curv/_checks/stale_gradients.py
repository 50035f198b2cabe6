"""A step's `backward()` adds to gradients that were left from before.

PyTorch sums gradients until they are cleared. Each update then repeats the earlier ones, so the steps grow and point
in old directions. In a GAN or an actor-critic, the gradients may be left from the other model's loss.

    loss.backward(); optimizer.step()                          # bad
    optimizer.zero_grad(); loss.backward(); optimizer.step()   # good
"""

from itertools import pairwise

from curv._checks.finding import Answer, Finding
from curv._checks.gradient_steps import FEWEST_STEPS, TOO_FEW, at_line, passes, steps_with_passes
from curv._logs.history import History
from curv._logs.loop_records import Call


def check(history: History) -> Answer:
    steps = steps_with_passes(history)
    if len(steps) < FEWEST_STEPS:
        return TOO_FEW
    used = {step: _used_passes(calls) for step, calls in steps.items()}
    if len(stale := {step: each[0] for step, each in used.items() if each and each[0].kept_layers}) >= FEWEST_STEPS:
        step, call = next(iter(stale.items()))
        last = stale[max(stale)]
        return Finding(
            "Gradients are not cleared between steps",
            f"At step {step:,}, backward() added to a gradient of norm {call.norm_before:.3g} that the last update had "
            f"already used. That happened in {len(stale)} of {len(steps)} recorded steps, and at step {max(stale):,} "
            f"the norm left over was {last.norm_before:.3g}.",
            "Clear these gradients with zero_grad() once for every update: after it, or before the next backward().",
            step,
            None if call.keeps_all else call.kept_layers[0],
            source=call.source,
            is_certain=True,
        )
    mixed = {step: pair for step, each in used.items() for pair in pairwise(each) if _mixes(*pair)}
    if len(mixed) < FEWEST_STEPS:
        return None
    step, (other, own) = next(iter(mixed.items()))
    return Finding(
        "Another model's loss leaves gradients in this one",
        f"The backward(){at_line(other)} trains another model through this one, and left a gradient of norm "
        f"{own.norm_before:.3g} here. This optimizer then stepped on it too, in {len(mixed)} of {len(steps)} recorded "
        "steps.",
        "Call this optimizer's zero_grad() just before its own backward(), and not only after its step().",
        step,
        source=own.source,
        is_certain=True,
    )


def _used_passes(calls: list[Call]) -> list[Call]:
    """The passes since the gradients were last cleared; none if the optimizer got no gradient."""
    if calls[-1].norm_before == 0:
        return []
    found = passes(calls)
    return found[max((index for index, call in enumerate(found) if call.norm_before == 0), default=0) :]


def _mixes(earlier: Call, later: Call) -> bool:
    """An optimizer may also accumulate one loss over several steps of another."""
    is_same_loss = later.is_shared and later.site == earlier.site
    return earlier.is_for_other and not (later.is_for_other or is_same_loss) and later.norm_before > 0
