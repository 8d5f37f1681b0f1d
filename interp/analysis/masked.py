"""How far a masked model is from the best prediction, beside predictors that see less."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from interp.analysis.entry import validate_arguments
from interp.core.limits import listed, require_count
from interp.core.result import Result
from interp.core.stats import DIVERGENCE, NONNEGATIVE, ratio_interval
from interp.core.words import counted
from interp.tasks import Batch, Task
from interp.tasks.pcfg.grammar import MASK
from interp.tasks.renumbered import name_of
from interp.tasks.task import Outputs
from interp.tasks.unlabelled import mask_unlabelled
from interp.training.run import Run, require_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TOKENS, AT_ONCE = 20_000, 2048


@dataclass(frozen=True, repr=False, eq=False)
class MaskedPrediction(Result):
    """A row for each predictor: `kl` from the oracle in nats, with a 95% interval, and its `loss`.

    `model_closer` says whether the model's lead over it is above zero throughout its interval.
    """

    table: pd.DataFrame
    settings: Mapping[str, Any]

    @property
    def summary(self) -> str:
        row, about = self.table.T["model"], self.settings
        text = (
            f"The model is {row['kl']:.4f} nats ({row['low']:.4f} to {row['high']:.4f}) from the "
            f"best prediction, on {about['masks']:,} hidden words of {about['sequences']:,} "
            f"sequences. Word frequencies are {self.table['kl']['word frequencies']:.3f} away."
        )
        if beaten := [k for k in about["windows"] if self.table["model_closer"][_name(k)]]:
            text += f" It is closer than any predictor that sees only {_name(max(beaten))}."
        return text

    def plot(self, ax: Any = None) -> "Figure":
        from interp.views.masked import distances

        return distances(self.table.drop("oracle"), ax)


@validate_arguments()
@torch.no_grad()
def masked_prediction(
    run: Run, batch: Batch | None = None, *, windows: Sequence[int] = (0, 1, 2, 4), seed: int = 0
) -> MaskedPrediction:
    """KL(oracle ‖ prediction) at the hidden words, for the model and for simpler predictors.

    For each k in `windows`, the baseline is the oracle itself with all words hidden but the k on
    either side. No predictor that sees only those, the position and the length can do better.

    >>> import interp as ip
    >>> run = ip.load("pcfg")
    >>> found = masked_prediction(run, run.task.sample(24), windows=[1])
    >>> found.table["model_closer"]["1 word each way"]
    np.True_
    """
    require_run(run, "masked_prediction")
    task = run.task
    if MASK not in (task.vocabulary or ()) or not task.defines("oracle"):
        raise ValueError(
            f"This needs a task with an oracle and a {MASK} token, not {name_of(task)}."
        )
    if not isinstance(windows, Sequence):
        raise TypeError(f"windows is a list of numbers of words, such as [1, 2], not {windows!r}.")
    for window in listed("windows", windows, 100):
        require_count("a window", window, least=0)
    batch = run.sample(TOKENS, seed) if batch is None else run.as_batch(batch).to("cpu")
    task.require_own(batch)
    batch = mask_unlabelled(task, batch)
    if not batch.mask.any():
        raise ValueError("The batch has no hidden word to score. Try run.task.masked(batch).")
    local = {k: _within(task, batch, k) for k in sorted({0, *windows}, reverse=True)}
    guesses = {
        "oracle": task.oracle(batch),
        "model": run.outputs(batch).cpu(),
        **{_name(k): guess for k, guess in local.items() if k in windows},
        "word frequencies": local[0][batch.mask].softmax(1).mean(0).log().expand_as(local[0]),
        "untrained model": run.untrained().outputs(batch).cpu(),
    }
    gaps = {name: task.divergence(g, batch).per_sequence()[0] for name, g in guesses.items()}
    counts, table = batch.mask.sum(1), {}
    for name, guess in guesses.items():
        support = NONNEGATIVE if name == "oracle" else DIVERGENCE  # the oracle's KL is exactly 0
        kl, low, high = ratio_interval(gaps[name], counts, support=support).tolist()
        losses, lead = task.loss(guess, batch), ratio_interval(gaps[name] - gaps["model"], counts)
        table[name] = {
            **{"kl": kl, "low": low, "high": high},
            "loss": float(losses.values[losses.where].mean()),
            "model_closer": bool(lead[1] > 0),
        }
    frame = pd.DataFrame.from_dict(table, orient="index").rename_axis("predictor")
    settings = {"sequences": len(batch), "masks": int(counts.sum()), "windows": sorted({*windows})}
    return MaskedPrediction(frame, {**settings, "task": task, "seed": seed})


def _name(window: int) -> str:
    return f"{counted(window, 'word')} each way" if window else "position and length"


def _within(task: Task, batch: Batch, window: int) -> Outputs:
    """The oracle at each scored position, with the words beyond the window hidden too."""
    mask_id, places = list(task.vocabulary or ()).index(MASK), torch.arange(batch.mask.shape[1])
    found = []
    for some in batch.mask.nonzero().split(AT_ONCE):
        rows, at = some.T
        real = batch.real[rows]
        far = real & ((places - at[:, None]).abs() > min(window, len(places)))
        narrow = Batch(batch.inputs[rows].masked_fill(far, mask_id), batch.targets[rows], real=real)
        found.append(task.oracle(narrow)[torch.arange(len(at)), at])
    hidden = torch.cat(found)
    return hidden.new_zeros(*batch.mask.shape, hidden.shape[1]).index_put_((batch.mask,), hidden)
