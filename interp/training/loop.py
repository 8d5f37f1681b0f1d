"""The training loop, and its ways of stopping early."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from interp.core.limits import require_memory
from interp.core.seeds import stream
from interp.tasks import Batch
from interp.training import feed, storage
from interp.training.ledger import Ledger
from interp.training.progress import Progress
from interp.training.run import Run
from interp.training.step import Stepper

CHECK_STEPS = 50  # between looks at the loss, each of which waits for the device
SAVE_SECONDS = 20.0


@torch.inference_mode(False)
def resume(run: Run, *, progress: bool = True) -> Run:
    """Train an unfinished run to its end, as long as its folder has not moved on without it."""
    if run.finished:
        return run
    with contextlib.ExitStack() as stack:
        if run.folder is not None:
            stack.enter_context(storage.claim(run.folder, replace=True, ways_out=""))
            if (run.folder / storage.CARD).exists():
                stored = Run.read(run.folder, run.task)
                if stored.recipe != run.recipe or not stored.losses.equal(
                    run.losses[: stored.step]
                ):
                    raise FileExistsError(
                        f"{run.folder} holds a later or different run now. Load that one, or set "
                        "run.folder = None to continue this one in memory."
                    )
        require_room(run)
        return Loop(run).finish(progress)


def require_room(run: Run, copies: int = 1) -> None:
    """Refuse a step, or checkpoints, that the memory cannot hold for so many such runs."""
    assert run.recipe is not None
    config, rows = run.model.config, run.recipe.batch_size
    length = run.task.sample(32).mask.shape[1]
    activations = rows * length * config.n_layers * (8 * config.d_model + 2 * config.mlp_width)
    size = 4 * activations + 48 * sum(p.numel() for p in run.model.parameters())
    what = f"A step on {copies * rows:,} sequences"
    require_memory(copies * size, run.model.device, what, "Lower batch_size.")
    kept = len(run.recipe.kept_steps()) - len(run.checkpoints)
    size = copies * kept * 4 * config.size * (1 if run.folder is None else 3)  # a save copies them
    require_memory(size, torch.device("cpu"), f"Keeping {kept:,} checkpoints", "Keep fewer.")


class Loop:
    """Takes runs from their present step to their last. The caller has claimed their folders.

    Several runs must differ in nothing but their seeds, and train as one batched model.
    The data of a step depends on the seed and the step alone, so a resumed run needs no generator.
    """

    def __init__(self, *runs: Run, compile: bool = False) -> None:
        first = runs[0]
        assert first.recipe is not None
        self.recipe, self.step = first.recipe, first.step
        self.stepper = Stepper([run.model for run in runs], first.task, self.recipe, compile)
        self.losses = torch.zeros(len(runs), self.recipe.steps, device=first.model.device)
        self.ledgers = [
            Ledger(run, self.losses[member], self.stepper.optimizer.state_of(member))
            for member, run in enumerate(runs)
        ]
        self._source = feed.source(first.task, first.model.device)
        self._interrupted = False
        self._needs_warm_up = compile and self.recipe.curriculum is not None

    def advance(self) -> None:
        """One step: sample, update, and whatever the recipe has due."""
        if self._needs_warm_up:
            self._warm_up()
        recipe, starts, batches = self.recipe, self.stepper.starts, []
        task = self._healthy[0].task
        for member, ledger in enumerate(self.ledgers):
            rng = stream(ledger.run.seed, "train", self.step, device=self._source)
            batches.append(task.draw(recipe.batch_size, rng))
            if starts is not None:
                own = starts.view(len(self.ledgers), -1)[member]
                if own.device != self._source:
                    rng = stream(ledger.run.seed, "shift", self.step, device=own.device)
                own.random_(recipe.position_shift + 1, generator=rng)
        lr = recipe.lr * recipe.rate(self.step)
        self.losses[:, self.step] = self.stepper(
            feed.sent(_joined(batches), self.losses.device), lr
        )
        self.step += 1
        for ledger in self._healthy:
            ledger.after(self.step)
        self.stepper.committing = False

    def finish(self, show: bool) -> Run:
        """Train, and return the first run. A lone one that diverges raises its failure."""
        first = self.ledgers[0]
        first.run.model.train()
        try:
            with torch.enable_grad(), self._whole_steps(), Progress(first.run, show) as progress:
                self._train(progress)
        finally:
            first.run.model.eval()
            self.stepper.drop_graph()
        if first.failure and len(self.ledgers) == 1:
            raise first.failure
        for ledger in self._healthy:
            ledger.close()
        return first.run

    def _warm_up(self) -> None:
        """Compile on a final-stage batch, since compilation optimizes for the first shape."""
        run, row_count = self.ledgers[0].run, len(self.ledgers) * self.recipe.batch_size
        batch = run.task.draw(row_count, stream(run.seed, "warm-up", device=self._source))
        self.stepper.warm_up(feed.sent(batch, self.losses.device))
        self._needs_warm_up = False

    @property
    def _healthy(self) -> list[Ledger]:
        return [ledger for ledger in self.ledgers if not ledger.failure]

    def _train(self, progress: Progress) -> None:
        saved = clock = time.monotonic()
        for ledger in self.ledgers:
            ledger.save()  # a folder that takes no save is an error now, before any work
        stopping = False
        while self.step < self.recipe.steps and self._healthy and not stopping:
            try:
                for _ in range(min(CHECK_STEPS, self.recipe.steps - self.step)):
                    if self._interrupted:
                        raise KeyboardInterrupt
                    self.advance()
                    progress.count(self.step)
                self.stepper.committing = True
            except KeyboardInterrupt:
                stopping = True
            for ledger in self._healthy:
                ledger.check(self.step)
            before, clock = clock, time.monotonic()
            for ledger in self._healthy:
                ledger.run.seconds += (clock - before) / len(self.ledgers)
            # A finished run is saved once, with its scores, so a stored one always has them.
            if self.step < self.recipe.steps and (stopping or clock - saved > SAVE_SECONDS):
                for ledger in self.ledgers:
                    ledger.save_or_warn()
                saved = clock
            progress.refresh()

    @contextlib.contextmanager
    def _whole_steps(self) -> Iterator[None]:
        """Put off an interrupt that would leave the weights half updated."""

        def interrupt(*_: Any) -> None:
            self._interrupted = True
            if not self.stepper.committing:
                self.stepper.committing = True  # a second interrupt must not break the saving
                raise KeyboardInterrupt

        self.stepper.committing = True
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)


def _joined(batches: Sequence[Batch]) -> Batch:
    """One batch of all the sequences. Zeros, neither real nor scored, pad the shorter ones."""
    if len(batches) == 1:
        return batches[0]

    def join(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
        if all(list(part.shape) == shape for part in parts):
            return torch.cat(list(parts))
        padded = parts[0].new_zeros(len(parts), *shape)
        for slot, part in zip(padded, parts, strict=True):
            slot[tuple(map(slice, part.shape))] = part
        return padded.flatten(0, 1)

    inputs, targets, mask, real, *latents = map(
        join, zip(*(batch.tensors().values() for batch in batches), strict=True)
    )
    return Batch(inputs, targets, mask, dict(zip(batches[0].latents, latents, strict=True)), real)
