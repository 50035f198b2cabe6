"""The model is evaluated in train mode.

Dropout then makes the results noisy and too poor. BatchNorm normalises each batch by its own statistics, and mixes the
validation data into the statistics that it saves. `torch.no_grad()` does not change the mode.

`curv run` finds this with BatchNorm, and with dropout if a DataLoader is read inside `no_grad()`. `curv check` needs no
DataLoader. It is not checked in a GAN, and an evaluation after every step counts as a part of the training.

    with torch.no_grad(): validate()                                # bad
    model.eval()
    with torch.no_grad(): validate()                                # good, with model.train() afterwards
"""

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.gradient_steps import FEWEST_STEPS, TOO_FEW
from curv._checks.run_end import is_trial, was_stopped
from curv._logs.history import History
from curv._logs.loop_records import EVAL_MODE, EVALUATIONS, evaluations_of
from curv._logs.tags import ALTERNATES


def check(history: History) -> Answer:
    if EVALUATIONS not in history.details:  # the model has no layer whose mode matters
        return None if len(history.details_by_step.get(EVAL_MODE, {})) >= FEWEST_STEPS else TOO_FEW
    if history.details.get(ALTERNATES):
        return NotChecked("models that take turns, as in a GAN, are often run in train mode on purpose")
    record = evaluations_of(history.details[EVALUATIONS])
    if found := record.counted or record.observed:
        first = found[0]
        batches = f"{first.batches:,} batch{'es' * (first.batches > 1)}" if first.batches else "a DataLoader's batches"
        harm = "mixed them into its running statistics" if first.is_norm else "dropped values at random"
        again = f" It happened again before step {found[1].step:,}." if found[1:] else ""
        return Finding(
            "The model is evaluated in train mode",
            f"Before step {first.step:,}, it ran on {batches} outside training, while `{first.layer}` was in "
            f"train mode and {harm}.{again}",
            "Call model.eval() before evaluating, and model.train() afterwards. no_grad() does not change the mode.",
            first.step,
            first.layer,
            source=first.source,
            is_certain=bool(record.counted),
        )
    if record.has_proper:
        return None
    if was_stopped(history):
        return NotChecked("the script was stopped before it evaluated the model")
    if record.has_counter or record.has_hook:
        return None
    return NotChecked("a hook does not see the model's calls" if is_trial(history) else "needs curv check")
