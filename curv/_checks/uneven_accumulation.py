"""Gradient accumulation averages the micro-batches' mean losses, though they have different numbers of tokens.

A token in a short micro-batch then counts for more than one in a long micro-batch. The result differs from that of one
large batch, and the model is pulled towards the short examples.

It is reported if, in a typical step, one micro-batch's tokens weigh 1.5 times as much as another's. It is not checked
for a compiled loss or a cross-entropy with class weights.

    for batch in micro_batches:
        (mean_loss(batch) / len(micro_batches)).backward()   # bad
        (summed_loss(batch) / tokens_in_step).backward()     # good
"""

import statistics

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.gradient_steps import FEWEST_STEPS, TOO_FEW, steps_with_passes
from curv._logs.history import History
from curv._logs.loop_records import MICRO_BATCHES, MicroBatches

_FEWEST_RECORDS = 8
_LEAST_RATIO = 1.5  # between the weights in a typical step; a random mask or a last short batch gives less


def check(history: History) -> Answer:
    if len(steps_with_passes(history)) < FEWEST_STEPS:
        return TOO_FEW
    records = {step: MicroBatches(**each) for step, each in history.details_by_step.get(MICRO_BATCHES, {}).items()}
    ratios = {step: _ratio(record) for step, record in records.items() if any(record.weights)}
    if records and not ratios:
        return NotChecked("the graph does not show how each micro-batch's loss is averaged")
    uneven = [step for step, ratio in ratios.items() if ratio >= _LEAST_RATIO]
    if len(ratios) < _FEWEST_RECORDS:
        return NotChecked(f"it needs {_FEWEST_RECORDS} steps with several micro-batches") if uneven else None
    if (typical := statistics.median(ratios.values())) < _LEAST_RATIO:
        return None
    step = uneven[0]
    counts = [count for count in records[step].counts if count]
    sizes = f"had from {min(counts):,.0f} to {max(counts):,.0f} loss terms" if counts else "had different divisors"
    return Finding(
        "Micro-batches of different sizes get the same weight",
        f"At step {step:,} they {sizes}, so a token or example in the smallest counted {ratios[step]:.3g} times as "
        f"much as one in the largest. The median over {len(ratios)} recorded steps is {typical:.3g} times.",
        'Sum each micro-batch\'s loss (reduction="sum"), and divide it by the number of tokens or examples in the '
        "whole step. With Hugging Face's Trainer, divide by the num_items_in_batch that it passes.",
        step,
        source=records[step].source,
    )


def _ratio(record: MicroBatches) -> float:
    """The largest weight of an element over the smallest. It is 1 if the weights vary for another reason than size."""
    weights = [weight for weight in record.weights if weight]
    shares = [weight * count for weight, count in zip(record.weights, record.counts, strict=False) if weight * count]
    return 1.0 if shares and max(shares) > 1.01 * min(shares) else max(weights) / min(weights)
