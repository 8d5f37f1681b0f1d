"""The coverage and width of every kind of 95% interval, on populations from zoo models.

    python scripts/check_intervals.py [CACHE_FILE]

Each analysis runs once on a large sample, and the per-unit values behind its intervals become a
population. Samples of 8, 32 and 256 units are drawn from it with replacement. None of these models
was used to tune `interp.core.stats`. CACHE_FILE stores the populations between runs.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pandas as pd
import torch
from einops import rearrange, repeat
from torch import Tensor

import interp as ip
from interp.activations.edges import components
from interp.analysis.icl import report
from interp.analysis.icl.measures import Profile
from interp.analysis.icl.outliers import cap_outliers, estimate_capped_mean
from interp.analysis.icl.subject import ModelLearner
from interp.analysis.interventions import ablation
from interp.analysis.interventions.effects import effects_table, estimate_changes
from interp.analysis.lm.intervals import crossed_interval
from interp.core import stats
from interp.core.seeds import stream
from interp.training.evaluation import Evaluation

SAMPLE_SIZES, SAMPLE_COUNT, BOOTSTRAP_COUNT = (8, 32, 256), 400, 500
MIN_UNITS, MAX_COLUMNS, DRAW_COUNT, SEED = 200, 6, 3, 1
REGRESSION_MODELS = ("regression-pool-256", "regression-relu", "regression-sparse")
TOKEN_MODELS = (
    *("dyck-seed1", "dyck-yao", "cheap-dyck-kernel", "cheap-flipflop-window", "C2", "S3"),
    *("cheap-induction-window", "cheap-induction-lstm", "parity-shifted", "hmm-mixture-lstm"),
)
# For each model: a variable with minimal pairs, the variables to probe, and a sequence length.
ANALYSED_MODELS = {
    "regression-pool-256": ("moment", ["moment"], None),
    "dyck-seed2": ("top", ["depth", "distance"], 32),
    "C2": ("state", ["state"], 24),
    "induction": ("answer", ["previous", "source"], 24),
}


class Ratio(NamedTuple):
    """A population for `ratio_interval`."""

    totals: Tensor
    counts: Tensor
    support: stats.Support | None
    level: float  # what the analysis asks for; coverage is measured at 95%

    def estimate(self, indices: Tensor) -> Tensor:
        """The intervals [3, sample] of the samples in `indices` [unit, sample]."""
        totals, counts = self.totals[indices], self.counts[indices]
        return stats.ratio_interval(totals, counts, support=self.support)


class Change(NamedTuple):
    """A population of ablation effects on the loss (`column` 0) or the main metric (1)."""

    totals: Tensor
    counts: Tensor
    tallies: tuple[Tensor, Tensor]
    supports: list[stats.Support]
    column: int

    def estimate(self, indices: Tensor) -> Tensor:
        baseline, changed = self.tallies
        return estimate_changes(baseline[indices], changed[indices], self.supports)[
            ..., self.column
        ]


class Crossed(NamedTuple):
    """A population [draw, query]. A sample has `DRAW_COUNT` draws, and its units are queries."""

    totals: Tensor
    counts: Tensor
    values: Tensor
    support: stats.Support

    def estimate(self, indices: Tensor) -> Tensor:
        shape, generator = (indices.shape[1], DRAW_COUNT), stream(SEED, "draws", len(indices))
        draws = torch.randint(len(self.values), shape, generator=generator)
        samples = (self.values[rows][:, ids] for rows, ids in zip(draws, indices.T, strict=True))
        return torch.tensor([crossed_interval(sample, self.support) for sample in samples]).T


class Chains(NamedTuple):
    """A population for `mean_interval`."""

    totals: Tensor
    counts: Tensor

    def estimate(self, indices: Tensor) -> Tensor:
        return stats.mean_interval(self.totals[indices])


class Capped(NamedTuple):
    """A population of squared distances. `totals` has its cap; a sample of `values` has its own."""

    totals: Tensor
    counts: Tensor
    values: Tensor

    @classmethod
    def from_values(cls, values: Tensor) -> "Capped":
        return cls(cap_outliers(values)[:, 0], torch.ones_like(values), values)

    def estimate(self, indices: Tensor) -> Tensor:
        return estimate_capped_mean(cap_outliers(self.values[indices]))


type Population = Ratio | Change | Crossed | Chains | Capped
type Populations = Iterator[tuple[str, Population]]


def record_ratios(analyse: Callable[[], object]) -> list[Ratio]:
    """The columns that `analyse` passes to `ratio_interval`, in order."""
    with mock.patch.object(stats, "_compute_intervals", wraps=stats._compute_intervals) as spy:
        analyse()
    ratios = []
    for call in spy.call_args_list:
        totals, counts, level, support, _ = call.args
        for total, count in zip(torch.tensor(totals), torch.tensor(counts), strict=True):
            present = (total != 0) | (count != 0)
            ratios.append(Ratio(total[present], count[present], support, level))
    return ratios


def select_ratios(kind: str, ratios: list[Ratio], limit: int = MAX_COLUMNS) -> Populations:
    """At most `limit` of the populations that are large enough, at random."""
    ratios = [ratio for ratio in ratios if len(ratio.totals) >= MIN_UNITS]
    for index in torch.randperm(len(ratios), generator=stream(SEED, kind))[:limit]:
        yield kind, ratios[index]


def collect_scores(model: str) -> Populations:
    run, is_regression = ip.load(model), model in REGRESSION_MODELS
    batch = run.task.sample(4096 if is_regression else 2048, SEED)
    evaluation = Evaluation.of(run.task, run.outputs, batch, kl=not is_regression)
    kinds = {"loss": "cross-entropy", "kl": "KL", "in_context_score": "in-context score"}
    for metric in evaluation.scores:
        kind = "squared error" if is_regression else kinds.get(metric, "accuracy")
        yield from select_ratios(kind, record_ratios(partial(evaluation.estimate_metric, metric)))
        if kind != "in-context score":
            groups = record_ratios(partial(evaluation.breakdown, "position", metric, oracle=False))
            yield from select_ratios(f"{kind}, by position", groups, 2)
        if kind == "accuracy":
            score = evaluation.scores[metric]
            is_right = (score.values.bool() | ~score.where).all(1)
            ratios = record_ratios(partial(stats.ratio_interval, is_right))
            yield from select_ratios("accuracy, one answer per unit", ratios)


def collect_ablations(run: ip.Run, batch: ip.Batch) -> Populations:
    with mock.patch.object(ablation, "effects_table", wraps=effects_table) as spy:
        ip.ablate(run, list(components(run.model).values())[1::3][:4], batch=batch)
    baseline, changed, supports, _ = spy.call_args.args
    kinds = ["change in cross-entropy", "change in accuracy"]
    if batch.targets.is_floating_point():
        kinds = ["change in squared error"] * 2
    for tally in changed.values():
        for column, kind in enumerate(kinds):
            totals, counts = tally[:, column, 0] - baseline[:, column, 0], tally[:, column, 1]
            yield kind, Change(totals, counts, (baseline, tally), supports, column)


def collect_analyses(model: str) -> Populations:
    run, (pair_variable, variables, length) = ip.load(model), ANALYSED_MODELS[model]
    batch = (run.task.replace(length=length) if length else run.task).sample(1024, SEED)
    yield from collect_ablations(run, batch)
    yield from select_ratios("attribution", record_ratios(lambda: ip.attribute(run, batch)))
    ratios = record_ratios(lambda: ip.head_scores(run, batch))
    yield from select_ratios("head score", [r for r in ratios if r.support == stats.PROBABILITY])
    pairs = run.task.pairs(pair_variable, 512, SEED, length)
    ratios = record_ratios(lambda: ip.patch(run, pairs, "heads").table)
    yield from select_ratios("patching recovery", ratios)
    site = "blocks.0.hook_resid_post"
    direction = torch.randn(run.model.config.d_model, generator=stream(SEED, "direction"))
    ratios = record_ratios(lambda: ip.steer(run, direction, site, strengths=[0.5], batch=batch))
    yield from select_ratios("steered output", ratios[-4:])
    for variable in variables:
        analyse = partial(ip.probe, run, variable, batch, site, max_rows=10_000)
        score, *leads = record_ratios(analyse)
        yield from select_ratios(
            "probe accuracy" if score.support.discrete else "probe R²", [score]
        )
        yield from select_ratios("probe's lead over a control", leads)


def collect_other_analyses() -> Populations:
    run = ip.load("pcfg")
    batch = run.task.replace(length=10).sample(1024, SEED)
    ratios = record_ratios(lambda: ip.masked_prediction(run, batch, windows=[1]))
    yield from select_ratios("KL", [r for r in ratios if r.support == stats.DIVERGENCE])
    yield from select_ratios("difference of KLs", [r for r in ratios if r.support is None])
    ratios = record_ratios(lambda: ip.parse_probe(run, "depth", batch, "blocks.2.hook_resid_post"))
    yield from select_ratios("tree score", ratios)
    run = ip.load("dyck-seed1")
    batch = run.task.replace(length=24).sample(1024, SEED)
    site = "blocks.0.hook_resid_post"
    ratios = record_ratios(lambda: ip.structural_probe(run, "match", batch, site, rank=8))
    yield from select_ratios("tree score", ratios)
    ratios = record_ratios(lambda: ip.lm.induction_heads(ip.load("induction"), n=256, length=8))
    yield from select_ratios("induction score", ratios, 12)
    for powers in ([2.0, 2.0], [2.0, 4.0]):
        loss = partial(
            lambda powers, weights: weights.abs().pow(powers).prod(), torch.tensor(powers)
        )
        result = ip.llc(loss, torch.zeros(2), chains=256, strict=False)
        means = result.energies[:, result.traces.burn_in :].mean(1).double()
        yield "mean over chains", Chains(means, torch.ones_like(means))


def collect_crossed(model: str) -> Populations:
    """Few-shot answers for one weight vector, where 32 sets of examples meet 256 queries."""
    run, generator = ip.load(model), stream(SEED, "crossed")
    weights = torch.randn(run.task.d, generator=generator)
    xs = torch.randn(32, 4, run.task.d, generator=generator)
    queries = torch.randn(256, run.task.d, generator=generator)
    repeated = repeat(queries, "query d -> draw query d", draw=len(xs))
    predictions = ModelLearner(run).predict(xs, xs @ weights, repeated).double()
    targets = rearrange(queries @ weights, "query -> 1 query")
    similarities = 2 * predictions * targets / (predictions**2 + targets**2)
    for kind, values, support in [
        ("few-shot accuracy", (similarities > 0).double(), stats.PROPORTION),
        ("few-shot similarity", similarities, stats.CORRELATION),
    ]:
        yield kind, Crossed(values.mean(0), torch.ones(len(queries)).double(), values, support)


def collect_icl(suffix: str, subject: object, task: ip.Task | None = None) -> Populations:
    """Every candidate's distance on each kind of prompt, and its similarity measures."""
    with (
        mock.patch.object(report, "cap_outliers", wraps=cap_outliers) as gap_spy,
        mock.patch.object(Profile, "against", autospec=True, side_effect=Profile.against) as spy,
    ):
        ip.icl.compare(subject, task, max_steps=3, n=2048, seed=SEED)
    for call in gap_spy.call_args_list:
        for gaps in call.args[0].T:
            yield f"ICL verdict's distance{suffix}", Capped.from_values(gaps)
    for call in spy.call_args_list[1::2]:  # the other calls measure the untrained model
        for measure, values in Profile.against(*call.args).items():
            if measure.endswith("distance"):
                yield f"ICL unnormalised distance{suffix}", Capped.from_values(values)
            else:
                yield "ICL cosine", Ratio(values, torch.ones_like(values), stats.CORRELATION, 0.95)


