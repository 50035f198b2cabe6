"""Writes docs/checks.md from the checks' docstrings: `python docs/make_checks.py`."""

import re
import textwrap
from pathlib import Path

from curv._checks.registry import NAMES, description

OPENING = """<!-- Written by docs/make_checks.py from the docstrings in curv/_checks/. Edit those. -->
# Checks

[`curv check` and `curv run`](run.md) look for these faults. Findings are printed in this order, causes first, and a
finding that another one explains is left out. To skip a check, pass `--ignore NAME`.
"""


def page() -> str:
    rows = (f"| [`{name}`](#{name}) | {_summary(name)} |" for name in NAMES)
    table = "\n".join(["| Check | What it finds |", "| --- | --- |", *rows, ""])
    return "\n".join([OPENING, table, *(f"## `{name}`\n\n{_markdown(description(name))}\n" for name in NAMES)])


def _summary(name: str) -> str:
    """The description's first sentence."""
    first = " ".join(description(name).partition("\n\n")[0].split())
    return re.split(r"(?<=\.) (?=[A-Z`])", first)[0].replace("|", r"\|")


def _markdown(text: str) -> str:
    """With each indented block fenced as code."""
    block = re.compile(r"^    .*(?:\n+    .*)*", re.MULTILINE)
    return block.sub(lambda code: f"```py\n{textwrap.dedent(code[0])}\n```", text)


if __name__ == "__main__":
    Path(__file__).with_name("checks.md").write_text(page(), encoding="utf-8")
