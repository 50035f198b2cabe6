"""Shows paragraphs and tables as text or as HTML. A table is a list of rows, of which the first is its header."""

import textwrap
from collections.abc import Sequence
from html import escape

from curv._html import html_table

Blocks = Sequence[str | list[list[str]]]


def as_text(blocks: Blocks) -> str:
    def aligned(rows: list[list[str]]) -> str:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    return "\n\n".join(textwrap.fill(block, 100) if isinstance(block, str) else aligned(block) for block in blocks)


def as_html(blocks: Blocks) -> str:
    parts = (
        f"<p>{escape(block)}</p>" if isinstance(block, str) else html_table(block[0], block[1:]) for block in blocks
    )
    # The classes stop a notebook from reading the text between two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
