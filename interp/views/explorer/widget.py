"""The explorer itself."""

import html
import threading
from typing import Any

import ipywidgets as w
from IPython.display import DisplayHandle, display

from interp.tasks.renumbered import name_of
from interp.training import Run
from interp.training.run import require_run
from interp.views.explorer.bench import Bench, Scene, as_typed
from interp.views.explorer.code import origin, python_for
from interp.views.explorer.controls import Controls, describe
from interp.views.explorer.page import Page, still
from interp.views.explorer.rows import WINDOW
from interp.views.explorer.state import changed, choices_for, first_state

REST = 1.5  # seconds without a move, after which the saved picture is brought up to date
# Unlike navigator.clipboard, this also works on a server that is reached without HTTPS.
_COPY = (
    "getSelection().selectAllChildren(this.previousSibling);"
    "if (document.execCommand('copy')) this.textContent = 'Copied'"
)


def explore(run: Run, input: str | None = None, **controls: Any) -> "Explorer":
    """The interactive workbench: type an input, see the heads, and click to switch them off.

    It starts on `input`, or on a sample. Keywords set the other controls, such as `off=["L0H1"]`,
    `head="L1H0"`, `lens=True`, `probe="depth"` or `step=100`.

    >>> import interp as ip
    >>> explorer = explore(ip.load("dyck"), "([{}", off=["L0MLP"])
    >>> "switched_off(run, ['L0MLP'], reference)" in explorer.code
    True
    """
    require_run(run, "explore")
    return Explorer(run, controls if input is None else {"input": input, **controls})


class Explorer(w.VBox):
    """`state` holds the controls, `scene` the numbers on the screen and `code` the Python for them.

    After a bad entry, `message` says what is wrong and `scene` is None.
    """

    scene: Scene | None
    _page: Page | None

    def __init__(self, run: Run, controls: dict[str, Any]) -> None:
        self._bench, self._choices, self._origin = Bench(run), choices_for(run), origin(run)
        self._run = self._bench.run
        self._title = f"{name_of(run.task)} · {describe(run)}"
        self._first = first_state(run, self._choices)
        self._outputs: list[DisplayHandle] = []
        self._timer: threading.Timer | None = None
        self._draws = 0
        self.state = changed(self._run, self._choices, self._first, controls)
        self._compute()
        self.controls = Controls(self._run, self._choices, self._move)
        self._show()
        super().__init__(self.controls.children, _dom_classes=["ipx"])

    def set(self, **controls: Any) -> None:
        """Move some controls, by the names that `ip.explore` takes."""
        self._redraw(controls)
        self._update_pictures()

    def _move(self, **controls: Any) -> None:
        if self._timer:
            self._timer.cancel()
        if controls.get("probe") or ("step" in controls and self.state.probe):
            self.controls.fill("notice", "Fitting the probes and their controls…")
        self._redraw(controls)
        if self._outputs:
            self._timer = threading.Timer(REST, self._update_pictures)
            self._timer.daemon = True
            self._timer.start()

    def _redraw(self, controls: dict[str, Any]) -> None:
        self.state = changed(self._run, self._choices, self.state, controls)
        try:
            self._compute()
        except Exception as error:  # raised in a callback, it would reach only the log console
            expected = isinstance(error, ValueError | MemoryError)
            self.message = str(error) if expected else f"{type(error).__name__}: {error}"
            self.scene, self._page, self.code = None, None, ""
        self._show()

    def _compute(self) -> None:
        scene = self._bench.scene(self.state)
        self.scene, self._page = scene, Page.of(scene, self._run)
        self.code = python_for(scene, self._run, self._origin, self._first)
        self.state, self.message = scene.state, ""

    def _show(self) -> None:
        scene, text = self.scene, self.state.input
        if text is None and scene and scene.task.vocabulary:
            text = as_typed(scene.task, scene.batch)
        # The count tells a script in the browser that a move has been answered.
        self._draws += 1
        stamp = f'data-draw="{self._draws}"'
        if self._page:
            code = f'<pre>{html.escape(self.code)}</pre><button onclick="{_COPY}">Copy</button>'
            panels = self._page.panels() | {"code": f'<div class="ipx-code" {stamp}>{code}</div>'}
        else:
            message = html.escape(self.message)
            panels = {"message": f'<div class="ipx-message" role="alert" {stamp}>{message}</div>'}
        last_start = max(0, len(scene.outputs) - WINDOW) if scene else 0
        self.controls.show(self.state, text or "", last_start, panels)

    def _ipython_display_(self) -> None:
        # Two outputs, because JupyterLab never falls back from a widget to the rest of its bundle.
        display(self._repr_mimebundle_(), raw=True)
        picture = still(self._page, self._title, self.message)
        if output := display(picture, raw=True, display_id=True):
            self._outputs.append(output)

    def _update_pictures(self) -> None:
        for output in self._outputs:
            output.update(still(self._page, self._title, self.message), raw=True)

    def close(self) -> None:
        """Remove the widgets, which otherwise keep the explorer in memory. Its picture stays."""
        waiting = list(self.children)
        super().close()
        while waiting:
            widget = waiting.pop()
            waiting += getattr(widget, "children", ())
            waiting += [
                getattr(widget, part) for part in ("layout", "style") if part in widget.keys
            ]
            widget.close()
        self.layout.close()

    def __repr__(self) -> str:
        return f"Explorer({self._title})"
