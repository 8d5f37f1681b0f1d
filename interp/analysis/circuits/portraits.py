"""What each head of a circuit looks at: a small picture of its pattern, and a name for it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.activations.edges import Graph
from interp.activations.record import record
from interp.analysis.reading.heads import UNIFORM, head_attention, task_links
from interp.analysis.sequences import annotated
from interp.tasks import Pairs
from interp.training import Run

SIDE = 48  # the most cells across a thumbnail
TOKENS = 2**11  # about how many a role is measured on
LEAST = 0.25  # of its attention that a head must put on a key, and twice what even attention does
EVEN = 0.7  # the overlap with even attention that counts as even
NO_ROLE = "no known role"


@dataclass(frozen=True, eq=False)
class Portrait:
    """A head on the clean inputs. `share` is its score for its `role`, as in `ip.head_scores`.

    `pattern` is that on the first input. In a long one, a cell holds the largest of a block.
    """

    role: str
    share: float | None
    pattern: Float[Tensor, "query key"]


@torch.no_grad()
def portraits(run: Run, pairs: Pairs) -> dict[str, Portrait]:
    """A portrait of every head."""
    clean = pairs.clean[: max(1, TOKENS // pairs.clean.shape[1])]
    batch = annotated(run.task, run.as_batch(clean).to(run.model.device))
    links = task_links(run, batch, {})
    totals, counts = head_attention(run, batch, links)
    *scores, even = totals.sum(0) / counts.sum(0).clamp(min=1)
    patterns = torch.cat(list(record(run, batch[0], "blocks.*.attn.hook_pattern").values()), 1)[0]
    length = int(batch.real[0].sum())
    small = _shrunk(patterns[:, :length, :length].float().cpu())
    return {
        head: Portrait(*_role(list(links), score, even), pattern)
        for head, score, pattern in zip(Graph(run.model.config).heads, scores, small, strict=True)
    }


def _role(
    links: list[str], scores: Float[Tensor, " link+1"], even: Float[Tensor, " link+1"]
) -> tuple[str, float | None]:
    needed = (2 * even).clamp(LEAST, 0.9)
    needed[-1] = EVEN
    clear = scores.where(scores >= needed, 0)
    if not clear.any():
        return NO_ROLE, None
    return [*links, UNIFORM][int(clear.argmax())], float(clear.max())


def _shrunk(patterns: Float[Tensor, "head query key"]) -> Float[Tensor, "head down across"]:
    block = -(-patterns.shape[1] // SIDE)
    _, places = F.max_pool2d(patterns.abs(), block, ceil_mode=True, return_indices=True)
    return patterns.flatten(1).gather(1, places.flatten(1)).view_as(places)
