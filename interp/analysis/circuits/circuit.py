"""A circuit, measured beside random circuits of its size."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from interp.activations.edges import Edge, Graph, Mask
from interp.analysis.circuits.portraits import Portrait, portraits
from interp.analysis.circuits.scores import Effects, exact
from interp.analysis.circuits.trial import Trial
from interp.analysis.entry import validate_arguments
from interp.analysis.metric import MetricFunction, require_pairs
from interp.core.limits import unknown
from interp.core.result import Result
from interp.core.seeds import stream
from interp.core.words import counted
from interp.tasks import Pairs
from interp.training import Run
from interp.training.run import require_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RANDOM_CIRCUITS = 10
MAX_STOPS = 32  # thresholds at which faithfulness is measured


@dataclass(frozen=True, repr=False)
class Circuit(Result):
    """`edges` are (source, destination) names, the strongest first.

    `faithfulness` is the share of the gap from corrupt to clean that is recovered when all other
    edges are corrupt; `interval` holds it with 95% confidence. `random` is the same for random
    circuits of this size, and `knocked_out` for the model without the circuit. The table has a row
    for each scored edge: its `effect`, the share of the gap lost without it, and `in_circuit`.
    `curve` gives the faithfulness of the edges whose effect is at least each `threshold` in size.
    `heads` holds the role and a small pattern of each head in the circuit.
    """

    table: pd.DataFrame
    faithfulness: float
    interval: tuple[float, float]
    random: list[float]
    knocked_out: float
    curve: pd.DataFrame
    heads: Mapping[str, Portrait]
    graph: Graph
    caveat: str
    settings: Mapping[str, Any]

    @property
    def edges(self) -> list[Edge]:
        """The (source, destination) of each edge in the circuit, the strongest first."""
        kept = self.table[self.table["in_circuit"]]
        return list(zip(kept["source"], kept["destination"], strict=True))

    @property
    def nodes(self) -> list[str]:
        """The heads and MLPs that the edges touch, in the model's order."""
        touched = {end.partition(".")[0] for edge in self.edges for end in edge}
        return [name for name in self.graph.sources[1:] if name in touched]

    @property
    def summary(self) -> str:
        about, (low, high) = self.settings, self.interval
        return (
            f"{len(self.edges)} of {int(self.graph.exists.sum())} edges recover "
            f"{self.faithfulness:.3f} ({low:.3f} to {high:.3f}) of the gap in {about['metric']} on "
            f"{counted(about['test_pairs'], about['tested_on'] + ' pair')}. "
            f"The best of {len(self.random)} random circuits of that size recovers "
            f"{max(self.random):z.3f}, and the rest of the model {self.knocked_out:z.3f}. "
            f"Corruption: {about['corruption']}.{self.caveat}"
        )

    def _brief(self) -> pd.DataFrame:
        return self.table[self.table["in_circuit"]].drop(columns="in_circuit").head(8)

    def plot(self, ax: Any = None, threshold: float = 0) -> "Figure":
        """The diagram, at the first stop of `curve` that reaches `threshold`."""
        from interp.views.circuit import diagram

        return diagram(self, ax, threshold)

    def _script(self) -> str:
        from interp.views.circuit import slider

        return slider(self, self._around("<figure></figure>"))


@validate_arguments()
def check_circuit(
    run: Run,
    pairs: Pairs,
    edges: Iterable[Edge],
    metric: MetricFunction | None = None,
    *,
    seed: int = 0,
) -> Circuit:
    """Measure given (source, destination) edges on some pairs, with exact effects and controls.

    >>> import interp as ip
    >>> run = ip.load("dyck")
    >>> pairs = run.task.pairs("top", length=16)
    >>> abs(ip.check_circuit(run, pairs, [("embed", "logits")]).faithfulness) < 1e-3
    True
    """
    require_run(run, "check_circuit")
    require_pairs(pairs)
    trial = Trial(run, pairs, metric)
    kept = _mask(trial.graph, edges)
    return measured(trial, kept, kept, exact(trial, kept), "", {"tested_on": "given", "seed": seed})


