"""A report as a table of text or of HTML."""

import textwrap
from collections.abc import Sequence
from html import escape

from curv._html import html_table
from curv._report.block import Block, LabelledBlocks, format_value

HEADLINE = (
    "H_l2",
    "H_erank",
    "sigma_l2",
    "grad_fro",
    "diversity",
    "batch_openai",
    "step_openai",
    "step_div_inf",
)
METHODS = {
    "kron": "H is approximated by a Kronecker product.",
    "ekfac": "H is approximated by its diagonal in the Kronecker factors' eigenbasis.",
    "block-diagonal": "H leaves out the terms between different parameters.",
}
UNSAFE_STEPS = (
    "Warning: these methods can understate H_l2 and grad_curv several times, so a step marked ~ can destroy training. "
    "curv.curvature(...).max_learning_rate() gives the limit from the exact H."
)
MOST_NAMED = 6


def as_text(title: str, blocks: LabelledBlocks) -> str:
    """A table of the main statistics with a row for each block, the total last, followed by notes."""
    rows = _cells(blocks, HEADLINE)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(c.ljust(w) if i < 2 else c.rjust(w) for i, (c, w) in enumerate(zip(row, widths, strict=True)))
        for row in rows
    ]
    rule = "-" * len(lines[0])
    notes = [*_notes(blocks), "print(report[name]) and print(report.total) show every statistic."]
    wrapped = [textwrap.fill(n, 110, subsequent_indent="  ", break_long_words=False) for n in notes]
    return "\n".join([title, "", lines[0], rule, *lines[1:-1], rule, lines[-1], "", *wrapped])


def as_html(title: str, blocks: LabelledBlocks) -> str:
    """The same as `as_text`, with every statistic in a second, collapsed table."""
    everything = list(dict.fromkeys(name for _, block in blocks for name in block))
    notes = "".join(f"<li>{escape(note)}</li>" for note in _notes(blocks))
    # The classes stop a notebook from reading the text between two dollar signs as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(title)}</p>{_html_table(blocks, HEADLINE)}'
        f"<ul>{notes}</ul><details><summary>Every statistic</summary>"
        f"{_html_table(blocks, everything)}</details></div>"
    )


def _html_table(blocks: LabelledBlocks, statistics: Sequence[str]) -> str:
    header, *rows = _cells(blocks, statistics)
    return html_table(header, rows, labelled=True)


def _cells(blocks: LabelledBlocks, statistics: Sequence[str]) -> list[list[str]]:
    def numbers(block: Block) -> list[str]:
        return [format_value(block, name, 4) if name in block else "-" for name in statistics]

    body = [[label, block.method, f"{block.size:,}", *numbers(block)] for label, block in blocks]
    return [["parameter", "method", "size", *statistics], *body]


def _notes(blocks: LabelledBlocks) -> list[str]:
    methods = {block.method.removesuffix("-sampled") for _, block in blocks}
    notes = [f"{method}: {meaning}" for method, meaning in METHODS.items() if method in methods]
    if any(block.method.endswith("-sampled") for _, block in blocks):
        notes.append("sampled: H comes from drawn labels, and few draws overstate H_l2; see curv.curvature.")
    if any(block.rough for _, block in blocks):
        notes.append("Values marked ~ are rough. The others hold for the exact H.")
    if any(block.method.startswith(tuple(METHODS)) and "H_l2" in block.rough for _, block in blocks):
        notes.append(UNSAFE_STEPS)
    if general := [label for label, block in blocks[:-1] if block.route == "general"]:
        notes.append(f"General route (one example at a time; the same numbers, slower): {', '.join(general)}.")
    undefined: dict[tuple[str, str], list[str]] = {}
    for label, block in blocks:
        for reason in dict.fromkeys(block.reasons.values()):
            statistics = ", ".join(name for name, why in block.reasons.items() if why == reason)
            undefined.setdefault((reason, statistics), []).append(label)
    for (reason, statistics), labels in undefined.items():
        more = f" and {len(labels) - MOST_NAMED} more" if len(labels) > MOST_NAMED else ""
        notes.append(f"NaN in {', '.join(labels[:MOST_NAMED])}{more} ({statistics}): {reason.rstrip('.')}.")
    return [*notes, "The step_* values hold for plain SGD only, without momentum or Adam's scaling."]
