"""The books of one run in training: its losses, curriculum, checkpoints and last good state."""

import warnings
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.seeds import stream
from interp.training.evaluation import Evaluation
from interp.training.run import Run


class TrainingDiverged(FloatingPointError):
    """The loss stopped being finite. `run` holds the last good checkpoint.

    >>> import interp as ip
    >>> try:
    ...     ip.train(ip.tasks.LinearRegression(), lr=1e30, steps=3, progress=False)
    ... except ip.TrainingDiverged as error:
    ...     error.run.step
    0
    """

    def __init__(self, run: Run, step: int, saved: bool = True) -> None:
        self.run = run
        where = f"saved in {run.folder} and is " if run.folder and saved else ""
        super().__init__(
            f"The loss became NaN or infinite at step {step}. The last good checkpoint, from step "
            f"{run.step}, is {where}this error's .run. Try a lower lr, and ip.check_task(task)."
        )


class NotSaved(OSError):
    """Training finished, but its folder did not take the last save. `run` holds the result."""

    def __init__(self, run: Run, cause: OSError) -> None:
        super().__init__(
            f"{cause.strerror or cause} The finished run is this error's .run: in a notebook, "
            "keep it with sys.last_value.run.save(folder). Or make room and pass resume=True."
        )
        self.run, self.errno = run, cause.errno


@dataclass(frozen=True)
class _Snapshot:
    step: int
    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]


class Ledger:
    """`losses` and `optimizer` are views of what the loop writes as it steps."""

    def __init__(
        self, run: Run, losses: Float[Tensor, " step"], optimizer: dict[str, Tensor]
    ) -> None:
        assert run.recipe is not None
        self.run, self.recipe, self.losses, self.optimizer = run, run.recipe, losses, optimizer
        self.failure: TrainingDiverged | None = None
        self._unsaved = False  # whether the latest attempt to save failed
        if run.step:
            losses[: run.step] = run.losses
        if run.step and not run.finished:
            for name, tensor in optimizer.items():
                if getattr(run.optimizer_state.get(name), "shape", None) != tensor.shape:
                    raise ValueError(
                        f"The run cannot be resumed: optimizer/{name} is missing or has the wrong "
                        "shape. Its model can still be used, and ip.retrain starts afresh."
                    )
                tensor.copy_(run.optimizer_state[name])
        self._kept = self.recipe.kept_steps()
        # A snapshot is known to be good once the steps after it have had finite losses.
        self._good = self._latest = self._snapshot(run.step)
        self._publish(self._latest)
        self._enter_stage()

    def after(self, step: int) -> None:
        """Whatever the recipe has due at this step."""
        run = self.run
        if step in self._kept and not self.failure:
            run.checkpoints[step] = {name: t.cpu() for name, t in run.model.weights().items()}
        if self._earns_promotion(step):
            run.promotions.append(step)
            self._enter_stage()

    def check(self, step: int) -> None:
        """Bring the run up to this step, or back to its last good one if it has diverged."""
        model, since = self.run.model, self._latest.step
        bad = ~self.losses[since:step].isfinite()
        if bad.any() or not torch.nn.utils.get_total_norm(model.parameters()).isfinite():
            model.load_weights(self._good.weights)
            self._publish(self._good)
            self.save_or_warn()
            failed = since + 1 + int(bad.int().argmax()) if bad.any() else step
            self.failure = TrainingDiverged(self.run, failed, saved=not self._unsaved)
            return
        self._good, self._latest = self._latest, self._snapshot(step)
        self._publish(self._latest)

    def save(self) -> None:
        if self.run.folder is not None and not self.failure:
            self.run.write(self.run.folder)

    def save_or_warn(self) -> None:
        """A save that fails is no reason to give up the work, and the next one may succeed."""
        try:
            self.save()
            self._unsaved = False
        except OSError as error:
            if not self._unsaved:
                warnings.warn(
                    f"{error.strerror or error} Step {self.run.step} is in memory only; "
                    "training keeps trying to save.",
                    stacklevel=6,
                )
            self._unsaved = True

    def close(self) -> None:
        """Score and save a finished run, or say that it is not one."""
        run = self.run
        if not run.finished:
            message = f"Training was interrupted at step {run.step}. run.resume() continues it."
            warnings.warn(message, stacklevel=5)
            return
        run.optimizer_state, run.scores = {}, run.evaluate().metrics
        try:
            self.save()
        except OSError as error:
            raise NotSaved(run, error) from None
        if self.task != run.task:
            warnings.warn(f"The curriculum got only as far as {self.task}.", stacklevel=5)

    def _snapshot(self, step: int) -> _Snapshot:
        optimizer = {name: t.clone() for name, t in self.optimizer.items()}
        return _Snapshot(step, self.run.model.weights(), optimizer)

    def _publish(self, snapshot: _Snapshot) -> None:
        """Make the run describe the moment of a snapshot."""
        run, step = self.run, snapshot.step
        run.losses, run.optimizer_state = self.losses[:step].cpu(), snapshot.optimizer
        run.promotions = [at for at in run.promotions if at <= step]
        run.checkpoints = {at: weights for at, weights in run.checkpoints.items() if at <= step}

    def _enter_stage(self) -> None:
        run, curriculum = self.run, self.recipe.curriculum
        self.task = curriculum.task(run.task, len(run.promotions)) if curriculum else run.task

    def _earns_promotion(self, step: int) -> bool:
        run, plan = self.run, self.recipe.curriculum
        if plan is None or step % plan.every or len(run.promotions) == plan.stages - 1:
            return False
        if not plan.gated:
            return True
        batch = self.task.draw(128, stream(run.seed, "promote", step))
        found = Evaluation.of(self.task, run.outputs, batch)
        value = found.metrics[found.main]
        return (plan.above is None or value >= plan.above) and (
            plan.below is None or value <= plan.below
        )
