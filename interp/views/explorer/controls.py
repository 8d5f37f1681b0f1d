"""The ipywidgets that make up the explorer, and their arrangement."""

import html
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import ipywidgets as w

from interp.activations.edges import components
from interp.tasks.renumbered import name_of
from interp.training import Run
from interp.views.explorer import heads
from interp.views.explorer.page import DRAWING_CSS, WIDGET_CSS
from interp.views.explorer.state import Choices, State
from interp.views.explorer.svg import visible

PANELS = ("scores", "chart", "strip", "notice", "board", "head", "message", "code")
SLIDERS = {
    "length": "Length",
    "examples": "Examples",
    "noise": "Noise",
    "scale": "Scale",
    "gd_steps": "GD steps",
    "step": "Training step",
}
MENUS = {"probe": "Probes for", "link": "Overlay", "how": "Switch off to"}


class Controls:
    """Calls `move(name=value)` when the user moves a control. `show` moves them without that."""

    def __init__(self, run: Run, choices: Choices, move: Callable[..., None]) -> None:
        self._move, self._quiet, self._state = move, False, State()
        self.panels = {name: _classed(w.HTML(), f"{name}-panel") for name in PANELS}
        self.values = {
            name: _classed(control, name) for name, control in _value_controls(run, choices)
        }
        for name, control in self.values.items():
            control.observe(partial(self._changed, name), "value")
        self.sample = _classed(w.Button(description="Sample", tooltip="Draw another"), "sample")
        self.sample.on_click(lambda _: self._resample())
        self.picks: dict[str, w.Button] = {}
        self.switches: dict[str, w.Button] = {}

        panels, task = self.panels, run.task
        title = (
            f"<style>{DRAWING_CSS}{WIDGET_CSS}</style><b>{html.escape(name_of(task))}</b>"
            f"<span>{html.escape(describe(run))}</span>"
        )
        self.children = [
            _classed(w.HTML(title), "title"),
            self._bar("input", self.sample, "length", "examples", "noise", "scale", "gd_steps"),
            panels["chart"],
            self._bar("lens", "probe", "step", "start"),
            *(panels[name] for name in ("message", "strip", "notice", "scores")),
            *([self._inside(run)] if "head" in choices else []),
            panels["code"],
        ]

    def _bar(self, *items: str | w.Widget) -> w.Box:
        found = (self.values.get(item) if isinstance(item, str) else item for item in items)
        return _classed(w.HBox([each for each in found if each]), "bar")

    def _inside(self, run: Run) -> w.Box:
        config, shared = run.model.config, {"layout": w.Layout(), "style": w.ButtonStyle()}
        for name, site in components(run.model).items():
            switch = w.Button(description=f"Switch {name}", tooltip=f"Switch {name}", **shared)
            switch.on_click(partial(self._flip, name))
            action = "Switch" if site.head is None else "Enlarge"
            pick = w.Button(description=f"{action} {name}", tooltip=f"{action} {name}", **shared)
            pick.on_click(partial(self._flip if site.head is None else self._pick, name))
            self.picks[name] = _classed(pick, "pick")
            self.switches[name] = _classed(switch, "switch")
        across, names = heads.columns(config), list(self.picks)
        buttons = [
            kind[name]
            for first in range(0, len(names), across)
            for kind in (self.picks, self.switches)
            for name in names[first : first + across]
        ]
        layout = w.Layout(
            grid_template_columns=f"repeat({across}, {heads.CARD}px)",
            grid_auto_rows=f"{heads.FACE}px {heads.SWITCH + heads.GAP}px",
            grid_gap=f"0 {heads.GAP}px",
        )
        grid = _classed(w.GridBox(buttons, layout=layout), "buttons")
        hint = _classed(w.HTML("Click a head to enlarge it, or a switch to turn it off."), "hint")
        stack = _classed(w.Box([self.panels["board"], grid]), "stack")
        circuit = _classed(w.VBox([hint, stack, self._bar("link", "how")]), "circuit")
        inside = _classed(w.HBox([circuit, self.panels["head"]]), "inside")
        w.dlink((self.panels["board"].layout, "display"), (inside.layout, "display"))
        return inside

    def _changed(self, name: str, change: Any) -> None:
        if not self._quiet:
            resample = {"input": None} if name == "length" and "input" in self.values else {}
            # To a Dropdown, None means a blank, so "nothing" has the value "".
            value = change.new or None if name in MENUS else change.new
            self._move(**{name: value}, **resample)

    def _resample(self) -> None:
        self._move(seed=self._state.seed + 1, **{"input": None} if "input" in self.values else {})

    def _pick(self, name: str, _button: w.Button) -> None:
        self._move(head=name)

    def _flip(self, name: str, _button: w.Button) -> None:
        self._move(off=tuple(set(self._state.off) ^ {name}))

    def show(self, state: State, text: str, last_start: int, panels: dict[str, str]) -> None:
        """Put the controls in a state and fill the panels. Those not given are emptied."""
        self._state, self._quiet = state, True
        try:
            start = self.values["start"]
            start.max, start.layout.display = last_start, None if last_start else "none"
            for name, control in self.values.items():
                value = text if name == "input" else getattr(state, name)
                control.value = "" if value is None else value
        finally:
            self._quiet = False
        for name in PANELS:
            self.fill(name, panels.get(name, ""))

    def fill(self, name: str, content: str) -> None:
        panel = self.panels[name]
        panel.value, panel.layout.display = content, None if content else "none"


def describe(run: Run) -> str:
    """The model, and the run's description or else the task's settings, in one line."""
    settings = repr(run.task).partition("(")[2][:-1]
    return " · ".join(
        filter(None, [run.model.config.outline, visible(run.description or settings, 120)])
    )


def _value_controls(run: Run, choices: Choices) -> Iterator[tuple[str, w.Widget]]:
    if symbols := run.task.vocabulary:
        yield "input", w.Text(placeholder=f"Type symbols: {' '.join(symbols[:20])}")
    yield "start", w.IntSlider(description="From position")
    for name, options in choices.items():
        if name in SLIDERS:
            yield name, w.SelectionSlider(options=options, description=SLIDERS[name])
        elif name in MENUS and len(options) > 1:
            labelled = [(option or "nothing", option or "") for option in options]
            yield name, w.Dropdown(options=labelled, description=MENUS[name])
    if "lens" in choices:
        yield "lens", w.Checkbox(description="Lens by layer", indent=False)


def _classed(widget: w.DOMWidget, name: str) -> Any:
    return widget.add_class(f"ipx-{name}")
