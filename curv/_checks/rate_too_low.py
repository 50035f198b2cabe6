"""The learning rate is so low that the run ends while the loss is still at the start of its fall.

It is found after 100 steps or more, if the loss falls steadily, is still above half of its first value, and its
progress is 60 times what gradient noise adds; or above 85%, and 20 times. A smaller error is no finding: the advice on
the learning rate covers it.

    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)   # bad: a rate for Adam
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)    # good
"""

from curv._checks.finding import Answer, Finding, NotChecked
from curv._checks.rate_advice import far_off
from curv._checks.rate_limits import FEWEST_STEPS_TO_CHECK, Obstacle, measured_balance
from curv._checks.rate_run import run_of
from curv._logs.history import History
from curv._stats.estimate import rounded
from curv._stats.rate_balance import MOST_FACTOR

_LIMITS = (0.5, 60), (0.85, 20)  # the share of the first loss that is left, and the progress over the noise
_SHARE_OF_FALL = 0.5  # P is all of the fall so far on a straight line, and ever less of it as the loss flattens


def check(history: History) -> Answer:
    run = run_of(history)
    if isinstance(balance := measured_balance(run, FEWEST_STEPS_TO_CHECK), Obstacle):
        return NotChecked(balance.reason)
    start = run.blocks.where(run.blocks.first < balance.first / 2)
    end = run.blocks.where(run.blocks.first >= 0.8 * run.blocks.end)
    first, last = start.mean(start.loss), end.mean(end.loss)
    progress = balance.progress - 2 * balance.progress_error
    is_steady = balance.progress + balance.progress_error > _SHARE_OF_FALL * (first - balance.loss)
    is_slow = any(last > left * first > 0 and progress > ratio * balance.noise for left, ratio in _LIMITS)
    if not (is_steady and is_slow and first - last > 4 * balance.progress_error):
        return None
    return Finding(
        "The learning rate is far too low",
        f"At a rate of {rounded(run.blocks.rate.max())}, the loss fell only from {rounded(first)} to {rounded(last)} "
        f"in {run.blocks.end:,} steps. It is still falling steadily, and gradient noise adds only "
        f"{balance.noise:.2g} to it.",
        far_off(MOST_FACTOR).text,
    )
