"""Gradients are clipped at the wrong point of the step.

After `step()` or before `backward()`, clipping does nothing, so the run is not protected from large gradients. Between
micro-batches it shrinks the early ones again and again. Before a loss scale is divided out, it cuts every gradient to
a tiny fraction of the limit.

Clipping that is written by hand or compiled is found only if the gradients reach its limit on several recorded steps.

    loss.backward(); optimizer.step(); clip_grad_norm_(parameters, 1.0)   # bad
    loss.backward(); clip_grad_norm_(parameters, 1.0); optimizer.step()   # good

    scaler.scale(loss).backward(); clip_grad_norm_(parameters, 1.0)                               # bad
    scaler.scale(loss).backward(); scaler.unscale_(optimizer); clip_grad_norm_(parameters, 1.0)   # good
"""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from curv._checks.finding import Answer, Finding
from curv._checks.gradient_steps import FEWEST_STEPS, TOO_FEW, at_line, first_lasting, passes, steps_with_passes
from curv._logs.history import History
from curv._logs.loop_records import Call

_NO_LIMIT = 1e6  # scripts pass such a limit only to get the norm
_LEAST_SCALE = 16
_MOST_UNSCALED_LIMIT = 100  # a larger one may have been multiplied by the scale on purpose
_IN_PLACE = "Clip once in each step: after its last backward(), and before step()."


def check(history: History) -> Answer:
    steps = steps_with_passes(history)
    if len(steps) < FEWEST_STEPS:
        return TOO_FEW
    if not any(call.name == "clip" for calls in steps.values() for call in calls):
        steps = _with_clips_by_hand(steps)
    for fault in _still_scaled, _between_passes, _without_effect:
        # A script that replaces the gradients may clip each example's on purpose.
        faults = {step: None if calls[-1].is_replaced else fault(calls) for step, calls in steps.items()}
        if found := first_lasting({step: each for step, each in faults.items() if _clips(steps[step])}):
            step = found[0] - (found[0] > 0 and fault is _without_effect and _is_after_step(steps[found[0]]))
            return found[1]._replace(step=step, is_certain=True)
    return None


def _clips(calls: list[Call]) -> list[int]:
    return [index for index, call in enumerate(calls) if call.name == "clip" and call.limit < _NO_LIMIT]


def _still_scaled(calls: list[Call]) -> Finding | None:
    if not (clips := _clips(calls)) or passes(calls[clips[-1] :]):
        return None
    clip, unscale = calls[clips[-1]], next((call for call in calls[clips[-1] :] if call.name == "unscale"), None)
    update = calls[-1].norm_before
    scale = unscale.scale if unscale else clip.norm_after / update if update > 0 else 1
    is_unscaled_limit = clip.limit <= min(_MOST_UNSCALED_LIMIT, scale / 8)
    if not (scale >= _LEAST_SCALE and is_unscaled_limit and clip.norm_after < clip.norm_before):
        return None
    return Finding(
        "Gradients are clipped while they are still scaled",
        f"They were clipped at {clip.limit:.3g} and then divided by {scale:,.0f}. So the optimizer got a gradient of "
        f"norm {clip.norm_after / scale:.3g}, where the true one had {clip.norm_before / scale:.3g}.",
        "Call scaler.unscale_(optimizer) before clipping."
        if unscale
        else "Divide the gradients first, then clip them.",
        source=clip.source,
    )


def _between_passes(calls: list[Call]) -> Finding | None:
    for index in _clips(calls):
        earlier, later, clip = passes(calls[:index]), passes(calls[index:]), calls[index]
        if clip.is_empty or clip.is_for_part:
            continue
        if earlier and later and later[0].norm_before > 0 and not earlier[-1].is_for_other:
            return Finding(
                "Gradients are clipped between micro-batches",
                f"A partial sum of norm {clip.norm_before:.3g} was clipped at {clip.limit:.3g}, and the backward()"
                f"{at_line(later[0])} then added to it. Whenever the limit is reached, earlier micro-batches count for "
                "less, and the result is not the clipped gradient of the batch.",
                _IN_PLACE,
                source=clip.source,
            )
    return None


def _without_effect(calls: list[Call]) -> Finding | None:
    clips = _clips(calls)
    if any(not (passes(calls[index:]) or calls[index].is_empty) for index in clips):
        return None
    # A clip of another model's gradients, which covers shared weights, comes after a pass and finds a gradient.
    useless = [k for k in clips if calls[k].is_empty or calls[k].norm_before == 0 or not passes(calls[:k])]
    if not useless:
        return None
    clip, update = calls[useless[0]], calls[-1].norm_before
    used = f" The optimizer got a gradient of norm {update:.3g}." if math.isfinite(update) else ""
    if clip.is_empty and not passes(calls[useless[0] :]):
        title, when = "Gradient clipping is given no parameters", "gets an empty list"
        advice = "Pass model.parameters() anew at each call: a generator that was kept is empty after its first use."
    elif _is_after_step(calls):
        title, when, advice = "Gradients are clipped after the optimizer has stepped", "comes after step()", _IN_PLACE
    else:
        title, when, advice = "Gradients are clipped before backward()", "finds no gradients", _IN_PLACE
    evidence = f"The clip at {clip.limit:.3g} {when}, so it changes no update.{used}"
    return Finding(title, evidence, advice, source=clip.source)


def _is_after_step(calls: list[Call]) -> bool:
    first = _clips(calls)[0]
    return calls[first].norm_before != 0 and not passes(calls[:first]) and not calls[first].is_empty


def _with_clips_by_hand(steps: dict[int, list[Call]]) -> dict[int, list[Call]]:
    """Adds a clip wherever the gradient shrank between two calls, to a norm or largest value that recurs."""
    gaps = list(_shrinking_gaps(steps))
    for size in "norm", "largest":
        sizes = [(getattr(first, f"{size}_after"), getattr(second, f"{size}_before")) for *_, first, second in gaps]
        limits = [f"{after:.3g}" if 0 < after < 0.999 * before else "" for before, after in sizes]
        for limit, _ in Counter(filter(None, limits)).most_common(1):
            chosen = [k for k, each in enumerate(limits) if each == limit]
            befores, afters = zip(*(sizes[k] for k in chosen), strict=True)
            if len(set(befores)) > FEWEST_STEPS and max(afters) - min(afters) < 1e-4 * max(afters):
                steps = {step: list(calls) for step, calls in steps.items()}
                for step, index, first, second in (gaps[k] for k in reversed(chosen)):
                    clip = Call("clip", first.source, first.norm_after, second.norm_before, limit=float(limit))
                    steps[step].insert(index, clip)
                return steps
    return steps


def _shrinking_gaps(steps: dict[int, list[Call]]) -> Iterator[tuple[int, int, Call, Call]]:
    """The step, the index of the call after the gap, and the calls around it."""
    for step, calls in steps.items():
        last_update = steps.get(step - 1, [Call("step")])[-1]
        for index, (first, second) in enumerate(pairwise([last_update, *calls])):
            if first.name != "unscale" and 0 < second.norm_before < first.norm_after:
                yield step, index, first, second
