"""Draw a graph that Graphviz has laid out, as Matplotlib vector paths."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.collections import PathCollection
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.path import Path
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Affine2D

FONT_FAMILY = "DejaVu Sans"  # Matplotlib includes this font, and Graphviz knows its metrics
POINTS_PER_INCH = 72
_PADDING = 11  # points
_DASHES = (0, (2.5, 2.0))  # in line widths
_OPERATION_KEYS = ("_draw_", "_hdraw_", "_tdraw_", "_ldraw_")


class _Shape(NamedTuple):
    path: Path
    fill_colour: str
    line_colour: str
    line_width: float
    line_style: Any


class GraphArtist(PathCollection):
    """The output of `dot -Tjson`, in points. Its text and line widths scale with the axes."""

    def __init__(self, layout: dict[str, Any]) -> None:
        shapes = [
            shape
            for element in (*layout.get("edges", ()), *layout["objects"])
            for key in _OPERATION_KEYS
            for shape in _convert_operations(element.get(key, []))
        ]
        paths, fill_colours, line_colours, line_widths, line_styles = zip(*shapes, strict=True)
        super().__init__(
            paths, facecolors=fill_colours, edgecolors=line_colours, linestyles=list(line_styles)
        )
        self.set_snap(False)
        self._unscaled_line_widths = np.array(line_widths)
        _, _, right, top = map(float, layout["bb"].split(","))
        self.width, self.height = right + 2 * _PADDING, top + 2 * _PADDING

    def add_to_axes(self, ax: Axes) -> None:
        """Fill `ax` with the graph, at its own aspect ratio."""
        self.set_transform(Affine2D().translate(_PADDING, _PADDING) + ax.transData)
        ax.add_collection(self, autolim=False)
        ax.set(xlim=(0, self.width), ylim=(0, self.height), aspect="equal")
        ax.set_axis_off()

    def draw(self, renderer: RendererBase) -> None:
        """Scale the line widths as the axes scale the coordinates, then draw."""
        scale = abs(self.get_transform().get_affine().get_matrix()[0, 0])
        scale /= np.asarray(renderer.points_to_pixels(1.0))
        self.set_linewidth(list(self._unscaled_line_widths * scale))
        super().draw(renderer)


def _convert_operations(operations: list[dict[str, Any]]) -> Iterator[_Shape]:
    """Interpret xdot operations. An upper-case shape operation is filled."""
    line_colour, fill_colour, line_width, font_size = "black", "none", 1.0, 14.0
    line_style: Any = "solid"
    for operation in operations:
        match code := operation["op"]:
            case "c":
                line_colour = operation["color"]
            case "C":
                fill_colour = operation["color"]
            case "F":
                font_size = operation["size"]
            case "S" if operation["style"].startswith("setlinewidth"):
                line_width = float(operation["style"].removeprefix("setlinewidth").strip("()"))
            case "S":
                line_style = _DASHES if operation["style"] == "dashed" else "solid"
            case "T":
                transform = Affine2D().scale(font_size).translate(*operation["pt"])
                text = operation["text"].replace("\\\\", "\\")  # xdot doubles each backslash
                path = _make_text_path(text).transformed(transform)
                yield _Shape(path, line_colour, "none", 0.0, "solid")
            case _:
                face = fill_colour if code in "EPB" else "none"
                yield _Shape(_make_shape_path(operation), face, line_colour, line_width, line_style)


def _make_shape_path(operation: dict[str, Any]) -> Path:
    if operation["op"] in "eE":
        x, y, x_radius, y_radius = operation["rect"]
        return Path.unit_circle().transformed(Affine2D().scale(x_radius, y_radius).translate(x, y))
    points = operation["points"]
    if operation["op"] in "bB":
        return Path(points, [Path.MOVETO] + [Path.CURVE4] * (len(points) - 1))
    if operation["op"] in "pP":
        return Path([*points, points[0]], closed=True)
    return Path(points)


@functools.lru_cache(maxsize=1024)
def _make_text_path(text: str) -> Path:
    """Return the outline of `text` at font size 1, centred on the origin of its baseline."""
    families = filter(None, map(find_font_family, text))
    font = FontProperties(family=list(dict.fromkeys([FONT_FAMILY, *families])))
    vertices, codes = text_to_path.get_text_path(font, text)
    if not len(vertices):
        return Path(np.empty((0, 2)))
    points = np.asarray(vertices) / text_to_path.FONT_SCALE
    outline_x = points[np.asarray(codes) != Path.CLOSEPOLY, 0]
    return Path(points - [(outline_x.min() + outline_x.max()) / 2, 0], codes)


@functools.lru_cache(maxsize=4096)
def find_font_family(character: str) -> str | None:
    """Return a font family with a glyph for `character`, or None if none is installed."""
    installed_families = {
        font.name
        for font in fontManager.ttflist
        if (font.style, font.weight) == ("normal", 400) and "Last Resort" not in font.name
    }
    for family in (FONT_FAMILY, *sorted(installed_families)):
        if get_font(findfont(FontProperties(family=[family]))).get_char_index(ord(character)):
            return family
    return None
