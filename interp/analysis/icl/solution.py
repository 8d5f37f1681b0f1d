"""Whether a regression model holds the quantities that a least-squares solver would."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp import learners
from interp.activations.record import pieces
from interp.activations.sites import residual_stream, resolve
from interp.analysis.entry import validate_arguments
from interp.analysis.icl.curves import Curves
from interp.analysis.icl.measures import MIN_EXCESS
from interp.analysis.icl.subject import ModelLearner
from interp.analysis.probes import methods
from interp.analysis.probes.fit import split_examples
from interp.core.limits import require_count
from interp.core.stats import ratio_interval
from interp.learners.checks import check_pairs
from interp.learners.tensors import prefix_moments
from interp.tasks import Batch
from interp.training import Run


def _pooled(run: Run, batch: Batch, per_pair: int) -> list[Float[Tensor, "prompt feature"]]:
    """For each stream: the query's vector, beside the mean over each kind of example token."""
    query, found = int(batch.mask[0].nonzero().max()), []
    for part in pieces(run, batch, resolve(run.model, residual_stream(run.model))):
        streams = torch.stack(list(part.values()))
        means = streams[:, :, :query].unflatten(2, (-1, per_pair)).mean(2).flatten(2)
        found.append(torch.cat([streams[:, :, query], means], 2).cpu())
    return list(torch.cat(found, 1))


@validate_arguments()
@torch.no_grad()
def probe_solution(run: Run, *, method: Any = "linear", n: int = 4096, seed: int = 0) -> Curves:
    """Probe for the least-squares weights and the moments Xᵀy and XᵀX (Akyürek et al. 2023).

    These need not sit at one position, so a probe sees the query's stream and the streams' means
    over the examples. `method` is as in `ip.probe`.

    >>> import interp as ip
    >>> probe_solution(ip.load("regression"), n=64).table.index.unique("target").tolist()
    ['weights', 'Xᵀy', 'XᵀX']
    """
    require_count("n", n, least=64)
    task, fit = ModelLearner(run).task, methods.choose(method, None, "real", seed)
    batch = task.sample(n, seed)
    if len(batch) < n:  # a table's sample has one prompt for each held-out row
        prompts = task.prompts(n, seed)
        batch = task.pack(prompts.xs, prompts.ys)
    check_pairs(*task.unpack(batch))
    xs, ys = (part[:, :-1] for part in task.unpack(batch))
    second, cross = (moment[:, 0] for moment in prefix_moments(xs, ys, xs.shape[1]))
    rows, columns = torch.triu_indices(task.d, task.d)
    targets = {
        "weights": learners.OLS().weights(xs, ys),
        "Xᵀy": cross.float(),
        "XᵀX": second[:, rows, columns].float(),
    }
    per_pair, tested = 1 + (task.layout == "interleaved"), n // 5
    own, blank = (_pooled(each, batch, per_pair) for each in (run, run.untrained()))
    held = torch.arange(n - tested) < tested
    scores: dict[tuple[str, str, float], Tensor] = {}
    for name, target in targets.items():
        truth, known = target[:tested], target[tested:]
        variance = truth.var(0, correction=0).sum()
        for line, streams, labels in (
            ("model", own, known),
            ("untrained model", blank, known),
            ("shuffled labels", own, known.roll(1, 0)),
        ):
            for layer, features in enumerate(streams):
                guess = fit(*split_examples(features[tested:], labels, held))(features[:tested])
                scores[name, line, layer] = 1 - (guess - truth).square().sum(1) / variance
    level = 1 - 0.05 / (len(targets) * len(own))  # Bonferroni, since the best layer is selected
    sentences = [f"The highest R² on {tested:,} held-out prompts."]
    for name in targets:
        layer = max(range(len(own)), key=lambda layer: scores[name, "model", layer].mean().item())
        trained, untrained, shuffled = (
            scores[name, line, layer] for line in ("model", "untrained model", "shuffled labels")
        )
        differences = torch.stack([trained - untrained, trained - shuffled], 1)
        exceeds_controls = (ratio_interval(differences, level=level)[1] > MIN_EXCESS).all()
        values = f"{trained.mean():.2f} after {layer} of {len(own) - 1} layers"
        control = f"untrained {untrained.mean():.2f}"
        if exceeds_controls:
            sentences.append(f"{name}: {values} ({control}).")
        else:
            sentences.append(f"{name}: not above the controls ({values}, {control}).")
    caption = " ".join(sentences)
    settings = {"task": task, "method": str(method), "prompts": n, "seed": seed}
    return Curves.of(
        scores, ["target", "probe", "layers passed", "R²"], settings, caption, every_point=True
    )
