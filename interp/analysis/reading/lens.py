"""What the model would output if it stopped early."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.activations.edges import transformer
from interp.activations.record import capture
from interp.activations.sites import resolve
from interp.analysis.entry import validate_arguments
from interp.analysis.sequences import answered
from interp.core.limits import require_memory
from interp.core.result import Result
from interp.core.words import counted, synonyms
from interp.tasks import Batch, Score, Task
from interp.tasks.check import real_valued
from interp.tasks.unlabelled import mask_unlabelled
from interp.training.evaluation import Evaluation
from interp.training.run import Data, Run, require_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Lens(Result):
    """`values` are the outputs read after each stage; the last stage's are the model's own.

    A row for each stage: `to_final` is the KL divergence from the final outputs, or the squared
    distance for real ones. Where answers are known, `score` is the task's main metric with a 95%
    interval, `untrained` is the same for an untrained model, and `loss` is the task's loss.
    """

    table: pd.DataFrame
    values: Float[Tensor, "stage batch pos d_output"]
    task: Task
    batch: Batch
    settings: Mapping[str, Any]

    @property
    def summary(self) -> str:
        column = "score" if "score" in self.table else "to_final"
        name = self.settings["metric"] or "the distance to the final outputs"
        steps = self.table[column]
        jump = int(steps.diff().abs().fillna(0).to_numpy()[1:].argmax()) + 1
        return (
            f"Read through the final norm and unembedding, {name} goes from {steps.iloc[0]:.3g} at "
            f"the embedding to {steps.iloc[-1]:.3g} at the end, on "
            f"{counted(len(self.batch), 'sequence')}. It moves most at {steps.index[jump]}, from "
            f"{steps.iloc[jump - 1]:.3g} to {steps.iloc[jump]:.3g}."
        )

    def plot(self, ax: Any = None) -> "Figure":
        """The score by stage or, for one sequence, the prediction by stage and position."""
        from interp.views import reading

        if len(self.batch) > 1:
            return reading.lens_curve(self.table, self.settings["metric"], ax)
        real, task = self.batch.real[0], self.task
        names = task.classes or task.vocabulary or list(map(str, range(self.values.shape[-1])))
        return reading.lens_grid(
            self.values[:, 0, real].float(),
            list(self.table.index),
            task.labels(self.batch.inputs[0, real]),
            None if self.settings["real_outputs"] else names,
            ax,
        )


@synonyms(batch="data")
@validate_arguments(keep_padding_side=True)
def logit_lens(run: Run, data: Data | None = None, *, seed: int = 0) -> Lens:
    """Decode the stream after the embedding, each attention layer and each MLP.

    Each stage is normalised afresh. `data` is a batch, inputs or texts; by default, fresh samples.

    >>> import interp as ip
    >>> lens = logit_lens(ip.load("dyck"), "([{}")
    >>> list(lens.table.index[:3]), lens.values.shape
    (['embed', 'L0 attn', 'L0 MLP'], torch.Size([5, 1, 5, 19]))
    """
    require_run(run, "logit_lens")
    return compute_lens(run, data, seed)


@torch.no_grad()
def compute_lens(run: Run, data: Data | None, seed: int = 0) -> Lens:
    """Return `logit_lens` without its check of the weights, for a view that displays NaN."""
    config = transformer(run.model, "logit_lens").config
    batch = mask_unlabelled(run.task, answered(run, data, seed))
    stages = {"embed": "blocks.0.hook_resid_pre"}
    for layer in range(config.n_layers):
        after = {"attn": "post"} if config.attn_only else {"attn": "mid", "MLP": "post"}
        stages |= {
            f"L{layer} {part}": f"blocks.{layer}.hook_resid_{at}" for part, at in after.items()
        }
    size = 12 * len(stages) * batch.real.numel() * config.output_width
    require_memory(size, run.model.device, "This lens", "Use fewer sequences.")
    values = _decoded(run, batch, list(stages.values()))

    real = real_valued(run.task)
    table = pd.DataFrame(index=pd.Index(list(stages), name="stage"))
    metric = None
    if batch.mask.any():
        found = [_evaluated(run.task, batch, each) for each in values]
        control = _decoded(run.untrained(), batch, list(stages.values()))
        metric = found[0].main
        table[["score", "low", "high"]] = [stage.estimate_metric(metric) for stage in found]
        table["untrained"] = [_evaluated(run.task, batch, each).metrics[metric] for each in control]
        table["loss"] = [each.metrics["loss"] for each in found]
    final = values[-1].log_softmax(2)
    where = batch.mask if metric else batch.real
    distances = (
        (each - values[-1]).square() if real else final.exp() * (final - each.log_softmax(2))
        for each in values
    )
    table["to_final"] = [float(Score(each.sum(2), where).mean()) for each in distances]
    settings = {"metric": metric, "real_outputs": real, "sequences": len(batch), "seed": seed}
    return Lens(table, values.cpu(), run.task, batch.to("cpu"), settings)


def _decoded(run: Run, batch: Batch, names: list[str]) -> Float[Tensor, "stage batch pos d_output"]:
    model = transformer(run.model, "logit_lens")
    pieces = []
    for part in run.parts(batch):
        streams = capture(model, resolve(model, names), partial(run.forward, part)).values()
        pieces.append(torch.stack([model.unembed(model.ln_final.unhooked(x)) for x in streams]))
    return torch.cat(pieces, 1)


def _evaluated(task: Task, batch: Batch, outputs: Tensor) -> Evaluation:
    waiting = outputs

    def predict(part: Batch) -> Tensor:  # the parts come in order
        nonlocal waiting
        own, waiting = waiting.tensor_split([len(part)])
        return own

    return Evaluation.of(task, predict, batch)
