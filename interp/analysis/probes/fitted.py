"""One fitted probe, apart from the sweep that found it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from interp.activations.fingerprints import digest, model_hash
from interp.activations.record import pieces
from interp.activations.sites import Site, SiteEntry, resolve
from interp.analysis.entry import validate_arguments
from interp.analysis.probes.examples import Features, Targets
from interp.analysis.probes.features import by_position, everywhere, gather
from interp.analysis.probes.fit import Readout
from interp.analysis.probes.methods import Estimated, Network
from interp.analysis.probes.rows import (
    HERE,
    Mask,
    Offsets,
    allowed,
    batch_for,
    checked_offsets,
    in_reach,
    span_name,
)
from interp.analysis.probes.targets import SCORES, SUPPORTS, UNNAMED, Given, Kind, target_rows
from interp.core import saving, stored
from interp.core.padding import gather_columns, get_column_order, has_padding_before_tokens
from interp.core.result import Result
from interp.core.stats import ratio_interval
from interp.core.words import counted
from interp.tasks import NO_TARGET, Batch
from interp.training.run import Data, Run
from interp.training.validation import move_padding_to_end

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CARD, WEIGHTS = "probe.json", "probe.safetensors"


class ProbeCard(stored.Description):
    subject = "a probe"
    format: Literal["interp-probe"] = "interp-probe"
    site: SiteEntry
    variable: str
    kind: Kind
    model: str
    weights: str  # the hash of the tensors beside it
    offsets: Offsets = HERE


@dataclass(frozen=True, repr=False, eq=False)
class Transfer(Result):
    """A fitted probe's score on other data: over "all" positions, and then by position."""

    table: pd.DataFrame
    settings: Mapping[str, Any]

    @property
    def score(self) -> float:
        """The score over all positions."""
        return float(self.table["score"].iloc[0])

    @property
    def summary(self) -> str:
        row, about = self.table.iloc[0], self.settings
        text = (
            f"The probe for {about['variable']} at {about['site']} has {about['score']} "
            f"{row['score']:.3f} ({row['low']:.3f} to {row['high']:.3f}) on {about['rows']:,} "
            f"positions of {counted(about['sequences'], 'sequence')}. "
            f"Majority scores {row['majority']:.3f}."
        )
        if unseen := about["unseen"]:
            text += f" {unseen:,} positions have a class beyond those that it was fitted on."
        return text

    def plot(self, ax: Any = None) -> "Figure":
        from interp.views.probes import scores_by_site

        label = f"{self.settings['variable']}: {self.settings['score']}"
        return scores_by_site(self.table.iloc[1:], label, ax)

    def _brief(self) -> pd.DataFrame:
        return self.table.iloc[:1]


