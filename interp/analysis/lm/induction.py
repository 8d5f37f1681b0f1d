"""Induction heads, found on repeated random tokens (Olsson et al.)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.activations.edges import Graph
from interp.activations.intervene import editing
from interp.analysis.entry import validate_arguments
from interp.analysis.lm.passes import layer_sites, log_probs, run_blocks
from interp.analysis.lm.tokens import language_model, start_tokens
from interp.analysis.reading.weights import folded
from interp.core.limits import MAX_REPEATS, require_count
from interp.core.numbers import Estimate, with_intervals
from interp.core.result import Result
from interp.core.seeds import stream
from interp.core.stats import LOG_LOSS, PROBABILITY, UNBOUNDED, ratio_interval
from interp.nn import Transformer
from interp.nn.layers import Norm
from interp.training import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEAST = 0.25  # of its attention, for a head to be named
Tokens = Int[Tensor, "sequence pos"]


@dataclass(frozen=True, repr=False)
class InductionHeads(Result):
    """A row for each head, with 95% intervals over sequences.

    `prefix matching` is the attention to tokens that followed earlier copies of the current one.
    `copying` is what the head adds directly to that token's logit, less the mean over the
    vocabulary. An `induction` head has both: matching above a quarter and above the controls, and
    copying above zero. `losses` has the loss per token, also with those heads mean-ablated.
    """

    table: pd.DataFrame
    controls: Mapping[str, float]
    losses: pd.DataFrame
    settings: Mapping[str, Any]

    @property
    def heads(self) -> list[str]:
        """The induction heads, strongest first."""
        return list(self._ranked().query("induction").index)

    def _ranked(self) -> pd.DataFrame:
        return self.table.sort_values("prefix matching", ascending=False)

    @property
    def summary(self) -> str:
        loss, scores, heads = self.losses["loss"], self._ranked()["prefix matching"], self.heads
        best = heads[0] if heads else scores.index[0]
        text = (
            f"Induction heads: {len(heads) or 'none'} of {len(scores)}. {best} has a "
            f"prefix-matching score of {scores[best]:.2f}; the best untrained head has "
            f"{self.controls['untrained']:.2f}. The loss per token is {loss['first time']:.2f} the "
            f"first time and {loss['repeats']:.2f} on repeats."
        )
        if not heads:
            return text
        text += f" Without the induction heads it is {loss['repeats, induction heads ablated']:.2f}"
        others = loss.get("repeats, other heads ablated")
        return text + ("." if others is None else f", and without as many others {others:.2f}.")

    def numbers(self) -> dict[str, Any]:
        """Each head's two scores, and the loss the first time and on repeats, with intervals."""
        losses = {name: Estimate(*self.losses.loc[name]) for name in ("first time", "repeats")}
        scores = with_intervals(self.table)
        return {**{name: scores[name] for name in scores.columns}, "loss": losses}

    def _brief(self) -> pd.DataFrame:
        return self._ranked().head(8)

    def plot(self, ax: Any = None) -> "Figure":
        """Two panels: the scores by layer and head, and the losses."""
        from interp.views.lm import induction_map

        return induction_map(self.table, self.controls["untrained"], self.losses, ax)


