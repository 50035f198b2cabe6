"""HTML tables, for showing results in a notebook."""

from collections.abc import Iterable, Sequence
from html import escape


def html_table(header: Sequence[str], rows: Iterable[Sequence[str]], labelled: bool = False) -> str:
    """A table of these strings, escaped. With `labelled`, the first cell of each row is a header."""

    def line(cells: Sequence[str], tag: str) -> str:
        marked = [f"<{tag}>{escape(cell)}</{tag}>" for cell in cells]
        if labelled:
            marked[0] = f'<th style="text-align:left;white-space:pre">{escape(cells[0])}</th>'
        return f"<tr>{''.join(marked)}</tr>"

    body = "".join(line(row, "td") for row in rows)
    return f"<table><thead>{line(header, 'th')}</thead><tbody>{body}</tbody></table>"