@dataclass(frozen=True, repr=False, eq=False)
class FittedProbe:
    """A read-out of one variable at one site of one model, from `ip.probe(...).fitted()`.

    >>> import interp as ip
    >>> run = ip.load("dyck")
    >>> batch, site = run.task.sample(40), "blocks.1.hook_resid_post"
    >>> fitted = ip.probe(run, "top", batch, site, controls=False).fitted()
    >>> fitted.directions.shape
    torch.Size([64, 9])
    >>> fitted.predict(run, "([])")
    tensor([[8, 0, 1, 0, 8]])
    """

    site: Site
    readout: Readout | Network | Estimated
    variable: str
    kind: Kind
    model_hash: str
    offsets: Offsets = HERE

    @property
    def directions(self) -> Float[Tensor, "width target"]:
        """The direction that raises each class's logit, or each coordinate of a real target."""
        if not isinstance(self.readout, Readout):
            raise ValueError('Only probes with method="linear" or "sparse" have directions.')
        if self.offsets != HERE:
            raise ValueError(
                f"This probe reads the offsets {self.offsets}, so it has no directions at one "
                "position. Its weights are `.readout.weight`, offset by offset."
            )
        return self.readout.weight

    def require_from(self, run: Run) -> None:
        """Raise ValueError unless the probe was fitted on this run's weights."""
        if model_hash(run.model) != self.model_hash:
            raise ValueError(
                f"This probe for {self.variable} was fitted on a model with other weights, "
                "whose directions mean nothing in this one. Fit another with ip.probe."
            )
        resolve(run.model, self.site)

    def _read(self, features: Features) -> Targets:
        readout = self.readout
        if not isinstance(readout, Estimated) and features.shape[-1] != len(readout.weight):
            raise ValueError(
                f"The probe reads {len(readout.weight)} numbers, but {self.site} has "
                f"{features.shape[-1]} for each position of these inputs."
            )
        return readout(features).to(features.device)

    @validate_arguments(keep_padding_side=True)
    @torch.no_grad()
    def predict(self, run: Run, data: Data) -> Shaped[Tensor, "batch pos ..."]:
        """At every position: the class [batch, pos], or values or probabilities [..., target].

        Where an offset leaves the sequence, a class is -100 and anything else is NaN.
        """
        self.require_from(run)
        site, batch = everywhere(self.site), run.as_batch(data)
        if has_padding_before_tokens(batch.real):
            predictions = self.predict(run, move_padding_to_end(batch))
            return gather_columns(predictions, get_column_order(batch.real).argsort(1))
        parts = (by_position(site, part[str(site)]) for part in pieces(run, batch, [site]))
        beside = (torch.cat([x.roll(-offset, 1) for offset in self.offsets], 2) for x in parts)
        found = torch.cat([self._read(features) for features in beside])
        beyond = (batch.real & ~in_reach(batch.real, self.offsets)).to(found.device)
        if self.kind == "class":
            return found.argmax(2).masked_fill(beyond, NO_TARGET)
        found = found if self.kind == "real" else found.softmax(2)
        return found.masked_fill(beyond[..., None], torch.nan)

    @validate_arguments()
    @torch.no_grad()
    def evaluate(
        self,
        run: Run,
        batch: Batch | None = None,
        target: Given | None = None,
        *,
        where: Mask | None = None,
    ) -> Transfer:
        """Score the probe, unchanged, on another batch, such as longer or deeper sequences.

        By default the batch is fresh. `target` is needed if the probe was fitted to a tensor.
        """
        self.require_from(run)
        if target is None and self.variable == UNNAMED:
            raise ValueError("This probe was fitted to a tensor. Pass that target for this batch.")
        batch = batch_for(run, batch, target, where, tokens=2**15, seed=2**31)
        given, mask = (
            self.variable if target is None else target,
            allowed(batch, [self.site], where, self.offsets),
        )
        goal, rows = target_rows(run, batch, given, self.kind, mask)
        (features,) = gather(run, batch, [self.site], rows.where, offsets=self.offsets)
        outputs = self._read(features(torch.arange(1))).shape[1]
        if self.kind != "class" and outputs != goal.width:
            raise ValueError(f"The probe gives {outputs} numbers, but the target has {goal.width}.")
        table = {}
        spans = {span_name(span): span for span in rows.spans()}
        for name, span in {"all": (0, mask.shape[1]), **spans}.items():
            some = rows.within(span).nonzero()[:, 0]
            table[name] = [torch.nan] * 4
            if self.kind == "class" or goal.varies(some):
                earned, possible = goal.credit(self._read, features, some, rows.sequence)
                majority = goal.credit(goal.constant(some), goal, some, rows.sequence)[0]
                share = float(majority.sum() / possible.sum())
                interval = ratio_interval(earned, possible, support=SUPPORTS[self.kind])
                table[name] = [*interval.tolist(), share]
            elif name == "all":
                raise ValueError("The target is constant on this batch, so it has no score.")
        settings = {
            **{"variable": goal.name, "site": str(self.site), "score": SCORES[self.kind]},
            **{"rows": len(rows), "sequences": len(rows.sequence.unique())},
            "unseen": int((goal.values >= outputs).sum()) if self.kind == "class" else 0,
        }
        columns = ["score", "low", "high", "majority"]
        frame = pd.DataFrame.from_dict(table, orient="index", columns=columns)
        return Transfer(frame.rename_axis("position"), settings)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write probe.json and probe.safetensors, which `FittedProbe.load` opens."""
        if isinstance(self.readout, Estimated):
            raise ValueError(
                "A scikit-learn probe has no safe file format. Its estimator is "
                "`.readout.estimator`, to store as you choose."
            )
        folder = Path(folder).expanduser()
        content = stored.pack(vars(self.readout))
        card = ProbeCard(
            **{"site": SiteEntry.of(self.site), "variable": self.variable, "kind": self.kind},
            **{"model": self.model_hash, "weights": digest(content), "offsets": self.offsets},
        )
        path = folder / CARD
        with saving.locked(folder):
            if not overwrite and path.exists() and ProbeCard.read(path) != card:
                raise FileExistsError(
                    f"{folder} holds another probe. Pass overwrite=True to replace it."
                )
            with saving.together(folder) as draft:
                (draft / WEIGHTS).write_bytes(content)
                (draft / CARD).write_bytes(card.as_bytes())
        return folder

    @classmethod
    def load(cls, folder: str | Path) -> "FittedProbe":
        """Open a saved probe. It works only with a model that has the same weights."""
        folder = Path(folder).expanduser()
        card, content = saving.steadily(
            folder / CARD,
            lambda: (ProbeCard.read(folder / CARD), stored.read_packed(folder / WEIGHTS)),
        )
        if digest(content) != card.weights:
            raise ValueError(f"{folder / WEIGHTS} is cut short or belongs to another probe.")
        tensors, _ = stored.unpack(content, folder / WEIGHTS)
        kind = Network if "W_in" in tensors else Readout
        if tensors.keys() != kind.__dataclass_fields__.keys():
            raise ValueError(f"{folder / WEIGHTS} holds no probe, but {', '.join(tensors):.200}.")
        readout = kind(**tensors)
        offsets = checked_offsets(card.offsets)
        return cls(card.site.build(), readout, card.variable, card.kind, card.model, offsets)

    def __repr__(self) -> str:
        return f"FittedProbe({self.variable} at {self.site}, {self.kind})"
