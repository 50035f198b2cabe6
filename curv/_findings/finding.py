"""One thing that a log shows."""

from typing import NamedTuple


class Finding(NamedTuple):
    """All of it is plain text. `step` and `layer` are None where the log does not single one out."""

    title: str
    evidence: str
    advice: str
    step: int | None = None
    layer: str | None = None
    is_blow_up: bool = False
