"""Zhao et al.'s tree probe: read changes of depth from adjacent words, and decode a parse."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.activations.fingerprints import model_hash
from interp.activations.sites import Sites, resolve_or_stream
from interp.analysis.entry import validate_arguments
from interp.analysis.probes import methods
from interp.analysis.probes.examples import Examples, Source
from interp.analysis.probes.features import gather
from interp.analysis.probes.fitted import FittedProbe
from interp.analysis.probes.result import against_controls, verdict
from interp.analysis.probes.rows import (
    TEST,
    TRAIN,
    VALIDATION,
    batch_for,
    in_reach,
)
from interp.analysis.probes.targets import UNNAMED, Predict, Sums, target_rows
from interp.analysis.probes.trees import depths_of
from interp.core.limits import require_memory, unknown
from interp.core.result import Result
from interp.core.stats import PROPORTION
from interp.tasks import Batch
from interp.tasks.constituents import Depths, Spans, best_spans, bracketed, f1, spans_of, telling
from interp.training.run import Data, Run, require_run
from interp.training.validation import move_padding_to_end

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CONTROLS = ("right_branching", "left_branching", "untrained", "token_position")
MARGINALS = "spans"  # the variable that gives the inside-outside parse, where a batch has it
TOKENS = 30_000
NEXT = (0, 1)


@dataclass(frozen=True, repr=False, eq=False)
class ParseProbe(Result):
    """A row for each site: the F1 of the decoded trees (`score`), beside the controls.

    `accuracy` is that of the single changes of depth, and `inside_outside` is the F1 of a parser
    that knows the grammar. A class of `probes[site]` is a change less `settings["least_change"]`.
    """

    table: pd.DataFrame
    probes: dict[str, FittedProbe]
    best: str
    settings: Mapping[str, Any]

    @property
    def summary(self) -> str:
        row = self.table.T[self.best]
        text = (
            f"Trees are read best at {self.best}: F1 {row['score']:.3f} ({row['low']:.3f} to "
            f"{row['high']:.3f}) on {self.settings['test_sequences']:,} held-out sequences. "
            f"{verdict(row, CONTROLS)}"
        )
        if "inside_outside" not in row:
            return text
        return f"{text} The inside-outside parse scores {row['inside_outside']:.3f}."

    def trees(self, run: Run, data: Data, site: str | None = None) -> list[str]:
        """The tree that the probe at a site, by default the best, reads in each input."""
        name = self.best if site is None else str(site)
        batch = move_padding_to_end(run.as_batch(data))
        if name not in self.probes:
            raise unknown("probe at", name, self.probes)
        changes = self.probes[name].predict(run, batch).cpu() + self.settings["least_change"]
        spans, trees = spans_of(changes.cumsum(1), batch.real.cpu()), []
        for inputs, real, own in zip(batch.inputs, batch.real, spans, strict=True):
            found = dict.fromkeys(map(tuple, own.nonzero().tolist()), "")
            trees.append(bracketed(run.task.labels(inputs[real]), found))
        return trees

    def plot(self, ax: Any = None) -> "Figure":
        from interp.views.probes import scores_by_site

        return scores_by_site(self.table, "decoded trees: F1", ax)


@validate_arguments()
@torch.no_grad()
def parse_probe(
    run: Run,
    depths: str | Depths = "depth",
    batch: Batch | None = None,
    sites: Sites | None = None,
    *,
    method: Any = "linear",
    size: int | None = None,
    seed: int = 0,
) -> ParseProbe:
    """Classify depths[t] − depths[t − 1] from positions t and t + 1, and sum the answers to a tree.

    `depths` is a variable, or a tensor [batch, pos] for the given `batch`, that counts the
    constituents around each position and the next. `method` and `size` are as in `ip.probe`.
    The score is unlabelled F1 by sentence, without single words and the whole sentence.

    >>> import interp as ip
    >>> run = ip.load("pcfg")
    >>> batch = run.task.replace(length=8).sample(100)
    >>> found = parse_probe(run, batch=batch, sites="blocks.2.hook_resid_post")
    >>> found.trees(run, "the dog chases a cat")
    ['((the dog) (chases (a cat)))']
    """
    require_run(run, "parse_probe")
    chosen = resolve_or_stream(run.model, sites)
    if any(site.positions is not None for site in chosen):
        raise ValueError("A tree needs every position, so the sites cannot name some.")
    fit = methods.choose(method, size, "class", seed)
    on_surface = methods.choose("linear", None, "class", seed) if method == "sparse" else fit
    batch = batch_for(run, batch, depths, tokens=TOKENS, seed=seed)
    size_in_bytes = 24 * batch.real.numel() * batch.real.shape[1]
    require_memory(size_in_bytes, torch.device("cpu"), "These trees", "Use fewer sequences.")
    problem = _Problem(run, batch, depths_of(batch, depths), seed)
    rows, real = problem.rows, problem.real

    places = torch.arange(real.shape[1]).expand_as(real)
    shared = {
        "right_branching": problem.earned(spans_of(places, real)),
        "left_branching": problem.earned(spans_of(-places, real)),
    }
    surface = problem.fit(on_surface, rows.surface(batch, run.model.device, NEXT))[1]
    ceiling = {}
    if MARGINALS in batch.latents:
        parsed = best_spans(batch.latents[MARGINALS].cpu(), real)
        ceiling["inside_outside"] = problem.mean(problem.earned(parsed))
    table, probes, validation, model = {}, {}, {}, model_hash(run.model)
    sources = (
        gather(each, batch, chosen, rows.where, None, NEXT) for each in (run, run.untrained())
    )
    for site, trained, untrained in zip(chosen, *sources, strict=True):
        readout, spans = problem.fit(fit, trained)
        guesses = {"untrained": problem.fit(fit, untrained)[1], "token_position": surface}
        controls = shared | {name: problem.earned(guess) for name, guess in guesses.items()}
        right, tried = problem.goal.credit(readout, trained, problem.sides[TEST], rows.sequence)
        table[str(site)] = {
            **against_controls(problem.earned(spans), controls, problem.possible(), PROPORTION),
            **ceiling,
            "accuracy": float(right.sum() / tried.sum()),
        }
        validation[str(site)] = problem.mean(problem.earned(spans, VALIDATION), VALIDATION)
        probes[str(site)] = FittedProbe(site, readout, UNNAMED, "class", model, NEXT)  # type: ignore[arg-type]
    settings = {
        **{"depths": depths if isinstance(depths, str) else "given", "method": str(method)},
        **{"size": size or methods.SIZES.get(str(method)), "least_change": problem.least},
        **{"test_sequences": len(problem.possible()), "seed": seed, "model": model},
    }
    frame = pd.DataFrame.from_dict(table, orient="index").rename_axis("site")
    return ParseProbe(frame, probes, max(validation, key=validation.__getitem__), settings)


class _Problem:
    """True trees: fits a read-out to any features, and scores guesses by distinct sequence."""

    def __init__(self, run: Run, batch: Batch, depths: Depths, seed: int) -> None:
        self.real = batch.real.cpu()
        self.truth = spans_of(depths, self.real)
        # A tree with no phrase below its root has no F1.
        scored = (self.truth & telling(self.real)).flatten(1).any(1)
        if not scored.any():
            raise ValueError("Every tree is flat, so there is nothing to probe.")
        gaps = in_reach(self.real, NEXT) & scored[:, None]
        changes = depths - F.pad(depths[:, :-1], (1, 0))
        self.least = int(changes[gaps].min())
        self.goal, self.rows = target_rows(run, batch, changes - self.least, "class", gaps)
        part, first = self.rows.parts(seed), self.rows.position == 0
        self.sides = [(part == side).nonzero()[:, 0] for side in (TRAIN, VALIDATION, TEST)]
        if not self.goal.varies(self.sides[TRAIN]):
            raise ValueError("Every tree branches to the right, so there is nothing to probe.")
        self.scored, self.part, self.sequence = scored, part[first], self.rows.sequence[first]

    def fit(self, fit: methods.Fit, features: Source) -> tuple[Predict, Spans]:
        """The read-out, and the trees that it gives."""
        readout = fit(*(Examples(features, self.goal, side) for side in self.sides[:TEST]))
        every = Examples(features, self.goal, torch.arange(len(self.rows)))
        classes = torch.cat([readout(features(some)).argmax(1).cpu() for some in every.chunks])
        changes = torch.zeros_like(self.real).long()
        changes[self.rows.where] = classes + self.least
        return readout, spans_of(changes.cumsum(1), self.real)

    def _sums(self, values: Float[Tensor, " scored"], side: int) -> Sums:
        on_side = self.part == side
        distinct = self.sequence[on_side].unique(return_inverse=True)[1]
        return distinct.bincount(values[on_side].double())

    def earned(self, guess: Spans, side: int = TEST) -> Sums:
        return self._sums(f1(guess, self.truth, self.real)[self.scored], side)

    def possible(self, side: int = TEST) -> Sums:
        return self._sums(torch.ones(len(self.part)), side)

    def mean(self, earned: Sums, side: int = TEST) -> float:
        return float(earned.sum() / self.possible(side).sum())
