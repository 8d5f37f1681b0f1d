"""From edge scores to a small circuit that holds up on other pairs."""

import bisect
import itertools
from typing import Any, Literal

import torch

from interp.activations.edges import Graph, Mask, transformer
from interp.analysis.circuits import scores
from interp.analysis.circuits.circuit import Circuit, measured
from interp.analysis.circuits.held_out import iter_trials
from interp.analysis.circuits.trial import Trial
from interp.analysis.entry import validate_arguments
from interp.analysis.metric import MetricFunction, require_pairs
from interp.core.limits import MAX_REPEATS, require_count, unknown
from interp.tasks import Pairs
from interp.training import Run
from interp.training.run import require_run

METHODS = ("exact", "gradients", "greedy")
MAX_EDGES = 20_000
MAX_VALIDATION_DRAWS = 2
GROUPS = 64  # edges are trimmed one by one only from a circuit of fewer than twice as many
Order = list[list[int]]  # [destination, source], the most important first


@validate_arguments()
def find_circuit(
    run: Run,
    pairs: Pairs,
    metric: MetricFunction | None = None,
    *,
    method: Literal["exact", "gradients", "greedy"] = "exact",
    faithfulness: float = 0.95,
    steps: int = 5,
    seed: int = 0,
) -> Circuit:
    """The smallest circuit found that recovers a share `faithfulness` of the gap between pairs.

    Edges are ranked by "exact" patching, by integrated "gradients" in `steps` steps, or by "greedy"
    pruning. The best are taken until they suffice, and then any that can be spared are dropped.
    The result is measured on pairs from `pairs.redraw` that the search has not seen. If there are
    too few, or with a `metric` of your own, half of `pairs` is held out instead.

    >>> import interp as ip
    >>> run = ip.built.dyck(ip.tasks.Dyck(k=2, depth=3, length=12))
    >>> sorted(find_circuit(run, run.task.pairs("top")).edges)
    [('L1H0', 'logits'), ('embed', 'L1H0.v')]
    """
    require_run(run, "find_circuit")
    size = int(Graph(transformer(run.model, "find_circuit").config).exists.sum())
    require_pairs(pairs)
    require_count("steps", steps, most=MAX_REPEATS)
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    if not 0 < faithfulness <= 1:
        raise ValueError(f"faithfulness must be above 0 and at most 1, not {faithfulness}.")
    if size > MAX_EDGES:
        raise ValueError(f"This model has {size:,} edges; find_circuit takes up to {MAX_EDGES:,}.")
    supply = iter_trials(run, pairs, metric, seed)
    _, trial = next(supply)
    graph, searched = trial.graph, len(trial.pairs)
    if method == "exact":
        effects = scores.exact(trial, graph.exists)
    elif method == "gradients":
        effects = scores.integrated_gradients(trial, steps)
    else:
        effects = scores.greedy(trial, threshold=(1 - faithfulness) / 10)
    order = graph.exists.nonzero()[effects[0].abs().argsort(descending=True, stable=True)].tolist()
    kept, order = _pruned(trial, _grown(trial, order, 0, faithfulness), order, faithfulness)

    # A circuit that misses its target on validation pairs takes edges back. The test pairs are
    # drawn first and influence nothing, so the reported faithfulness has no selection bias.
    (origin, test_trial), draws = next(supply), 1
    for _, trial in itertools.islice(supply, MAX_VALIDATION_DRAWS):
        draws += 1
        if trial.reaches(kept, faithfulness, surely=False):
            break
        kept = _grown(trial, order, _covering(kept, order), faithfulness)
    reached = test_trial.reaches(kept, faithfulness, surely=False)
    caveat = "" if reached else f" It misses the requested {faithfulness:g}: try more pairs."
    if origin == "given":
        caveat += " There are too few pairs to hold any out, so it may not hold on others."
    settings: dict[str, Any] = {"method": method, "requested": faithfulness, "steps": steps}
    settings |= {"search_pairs": searched, "tested_on": origin, "draws": draws, "seed": seed}
    return measured(test_trial, kept, graph.exists, effects, caveat, settings)


def _first(graph: Graph, order: Order, count: int) -> Mask:
    kept = torch.zeros_like(graph.exists)
    kept[tuple(torch.tensor(order[:count]).T)] = True
    return graph.connected(kept)


def _covering(kept: Mask, order: Order) -> int:
    """The length of the shortest start of the order that has all the kept edges."""
    return max(count for count, edge in enumerate(order, 1) if kept[tuple(edge)])


def _grown(trial: Trial, order: Order, low: int, target: float) -> Mask:
    """A start of the order, longer than `low`, that suffices where one edge fewer does not."""

    def suffices(count: int) -> bool:
        return count >= len(order) or trial.reaches(_first(trial.graph, order, count), target)

    step = 1
    while not suffices(low + step):
        low, step = low + step, 2 * step
    count = bisect.bisect_left(range(low + step), True, lo=low + 1, key=suffices)
    return _first(trial.graph, order, count)


def _pruned(trial: Trial, kept: Mask, order: Order, target: float) -> tuple[Mask, Order]:
    """Drop edges, the weakest first, until none can be spared.

    While there are many they go in groups, so a diffuse circuit costs few trials and stays large.
    The new order has those that remain, then the dropped from last to first, then the rest.
    """
    survived, before = kept.long(), None
    while before is not kept:
        before = kept
        edges = torch.tensor([edge for edge in order[::-1] if kept[tuple(edge)]]).view(-1, 2)
        for group in scores.slowly(edges.split(max(1, len(edges) // GROUPS)), "Trimming"):
            fewer = trial.graph.connected(kept.index_put(tuple(group.T), torch.tensor(False)))
            if not fewer.equal(kept) and fewer.any() and trial.reaches(fewer, target):
                kept, survived = fewer, survived + fewer
    return kept, sorted(order, key=lambda edge: -int(survived[tuple(edge)]))
