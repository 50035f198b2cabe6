"""The page's colours, and the escaping of Plotly's labels."""

import colorsys
import html
from typing import Any

Json = dict[str, Any]

RUN_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e6b000", "#56b4e9"),
    *("#6a3d9a", "#7f3b08", "#e7298a", "#1a237e", "#6b7d00", "#fb9a78"),
)
# For lines that stand for a layer or a batch size, and not for a run.
PART_COLOURS = ("#111111", "#b517c9", "#74c000", "#00707a", "#a67c52", "#8d99ae")
ALARM = "#c1121f"
_GOLDEN_RATIO = 0.618


def run_colour(index: int) -> str:
    """The colour of the run at this place on the page. Beyond the palette, hues are spread around the circle."""
    if index < len(RUN_COLOURS):
        return RUN_COLOURS[index]
    channels = colorsys.hls_to_rgb(index * _GOLDEN_RATIO % 1, 0.35 + 0.1 * (index % 3), 0.6)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def plain_text(text: str) -> str:
    """Escape `text`, since Plotly reads labels as HTML, `$x$` as a formula and `%{y}` as a placeholder."""
    return html.escape(text, quote=False).replace("$", "&#36;").replace("%", "&#37;")
