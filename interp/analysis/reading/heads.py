"""Where each head looks, beside what the model loses without it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.activations.edges import Graph, transformer
from interp.activations.record import capture
from interp.activations.sites import resolve
from interp.analysis.entry import validate_arguments
from interp.analysis.interventions import ablate
from interp.analysis.sequences import answered
from interp.core.limits import require_memory
from interp.core.result import Result
from interp.core.stats import PROBABILITY, ratio_interval
from interp.core.words import synonyms
from interp.tasks import Batch
from interp.training.run import Data, Run, require_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Links = Mapping[str, Int[Tensor, "batch query"]]
UNIFORM = "uniform"


@dataclass(frozen=True, repr=False)
class HeadScores(Result):
    """A row for each head and a column for each pattern, from 0 to 1.

    `ablation` is the change in the task's main metric when the head is mean-ablated, with its 95%
    interval. `low` and `high` are tables of the scores' intervals. `controls` has each pattern's
    score for even attention, and for the best head of an untrained model.
    """

    table: pd.DataFrame
    low: pd.DataFrame
    high: pd.DataFrame
    controls: pd.DataFrame
    settings: Mapping[str, Any]

    @property
    def summary(self) -> str:
        control = self.controls.drop(columns=UNIFORM).max()
        scores = self.table[control.index].where(self.low[control.index] > control.clip(lower=0.25))
        cells = scores.reset_index().melt("head", var_name="pattern").dropna()
        best = cells.sort_values("value", ascending=False).drop_duplicates("head")
        sentences = [
            f"{head} puts {score:.0%} of its attention on the {pattern} (controls: "
            f"{control[pattern]:.0%}); ablating it changes {self.settings['metric']} by "
            f"{self.table['ablation'][head]:+.2g}."
            for head, pattern, score in best.drop_duplicates("pattern").to_numpy()
        ]
        return " ".join(sentences) or (
            "No head beats the controls and puts a quarter of its attention on one of these keys."
        )

    def numbers(self) -> pd.DataFrame:
        """Every score and the ablation effect, each followed by its interval."""
        ends = self.low.add_suffix("_low"), self.high.add_suffix("_high")
        names = [
            f"{name}{end}" for name in [*self.low, "ablation"] for end in ("", "_low", "_high")
        ]
        return pd.concat([self.table, *ends], axis=1)[names]

    def plot(self, ax: Any = None) -> "Figure":
        """Two panels: the scores above their controls, and the ablation effects."""
        from interp.views.reading import head_grid

        return head_grid(self.table, self.controls, self.settings["metric"], ax)


@synonyms(batch="data")
@validate_arguments()
@torch.no_grad()
def head_scores(
    run: Run, data: Data | None = None, *, links: Links | None = None, seed: int = 0
) -> HeadScores:
    """Score every head on the task's own patterns and on generic ones, and ablate each.

    A pattern names one key for each query, or -1 for none; its score is the mean attention on that
    key. Pass more as `links`, for a given batch. "uniform" is the overlap with even attention.
    Linear attention counts by its share of the absolute weights. Ablation uses fresh samples.

    >>> import interp as ip
    >>> run = ip.built.flipflop(ip.tasks.Automaton("flipflop", length=16))
    >>> float(head_scores(run).table.loc["L0H0", "last write"]) > 0.99
    True
    """
    require_run(run, "head_scores")
    heads = pd.Index(Graph(transformer(run.model, "head_scores").config).heads, name="head")
    if links and data is None:
        raise ValueError("Pass the batch that your links belong to: head_scores(run, batch, ...).")
    batch = answered(run, data, seed)
    keys = task_links(run, batch, links or {})
    totals, counts = head_attention(run, batch, keys)
    score, low, high = (
        pd.DataFrame(each[:-1].numpy(), heads, [*keys, UNIFORM])
        for each in ratio_interval(totals, counts, support=PROBABILITY)
    )
    untrained = head_attention(run.untrained(), batch, keys)[0]
    even, best = (each / counts.sum(0)[0] for each in (totals.sum(0)[-1], untrained.sum(0)[:-1]))
    controls = pd.DataFrame(
        [even.tolist(), best.amax(0).tolist()], ["even attention", "untrained"], score.columns
    )
    ablation = ablate(run, "heads", seed=seed)
    effects = ablation.table[["change", "low", "high"]].to_numpy()
    score[["ablation", "ablation_low", "ablation_high"]] = effects
    settings = {"metric": ablation.settings["metric"], "sequences": len(batch), "seed": seed}
    return HeadScores(score, low, high, controls, settings)


def task_links(run: Run, batch: Batch, given: Links) -> dict[str, Int[Tensor, "batch query"]]:
    own = run.task.links(batch) if batch.mask.any() else {}
    index = torch.arange(batch.real.shape[1]).expand(batch.real.shape)
    # The first query of a causal model has no choice, so it says nothing about a head.
    later = (index > 0).long() - 1
    generic = {"previous token": index - 1, "same token": index + later, "first token": later}
    keys = {**own, **generic, **given}
    for name, key in keys.items():
        if name == UNIFORM or name.startswith("ablation"):
            raise ValueError(f"The table has its own column {name!r}: give your link another name.")
        if not isinstance(key, Tensor) or key.shape != index.shape or key.is_floating_point():
            raise ValueError(f"The link {name!r} must be an integer tensor {list(index.shape)}.")
        if not -1 <= key.min() <= key.max() < index.shape[1]:
            raise ValueError(f"The link {name!r} must hold key positions, or -1 for none.")
    return {name: key.to(batch.real.device, torch.long) for name, key in keys.items()}


def head_attention(
    run: Run, batch: Batch, links: Links
) -> tuple[Float[Tensor, "batch head+1 pattern"], Int[Tensor, "batch 1 pattern"]]:
    """Totals over each sequence's queries, and their number. The extra head attends evenly."""
    sites, parts = resolve(run.model, "blocks.*.attn.hook_pattern"), run.parts(batch)
    size = 4 * (len(sites) + 2) * run.model.config.n_heads * batch.real.shape[1] ** 2
    require_memory(size, run.model.device, "Scoring these heads", "Give shorter inputs.")
    totals, counts = [], []
    every = torch.stack(list(links.values()), 2).split(len(parts[0]))
    for part, keys in zip(parts, every, strict=True):
        visible = _visible(run, part)[:, None]
        even = visible / visible.sum(3, keepdim=True).clamp(min=1)
        where = (torch.cat([keys >= 0, visible[:, 0].sum(2, keepdim=True) > 1], 2))[:, None]
        where = where & part.real[:, None, :, None]
        found = []
        for pattern in [*capture(run.model, sites, partial(run.forward, part)).values(), even]:
            if run.model.config.attention == "linear":
                pattern = torch.nn.functional.normalize(pattern.abs(), p=1, dim=3)
            on_key = pattern.take_along_dim(keys.clamp(min=0)[:, None], 3)
            overlap = pattern.minimum(even).sum(3, keepdim=True)
            found.append((torch.cat([on_key, overlap], 3) * where).sum(2))
        totals.append(torch.cat(found, 1))
        counts.append(where.sum(2))
    return torch.cat(totals).cpu(), torch.cat(counts).cpu()


def _visible(run: Run, batch: Batch) -> Bool[Tensor, "batch query key"]:
    model, (rows, length) = transformer(run.model, "head_scores"), batch.real.shape
    layout, config = model.layout(batch.inputs, batch.real), model.config
    return layout.within(config.window or length, length, config.causal).expand(rows, -1, -1)
