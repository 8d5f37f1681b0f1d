"""Choosing the pairs on which a circuit is tested, none of which its search has seen."""

import itertools
from collections.abc import Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.analysis.circuits.trial import Trial
from interp.analysis.metric import MetricFunction, both_outputs, pair_metric
from interp.analysis.pair_positions import align_pairs
from interp.core.seeds import stream
from interp.tasks import Pairs
from interp.tasks.pairs import subset
from interp.tasks.task import Outputs
from interp.tasks.unlabelled import drop_unlabelled_pairs
from interp.training import Run

TEST_PAIR_COUNT = 64  # the target for a new test set, if there are no more search pairs than this
MIN_TEST_PAIR_COUNT = 16  # fewer unseen pairs than this are not used as a test set
OVERSAMPLING = 16  # the factor by which a sample grows if it has too few unseen pairs
MIN_SPLIT_COUNT = 4  # distinct pairs
PairKey = frozenset[bytes]


def iter_trials(
    run: Run, pairs: Pairs, metric: MetricFunction | None, seed: int
) -> Iterator[tuple[str, Trial]]:
    """Yield the search trial and then every available test trial, each with its pairs' origin.

    Test pairs come from `pairs.redraw` while that gives pairs that no earlier trial had. If it
    never does, `pairs` is split. A custom `metric` may hold the answers of `pairs`, so it always
    gets a split.
    """
    generator = stream(seed, "circuit pairs")
    if pairs.can_redraw and metric is None:
        test_sets = _iter_unseen_pairs(run, pairs, generator)
        if (first_test_set := next(test_sets, None)) is not None:
            yield "given", Trial(run, pairs, None)
            for test_set in itertools.chain([first_test_set], test_sets):
                yield "fresh", Trial(run, test_set, None)
            return
    keys = _get_pair_keys(pairs)
    group_by_key = {key: group for group, key in enumerate(dict.fromkeys(keys))}
    if len(group_by_key) < MIN_SPLIT_COUNT:
        yield from [("given", Trial(run, pairs, metric))] * 2
        return
    shuffled_groups = torch.randperm(len(group_by_key), generator=generator)
    is_held_out = shuffled_groups[[group_by_key[key] for key in keys]] % 2 == 1
    for origin, row_mask in {"given": ~is_held_out, "held-out": is_held_out}.items():
        yield origin, _make_subset_trial(run, pairs, metric, row_mask.nonzero()[:, 0])


def _get_pair_keys(pairs: Pairs) -> list[PairKey]:
    """Return a key for each pair. A pair and its mirror image have the same key."""
    clean, corrupt = (side.detach().cpu().double().numpy() for side in (pairs.clean, pairs.corrupt))
    return [frozenset(row.tobytes() for row in rows) for rows in zip(clean, corrupt, strict=True)]


def _iter_unseen_pairs(run: Run, pairs: Pairs, generator: torch.Generator) -> Iterator[Pairs]:
    """Yield sets of distinct new pairs, until the task has too few that are unseen."""
    assert pairs.redraw is not None
    seen_keys, target_count = set(_get_pair_keys(pairs)), max(len(pairs), TEST_PAIR_COUNT)
    while True:
        seed = int(torch.randint(2**62, (), generator=generator))
        for sample_count in (target_count, OVERSAMPLING * target_count):
            candidates = drop_unlabelled_pairs(pairs.redraw(sample_count, seed))
            candidates, _ = align_pairs(run.model, candidates, None)
            row_by_key: dict[PairKey, int] = {}
            for row, key in enumerate(_get_pair_keys(candidates)):
                if key not in seen_keys and len(row_by_key) < target_count:
                    row_by_key.setdefault(key, row)
            if len(row_by_key) == target_count:
                break
        if len(row_by_key) < MIN_TEST_PAIR_COUNT:
            return
        seen_keys.update(row_by_key)
        yield subset(candidates, torch.tensor(list(row_by_key.values())))


def _make_subset_trial(
    run: Run, pairs: Pairs, metric: MetricFunction | None, rows: Int[Tensor, " row"]
) -> Trial:
    part = subset(pairs, rows)
    if metric is None:
        return Trial(run, part, None)
    others, corrupt = both_outputs(run, pairs)
    whole = pair_metric(run, pairs, metric, outputs=(others, corrupt))

    def among_all(outputs: Outputs) -> Float[Tensor, " row"]:
        return whole(others.index_copy(0, rows.to(others.device), outputs))[rows]

    among_all.__name__ = whole.name
    return Trial(run, part, among_all)