@validate_arguments()
@torch.no_grad()
def induction_heads(
    model: Transformer | Run, *, n: int = 8, length: int = 25, repeats: int = 4, seed: int = 0
) -> InductionHeads:
    """Score every head on `n` sequences of `length` different random tokens, `repeats` times over.

    The model needs no tokenizer. For a run, a token that opens all of its task's sequences opens
    these too, and is not repeated. Linear attention counts by its share of the absolute weights.

    >>> import interp as ip
    >>> induction_heads(ip.load("induction"), length=12).heads[0][:2]
    'L1'
    """
    subject, model = model, language_model(model)
    ids = _sequences(model, start_tokens(model) or _opening(subject), n, length, repeats, seed)
    config, first = model.config, ids.shape[1] - 1 - (repeats - 1) * length
    # The queries are the tokens of every repeat after the first. Each has one token to predict.
    queries = torch.arange(first, ids.shape[1] - 1, device=model.device)
    keys = torch.arange(ids.shape[1] - 1, device=model.device)
    back = queries[:, None] + 1 - keys
    wanted = (back > 0) & (back % length == 0) & (keys > first - length)

    matching, copying, final, means = _scores(model, ids, first, wanted)
    fresh = Transformer(config, seed).to(model.W_U)
    seen = model.layout(ids[:1, :-1]).within(config.window or len(keys), len(keys), True)[0, first:]
    controls = {
        "untrained": float(_scores(fresh, ids, first, wanted)[0].mean(0).max()),
        "even attention": float(((wanted & seen).sum(1) / seen.sum(1)).mean()),
    }
    query_count = torch.tensor(len(queries))
    matches = ratio_interval(matching.double() * len(queries), query_count, support=PROBABILITY)
    copies = ratio_interval(copying, support=UNBOUNDED)
    chosen = (matches[1] > max(LEAST, *controls.values())) & (copies[1] > 0)
    columns = ["prefix matching", "low", "high", "copying", "copying low", "copying high"]
    heads = pd.Index(Graph(config).heads, name="head")
    table = pd.DataFrame(torch.cat([matches, copies]).flatten(1).T.numpy(), heads, columns)
    table.insert(0, "layer", [index // config.n_heads for index in range(len(heads))])
    table["induction"] = chosen.flatten().numpy()

    losses = {
        "first time": _loss(model, final, ids, slice(first - length, first - 1)),
        "repeats": _loss(model, final, ids, slice(first, None)),
    }
    count, spare = int(chosen.sum()), (~chosen).flatten().nonzero()[:, 0]
    groups = {"induction": chosen} if count else {}
    if 0 < count <= len(spare):
        picks = spare[torch.randperm(len(spare), generator=stream(seed, "other heads"))[:count]]
        groups["other"] = torch.isin(torch.arange(chosen.numel()), picks).view_as(chosen)
    for name, group in groups.items():
        ablated = _ablated(model, ids, group.to(model.device), means)
        losses[f"repeats, {name} heads ablated"] = _loss(model, ablated, ids, slice(first, None))
    counts = torch.tensor([length - 1, *[len(queries)] * (len(losses) - 1)])
    totals = torch.stack(list(losses.values()), 1).cpu().double() * counts
    intervals = ratio_interval(totals, counts, support=LOG_LOSS).T.numpy()
    settings = {"sequences": n, "length": length, "repeats": repeats, "seed": seed}
    return InductionHeads(
        table, controls, pd.DataFrame(intervals, list(losses), ["loss", "low", "high"]), settings
    )


def _opening(subject: Transformer | Run) -> list[int]:
    """The token that starts every sequence of a run's task, if there is one."""
    if not isinstance(subject, Run):
        return []
    firsts = subject.task.sample(64).inputs[:, 0].unique().tolist()
    return firsts if len(firsts) == 1 else []


def _sequences(
    model: Transformer, start: list[int], n: int, length: int, repeats: int, seed: int
) -> Tokens:
    """The repeats, and one more token for the last to predict."""
    for name, count in {"n": n, "length": length, "repeats": repeats}.items():
        require_count(name, count, least=2, most=MAX_REPEATS)
    config = model.config
    special = {config.pad_id, *start, *getattr(model.tokenizer, "all_special_ids", [])}
    usable = torch.tensor([token for token in range(config.output_width) if token not in special])
    if length > len(usable):
        raise ValueError(f"length is {length}, but the model has {len(usable)} ordinary tokens.")
    if config.positions == "learned" and len(start) + length * repeats > (config.n_ctx or 0):
        raise ValueError(
            f"{repeats} repeats of {length} make {len(start) + length * repeats} tokens, but the "
            f"model's context holds {config.n_ctx}. Lower length or repeats."
        )
    rng = stream(seed, "induction")
    rows = [usable[torch.randperm(len(usable), generator=rng)[:length]].tolist() for _ in range(n)]
    return torch.tensor([start + row * repeats + row[:1] for row in rows], device=model.device)


def _scores(
    model: Transformer, ids: Tokens, first: int, wanted: Bool[Tensor, "query key"]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each sequence's matching and copying by layer and head, its final stream, and the mean z."""
    found, average = [], model.W_U.mean(1)
    for part in ids.split(model.rows_at_once(ids.shape[1])):
        final, (patterns, zs) = run_blocks(
            model, part[:, :-1], ["attn.hook_pattern", "attn.hook_z"]
        )
        reads = _through_norm(model, model.W_U.T[part[:, first + 1 :]] - average, final[:, first:])
        matching, copying = [], []
        for block, pattern, z in zip(model.blocks, patterns, zs, strict=True):
            shares = torch.nn.functional.normalize(pattern[:, :, first:].abs(), p=1, dim=3)
            matching.append((shares * wanted).sum(3).mean(2))
            per_head = torch.einsum("bqm,hdm->bqhd", reads, block.get_parameter("attn.W_O"))
            copying.append((per_head * z[:, first:]).sum(3).mean(1))
        means = torch.stack([z[:, first:].mean(1) for z in zs], 1)
        found.append((torch.stack(matching, 1), torch.stack(copying, 1), final, means))
    matches, copies, finals, mean_z = map(torch.cat, zip(*found, strict=True))
    return matches, copies, finals, mean_z.mean(0)


def _through_norm(model: Transformer, directions: Tensor, final: Tensor) -> Tensor:
    """Directions after the final norm as directions before it, at the scale that it then had."""
    norm = model.ln_final
    if not isinstance(norm, Norm):
        return directions
    final = final - final.mean(-1, keepdim=True) * norm.centres
    return (
        folded(norm, directions.mT).mT / (final.square().mean(-1, keepdim=True) + norm.eps).sqrt()
    )


def _ablated(
    model: Transformer,
    ids: Tokens,
    heads: Bool[Tensor, "layer head"],
    means: Float[Tensor, "layer head d_head"],
) -> Float[Tensor, "sequence pos d_model"]:
    changes = [
        (site, lambda z, off=off, mean=mean: mean.where(off[:, None], z))
        for site, off, mean in zip(layer_sites(model, "attn.hook_z"), heads, means, strict=True)
    ]
    with editing(model, changes):
        parts = ids[:, :-1].split(model.rows_at_once(ids.shape[1]))
        return torch.cat([run_blocks(model, part)[0] for part in parts])


def _loss(
    model: Transformer, final: Float[Tensor, "sequence pos d_model"], ids: Tokens, at: slice
) -> Float[Tensor, " sequence"]:
    following = ids[:, 1:][:, at]
    gains = log_probs(model, final[:, at].flatten(0, 1), following.flatten())
    return -gains.view_as(following).mean(1)
