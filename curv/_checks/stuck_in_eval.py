"""The model is trained in eval mode.

Dropout is then off, so the model overfits, and BatchNorm uses old statistics in place of each batch's. It happens when
`train()` is not called again after a validation, or never after `from_pretrained`, which returns a model in eval mode.

Single layers, mostly frozen blocks and a backbone with BatchNorm are taken to be in eval mode on purpose. So a LoRA
model that is left in eval mode is not reported.

    model.train()                # bad
    for epoch in range(epochs):
        train_epoch(); model.eval(); validate()

    for epoch in range(epochs):  # good
        model.train(); train_epoch(); model.eval(); validate()
"""

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.gradient_steps import FEWEST_STEPS, TOO_FEW
from curv._checks.run_end import was_stopped
from curv._logs.history import History
from curv._logs.loop_records import EVAL_MODE, EVALUATIONS, EvalMode


def check(history: History) -> Answer:
    records = {step: EvalMode(**each) for step, each in history.details_by_step.get(EVAL_MODE, {}).items()}
    if len(records) < FEWEST_STEPS:
        return TOO_FEW
    first_good = min((step for step, record in records.items() if not record.layer), default=None)
    if first_good is None:
        bad = [step for step, record in records.items() if _is_stuck(record, has_switched=False)]
    else:
        bad = [step for step, record in records.items() if step > first_good and _is_stuck(record, has_switched=True)]
    if len(bad) < 2:
        evaluations = history.details.get(EVALUATIONS)  # None if no layer's mode matters
        is_early = evaluations and was_stopped(history) and (bad or not evaluations["has_proper"])
        return NotChecked("the script was stopped before any step that follows an evaluation") if is_early else None
    step, record = bad[0], records[bad[0]]
    counts = (record.dropouts, "dropout"), (record.norms, "BatchNorm")
    layers = " and ".join(f"{count} {kind} layer{'s' * (count > 1)}" for count, kind in counts if count)
    if first_good is None:
        title, since = "The model is never put in train mode", "from the start"
        advice = "Call model.train() before training: from_pretrained() and eval() leave a model in eval mode."
    else:
        before = max(each for each in records if each < step)
        title, since = "The model stays in eval mode while it trains", f"after being in train mode at step {before:,}"
        advice = "Call model.train() after each evaluation, on every module that eval() was called on."
    return Finding(
        title,
        f"It trained with {layers} in eval mode, {since}. The first is `{record.layer}`. That held in {len(bad)} of "
        f"the {sum(each >= step for each in records)} recorded steps from step {step:,} on.",
        advice,
        step,
        record.layer,
        source=record.source,
        is_certain=first_good is not None,
    )


def _is_stuck(record: EvalMode, has_switched: bool) -> bool:
    """Fine-tuning often keeps a backbone's or a whole model's BatchNorm statistics fixed, by calling `eval()`."""
    if record.is_whole:
        return bool(record.dropouts or (record.norms and (has_switched or record.is_untrained)))
    return bool(record.dropouts and not record.norms)