def measured(
    trial: Trial, kept: Mask, scored: Mask, effects: Effects, caveat: str, settings: dict[str, Any]
) -> Circuit:
    """The result for the `kept` edges, given the effects of the `scored` ones."""
    graph, metric = trial.graph, trial.metric
    table = pd.DataFrame(graph.names(scored), columns=["source", "destination"])
    table[["effect", "low", "high"][: len(effects)]] = effects.T.numpy()
    table["in_circuit"] = kept[scored].numpy()
    table = table.sort_values(["in_circuit", "effect"], key=abs, ascending=False, ignore_index=True)
    value, low, high = metric.interval(trial.values(kept)).tolist()
    rng = stream(settings["seed"], "random circuits")
    others = [random_circuit(graph, int(kept.sum()), rng) for _ in range(RANDOM_CIRCUITS)]
    *random, rest = (
        float(metric.recovered(trial.values(each))) for each in [*others, graph.exists & ~kept]
    )
    about: dict[str, Any] = {"metric": metric.name, "corruption": trial.pairs.corruption}
    about |= {"test_pairs": len(trial.pairs), **settings}
    touched = {end.partition(".")[0] for edge in graph.names(kept) for end in edge}
    heads = {
        name: each for name, each in portraits(trial.run, trial.pairs).items() if name in touched
    }
    curve, caveat = _curve(trial, table[table["in_circuit"]]), caveat + metric.caveat
    return Circuit(table, value, (low, high), random, rest, curve, heads, graph, caveat, about)


def _curve(trial: Trial, kept: pd.DataFrame) -> pd.DataFrame:
    """From all the kept edges to none. Of many, the weak go in groups and the strong singly."""
    sizes = kept["effect"].abs()
    ranks = np.arange(len(sizes))
    if len(ranks) > MAX_STOPS:
        ranks = np.geomspace(1, len(ranks), MAX_STOPS).round().astype(int) - 1
    rows = []
    for threshold in [*np.unique(sizes.iloc[ranks]), np.inf]:
        edges = kept.loc[sizes >= threshold, ["source", "destination"]].to_numpy()
        mask = _mask(trial.graph, edges) if len(edges) else torch.zeros_like(trial.graph.exists)
        rows.append([threshold, len(edges), *trial.metric.interval(trial.values(mask)).tolist()])
    return pd.DataFrame(rows, columns=["threshold", "edges", "faithfulness", "low", "high"])


def random_circuit(graph: Graph, size: int, rng: torch.Generator) -> Mask:
    """Random paths from "embed" to "logits", since scattered edges would seldom join the two.

    Once paths stop fitting, single random edges make up the size.
    """
    inputs: dict[int, list[tuple[int, int]]] = {}
    for destination, source in graph.exists.nonzero().tolist():
        inputs.setdefault(graph.owner[destination], []).append((destination, source))
    chosen: set[tuple[int, int]] = set()
    for draws in torch.rand(20 * size, 2 * graph.layer[-1] + 1, generator=rng).tolist():
        path, node = set(), graph.owner[-1]
        while node:
            edge = inputs[node][int(draws.pop() * len(inputs[node]))]
            path.add(edge)
            node = edge[1]
        if len(chosen) + len(path - chosen) <= size:
            chosen |= path
    keys = torch.rand(graph.exists.shape, generator=rng) + graph.exists * 2
    for edge in chosen:
        keys[edge] = 4
    kept = torch.zeros_like(graph.exists)
    kept.view(-1)[keys.flatten().topk(size).indices] = True
    return kept


def _mask(graph: Graph, edges: Iterable[Edge]) -> Mask:
    kept = torch.zeros_like(graph.exists)
    for edge in edges:
        if isinstance(edge, str) or len(edge) != 2:
            raise ValueError(f'An edge is a pair of names, like ("embed", "L0H1.v"), not {edge!r}.')
        source, destination = edge
        if source not in graph.sources:
            raise unknown("source", source, graph.sources)
        if destination not in graph.destinations:
            raise unknown("destination", destination, graph.destinations)
        index = graph.destinations.index(destination), graph.sources.index(source)
        if not graph.exists[index]:
            raise ValueError(f"{source} does not come before {destination}, so no edge joins them.")
        kept[index] = True
    if not kept.any():
        raise ValueError("No edges were given.")
    return kept
