"""What a check answers: a finding, None if the log is clean, or why it could not check."""

from typing import NamedTuple


class Finding(NamedTuple):
    """All of it is plain text. `step`, `layer`, `source` and `rank` are None where the log singles out none."""

    title: str
    evidence: str
    advice: str
    step: int | None = None
    layer: str | None = None
    check: str = ""  # its name, which the registry fills in
    source: str | None = None  # the line of the user's code, as "train.py:41"
    rank: int | None = None
    is_certain: bool = False  # no later step can withdraw it, so it is printed while the script runs


class NotChecked(NamedTuple):
    reason: str


Answer = Finding | NotChecked | None
