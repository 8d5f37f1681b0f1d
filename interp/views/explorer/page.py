"""The panels of one scene, as HTML for the widget and as one picture for the saved notebook."""

import base64
import html
from dataclasses import dataclass
from importlib.resources import files

import numpy as np

from interp.core.words import counted
from interp.tasks.renumbered import name_of
from interp.training import Evaluation, Run
from interp.views.explorer import fit, heads, svg
from interp.views.explorer.bench import Outputs, Scene
from interp.views.explorer.rows import TIE, Section, sections, window
from interp.views.explorer.strip import strip
from interp.views.explorer.svg import Drawing, circle, rect, text
from interp.views.windows import extent

DRAWING_CSS, WIDGET_CSS = (
    (files(__package__) / name).read_text(encoding="utf-8")
    for name in ("drawing.css", "widget.css")
)
TILE, TILE_HEIGHT = 222, 72
# Where the picture is in sight, the widget beside it has no kernel and would load for ever.
_HIDE_DEAD_WIDGET = (
    ".jp-OutputArea-child:has(+ * .ipx-still) .jp-OutputArea-output.lm-Panel:not(:has(*))"
    "{display:none}"
)


@dataclass(frozen=True)
class Page:
    scores: Drawing
    names: Drawing
    rows: Drawing
    notice: str
    board: Drawing | None
    head: Drawing | None
    chart: Drawing | None

    @classmethod
    def of(cls, scene: Scene, run: Run) -> "Page":
        config = run.model.config
        table = sections(scene)
        return cls(
            _scores(scene, run),
            *strip(scene, table),
            _notice(scene, table),
            heads.board(scene, config) if scene.patterns else None,
            heads.enlarged(scene, config) if scene.patterns else None,
            fit.chart(scene.fit, dict(scene.task)["d"]) if scene.fit else None,
        )

    def panels(self) -> dict[str, str]:
        """The HTML of each panel that has something to show."""
        alone = {"scores": self.scores, "board": self.board, "head": self.head, "chart": self.chart}
        return {
            **{name: drawing.svg(name) for name, drawing in alone.items() if drawing},
            "strip": self.names.svg("names") + self.rows.svg("rows"),
            # Never empty, so that the switches below it stay where they are.
            "notice": html.escape(f"Point at an output for its numbers. {self.notice}"),
        }

    def picture(self, title: str) -> str:
        """Every panel in one SVG file, on white."""
        heading = Drawing(text(0, 14, title, "title large"), 0, 14)
        notice = Drawing(text(0, 10, self.notice, "soft"), 0, 10)
        board = self.board and Drawing(self.board.body, self.board.width + 24, self.board.height)
        lines = [heading], [self.chart], [self.names, self.rows], [notice], [self.scores]
        placed, width, y = [], 0.0, 12.0
        for line in (*lines, [board, self.head]):
            x, drawings = 12.0, [each for each in line if each]
            for drawing in drawings:
                placed.append(drawing.at(x, y))
                x += drawing.width
            width, y = max(width, x + 12), y + max((d.height + 12 for d in drawings), default=0)
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" class="ipx-svg" width="{width:.0f}" '
            f'height="{y:.0f}" viewBox="0 0 {width:.0f} {y:.0f}"><style>{DRAWING_CSS}</style>'
            f'<rect width="100%" height="100%" fill="#fff"/>{"".join(placed)}</svg>'
        )


def still(page: Page | None, title: str, message: str) -> dict[str, str]:
    """The output that stands in for the widget when there is no kernel."""
    content = html.escape(message)
    if page:
        picture = base64.b64encode(page.picture(title).encode()).decode()
        content = (
            f'<img src="data:image/svg+xml;base64,{picture}" alt="The explorer" '
            'style="max-width:100%;height:auto">'
        )
    markup = f"{content}<p>A picture of the explorer. Run the cell to use it.</p>"
    return {
        "text/html": f'<div class="ipx-still">{markup}<style>{_HIDE_DEAD_WIDGET}</style></div>',
        "text/plain": f"A picture of the explorer: {title}",
    }


def _notice(scene: Scene, table: list[Section]) -> str:
    notes = [extent(window(scene), len(scene.outputs))]
    if not scene.answered:
        notes.append(f"Typed text has no answers until {name_of(scene.task)} defines annotate.")
    if any(cell.text == TIE for row in table[0].rows for cell in row.cells):
        notes.append(f"{TIE} marks a tie for the likeliest output.")
    if scene.probe:
        notes.append("Beside each probe: its held-out score vs that of its strongest control.")
    return " ".join(notes).strip()


def _scores(scene: Scene, run: Run) -> Drawing:
    fresh, main = scene.fresh, scene.fresh.main

    def here(outputs: Outputs) -> Evaluation:
        return Evaluation.of(scene.task, lambda _: outputs[None], scene.batch)

    def tile(name: str, where: str, now: Evaluation, intact: Evaluation, note: str) -> str:
        value, before = (
            svg.score(each.metrics[name]) if each.scores[name].where.any() else "–"
            for each in (now, intact)
        )
        drawn = text(12, 19, f"{svg.visible(name, 16)}, {where}", "soft")
        drawn += text(12, 45, value, "figure bad" if value != before else "figure")
        if scene.state.off:
            drawn += text(TILE - 20, 44, f"{before} with all on", "soft small end")
        return drawn + text(12, 62, note, "soft small")

    tiles = []
    if scene.answered:
        own = here(scene.outputs)
        count = int(own.scores[main].where.sum())
        note = f"over {counted(count, 'position')}"
        tiles.append(tile(main, "this input", own, here(scene.intact), note))
    for name in dict.fromkeys([main, "loss"]):
        _, low, high = map(svg.score, fresh.estimate_metric(name))
        note = f"{low} to {high}"
        if oracle := scene.fresh_intact.oracle_scores.get(name):
            note += f"; oracle {svg.score(round(float(oracle.mean()), 6))}"
        tiles.append(tile(name, f"{len(fresh.batch)} samples", fresh, scene.fresh_intact, note))
    if scene.state.step is not None and run.step:
        tiles.append(_training(run, scene.state.step))
    frame = rect(0.5, 0.5, TILE - 9, TILE_HEIGHT - 1, "card", rx=6)
    body = "".join(Drawing(frame + each, 0, 0).at(i * TILE, 0) for i, each in enumerate(tiles))
    return Drawing(body, len(tiles) * TILE, TILE_HEIGHT)


def _training(run: Run, step: int) -> str:
    """The training loss against the logarithm of the step, with a dot at this one."""
    edges = np.unique(np.geomspace(1, run.step + 1, 60).round().astype(int)) - 1
    losses = np.nan_to_num(np.add.reduceat(run.losses.numpy(), edges[:-1]) / np.diff(edges))
    ys = 64 - 36 * (losses - losses.min()) / (np.ptp(losses) or 1)
    xs = 14 + (TILE - 38) * np.log(edges[1:]) / np.log(max(run.step, 2))
    at = int(np.searchsorted(edges[1:], step))
    label = text(12, 19, f"training loss, at step {step:,}", "soft")
    return label + svg.polyline(xs, ys, "arc") + circle(xs[at], ys[at], 4, "orange")
