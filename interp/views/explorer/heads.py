"""Every head and MLP at a glance, and one head enlarged."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from interp.nn import ModelConfig
from interp.views.explorer import svg
from interp.views.explorer.bench import Scene
from interp.views.explorer.rows import window
from interp.views.explorer.svg import Drawing, circle, path, rect, text, tip

# The buttons that lie over the board are placed by these too.
CARD, FACE, SWITCH, GAP = 80, 88, 26, 6
SIDE = 320  # of the enlarged pattern


def columns(config: ModelConfig) -> int:
    return config.n_heads + (not config.attn_only)


def board(scene: Scene, config: ModelConfig) -> Drawing:
    """A row of cards for each layer."""
    cards = []
    for layer in range(config.n_layers):
        for column in range(columns(config)):
            name = f"L{layer}" + (f"H{column}" if column < config.n_heads else "MLP")
            card = Drawing(_card(scene, name, config), CARD, FACE + SWITCH)
            cards.append(card.at(column * (CARD + GAP), layer * (FACE + SWITCH + GAP)))
    width, height = columns(config) * (CARD + GAP), config.n_layers * (FACE + SWITCH + GAP)
    return Drawing("".join(cards), width, height)


def _card(scene: Scene, name: str, config: ModelConfig) -> str:
    off, side = name in scene.state.off, CARD - 12
    frame = "card chosen" if name == scene.state.head else "card"
    if name in scene.patterns:
        face = svg.heat(_shades(scene, name, config)[0], 6, 6, side, side)
    else:
        face = _neurons()
    if (share := scene.shares.get(name, math.nan)) == share:
        face += rect(6, side + 11, side - 33, 5, "grey", 0.25, 2)
        face += rect(6, side + 11, (side - 33) * share, 5, "hue1", 1, 2)
        face += text(CARD - 6, side + 17, f"{share:.0%}", "soft small end")
    middle = FACE + SWITCH / 2 - 2
    return (
        rect(1, 1, CARD - 2, FACE + SWITCH - 2, frame + " off" * off, rx=6)
        + f'<g opacity="{0.25 if off else 1}">{face}</g>'
        + text(6, middle + 4, name, "small soft struck" if off else "small bold")
        + rect(CARD - 30, middle - 7, 24, 14, "grey" if off else "blue", 0.5 if off else 1, 7)
        + circle(CARD - (23 if off else 13), middle, 5, "knob")
    )


def _neurons() -> str:
    ends, inner = [(x, y) for x in (16, 64) for y in (32, 54)], [(40, y) for y in (19, 35, 51, 67)]
    wires = "".join(f"M{x} {y}L{u} {v}" for x, y in ends for u, v in inner)
    return path(wires, "rule") + "".join(circle(x, y, 4.5, "neuron") for x, y in ends + inner)


def _shades(
    scene: Scene, name: str, config: ModelConfig
) -> tuple[Float[Tensor, "query key"], float]:
    """The pattern in sight, and the weight that gets full colour.

    Weights that sum to 1 go by their square root, so that evenly spread attention can be seen.
    """
    span, pattern = window(scene), scene.patterns[name]
    weights = pattern[span.start : span.stop, span.start : span.stop]
    if config.attention != "linear":
        return weights.sqrt(), 1.0
    most = float(pattern.nan_to_num(0, 0, 0).abs().max()) or 1.0
    return weights / most, most


def enlarged(scene: Scene, config: ModelConfig) -> Drawing:
    """The chosen head, with the task's structure over it and the effect of switching it off."""
    name, span = scene.state.head or "", window(scene)
    shades, most = _shades(scene, name, config)
    tokens = [svg.visible(token, 10) for token in scene.tokens[span.start : span.stop]]
    size, every = SIDE / len(span), math.ceil(10 * len(span) / SIDE)
    if every > 1:
        tokens, every = list(map(str, span)), 5 * math.ceil(every / 2)
    margin = svg.CHARACTER * max(map(len, tokens)) + 6
    left, top = 16 + margin, 62
    body = [*_verdict(scene), rect(left, top, SIDE, SIDE, "frame", rx=0)]
    if config.causal:
        stairs = f"h{size:.3f}v{size:.3f}" * len(span)
        body.append(path(f"M{left} {top}{stairs}V{top}Z", "grey", 0.1))
    body.append(svg.heat(shades, left, top, SIDE, SIDE))
    if scene.links is not None:
        rings = (
            f"M{left + (key - span.start) * size:.1f} {top + query * size:.1f}"
            f"h{size:.1f}v{size:.1f}h{-size:.1f}z"
            for query, key in enumerate(scene.links[span.start : span.stop].tolist())
            if key in span
        )
        body.append(path("".join(rings), "ring" if size > 5 else "ring thin"))
    for index in range(0, len(span), every):
        token, along = tokens[index], (index + 0.5) * size
        body.append(text(left - 4, top + along + 3.5, token, "mono small end"))
        if len(token) == 1 or svg.CHARACTER * len(token) + 2 <= size * every:
            body.append(text(left + along, top + SIDE + 13, token, "mono small mid"))
        else:
            body.append(text(left + along + 3.5, top + SIDE + 4, token, "mono small end", True))
    below = top + SIDE + margin + 16
    body += [
        text(10, top + SIDE / 2, "query", "soft small mid", turned=True),
        text(left + SIDE / 2, below, "key", "soft small mid"),
        *_row_tips(scene, left, top, size),
        *_colour_bar(left + SIDE + 10, top, most, config, bool(shades.isfinite().all())),
    ]
    return Drawing("".join(body), max(left + SIDE + 56, 420), below + 6)


