"""The one figure style. It is applied figure by figure and changes no matplotlib setting."""

import base64
import io
from collections.abc import Iterable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import same_color
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

# Okabe and Ito's colour-blind-safe palette, with the colours that stand out best on white first.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#8A8A8A"  # controls, baselines and reference lines
INK = "#222222"
PAPER = "#FFFFFF"
FAINT = "#C9C9C9"  # what is switched off or not visited
MASKED = "#E4E4E4"  # where there is no value to show
MISSING = "#000000"  # NaN: far from both colour maps, and from zero most of all

SEQUENTIAL = matplotlib.colors.LinearSegmentedColormap.from_list(
    "interp_sequential", [PAPER, "#56B4E9", "#005A9C"]
).with_extremes(bad=MISSING)
DIVERGING = matplotlib.colors.LinearSegmentedColormap.from_list(
    "interp_diverging", ["#B34700", "#F0A860", PAPER, "#56B4E9", "#005A9C"], N=255
).with_extremes(bad=MISSING)


class _Picture(Figure):
    """A figure that a notebook can show whether or not pyplot has set up inline display."""

    def _repr_png_(self) -> bytes:
        return png(self)

    def savefig(self, fname: Any, **options: Any) -> None:
        """Stay dark on white under a style such as "dark_background"."""
        theirs = matplotlib.rcParams["text.color"]
        if not same_color(theirs, "black"):
            for text in self.findobj(Text):
                if text.get_color() == theirs and theirs != PAPER:
                    text.set_color(INK)
        super().savefig(fname, **{"facecolor": PAPER, **options})


def canvas(
    ax: Axes | Iterable[Axes] | None = None,
    *,
    rows: int = 1,
    cols: int = 1,
    size: tuple[float, float] = (6.0, 3.6),
    **subplot_kwargs: Any,
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its `rows * cols` styled axes, row by row.

    With `ax`, the caller's axes are styled and their figure is returned. Otherwise the figure is
    new, `size` inches in all, and unknown to pyplot; `subplot_kwargs` go to `Figure.subplots`.
    """
    if ax is None:
        figure: Figure = _Picture(figsize=size, dpi=100, facecolor=PAPER, layout="constrained")
        FigureCanvasAgg(figure)
        axes = list(figure.subplots(rows, cols, squeeze=False, **subplot_kwargs).flat)
    else:
        axes = [ax] if isinstance(ax, Axes) else list(np.array(list(ax), dtype=object).flat)
        if len(axes) != rows * cols:
            raise ValueError(f"This figure needs {rows * cols} axes, but ax has {len(axes)}.")
        figure = axes[0].figure.figure  # the root figure, even for the axes of a subfigure
    for each in axes:
        _style(each, own=ax is None)
    return figure, axes


def _style(ax: Axes, *, own: bool) -> None:
    ax.set_prop_cycle(color=COLOURS)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[:].set_color(GREY)
    ax.tick_params(color=GREY, labelsize=9)
    ax.set_facecolor(PAPER)
    if own:  # labels lie on the figure's background, which on other figures is not ours
        ax.tick_params(labelcolor=INK)
        for label in (ax.title, ax.xaxis.label, ax.yaxis.label):
            label.set_color(INK)


def png(figure: Figure) -> bytes:
    """Render a figure as a 256-colour PNG, about a third the size of matplotlib's own."""
    full, compact = io.BytesIO(), io.BytesIO()
    figure.savefig(full, format="png", dpi="figure", pil_kwargs={"compress_level": 0})
    image = Image.open(full).convert("RGB")
    image.quantize(256, Image.Quantize.MAXCOVERAGE).save(compact, format="png", optimize=True)
    return compact.getvalue()


def png_base64(figure: Figure) -> str:
    """`png` as text, for a page or a notebook's output."""
    return base64.b64encode(png(figure)).decode()


def literal(text: str) -> str:
    """Escape text so that matplotlib draws it as typed, not as mathematics."""
    return text.replace("$", r"\$")


def visible(token: str, longest: int | None = None) -> str:
    """A token with its spaces and control characters made visible, cut to `longest` characters."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in token.replace(" ", "␣"))
    return text if longest is None or len(text) <= longest else text[: longest - 1] + "…"


def ink_on(colour: Any) -> str:
    """The colour of text that can be read on this background."""
    return INK if np.dot(matplotlib.colors.to_rgb(colour), (0.3, 0.59, 0.11)) > 0.5 else PAPER