def collect_populations() -> list[tuple[str, Population]]:
    sources = [
        *map(collect_scores, [*REGRESSION_MODELS, *TOKEN_MODELS]),
        *map(collect_analyses, ANALYSED_MODELS),
        collect_other_analyses(),
        *map(collect_crossed, REGRESSION_MODELS),
        collect_icl("", ip.load("linear-attention-3")),
        collect_icl(
            ", unstable GD", ip.learners.GD(8, 0.45), ip.tasks.LinearRegression(d=4, points=9)
        ),
    ]
    return [entry for source in sources for entry in source]


def compute_bootstrap_interval(totals: Tensor, counts: Tensor) -> Tensor:
    """The percentile bootstrap's ends [2, sample], for comparison."""
    indices = torch.randint(len(totals), (BOOTSTRAP_COUNT, len(totals)), generator=stream(0, "b"))
    weights = totals.new_zeros(indices.shape).scatter_add_(
        1, indices, totals.new_ones(indices.shape)
    )
    ratios = (weights @ totals) / (weights @ counts)
    return ratios.nanquantile(totals.new_tensor([0.025, 0.975]), dim=0)


def measure_population(population: Population, size: int, seed: int) -> dict[str, float]:
    """Coverage, and the median width divided by the range of the central 95% of the estimates."""
    truth = population.totals.sum() / population.counts.sum()
    generator = stream(seed, "samples", size)
    indices = torch.randint(len(population.totals), (size, SAMPLE_COUNT), generator=generator)
    estimate, low, high = population.estimate(indices)

    def compute_coverage(low: Tensor, high: Tensor) -> float:
        return float(((low - 1e-12 <= truth) & (truth <= high + 1e-12)).double().mean())

    oracle_width = estimate.nanquantile(0.975) - estimate.nanquantile(0.025)
    bootstrap = compute_bootstrap_interval(population.totals[indices], population.counts[indices])
    has_bootstrap = not isinstance(population, Crossed | Capped)
    return {
        "coverage": compute_coverage(low, high),
        "width": float((high - low).nanmedian() / oracle_width) if oracle_width else torch.nan,
        "bootstrap": compute_coverage(*bootstrap) if has_bootstrap else torch.nan,
    }