def _verdict(scene: Scene) -> list[str]:
    name, metric = scene.state.head or "", scene.fresh.main
    assert scene.without_head
    before, after = (svg.score(e.metrics[metric]) for e in (scene.fresh_intact, scene.without_head))
    lines = [
        text(0, 14, name + " (off)" * (name in scene.state.off), "title large"),
        text(0, 33, f"Switching it alone off takes {metric} from {before} to {after}.", "soft"),
    ]
    if name in scene.shares:
        share = f"{scene.state.link}: {scene.shares[name]:.0%} of its attention here"
        lines += [rect(1, 42, 9, 9, "ring", rx=0), text(16, 51, share, "soft")]
    return lines


def _row_tips(scene: Scene, left: float, top: float, size: float) -> list[str]:
    span, tokens = window(scene), scene.tokens
    rows = scene.patterns[scene.state.head or ""][span.start : span.stop]
    keys = rows.abs().topk(min(3, len(tokens))).indices
    tips = []
    for query, best, weights in zip(
        span, keys.tolist(), rows.gather(1, keys).tolist(), strict=True
    ):
        lines = [f"{k}: {tokens[k]}   {w:.3g}" for k, w in zip(best, weights, strict=True) if w]
        band = rect(left, top + (query - span.start) * size, SIDE, size, "band", rx=0)
        tips.append(tip(band, "\n".join([f"{query}: {tokens[query]} attends to", *lines])))
    return tips


def _colour_bar(x: float, y: float, most: float, config: ModelConfig, finite: bool) -> list[str]:
    signed, height = config.attention == "linear", 120
    labels = [f"{most:.2g}", "0", f"{-most:.2g}"] if signed else ["1", "0.25", "0"]
    bar = [
        svg.heat(torch.linspace(1, -1 if signed else 0, 60)[:, None], x, y, 10, height),
        rect(x, y, 10, height, "frame", rx=0),
        *(text(x + 14, y + 4 + i * height / 2, s, "soft small") for i, s in enumerate(labels)),
    ]
    if not finite:
        bar += [rect(x, y + 135, 10, 10, "pink", rx=0), text(x + 14, y + 144, "NaN", "small")]
    return bar
