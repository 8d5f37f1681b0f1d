"""A progress bar, and in a notebook a loss curve that follows the training."""

import sys
import time
from typing import Any, Self

from interp.core.progress_bar import tqdm
from interp.training.run import Run

REDRAW_SHARE = 0.02  # of the training time, at most, goes on drawing


class Progress:
    def __init__(self, run: Run, show: bool) -> None:
        assert run.recipe is not None
        self.run, self.total = run, run.recipe.steps
        self.bar = tqdm(
            total=self.total, initial=run.step, unit="step", disable=not show, mininterval=0.5
        )
        shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
        self.draws = show and hasattr(shell, "kernel")
        self.handle: Any = None
        self.next_drawing = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()
        self._draw()

    def count(self, step: int) -> None:
        self.bar.update(step - self.bar.n)

    def refresh(self) -> None:
        """Show the losses that the run has now."""
        self.bar.set_postfix(loss=f"{self.run.losses[-50:].mean():.4g}", refresh=False)
        if (start := time.monotonic()) > self.next_drawing:
            self._draw()
            self.next_drawing = start + min(20, (time.monotonic() - start) / REDRAW_SHARE)

    def _draw(self) -> None:
        if not self.draws or not self.run.step:
            return
        from IPython.display import Image, display

        from interp.views.style import png
        from interp.views.training import loss_curve

        picture = Image(png(loss_curve(self.run.losses, self.run.promotions, self.total)))
        if self.handle is None:
            self.handle = display(picture, display_id=True)
        else:
            self.handle.update(picture)
