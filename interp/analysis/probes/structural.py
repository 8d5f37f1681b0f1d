"""Hewitt and Manning's structural probe: whether squared distances in a subspace form a tree."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from interp.activations.sites import Sites, resolve_or_stream
from interp.analysis.entry import validate_arguments
from interp.analysis.probes.examples import Examples, Source
from interp.analysis.probes.features import gather
from interp.analysis.probes.fit import Moments
from interp.analysis.probes.minimise import adam
from interp.analysis.probes.result import against_controls, verdict
from interp.analysis.probes.rows import TEST, TRAIN, VALIDATION, Mask, Rows, allowed, batch_for
from interp.analysis.probes.trees import (
    Distances,
    depths_of,
    get_labelled_trees,
    pairs_of,
    spearman,
    tree_distances,
    uuas,
)
from interp.core.limits import require_count, require_memory, unknown
from interp.core.result import Result
from interp.core.seeds import stream
from interp.core.stats import CORRELATION
from interp.core.words import synonyms
from interp.tasks import Batch
from interp.tasks.constituents import Depths, leaf_distances
from interp.training import Run
from interp.training.run import require_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CONTROLS = ("chain", "untrained", "token_position")
STEPS, SEQUENCES, RATE = 250, 16, 3e-2


@dataclass(frozen=True, repr=False, eq=False)
class StructuralProbe(Result):
    """A row for each site: Spearman's correlation (`score`) and `uuas`, beside the controls.

    `maps[site]` is the [width, rank] matrix after which squared distances are tree distances.
    """

    table: pd.DataFrame
    maps: dict[str, Float[Tensor, "width rank"]]
    best: str
    settings: Mapping[str, Any]

    @property
    def summary(self) -> str:
        row, about = self.table.T[self.best], self.settings
        text = (
            f"Tree distance is read best at {self.best}: Spearman correlation {row['score']:.3f} "
            f"({row['low']:.3f} to {row['high']:.3f}) on the first {about['length']} positions of "
            f"{about['test_sequences']:,} held-out sequences. {verdict(row, CONTROLS)}"
        )
        if pd.isna(row["uuas"]):
            return text
        return (
            f"{text} Spanning trees recover {row['uuas']:.1%} of the edges, against "
            f"{row['uuas_chain']:.1%} for a chain and {row['uuas_untrained']:.1%} untrained."
        )

    def plot(self, ax: Any = None) -> "Figure":
        from interp.views.probes import scores_by_site

        return scores_by_site(self.table, "tree distance: Spearman correlation", ax)


@synonyms(data="batch")
@validate_arguments()
@torch.no_grad()
def structural_probe(
    run: Run,
    tree: str | Shaped[Tensor, "batch pos ..."] = "match",
    batch: Batch | None = None,
    sites: Sites | None = None,
    *,
    depths: str | Depths | None = None,
    rank: int = 32,
    where: Mask | None = None,
    max_length: int = 50,
    seed: int = 0,
) -> StructuralProbe:
    """Fit B at each site so that ‖B(hᵢ − hⱼ)‖² is the tree distance between positions i and j.

    `tree` names a variable whose value at t is the position that token t + 1 hangs from, such as
    the innermost open bracket. Or it is a tensor for the given `batch`: each position's parent
    [batch, pos], with -1 for the root, or distances [batch, pos, pos]. The probe uses the
    positions in `where` among the first `max_length`.

    For a tree whose leaves are the positions, give `depths` in place of `tree`: a variable or a
    tensor that counts the constituents around each position and the next.

    >>> import interp as ip
    >>> run = ip.load("dyck")
    >>> batch, site = run.task.replace(length=8).sample(40), "blocks.0.hook_resid_post"
    >>> structural_probe(run, "match", batch, site, rank=4).maps[site].shape
    torch.Size([64, 4])
    """
    require_run(run, "structural_probe")
    require_count("rank", rank)
    require_count("max_length", max_length, least=3)
    chosen = resolve_or_stream(run.model, sites)
    if depths is not None and not (isinstance(tree, str) and tree == "match"):
        raise ValueError("Give the tree once: as `tree` or as `depths`.")
    given = tree if depths is None else depths
    batch = batch_for(run, batch, given, where, tokens=20_000, seed=seed)
    length, device = min(max_length, batch.real.shape[1]), run.model.device
    size = 4 * len(batch) * length * (batch.real.shape[1] + 8 * length + rank)
    require_memory(size, device, "This probe", "Use fewer sequences, or lower max_length.")
    is_labelled = get_labelled_trees(batch, given)
    mask = allowed(batch, chosen, where) & is_labelled[:, None]
    mask[:, length:] = False
    rows = Rows.of(batch, mask & (mask.sum(1, keepdim=True) >= 3))
    if depths is not None:
        require_memory(
            16 * len(batch) * batch.real.shape[1] ** 2, device, "This tree", "Use fewer."
        )
        tree = leaf_distances(depths_of(batch, depths), batch.real.cpu())
    problem = _Problem(_distances(batch, tree, length, is_labelled), rows, rank, seed)

    places = torch.arange(length)
    chain = (places - places[:, None]).abs().float().expand(len(problem.sides[TEST]), -1, -1)
    shared = {
        "chain": problem.scores(chain),
        "token_position": problem.scores(problem.fit(rows.surface(batch, device))[1]),
    }
    table, maps, validation = {}, {}, {}
    sources = (gather(each, batch, chosen, rows.where) for each in (run, run.untrained()))
    for site, trained, untrained in zip(map(str, chosen), *sources, strict=True):
        maps[site], guess, validation[site] = problem.fit(trained)
        score, edges = problem.scores(guess)
        found = {**shared, "untrained": problem.scores(problem.fit(untrained)[1])}
        controls = {name: found[name][0] for name in CONTROLS}
        table[site] = {
            **against_controls(score, controls, torch.ones_like(score), CORRELATION),
            "uuas": edges,
            **{f"uuas_{name}": found[name][1] for name in CONTROLS},
        }
    settings = {
        **{"tree": given if isinstance(given, str) else "given", "rank": rank, "length": length},
        **{"test_sequences": len(problem.sides[TEST]), "seed": seed},
    }
    frame = pd.DataFrame.from_dict(table, orient="index").rename_axis("site")
    return StructuralProbe(frame, maps, max(validation, key=validation.__getitem__), settings)


def _distances(
    batch: Batch, tree: str | Tensor, length: int, is_labelled: Bool[Tensor, " batch"]
) -> Distances:
    real = batch.real.cpu()
    if isinstance(tree, str):
        if tree not in batch.latents:
            raise ValueError(
                f"{unknown('variable', tree, batch.latents)} A structural probe needs one that "
                "holds positions, or a tensor of parents or of distances. For common-ancestor "
                "depths, pass depths=name."
            )
        tree = batch.latents[tree]
        if tree.ndim == 2:
            tree = F.pad(tree[:, :-1], (1, 0), value=-1)
    tree = torch.as_tensor(tree).detach().cpu()
    if tree.shape == real.shape and not tree.is_floating_point():
        # An unlabelled sequence has no rows, and gets a star rooted at position 0 as a placeholder.
        return tree_distances(tree * is_labelled[:, None], real, length)
    if tree.shape != (*real.shape, real.shape[1]):
        raise ValueError(
            f"A tree is integer parents {list(real.shape)} or distances "
            f"{[*real.shape, real.shape[1]]}, not {tree.dtype} {list(tree.shape)}."
        )
    distances = tree[:, :length, :length].float().where(pairs_of(real[:, :length]), 0)
    if not ((distances >= 0) & distances.isfinite() & distances.isclose(distances.mT)).all():
        raise ValueError("Distances must be finite, symmetric and not negative.")
    return distances


class _Problem:
    """True distances on some rows: fits a map to any features, and scores guesses."""

    def __init__(self, truth: Distances, rows: Rows, rank: int, seed: int) -> None:
        self.truth, self.rank, self.seed = truth, rank, seed
        self.kept, part = rows.where[:, : truth.shape[1]], rows.parts(seed)
        self.train_rows = (part == TRAIN).nonzero()[:, 0]
        # Equal sequences count once: each is stood for by its last copy.
        owner = self.kept.nonzero()[:, 0]
        last = owner.new_zeros(len(truth)).scatter_reduce(0, rows.sequence.long(), owner, "amax")
        self.sides = [last[rows.sequence[part == side].unique()] for side in range(3)]
        if not (known := truth[pairs_of(self.kept)]).std():
            raise ValueError("All the distances are equal, so there is nothing to probe.")
        self.unit = float(known.mean())

    def fit(self, features: Source) -> tuple[Float[Tensor, "width rank"], Distances, float]:
        """The map, its distances on the test sequences, and its validation score."""
        everything = features(torch.arange(int(self.kept.sum())))
        moments = Moments.of(Examples(features, lambda at: features(at)[:, :1], self.train_rows))
        whiten, rng = moments.whitening(1e-2)[1].float(), stream(self.seed, "structural probe")
        kept, truth = self.kept.to(whiten.device), self.truth.to(whiten.device) / self.unit
        points = whiten.new_zeros(*kept.shape, whiten.shape[1])
        points[kept] = (everything - moments.centre.float()) @ whiten
        shares = pairs_of(kept) / kept.sum(1).clamp(min=1).square()[:, None, None]

        def guess(weight: Tensor, some: Int[Tensor, " sequence"]) -> Distances:
            mapped = points[some] @ weight
            norms = mapped.square().sum(2)
            return torch.baddbmm(norms[:, :, None] + norms[:, None], mapped, mapped.mT, alpha=-2)

        def loss(weights: list[Tensor], some: Int[Tensor, " sequence"]) -> Tensor:
            return ((guess(weights[0], some) - truth[some]).abs() * shares[some]).sum() / len(some)

        def losses(weights: list[Tensor]) -> Iterator[Tensor]:
            train = self.sides[TRAIN]
            while True:
                yield loss(weights, train[torch.randint(len(train), (SEQUENCES,), generator=rng)])

        shape, held = (whiten.shape[1], self.rank), self.sides[VALIDATION]
        start = torch.randn(shape, generator=rng) * (2 * max(shape[0], 1) * self.rank) ** -0.5
        steps = max(STEPS, 4 * len(self.sides[TRAIN]) // SEQUENCES)
        rate = RATE * self.rank**-0.5
        (weight,) = adam([start.to(whiten)], losses, lambda w: float(loss(w, held)), steps, rate)
        validation = spearman(guess(weight, held), self.truth[held], self.kept[held]).mean()
        return whiten @ weight * self.unit**0.5, guess(weight, self.sides[TEST]), float(validation)

    def scores(self, guess: Distances) -> tuple[Float[Tensor, " sequence"], float]:
        truth, kept = self.truth[self.sides[TEST]], self.kept[self.sides[TEST]]
        return spearman(guess, truth, kept), uuas(guess, truth, kept)
