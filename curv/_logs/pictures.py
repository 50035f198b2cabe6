"""PNG images for the logs: spectra, and the user's matplotlib figures."""

import io
import math
from typing import Any, NamedTuple

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageColor

from curv._report.block import Block, LabelledBlocks
from curv._report.spectra import STYLES, downsample_spectrum

HEADROOM = 4  # decades
TITLE_LETTERS = 46


class Limits(NamedTuple):
    """The ends of the axes, as powers of ten."""

    rank: int
    low: int
    high: int


def figure_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _decade(value: float) -> str:
    return "1" if value == 1 else f"1e{round(math.log10(value))}"


class SpectrumPictures:
    """Log-log pictures of the three spectra, on axes that all blocks and steps share.

    Axes and titles cost far more than lines, so they are drawn once, and again if a spectrum outgrows them.
    """

    def __init__(self) -> None:
        self._limits = Limits(rank=1, low=-10, high=6)
        self._drawn: Limits | None = None
        # 16 shades from each colour to white. With a palette, a PNG takes under half the time and space.
        colours = ["black", *(colour for _, colour in STYLES.values())]
        shades = np.linspace([ImageColor.getrgb(colour) for colour in colours], 255, 16)
        self._palette = Image.new("P", (1, 1))
        self._palette.putpalette(shades.round().astype(np.uint8).tobytes())

    def draw(self, blocks: LabelledBlocks) -> list[bytes]:
        """One PNG for each block."""
        if not blocks:
            return []
        curves = [{kind: downsample_spectrum(block.spectra[kind]) for kind in STYLES} for _, block in blocks]
        if shown := [(ranks[-1], values[0]) for c in curves for ranks, values in c.values() if len(ranks)]:
            longest, largest = (math.ceil(math.log10(x)) for x in np.max(shown, axis=0))
            rank, low, high = self._limits
            # X's top eigenvalue can grow a thousandfold during a run, so leave room above it.
            if self._drawn is None or largest > high:
                high = max(high, largest + HEADROOM)
            self._limits = Limits(max(rank, longest), min(low, largest - 6), high)
        if self._drawn != self._limits:
            self._draw_axes()
        return [self._picture(*labelled, c) for labelled, c in zip(blocks, curves, strict=True)]

    def _draw_axes(self) -> None:
        rank, low, high = self._drawn = self._limits
        # 300 by 210 pixels fit TensorBoard's smallest card. It shrinks a larger picture by dropping pixels.
        self._canvas = FigureCanvasAgg(Figure(figsize=(3.75, 2.625), dpi=80, facecolor="white"))
        self._axes = axes = self._canvas.figure.add_axes((0.19, 0.16, 0.745, 0.73))
        axes.set(xscale="log", yscale="log", xlim=(0.9, 10.0**rank), ylim=(10.0**low, 10.0**high))
        axes.set_xlabel("rank", labelpad=1)
        axes.set_ylabel("eigenvalue", labelpad=1)
        axes.minorticks_off()
        # Avoid superscripts, which are unreadable once a browser has scaled the picture.
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.0f}" if value < 1e5 else _decade(value))
        axes.yaxis.set_major_formatter(lambda value, _: _decade(value))
        axes.grid(color="0.9")
        self._lines = {
            kind: axes.plot([], [], color=colour, label=name, animated=True)[0]
            for kind, (name, colour) in STYLES.items()
        }
        axes.legend(loc="lower left", fontsize=9, frameon=False, handlelength=1, labelspacing=0.2, borderpad=0)
        self._title = self._canvas.figure.text(0.5, 0.93, "", size=9, ha="center", parse_math=False, animated=True)
        self._titles: dict[str, Any] = {}
        self._canvas.draw()
        self._background = self._canvas.copy_from_bbox(self._canvas.figure.bbox)

    def _picture(self, label: str, block: Block, curves: dict[str, tuple[np.ndarray, np.ndarray]]) -> bytes:
        self._canvas.restore_region(self._background)
        for kind, (ranks, values) in curves.items():
            self._lines[kind].set(data=(ranks, values), marker="." if len(ranks) == 1 else "")
            self._axes.draw_artist(self._lines[kind])
        room = TITLE_LETTERS - len(block.method)
        self._draw_title(f"{label if len(label) <= room else '…' + label[1 - room :]} ({block.method})")
        buffer = io.BytesIO()
        image = Image.fromarray(np.asarray(self._canvas.buffer_rgba())).convert("RGB")
        image.quantize(palette=self._palette, dither=Image.Dither.NONE).save(buffer, format="png", compress_level=1)
        return buffer.getvalue()

    def _draw_title(self, title: str) -> None:
        if title in self._titles:
            self._canvas.restore_region(self._titles[title])
        else:
            self._title.set_text(title)
            self._axes.draw_artist(self._title)
            self._titles[title] = self._canvas.copy_from_bbox(self._title.get_window_extent().padded(2))
