"""The two runs of some pairs, and the plain way to patch one with the other."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from jaxtyping import Float
from torch import Tensor

from interp.activations.intervene import Change, always, editing
from interp.activations.record import Activations, reading
from interp.activations.sites import Site
from interp.analysis.metric import MetricFunction, PairMetric, pair_metric, require_pairs
from interp.core.limits import require_memory, unknown
from interp.nn import HookedModel
from interp.nn.hooked import Inputs
from interp.tasks import Pairs
from interp.tasks.task import Outputs
from interp.training import Run

Direction = Literal["denoise", "noise"]


@dataclass(frozen=True)
class Side:
    """One unpatched run."""

    inputs: Inputs
    outputs: Outputs
    activations: Activations


@dataclass(frozen=True)
class Twins:
    """The `base` run, which is patched, and the `source` run, which supplies the patches."""

    model: HookedModel
    base: Side
    source: Side
    metric: PairMetric
    settings: dict[str, Any]

    @classmethod
    def of(
        cls,
        run: Run,
        pairs: Pairs,
        metric: MetricFunction | None,
        direction: Direction,
        *,
        base: Iterable[str] = (),
        source: Iterable[str] = (),
    ) -> "Twins":
        """Run both sides, keeping the named activations of each."""
        require_pairs(pairs)
        if direction not in ("denoise", "noise"):
            raise unknown("direction", direction, ("denoise", "noise"))
        order = 1 if direction == "denoise" else -1
        inputs = [run.model.checked(each) for each in (pairs.clean, pairs.corrupt)[::order]]
        names = [list(dict.fromkeys(each)) for each in (source, base)]
        _require_room(run.model, inputs[0], names[0] + names[1])
        sides = [_side(run.model, *each) for each in zip(inputs, names, strict=True)]
        clean, corrupt = sides[::order]
        scored = pair_metric(run, pairs, metric, outputs=(clean.outputs, corrupt.outputs))
        settings = {
            **{"direction": direction, "metric": scored.name, "corruption": pairs.corruption},
            "pairs": len(pairs),
        }
        return cls(run.model, sides[1], sides[0], scored, settings)

    @property
    def unpatched(self) -> Float[Tensor, " pair"]:
        """The metric on the base run."""
        return self.metric.corrupt if self.settings["direction"] == "denoise" else self.metric.clean

    def swap(self, site: Site) -> tuple[Site, Change]:
        """The change that gives a site its value in the source run."""
        return site, always(self.select(site, self.source.activations[site.name]))

    def select(self, site: Site, whole: Tensor) -> Tensor:
        """A site's part of an activation of these pairs."""
        attention_mask = self.model.infer_attention_mask(self.base.inputs)
        return site.select(whole, None if attention_mask.all() else attention_mask)

    def outputs(self, changes: Sequence[tuple[Site, Change]]) -> Outputs:
        """The base run with some changes, in one pass, as the user's own hooks expect."""
        with editing(self.model, changes):
            return self.model(self.base.inputs)


def _side(model: HookedModel, inputs: Inputs, names: list[str]) -> Side:
    found: Activations = {}
    with reading(model, [Site(name) for name in names], lambda s, x: found.update({s.name: x})):
        return Side(inputs, model(inputs), found)


def _require_room(model: HookedModel, inputs: Inputs, names: list[str]) -> None:
    config, (count, length) = model.config, inputs.shape[:2]
    scores = config.n_heads * length
    widths = {"hook_pattern": scores, "hook_attn_scores": scores, "hook_post": config.mlp_width}
    kept = sum(widths.get(name.rpartition(".")[2], config.d_model) for name in names)
    working = 2 * (scores + config.mlp_width + config.output_width) + 8 * config.d_model
    size = 4 * count * length * (2 * kept + working)
    require_memory(size, model.device, "Patching these pairs", "Use fewer or shorter pairs.")