def format_table(rows: pd.DataFrame) -> str:
    lines = [
        "| Kind | Populations | Coverage, % | Worst population, % | Width | Bootstrap, % |",
        "|---|---|---|---|---|---|",
    ]
    for kind, group in rows.groupby("kind", sort=False):
        by_size = group.groupby("size")
        columns = [
            (100 * by_size["coverage"].mean()).map("{:.1f}".format),
            (100 * by_size["coverage"].min()).map("{:.0f}".format),
            by_size["width"].median().map("{:.1f}".format),
            (100 * by_size["bootstrap"].mean()).map("{:.0f}".format),
        ]
        cells = [kind, str(len(group) // len(SAMPLE_SIZES))]
        cells += ["" if "nan" in set(column) else " / ".join(column) for column in columns]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    cache_file = Path(sys.argv[1]) if len(sys.argv) > 1 else None
    if cache_file and cache_file.exists():
        classes = [Ratio, Change, Crossed, Chains, Capped, stats.Support]
        with torch.serialization.safe_globals(classes):
            populations = torch.load(cache_file, weights_only=True)
    else:
        populations = collect_populations()
        if cache_file:
            torch.save(populations, cache_file)
    rows = pd.DataFrame(
        {"kind": kind, "size": size, **measure_population(population, size, seed)}
        for seed, (kind, population) in enumerate(populations)
        if population.totals.any()  # an exact zero is covered trivially
        for size in SAMPLE_SIZES
    )
    print(format_table(rows))


if __name__ == "__main__":
    main()
