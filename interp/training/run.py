"""A model together with its task and the story of its training."""

import html
import math
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from interp.core.devices import pick
from interp.core.limits import unknown
from interp.core.padding import has_padding_before_tokens
from interp.nn import HookedModel, build
from interp.nn.hooked import Inputs
from interp.nn.tokenizer import pack_tokenizer, unpack_tokenizer
from interp.tasks import Batch, Task
from interp.tasks.renumbered import Names, name_of, plain
from interp.tasks.task import Outputs
from interp.training import storage
from interp.training.card import Card, TaskEntry
from interp.training.evaluation import Evaluation
from interp.training.pairing import paired
from interp.training.recipe import Recipe
from interp.training.task_fingerprint import TaskChangedError, TaskFingerprint
from interp.training.task_substitution import substitute_task
from interp.training.task_verification import find_score_change, require_unchanged_task
from interp.training.validation import move_padding_to_end, require_finite_weights, sanitize_batch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Data = Batch | Inputs | str | list[str]
EVALUATION_TOKENS = 2**17
TOKENIZER = "tokenizer/zip"  # its name among the stored tensors


class Run:
    """What every analysis takes. `ip.train` and `ip.load` return one; `Run(model, task)` makes one.

    For a model from elsewhere, `ids` gives its id for each of the task's tokens, as a dict or as a
    list of tokens in its order, and `class_ids` does the same for its outputs. The model takes the
    task's padding token if it has none, or if `ids` are given.

    >>> import interp as ip
    >>> run = ip.load("dyck")
    >>> run.outputs("([").shape
    torch.Size([1, 3, 19])
    """

    def __init__(
        self,
        model: HookedModel,
        task: Task,
        recipe: Recipe | None = None,
        seed: int = 0,
        *,
        ids: Names | None = None,
        class_ids: Names | None = None,
    ) -> None:
        task = paired(model, task, ids, class_ids)
        self.model, self.task, self.recipe, self.seed = model, task, recipe, seed
        self.description = ""
        self.folder: Path | None = None  # where training writes
        self.scores: dict[str, float] = {}  # on fresh samples, when training finished
        self.trained_on, self.seconds = "", 0.0
        self.checkpoints: dict[int, dict[str, Tensor]] = {}  # earlier weights by step
        self.losses: Float[Tensor, " step"] = torch.zeros(0)
        self.promotions: list[int] = []  # the steps at which the curriculum advanced
        self.optimizer_state: dict[str, Tensor] = {}  # kept until training finishes
        self.fingerprinted_task: tuple[Task, TaskFingerprint] | None = None

    @property
    def step(self) -> int:
        """How many steps of training the model has had."""
        return len(self.losses)

    @property
    def finished(self) -> bool:
        """Whether it has had every step of its recipe. A run with no recipe has."""
        return self.recipe is None or self.step >= self.recipe.steps

    @property
    def history(self) -> pd.DataFrame:
        """The loss and the curriculum's stage at every step."""
        steps = torch.arange(1, self.step + 1)
        stages = torch.searchsorted(torch.tensor(self.promotions, dtype=torch.long), steps)
        return pd.DataFrame(
            {"step": steps.numpy(), "loss": self.losses.numpy(), "stage": stages.numpy()}
        )

    def sample(self, tokens: int = EVALUATION_TOKENS, seed: int = 0, least: int = 64) -> Batch:
        """Fresh sequences with about this many tokens in all, or all that the task has."""
        n = max(least, tokens // self.task.sample(16).mask.shape[1])
        return self.task.sample(min(n, self.task.population or n), seed)

    def as_batch(self, data: Data) -> Batch:
        """A batch as it is, or one that holds just these inputs or texts, with no answers."""
        if isinstance(data, Batch):
            self.task.require_own(data, targets=False)
            return sanitize_batch(data, self.model.config.pad_id)
        if isinstance(data, str | list | tuple):
            inputs, real = self.task.to_ids(data)
        else:
            inputs = self.model.checked(data)
            real = self.model.infer_attention_mask(inputs)
        unscored = torch.zeros_like(real)
        return sanitize_batch(
            Batch(inputs, unscored, unscored, real=real), self.model.config.pad_id
        )

    def parts(self, batch: Batch) -> list[Batch]:
        """The batch in pieces that suit one forward pass each."""
        self.task.require_own(batch, targets=False)
        if not len(batch):
            raise ValueError("The batch has no sequences.")
        return list(batch.split(self.model.rows_at_once(batch.mask.shape[1])))

    def forward(self, batch: Batch) -> Outputs:
        """One forward pass, with gradients, that ignores the batch's padding."""
        return self.model(batch.inputs, batch.real)

    @torch.no_grad()
    def outputs(self, data: Data) -> Outputs:
        """The model's outputs [batch, pos, d_output] for a batch, inputs or texts of any number.

        They are on the device of the data, which for texts is the CPU.
        """
        batch = self.as_batch(data)
        return self._outputs(batch).to((data if isinstance(data, Tensor) else batch.inputs).device)

    def _outputs(self, batch: Batch) -> Outputs:
        if batch.real.all():
            return torch.cat([self.forward(part) for part in self.parts(batch)])
        # A hook may hold a value for each sequence, in the batch's order.
        if self.model.hooked or has_padding_before_tokens(batch.real):
            outputs = torch.cat([self.forward(part) for part in self.parts(batch)])
            return outputs.masked_fill(~batch.real[..., None].to(outputs.device), 0)
        # Sequences of like length go together, cut to that length. Padding's outputs are zero.
        lengths = batch.real.sum(1)
        shape = *batch.real.shape, self.model.config.output_width
        outputs, waiting = (
            next(self.model.parameters()).new_zeros(shape),
            lengths.argsort(descending=True),
        )
        while len(waiting) and (length := int(lengths[waiting[0]])):
            rows, waiting = waiting.tensor_split([self.model.rows_at_once(length)])
            inputs, real = batch.inputs[rows, :length], batch.real[rows, :length]
            outputs[rows, :length] = self.forward(Batch(inputs, real, real=real))
        return outputs.masked_fill_(~batch.real[..., None].to(outputs.device), 0)

    @torch.no_grad()
    def evaluate(self, batch: Batch | str | list[str] | None = None) -> Evaluation:
        """The loss and the task's metrics on a batch, on texts, or on fresh samples."""
        batch = self.sample() if batch is None else batch
        batch = self.task.encode(batch) if isinstance(batch, str | list) else batch
        if not isinstance(batch, Batch):
            raise TypeError("evaluate takes a Batch, from task.sample(n) or task.encode(texts).")
        require_finite_weights(self.model)
        return Evaluation.of(self.task, self.outputs, move_padding_to_end(self.as_batch(batch)))

    def to(self, device: torch.device | str) -> Self:
        """Move the model."""
        self.model.to(pick(device))
        return self

    def untrained(self) -> "Run":
        """The same architecture with the weights that training starts from: the usual control."""
        model = build(self.model.config, self.seed).to(next(self.model.parameters()))
        model.tokenizer = self.model.tokenizer
        return Run(model, self.task, seed=self.seed)

    def at(self, step: int) -> "Run":
        """The run as it was at one of its `checkpoints`."""
        if step not in self.checkpoints:
            raise unknown("checkpoint at step", step, map(str, sorted(self.checkpoints)))
        earlier = self.untrained()
        earlier.model.load_weights(self.checkpoints[step])
        earlier.losses = self.losses[:step]
        return earlier

    def resume(self, *, progress: bool = True) -> "Run":
        """Continue training that was interrupted, in memory and in the run's folder."""
        from interp.training.loop import resume

        if not self.finished:
            require_unchanged_task(self, self.get_task_fingerprint())
        return resume(self, progress=progress)

    def plot(self, ax: Any = None) -> "Figure":
        """The loss against the step."""
        from interp.views.training import loss_curve

        return loss_curve(self.losses, self.promotions, ax=ax)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write the run where `ip.load` can open it."""
        folder = Path(folder).expanduser()
        with storage.claim(
            folder, replace=overwrite, ways_out="Pass overwrite=True to replace it."
        ):
            self.write(folder)
        return folder

    def card(self) -> Card:
        """What `run.json` says about this run."""
        return Card(
            description=self.description,
            task=TaskEntry.of(self.task),
            model=self.model.config,
            recipe=self.recipe,
            seed=self.seed,
            scores={name: value for name, value in self.scores.items() if math.isfinite(value)},
            trained_on=self.trained_on,
            seconds=round(self.seconds, 1),
            dtype=storage.get_dtype_name(self.model),
        )

    def get_task_fingerprint(self) -> TaskFingerprint:
        """The task's behaviour when training started, or else at the first call."""
        if self.fingerprinted_task is None or self.fingerprinted_task[0] is not self.task:
            self.fingerprinted_task = self.task, TaskFingerprint.from_task(plain(self.task))
        return self.fingerprinted_task[1]

    def write(self, folder: Path) -> None:
        """Write into a folder that the caller has claimed."""
        promotions = torch.tensor(self.promotions, dtype=torch.long)
        tensors = {
            **self.model.weights(),
            **storage.prefixed("history", {"losses": self.losses, "promotions": promotions}),
            **storage.prefixed("optimizer", self.optimizer_state),
        }
        for step, weights in self.checkpoints.items():
            tensors |= storage.prefixed(f"checkpoints/{step}", weights)
        if self.model.tokenizer is not None:
            tensors[TOKENIZER] = pack_tokenizer(self.model.tokenizer)
        card = self.card().model_copy(update={"task_fingerprint": self.get_task_fingerprint()})
        storage.write(folder, card, tensors, self._other_files())

    def _other_files(self) -> dict[str, bytes]:
        return {}

    @classmethod
    def read(
        cls,
        folder: Path,
        task: Task | type[Task] | None = None,
        *,
        allow_changed_task: bool = False,
    ) -> "Run":
        """The run in a folder, on the CPU. `ip.load` also takes zoo names and a device."""
        card, tensors = storage.read(folder)
        if allow_changed_task:
            card, task = substitute_task(card, task)
        try:
            run = cls.from_stored(card, tensors, task)
        except ValueError as error:
            error_type = TaskChangedError if isinstance(error, TaskChangedError) else ValueError
            raise error_type(f"Cannot open the run in {folder}. {error}") from None
        run.folder = None if allow_changed_task else folder.resolve()
        if card.needs_rescoring and (change := find_score_change(run)):
            run.scores = {}
            warnings.warn(
                f"The run in {folder} is opened without its scores, because its task or weights "
                f"have changed since they were computed: {change}.",
                stacklevel=3,
            )
        return run

    @classmethod
    def from_stored(cls, card: Card, tensors: dict[str, Shaped[Tensor, "..."]], task: Any) -> "Run":
        """The run that `storage.read` returned. Its task must match `card.task_fingerprint`."""
        if card.model is None:
            raise ValueError(f"{storage.CARD} describes no model.")
        weights = {name: t for name, t in tensors.items() if "/" not in name}
        # A small model is built in any case, so that the error can name the tensors at fault.
        if card.model.size > 2**22 + 2 * (held := sum(t.numel() for t in weights.values())):
            raise ValueError(
                f"The model has about {card.model.size:,} weights, but {storage.WEIGHTS} {held:,}."
            )
        task, fingerprint = card.task.build(task), card.task_fingerprint
        if fingerprint and (change := fingerprint.find_name_change(plain(task))):
            raise TaskChangedError.from_change(name_of(task), change)  # before pairing rejects it
        model = build(card.model)
        if card.dtype != "float32":
            model.to(getattr(torch, card.dtype))
        run = cls(model, task, card.recipe, card.seed)
        run.model.load_weights(weights)
        if TOKENIZER in tensors:
            run.model.tokenizer = unpack_tokenizer(tensors[TOKENIZER])
        run.description, run.scores = card.description, card.scores
        run.trained_on, run.seconds = card.trained_on, card.seconds
        run.losses, run.promotions = storage.history(card, tensors)
        run.optimizer_state = storage.section("optimizer", tensors)
        run.checkpoints = storage.checkpoints(tensors)
        if fingerprint:
            require_unchanged_task(run, fingerprint)
            run.fingerprinted_task = run.task, fingerprint
        return run

    def _facts(self) -> dict[str, str]:
        config, size = self.model.config, sum(p.numel() for p in self.model.parameters())
        facts = {
            "task": repr(self.task),
            "model": f"{config.outline}, {size:,} parameters, on {self.model.device}",
        }
        if recipe := self.recipe:
            done = "" if self.finished else f"{self.step:,} of "
            facts["training"] = (
                f"{done}{recipe.steps:,} steps of {recipe.batch_size}, "
                f"{recipe.optimizer} at {recipe.lr:g}, seed {self.seed}"
            )
        if self.scores:
            facts["scores"] = ", ".join(f"{name} {x:.4g}" for name, x in self.scores.items())
        return facts

    def __repr__(self) -> str:
        return "\n".join(["Run", *(f"  {key}: {text}" for key, text in self._facts().items())])

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th>{key}</th><td style="text-align:left">{html.escape(text)}</td></tr>'
            for key, text in self._facts().items()
        )
        return f"<table>{rows}</table>"


def require_run(run: Run, tool: str) -> None:
    """Refuse anything but a `Run`, with the ways to get one."""
    if not isinstance(run, Run):
        raise TypeError(
            f"{tool} takes a Run, not a {type(run).__name__}: use ip.load or ip.Run(model, task)."
        )
