"""Pieces of SVG. Colours come from the classes in drawing.css, so they follow the theme."""

import base64
import html
import io
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from PIL import Image, ImageColor
from torch import Tensor

from interp.views.style import COLOURS
from interp.views.style import visible as in_figures

CHARACTER = 6.1  # the width of one small monospace character, in pixels
_LEVELS = 127
# Heat maps are one colour for each sign at varying opacity, which suits any background.
_PALETTE = bytes(
    channel
    for colour in [COLOURS[1]] * _LEVELS + [COLOURS[0]] * (_LEVELS + 1) + [COLOURS[3]]
    for channel in ImageColor.getrgb(colour)
)
_OPACITY = bytes([*(2 * abs(level) for level in range(-_LEVELS, _LEVELS + 1)), 255])


class Drawing(NamedTuple):
    body: str
    width: float
    height: float

    def svg(self, name: str) -> str:
        size = f'width="{self.width:.0f}" height="{self.height:.0f}"'
        return f'<svg class="ipx-svg ipx-{name}" {size}>{self.body}</svg>'

    def at(self, x: float, y: float) -> str:
        return f'<g transform="translate({x:g} {y:g})">{self.body}</g>'


@lru_cache(4096)  # a long input has thousands of cells, and few different texts
def visible(token: str, most: int = 60) -> str:
    """As in figures, except that spaces between words stay as they are."""
    shown = in_figures(token, most)
    return shown.replace("␣", " ") if token == token.strip() and "␣" not in token else shown


def text(
    x: float, y: float, content: str, style: str = "", turned: bool = False, lines: str = ""
) -> str:
    """`lines` appear under the pointer."""
    turn = f' transform="rotate(-90 {x:.1f} {y:.1f})"' if turned else ""
    classes = f' class="{style}"' if style else ""
    escaped = html.escape(visible(content, 200))
    return f'<text x="{x:.1f}" y="{y:.1f}"{classes}{turn}>{escaped}{_title(lines)}</text>'


def rect(
    x: float, y: float, width: float, height: float, style: str, opacity: float = 1, rx: float = 3
) -> str:
    # Plain `opacity` gives each shape a layer of its own, which makes a redraw far slower.
    fade = "" if opacity == 1 else f' fill-opacity="{opacity:.2f}"'
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect {place} rx="{rx:g}" class="{style}"{fade}/>'


def circle(x: float, y: float, radius: float, style: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius:g}" class="{style}"/>'


def path(steps: str, style: str, opacity: float = 1) -> str:
    fade = "" if opacity == 1 else f' fill-opacity="{opacity:.2f}" stroke-opacity="{opacity:.2f}"'
    return f'<path d="{steps}" class="{style}"{fade}/>'


def polyline(xs: np.ndarray, ys: np.ndarray, style: str) -> str:
    """A line through the finite points."""
    points = [f"{x:.1f} {y:.1f}" for x, y in zip(xs, ys, strict=True) if np.isfinite(y)]
    return path("M" + "L".join(points), style) if points else ""


def tip(content: str, lines: str) -> str:
    """The content, with some lines of text that appear under the pointer."""
    return f"<g>{_title(lines)}{content}</g>"


@lru_cache(4096)
def _title(lines: str) -> str:
    shown = "\n".join(visible(line, 200) for line in lines.split("\n"))
    return f"<title>{html.escape(shown)}</title>" if lines else ""


def heat(values: Float[Tensor, "row col"], x: float, y: float, width: float, height: float) -> str:
    """Values from -1 to 1 as an image, with NaN in pink. If shrunk, it keeps the extremes."""
    levels = (values.clamp(-1, 1) * _LEVELS).round().where(values.isfinite(), _LEVELS + 1)
    size = [min(len(values), int(height)), min(values.shape[1], int(width))]
    where = torch.nn.functional.adaptive_max_pool2d(levels.abs()[None], size, True)[1][0]
    image = Image.fromarray((levels.flatten()[where] + _LEVELS).byte().numpy())
    image.putpalette(_PALETTE)
    image.save(file := io.BytesIO(), "png", transparency=_OPACITY, compress_level=3)
    return (
        f'<image x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" '
        f'preserveAspectRatio="none" href="data:image/png;base64,'
        f'{base64.b64encode(file.getvalue()).decode()}"/>'
    )


def number(value: float) -> str:
    """A number in about four characters."""
    if float(value).is_integer() and abs(value) < 1e5:
        return str(int(value))
    decimals = (abs(value) < 10) + (abs(value) < 100)
    return f"{value:z.{decimals}f}" if abs(value) < 1e5 else f"{value:.0e}"


def score(value: float) -> str:
    """A metric to about three figures."""
    return f"{value:.3f}" if 0.01 <= abs(value) < 10 else f"{value:.3g}".replace("nan", "NaN")
