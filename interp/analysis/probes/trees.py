"""Trees over the positions of a sequence, and how well predicted distances recover them."""

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.stats import rankdata
from torch import Tensor

from interp.core.limits import unknown
from interp.tasks import Batch
from interp.tasks.constituents import Depths
from interp.tasks.unlabelled import get_labelled_mask

Distances = Float[Tensor, "batch pos pos"]


def get_labelled_trees(batch: Batch, tree: str | Tensor) -> Bool[Tensor, " batch"]:
    """Which sequences have a whole tree: depths or parents with no unlabelled position."""
    values = batch.latents.get(tree) if isinstance(tree, str) else torch.as_tensor(tree)
    attention_mask = batch.real.cpu()
    if values is None or values.shape != attention_mask.shape:  # distances, or invalid
        return torch.ones(len(batch), dtype=torch.bool)
    name = tree if isinstance(tree, str) else "the tree"
    is_labelled = (get_labelled_mask(values, attention_mask, name) == attention_mask).all(1)
    if not is_labelled.any():
        raise ValueError(
            f"Every sequence has an unlabelled position in {name}, so no tree is whole."
        )
    return is_labelled


def depths_of(batch: Batch, given: str | Depths) -> Depths:
    """The common-ancestor depths [batch, pos] in a variable or a user's tensor, checked.

    A sequence with an unlabelled position gets zeros, which is a flat tree.
    """
    if isinstance(given, str) and given not in batch.latents:
        raise ValueError(
            f"{unknown('variable', given, batch.latents)} A tree needs one that counts the "
            "constituents around each position and the next, or a tensor of such depths."
        )
    depths = torch.as_tensor(batch.latents[given] if isinstance(given, str) else given).cpu()
    real = batch.real.cpu() & get_labelled_trees(batch, given)[:, None]
    if depths.shape != real.shape or depths.is_floating_point() or (depths[real] < 0).any():
        raise ValueError(f"Depths must be whole numbers from 0, of shape {list(real.shape)}.")
    return depths.long() * real


def tree_distances(
    parents: Int[Tensor, "batch all_pos"], real: Bool[Tensor, "batch all_pos"], length: int
) -> Distances:
    """The number of edges between each two of the first `length` positions.

    A root is its own parent, or has parent -1.

    >>> tree_distances(torch.tensor([[-1, 0, 0]]), torch.ones(1, 3, dtype=torch.bool), 3)[0, 1]
    tensor([1., 0., 2.])
    """
    places = torch.arange(parents.shape[1])
    parents = parents.long().where(real & (parents >= 0), places)
    if (parents >= real.sum(1, keepdim=True))[real].any():
        raise ValueError("A parent lies past the end of its sequence.")
    if ((roots := ((parents == places) & real).sum(1)) != 1).any():
        odd = int((roots != 1).nonzero()[0])
        raise ValueError(f"A tree has one root, but sequence {odd} has {int(roots[odd])}.")
    at = places[:length].expand(len(parents), -1)
    above = torch.zeros(*at.shape, len(places))
    for _ in places:
        above.scatter_(2, at[..., None], 1)
        if (higher := parents.gather(1, at)).equal(at):
            break
        at = higher
    else:
        raise ValueError("The parents go round in a cycle, so they are not a tree.")
    depths = above.sum(2)
    return depths[:, :, None] + depths[:, None] - 2 * above @ above.mT


def spearman(
    guess: Distances, truth: Distances, kept: Bool[Tensor, "batch pos"]
) -> Float[Tensor, " batch"]:
    """The rank correlation of each position's distances to the others, averaged by sequence.

    A position whose true distances are all equal does not count; equal guesses score zero.
    """
    pairs = pairs_of(kept)
    middle = (pairs.sum(2, keepdim=True) + 1) / 2
    a, b = (
        (torch.from_numpy(rankdata(values.where(pairs, torch.inf), axis=2)) - middle) * pairs
        for values in (guess.cpu(), truth)
    )
    correlations = (a * b).sum(2) / (a.norm(dim=2) * b.norm(dim=2)).clamp(min=1e-12)
    return correlations.sum(1) / b.any(2).sum(1).clamp(min=1)


def uuas(guess: Distances, truth: Distances, kept: Bool[Tensor, "batch pos"]) -> float:
    """The share of true edges, at distance 1, in the minimum spanning trees of the guesses."""
    pairs, found = pairs_of(kept), 0
    edges = (truth == 1) & pairs
    for weights, gold in zip((guess.cpu().double() + 1) * pairs, edges, strict=True):
        found += int(gold.numpy()[minimum_spanning_tree(weights.numpy()).nonzero()].sum())
    return 2 * found / int(edges.sum()) if edges.any() else np.nan


def pairs_of(kept: Bool[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos pos"]:
    """Every two different positions that are both kept."""
    different = ~torch.eye(kept.shape[1], dtype=torch.bool, device=kept.device)
    return kept[:, :, None] & kept[:, None] & different
