"""Distributed alignment search (Geiger et al. 2024), with TransformerLens's `fit_das`."""

import dataclasses
import math

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Shaped
from torch import Tensor
from transformer_lens.tools.analysis.interchange import SubspaceInterchange, fit_das

from interp.activations.replay import Replay, untouched_blocks
from interp.activations.sites import Site
from interp.analysis.entry import validate_arguments
from interp.analysis.interventions.data import held_out, one_site
from interp.analysis.interventions.swapping import Basis, Interchange, Swaps, answers_of
from interp.analysis.metric import require_pairs
from interp.analysis.pair_positions import get_answer_columns, select_answer_outputs
from interp.core.limits import MAX_REPEATS, require_count
from interp.core.seeds import stream
from interp.nn import HookedModel
from interp.tasks import Pairs
from interp.tasks.pairs import subset
from interp.training import Run
from interp.training.run import require_run

BATCH = 32


@validate_arguments()
@torch.no_grad()
def das(
    run: Run,
    pairs: Pairs,
    site: str | Site,
    rank: int = 1,
    *,
    steps: int = 100,
    lr: float = 0.03,
    seed: int = 0,
) -> Interchange:
    """Learn the subspace of a site whose interchange carries the clean answer to the corrupt run.

    Two thirds of the pairs train it and the rest score it. A search can make an effect where
    there is none, so it is repeated on "shuffled" answers and on the "untrained" model.

    >>> import interp as ip
    >>> run = ip.load("dyck")
    >>> pairs = run.task.pairs("top", n=96, length=8)
    >>> das(run, pairs, "blocks.1.hook_resid_post", rank=7, steps=10).site.subspace.shape
    torch.Size([64, 7])
    """
    require_run(run, "das")
    require_pairs(pairs)
    require_count("rank", rank)
    require_count("steps", steps, most=MAX_REPEATS)
    if not 0 < lr < math.inf:
        raise ValueError(f"lr must be a positive number, not {lr}.")
    place = one_site(run.model, site)
    if place.head is not None or place.subspace is not None:
        raise ValueError(f"das searches a whole stream or MLP layer, not {place}.")
    test = held_out(torch.stack([pairs.clean, pairs.corrupt], 1), 1 / 3, seed, "pairs")
    answers = answers_of(run, pairs)[0][~test.to(run.model.device)]
    swaps = Swaps(run, subset(pairs, test), place)
    if rank > (width := swaps.source.shape[2]):
        raise ValueError(f"{place} has width {width}, so the rank cannot be {rank}.")

    search = _Search(subset(pairs, ~test), place, rank, steps, lr, seed)
    shuffled = answers[torch.randperm(len(answers), generator=stream(seed, "shuffle"))]
    blank = run.untrained()
    controls = {
        "shuffled": swaps.outputs(SubspaceInterchange(search.fit(run.model, shuffled))),
        "untrained": swaps.in_other(blank, search.fit(blank.model, answers)),
    }
    settings = {"rank": rank, "steps": steps, "lr": lr, "seed": seed}
    return swaps.result(search.fit(run.model, answers), controls, settings)


@dataclasses.dataclass(frozen=True)
class _Search:
    pairs: Pairs
    site: Site
    rank: int
    steps: int
    lr: float
    seed: int

    def fit(self, model: HookedModel, answers: Shaped[Tensor, "pair ..."]) -> Basis:
        pairs, real = self.pairs, answers.is_floating_point()
        count, length = pairs.clean.shape[:2]
        inputs = model.checked(torch.cat([pairs.corrupt, pairs.clean]))
        replay = Replay(model, inputs, None, untouched_blocks(model, [self.site]))
        answer_columns = torch.as_tensor(get_answer_columns(model, pairs)).cpu().expand(count)
        spread = answers.var(0).sum().clamp(min=1e-12) if real else None

        # `fit_das` is handed the numbers of the inputs, so that each real answer can be looked up.
        def logits(numbers: Int[Tensor, " batch"]) -> Float[Tensor, "batch classes"]:
            there = select_answer_outputs(replay(numbers), answer_columns[numbers % count])
            if spread is None:
                return there
            # Two classes, "right" and "wrong", whose cross-entropy grows with the squared error.
            errors = (there - answers[numbers % count]).square().sum(1, keepdim=True)
            return F.pad(errors / spread, (1, 0))

        attention_mask = model.infer_attention_mask(pairs.clean).cpu()
        positions = self.site.select(torch.arange(length).expand(count, -1), attention_mask)
        with torch.enable_grad():
            return fit_das(
                model,
                self.site.name,
                torch.arange(count),
                torch.arange(count) + count,
                torch.zeros(count) if real else answers.cpu(),
                logits,
                rank=self.rank,
                base_positions=positions,
                source_positions=positions,
                epochs=math.ceil(self.steps / math.ceil(count / BATCH)),
                batch_size=BATCH,
                lr=self.lr,
                seed=self.seed,
            ).basis
