"""The fitted functions of a regression prompt, and their errors over many such prompts."""

import numpy as np
import torch
from matplotlib.ticker import MaxNLocator

from interp.core.stats import NONNEGATIVE, ratio_interval
from interp.views.explorer import svg
from interp.views.explorer.prompts import Fit
from interp.views.explorer.svg import Drawing, circle, path, rect, text, tip

LEFT, TOP, WIDTH, HEIGHT = 44, 28, 500, 230
LINES = ("line-truth", "line-model", "line-gd", "line-ols")
FILLS = ("blue", "orange", "green")


def chart(fit: Fit, d: int) -> Drawing:
    panel = Drawing("".join([*_key(fit), *_errors(fit)]), 0, 0)
    body = "".join(_functions(fit, d)) + panel.at(LEFT + WIDTH + 36, 0)
    return Drawing(body, LEFT + WIDTH + 370, TOP + HEIGHT + 38)


def _functions(fit: Fit, d: int) -> list[str]:
    xs, examples = fit.curves.index.to_numpy(), fit.examples
    reach = 1.2 * max(fit.curves["truth"].abs().max(), examples["y"].abs().max(), 1e-6)

    def across(x: np.ndarray) -> np.ndarray:
        return WIDTH * (x - xs[0]) / (xs[-1] - xs[0])

    def down(y: np.ndarray) -> np.ndarray:
        return HEIGHT * (0.5 - np.clip(y / reach, -1e3, 1e3) / 2)

    axis = "x" if d == 1 else "x along the true function's slope, on a line through the query"
    outside = [
        text(0, 14, "Fitted function", "title large"),
        text(LEFT + WIDTH / 2, TOP + HEIGHT + 32, axis, "soft small mid"),
        text(10, TOP + HEIGHT / 2, "y", "soft small mid", turned=True),
        rect(LEFT, TOP, WIDTH, HEIGHT, "frame", rx=0),
    ]
    inside = []
    for x in _ticks(xs[0], xs[-1]):
        inside.append(path(f"M{across(x):.0f} 0v{HEIGHT}", "rule", 0.4))
        outside.append(text(LEFT + float(across(x)), TOP + HEIGHT + 14, f"{x:g}", "soft small mid"))
    for y in _ticks(-reach, reach):
        inside.append(path(f"M0 {down(y):.0f}h{WIDTH}", "rule", 0.4))
        outside.append(text(LEFT - 5, TOP + float(down(y)) + 4, f"{y:g}", "soft small end"))
    for name, style in zip(fit.curves, LINES, strict=True):
        inside.append(svg.polyline(across(xs), down(fit.curves[name].to_numpy()), style))
    for index, (x, y) in enumerate(examples.to_numpy(), 1):
        query = index == len(examples)
        dot = circle(
            float(across(x)), float(down(y)), 5 if query else 3.5, "query" if query else "dot"
        )
        inside.append(tip(dot, f"{'query' if query else f'example {index}'}: y = {y:.3g}"))
    clipped = f'<svg x="{LEFT}" y="{TOP}" width="{WIDTH}" height="{HEIGHT}">{"".join(inside)}</svg>'
    return [*outside, clipped]


def _ticks(low: float, high: float) -> list[np.ndarray]:
    return [x for x in np.round(MaxNLocator(6).tick_values(low, high), 9) + 0 if low <= x <= high]


def _key(fit: Fit) -> list[str]:
    key = [circle(13, 36, 3.5, "dot"), text(34, 40, "example")]
    key += [circle(163, 36, 5, "query"), text(184, 40, "query")]
    for index, (name, style) in enumerate(zip(fit.curves, LINES, strict=True)):
        x, y = 150 * (index % 2), 56 + 20 * (index // 2)
        key += [path(f"M{x} {y}h26", style), text(x + 34, y + 4, str(name))]
    return key


def _errors(fit: Fit) -> list[str]:
    errors = torch.tensor(fit.errors.to_numpy())
    means, lows, highs = ratio_interval(errors, support=NONNEGATIVE).numpy()
    # One learner that diverges must not flatten the others.
    most = float(np.clip(np.nan_to_num(highs).max(), 1e-3, 10 * max(np.nan_to_num(means).min(), 1)))
    bars = [
        text(0, 122, "Error at the query", "title large"),
        text(0, 139, f"Mean and 95% interval over {len(fit.errors)} such prompts", "soft small"),
    ]
    for index, (name, fill) in enumerate(zip(fit.errors, FILLS, strict=True)):
        y, ends = 154 + 32 * index, np.array([means[index], lows[index], highs[index]])
        mean, low, high = 160 * np.nan_to_num(ends / most).clip(0, 1)
        bars += [
            text(0, y + 14, str(name)),
            rect(100, y, max(mean, 1.5), 20, fill, 0.8, 2),
            path(f"M{100 + low:.1f} {y + 10}H{100 + high:.1f}", "whisker"),
            text(108 + high, y + 14, svg.score(float(means[index])), "mono"),
        ]
    return bars
