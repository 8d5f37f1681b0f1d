"""Attention patterns as a table, a figure and an interactive view. Knows nothing about models."""

import math
from collections.abc import Iterable, Mapping
from copy import copy as shallow_copy
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import Colormap, to_hex
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from interp.core.limits import require_memory, unknown
from interp.core.result import Result
from interp.views import circuitsvis, windows
from interp.views.arcs import Arcs
from interp.views.style import (
    DIVERGING,
    MASKED,
    MISSING,
    SEQUENTIAL,
    canvas,
    literal,
    png_base64,
    visible,
)

MAX_TOKENS = 160  # in a picture; with more, a cell could be smaller than a pixel and get lost
MAX_CELLS = 8 * 64 * 64  # in the interactive view, which redraws every cell on each hover
TABLE_ROW_BYTES = 160  # at the peak, while pandas converts the text columns
_MAX_LABEL = 16  # characters of a token on an axis


class AttentionView(Result):
    """The attention patterns of several heads on one input. Displays itself in a notebook.

    `patterns[h, q, k]` is the weight that head `h` gives key `k` at query `q`. With `causal`, keys
    after the query are greyed out. With `signed`, weights may be negative and the colours diverge
    from zero. `links` names the key that the task gives each query, or -1, for `arcs` to draw.
    With `copy=False` the view shares memory with `patterns`.

    >>> AttentionView(torch.eye(2)[None], ["(", ")"], ["L0H0"], causal=True, signed=False)
    AttentionView(heads=1, tokens=2)
    """

    def __init__(
        self,
        patterns: Float[Tensor, "head query key"],
        tokens: list[str],
        head_names: list[str],
        *,
        causal: bool,
        signed: bool,
        links: Mapping[str, Int[Tensor, " query"]] | None = None,
        quantity: str = "weight",
        copy: bool = True,
    ) -> None:
        self.patterns = patterns.detach().to("cpu", torch.float32, copy=copy)
        self.tokens = list(tokens)
        self.head_names = list(head_names)
        self.causal = causal
        self.signed = signed
        self.links = {name: torch.as_tensor(keys).cpu() for name, keys in (links or {}).items()}
        self.quantity = quantity
        self.settings = {"causal": causal, "signed": signed, "quantity": quantity}  # type: ignore[misc]
        self._check()
        self._span = range(min(len(self.tokens), MAX_TOKENS))

    def _check(self) -> None:
        heads, length = len(self.head_names), len(self.tokens)
        if self.patterns.shape != (heads, length, length):
            raise ValueError(
                f"{heads} head names and {length} tokens need patterns of shape [head, query, key]"
                f" = {[heads, length, length]}, not {list(self.patterns.shape)}."
            )
        if not heads or not length:
            raise ValueError("An attention view needs at least one head and one token.")
        if not all(isinstance(text, str) for text in (*self.tokens, *self.head_names)):
            raise TypeError("Tokens and head names must be strings.")
        for name, keys in self.links.items():
            if keys.shape != (length,) or not torch.isin(keys, torch.arange(-1, length)).all():
                raise ValueError(f"The link {name!r} needs {length} key positions, -1 for none.")
        for pattern in self.patterns:  # one head at a time, which bounds the temporary memory
            finite = pattern.nan_to_num(0, 0, 0)
            if not self.signed and finite.min() < 0:
                raise ValueError("A weight is negative, which signed=False would show as zero.")
            if self.causal and finite.triu_(1).any():
                raise ValueError("A query attends to a later key, which causal=True would hide.")

    def window(self, start: int, stop: int) -> "AttentionView":
        """The same view, drawing only the queries and keys at positions `start` to `stop - 1`."""
        view = shallow_copy(self)
        view._span = windows.window(start, stop, len(self.tokens), MAX_TOKENS)
        return view

    def heads(self, *names: str) -> "AttentionView":
        """The same view with only these heads, such as "L1H0"."""
        if not names:
            raise ValueError(f"Name at least one head, such as {self.head_names[0]!r}.")
        for name in names:
            if name not in self.head_names:
                raise unknown("head", name, self.head_names)
        view = shallow_copy(self)
        view.head_names = list(dict.fromkeys(names))
        view.patterns = self.patterns[[self.head_names.index(name) for name in view.head_names]]
        return view

    def arcs(self, *heads: str, least: float = 0.1) -> Arcs:
        """Arcs over the string, for these heads or all, above the task's own links.

        An arc is drawn if its weight is at least a share `least` of the head's largest.
        """
        return Arcs(self.heads(*heads) if heads else self, self._span, least)

    @property
    def table(self) -> pd.DataFrame:
        """A row for every head, query and key, whatever the window."""
        size, hint = TABLE_ROW_BYTES * self.patterns.numel(), "Use .patterns, or .heads(...).table."
        require_memory(size, torch.device("cpu"), "This table of attention weights", hint)
        head, query, key = np.indices(self.patterns.shape).reshape(3, -1)
        tokens = np.array(self.tokens, dtype=object)
        return pd.DataFrame(
            {
                "head": np.array(self.head_names, dtype=object)[head],
                "query": query,
                "key": key,
                "query_token": tokens[query],
                "key_token": tokens[key],
                "weight": self.patterns.flatten().numpy(),
            }
        )

    def plot(self, ax: Axes | Iterable[Axes] | None = None) -> Figure:
        """A heat map for each head on one colour scale. `ax` takes one Axes for each head."""
        weights = self._weights(self._span)
        heads, length = len(weights), len(self._span)
        rows = math.ceil(heads / 4) if ax is None else 1
        cols = math.ceil(heads / rows)
        side = min(max(2.3, 0.13 * length), 5.0, 9.6 / cols)
        margin = 0.07 * max(
            len(visible(self.tokens[position], _MAX_LABEL)) for position in self._span
        )
        size = (cols * side + margin + 1.4, rows * (side + 0.2) + margin + 0.5)
        figure, axes = canvas(ax, rows=rows, cols=cols, size=size)
        for spare in axes[heads:]:
            spare.remove()

        colours, low, high = self._scale()
        edges = np.arange(length + 1) - 0.5
        for head, panel in enumerate(axes[:heads]):
            image = panel.imshow(
                weights[head], colours, vmin=low, vmax=high, origin="upper", interpolation="none"
            )
            if self.causal:
                panel.stairs(edges[:-1], edges, baseline=-0.5, fill=True, color=MASKED)
            panel.set_title(literal(self.head_names[head]), fontsize=10)
            panel.spines[:].set_visible(True)
            panel.set(xticks=[], yticks=[])
            if ax is not None or head % cols == 0:
                self._label_axis(panel.yaxis, "query", side)
            if head + cols >= heads:
                self._label_axis(panel.xaxis, "key", side)

        bar = figure.colorbar(image, ax=axes[:heads], shrink=0.8, pad=0.02)
        bar.set_label(literal(self.quantity))
        bar.ax.tick_params(labelsize=9)
        if not np.isfinite(weights).all():
            swatch = Patch(color=MISSING, label="NaN or inf")
            bar.ax.legend(
                handles=[swatch],
                loc="upper left",
                bbox_to_anchor=(0, 0),
                fontsize=8,
                frameon=False,
                borderaxespad=0,
                borderpad=0.6,
                handlelength=1,
            )
        if notice := windows.notice(self._span, len(self.tokens)):
            if ax is None:
                figure.suptitle(notice, fontsize=9, wrap=True)
            else:  # the figure's own title is the caller's
                axes[0].set_xlabel(f"key\n{windows.extent(self._span, len(self.tokens))}")
        return figure

    def __repr__(self) -> str:
        return f"AttentionView(heads={len(self.head_names)}, tokens={len(self.tokens)})"

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        # Front ends that will not run the script, as in an untrusted notebook, take the PNG.
        picture = self._picture()
        bundle = {"image/png": picture, "text/plain": repr(self)}
        if chart := self._chart(picture):
            bundle[circuitsvis.MIME_TYPE] = chart.for_notebook()
        return bundle

    def _html(self) -> str:
        chart = self._chart(self._picture())
        return chart.for_page() if chart else super()._html()

    def _brief(self) -> None:
        return None

    def _picture(self) -> str:
        return png_base64(self.plot())

    def _chart(self, picture: str) -> circuitsvis.Chart | None:
        """The interactive view, or None for NaN and infinities, which it cannot mark."""
        if not np.isfinite(self._weights(self._span)).all():
            return None
        span = self._span[: max(1, math.isqrt(MAX_CELLS // len(self.head_names)))]
        weights = self._weights(span)
        rounded = np.array([float(f"{weight:.3g}") for weight in weights.ravel().tolist()])
        _, low, high = self._scale()
        negative, zero, positive = (to_hex(DIVERGING(point)) for point in (0.0, 0.5, 1.0))
        # circuitsvis numbers tokens from zero, so a later window spells out the true positions.
        labels = [(f"{at}:" if span.start else "") + visible(self.tokens[at]) for at in span]
        props = {
            "attention": rounded.reshape(weights.shape).tolist(),
            "tokens": labels,
            "attentionHeadNames": self.head_names,
            "minValue": -high,
            "maxValue": high,
            "negativeColor": negative,
            "positiveColor": positive,
            "maskUpperTri": self.causal,
        }
        return circuitsvis.Chart(
            component="AttentionHeads",
            props=props,
            picture=picture,
            alt=repr(self),
            width=min(max(140 + 22 * len(span), 400), 760),
            colours=[negative, zero, positive] if self.signed else [zero, positive],
            ends=(f"{low:.3g}", f"{high:.3g}"),
            notice=f"{self.quantity}\u2003{windows.notice(span, len(self.tokens))}",
        )

    def _weights(self, span: range) -> Float[np.ndarray, "head query key"]:
        weights = self.patterns[:, span.start : span.stop, span.start : span.stop]
        return (weights.tril() if self.causal else weights).numpy()

    def _scale(self) -> tuple[Colormap, float, float]:
        """The colour map and its ends, which cover every finite weight in every window."""
        high = max(float(head.nan_to_num(0, 0, 0).abs_().max()) for head in self.patterns) or 1.0
        return (DIVERGING, -high, high) if self.signed else (SEQUENTIAL, 0.0, high)

    def _label_axis(self, axis: Axis, name: str, inches: float) -> None:
        """Label every token if they fit, or else evenly spaced ones with their positions."""
        step = 1 if len(self._span) <= 11 * inches else math.ceil(len(self._span) / (4 * inches))
        numbered = step > 1 or self._span.start > 0
        labels = [
            (f"{position}: " if numbered else "") + visible(self.tokens[position], _MAX_LABEL)
            for position in self._span[::step]
        ]
        axis.set_ticks(range(0, len(self._span), step), [literal(label) for label in labels])
        axis.set_tick_params(labelsize=min(8, 72 * inches * step / len(self._span)), length=2)
        for text in axis.get_ticklabels():  # a bracket on its side is hard to read
            text.set_rotation(90 if name == "key" and len(text.get_text()) > 1 else 0)
        axis.set_label_text(name, fontsize=9)
