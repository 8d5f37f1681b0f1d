"""Direct logit attribution: the outputs as a sum over what wrote to the stream."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.activations.edges import Graph, transformer, writers, written
from interp.activations.record import reading
from interp.activations.sites import Site
from interp.analysis.entry import validate_arguments
from interp.analysis.metric import Contrast, pair_metric
from interp.analysis.pair_positions import select_answer_outputs
from interp.analysis.reading.weights import folded
from interp.analysis.sequences import answered
from interp.core.limits import require_memory
from interp.core.result import Result
from interp.core.stats import UNBOUNDED, ratio_interval
from interp.core.words import counted, synonyms
from interp.nn.layers import Norm
from interp.tasks import Batch, Pairs
from interp.tasks.check import real_valued
from interp.tasks.task import Outputs
from interp.tasks.unlabelled import get_labelled_mask
from interp.training.run import Data, Run, require_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Attribution(Result):
    """`values` has each component's part of every output, and sums to the model's outputs.

    A row for each component: its mean direct `effect` on the read-out that the summary names,
    with a 95% interval over sequences. For pairs, `corrupt` is the same on the corrupt inputs.
    """

    table: pd.DataFrame
    values: Float[Tensor, "component batch pos d_output"]
    settings: Mapping[str, Any]

    @property
    def summary(self) -> str:
        effects, about = self.table["effect"], self.settings
        largest = effects[effects.abs().nlargest(3).index]
        return (
            f"The {about['read_out']} is {effects.sum():.3g} on "
            f"{counted(about['sequences'], 'sequence')}. The largest direct parts are "
            f"{', '.join(f'{name} {effect:+.3g}' for name, effect in largest.items())}. "
            f"The parts sum to the outputs within {about['error']:.0e}."
        )

    def plot(self, ax: Any = None) -> "Figure":
        from interp.views.reading import attribution_bars

        return attribution_bars(self.table, self.settings["read_out"], ax)


@synonyms(batch="data")
@validate_arguments(keep_padding_side=True)
@torch.no_grad()
def attribute(run: Run, data: Data | Pairs | None = None, *, seed: int = 0) -> Attribution:
    """Split the outputs among "embed", each head, each MLP and "bias".

    The final norm's scale is held at its actual value, and its gain and bias are counted. "bias"
    has the attention layers' output biases, the final norm's and the unembedding's. `data` is
    pairs, a batch, inputs or texts; by default, fresh samples.

    >>> import interp as ip
    >>> run = ip.load("dyck")
    >>> torch.allclose(attribute(run, "([{}").values.sum(0), run.outputs("([{}"), atol=1e-3)
    True
    """
    require_run(run, "attribute")
    config = transformer(run.model, "attribute").config
    names = [*Graph(config).sources, "bias"]
    batch = answered(run, data.clean if isinstance(data, Pairs) else data, seed)
    size = 16 * len(names) * batch.real.numel() * config.output_width
    require_memory(size, run.model.device, "This attribution", "Use fewer sequences.")
    values, outputs = _split(run, batch)
    extra = {}
    if isinstance(data, Pairs):
        others, corrupt = _split(run, run.as_batch(data.corrupt))
        metric = pair_metric(run, data, outputs=(outputs, corrupt))
        contrast, read_out, counts = cast(Contrast, metric.function), metric.name, None
        both = torch.stack([select_answer_outputs(side, contrast.at) for side in (values, others)])
        both[:, -1] -= contrast.centre  # the metric's constant counts as a bias
        totals, before = (both * contrast.weights).sum(3)
        extra["corrupt"] = before.mean(1).cpu().numpy()
    else:
        read_out, directions, counts = _read_out(run, batch, outputs)
        totals = torch.einsum("cbpo,bpo->cb", values, directions)
    weights = None if counts is None else counts[:, None]
    effects = ratio_interval(totals.T, weights, support=UNBOUNDED).numpy()
    columns = dict(zip(("effect", "low", "high"), effects, strict=True))
    error = float((values.sum(0) - outputs)[batch.real].abs().max())
    return Attribution(
        pd.DataFrame(columns | extra, pd.Index(names, name="component")),
        values.cpu(),
        {"read_out": read_out, "sequences": len(batch), "error": error, "seed": seed},
    )


def _split(run: Run, batch: Batch) -> tuple[Float[Tensor, "component batch pos d_output"], Outputs]:
    """Each component's part of the outputs, and the outputs themselves."""
    model = transformer(run.model, "attribute")
    norm, (embeds, others) = model.ln_final, writers(model)
    scales = [Site("ln_final.hook_scale")] if isinstance(norm, Norm) else []
    W_U = folded(norm, model.W_U)
    inner = model.accumulated_bias(model.config.n_layers, include_mlp_biases=False) @ W_U
    outer = model.unembed(norm.unhooked(model.W_U.new_zeros(1, 1, len(W_U))))
    seen: dict[Site, Tensor] = {}
    values, outputs = [], []
    for part in run.parts(batch):
        with reading(model, embeds + others + scales, seen.__setitem__):
            outputs.append(run.forward(part))
        embed = torch.stack([seen[site] for site in embeds]).sum(0, keepdim=True) @ W_U
        rest = [written(model, site, seen[site]) @ W_U for site in others]
        parts = torch.cat([embed, *rest, inner.expand_as(embed)])
        parts /= seen[scales[0]] if scales else 1
        parts[-1] += outer
        values.append(parts)
    return torch.cat(values, 1), torch.cat(outputs)


def _read_out(
    run: Run, batch: Batch, outputs: Outputs
) -> tuple[str, Outputs, Float[Tensor, " batch"]]:
    """Its name, its direction at each position, and each sequence's weight in the mean."""
    real = real_valued(run.task)
    where = get_labelled_mask(batch.targets, batch.mask, "batch.targets", is_class=not real)
    whose, targets = "target", batch.targets
    if not where.any():
        whose, targets, where = "prediction", outputs if real else outputs.argmax(2), batch.real
    if real:
        directions = targets.reshape(outputs.shape).to(outputs).where(where[..., None], 0)
        return f"slope of the output on the {whose}", directions, directions.square().sum((1, 2))
    chosen = F.one_hot(targets.long().where(where, 0), outputs.shape[2]).to(outputs)
    directions = (chosen - 1 / outputs.shape[2]) * where[..., None]
    return f"{whose}'s logit above the mean", directions, where.sum(1)
