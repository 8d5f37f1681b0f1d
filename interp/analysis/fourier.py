"""The waves that a model adds with, and its loss with and without them (Nanda et al. 2023)."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from interp.analysis.entry import validate_arguments
from interp.core.limits import MAX_REPEATS, listed, require_memory
from interp.core.result import Result
from interp.core.seeds import stream
from interp.tasks import Batch, MissingCapability
from interp.tasks.renumbered import Renumbered, name_of, plain
from interp.training.run import Run, require_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A key frequency holds this share of the logits' variance, and this many times the median share.
LEAST_SHARE, LEAST_LEAD = 0.01, 10
SIGMAS = 5  # and lies this far from what logits of pure noise would give
DRAWS = 8  # of random frequencies


@dataclass(frozen=True, repr=False, eq=False)
class Fourier(Result):
    """A row for each frequency k, and the key `frequencies`. Every pair counts; none is sampled.

    `embedding` and `unembedding` are the shares of those weights' variance over numbers at k.
    `logits` is the share of the logits' variance in cos(2πk(a + b - c)/p), and `amplitude` is that
    wave's. `excluded` is the training loss without this one frequency.

    `losses` has the rows "train", "test", "restricted" (all pairs, with only the constant and the
    key frequencies' waves in a + b) and "excluded" (training pairs, without those waves). Its
    columns are the "model", as many other, "random frequencies", and the "untrained" model.
    """

    table: pd.DataFrame
    frequencies: list[int]
    losses: pd.DataFrame
    settings: Mapping[str, Any]

    @property
    def summary(self) -> str:
        loss, random = self.losses["model"], self.losses["random frequencies"]
        whole = f"The training loss is {loss['train']:.2g} and the test loss {loss['test']:.2g}."
        if not self.frequencies:
            return f"No frequency stands out in the logits. {whole}"
        held = self.table.loc[self.frequencies].sum()
        control = (
            f"Random frequencies give {random['restricted']:.2g} and {random['excluded']:.2g}."
            if random.notna().any()
            else "Too few other frequencies are left for a control."
        )
        return (
            f"{'Key frequencies' if self.settings['found'] else 'Frequencies'} "
            f"{', '.join(map(str, self.frequencies))} of {len(self.table)} hold "
            f"{held['embedding']:.0%} of the embedding's variance (untrained: "
            f"{held['untrained embedding']:.0%}) and {held['logits']:.0%} of the logits' "
            f"(untrained: {held['untrained logits']:.0%}). {whole} The restricted loss is "
            f"{loss['restricted']:.2g} and the excluded loss {loss['excluded']:.2g}. {control}"
        )

    def numbers(self) -> dict[str, pd.Series]:
        """The losses, with the "key" and with "random" frequencies, and the key ones' shares."""
        both = self.losses[["model", "random frequencies"]].set_axis(["key", "random"], axis=1)
        return {
            "loss": self.losses["model"][["train", "test"]],
            "restricted loss": both.T["restricted"],
            "excluded loss": both.T["excluded"],
            "share of variance": self.table.loc[self.frequencies, ["embedding", "logits"]].sum(),
        }

    def _brief(self) -> pd.DataFrame:
        return self.losses

    def plot(self, ax: Any = None) -> "Figure":
        """Three panels: the spectra of the embedding and of the logits, and the losses."""
        from interp.views.fourier import spectra

        return spectra(self.table, self.losses, ax)


class Waves:
    """Logits [a, b, c] for the answer c to a + b, taken apart by their frequency in a + b.

    >>> n = torch.arange(11.0)
    >>> logits = (2 * math.pi * 3 / 11 * (n[:, None, None] + n[:, None] - n)).cos()
    >>> Waves(logits, torch.eye(11).bool()).key_frequencies()
    [3]
    """

    def __init__(self, logits: Float[Tensor, "a b c"], training: Bool[Tensor, "a b"]) -> None:
        self.p = p = len(logits)
        logits = logits.cpu().double().flatten(0, 1)
        self.logits, self.training = logits - logits.mean(1, keepdim=True), training.flatten()
        self.sums = (torch.arange(p)[:, None] + torch.arange(p)).flatten() % p
        by_sum = torch.zeros(p, p).double().index_add_(0, self.sums, self.logits) / p
        self.spectrum = torch.fft.rfft(by_sum, dim=0)  # [frequency, c]

        # cos(2πk(sum - c)/p) is one entry of the transform over both the sum and c, and its mirror.
        k = torch.arange(1, p // 2 + 1)
        halves = torch.fft.fft(self.spectrum, dim=1)[k, -k].real / p**2
        self.amplitudes = halves * _copies(p)
        variance = self.logits.var(0, correction=0).mean()
        self.shares = (halves * self.amplitudes / variance).where(variance > 0, 0)

    def key_frequencies(self) -> list[int]:
        """Those whose wave points at the right answer and stands out from the rest."""
        floor = max(LEAST_SHARE, LEAST_LEAD * float(self.shares.median()), SIGMAS**2 / self.p**3)
        return (((self.shares > floor) & (self.amplitudes > 0)).nonzero()[:, 0] + 1).tolist()

    def part(self, frequencies: list[int]) -> Float[Tensor, "pair c"]:
        """The logits' projection on cos and sin of 2πk(a + b)/p, for these k."""
        kept = torch.zeros_like(self.spectrum)
        kept[frequencies] = self.spectrum[frequencies]
        return torch.fft.irfft(kept, self.p, dim=0)[self.sums]

    def _loss(self, logits: Float[Tensor, "pair c"], rows: Tensor | slice = slice(None)) -> float:
        return float(F.cross_entropy(logits[rows], self.sums[rows]))

    def restricted(self, frequencies: list[int]) -> float:
        """The loss on all pairs, from the constant and these frequencies alone."""
        return self._loss(self.part([0, *frequencies]))

    def excluded(self, frequencies: list[int]) -> float:
        """The loss on training pairs without these frequencies."""
        return self._loss(self.logits - self.part(frequencies), self.training)

    def losses(self, frequencies: list[int]) -> dict[str, float]:
        """A column of `Fourier.losses`."""
        return {
            "train": self._loss(self.logits, self.training),
            "test": self._loss(self.logits, ~self.training),
            "restricted": self.restricted(frequencies),
            "excluded": self.excluded(frequencies),
        }


@validate_arguments()
@torch.no_grad()
def fourier(run: Run, frequencies: Iterable[int] | None = None, *, seed: int = 0) -> Fourier:
    """The Fourier structure of a model that adds modulo p, with restricted and excluded losses.

    The task must have `table(split)`, which lists the pairs of "all" and of "train". Without
    `frequencies`, the key ones are those that stand out in the logits. To follow training, pass the
    final model's: `ip.over_checkpoints(run, lambda then: fourier(then, final.frequencies))`.

    >>> import interp as ip
    >>> losses = fourier(ip.load("grokking")).losses["model"]
    >>> bool(losses["restricted"] < 0.01 and losses["excluded"] > 1)
    True
    """
    require_run(run, "fourier")
    batch, training = _table(run)
    p, blank = len(training), run.untrained()
    waves, untrained = (Waves(_logits(each, batch), training) for each in (run, blank))
    key = waves.key_frequencies() if frequencies is None else _checked(frequencies, p)

    every = range(1, p // 2 + 1)
    tokens, classes = batch.inputs[::p, 0], batch.targets[:p, -1]
    columns = {
        "embedding": _power(run.model.get_parameter("embed.W_E")[tokens]),
        "unembedding": _power(run.model.get_parameter("unembed.W_U").T[classes]),
        "logits": waves.shares.tolist(),
        "amplitude": waves.amplitudes.tolist(),
        "excluded": [waves.excluded([k]) for k in every],
        "untrained embedding": _power(blank.model.get_parameter("embed.W_E")[tokens]),
        "untrained logits": untrained.shares.tolist(),
        "key": [k in key for k in every],
    }
    losses = {
        "model": waves.losses(key),
        "random frequencies": _random(waves, [k for k in every if k not in key], len(key), seed),
        "untrained": untrained.losses(key),
    }
    settings = {"p": p, "training_pairs": int(training.sum()), "seed": seed}
    return Fourier(
        pd.DataFrame(columns, pd.Index(every, name="frequency")),
        key,
        pd.DataFrame(losses).rename_axis("loss"),
        {**settings, "found": frequencies is None},
    )


def _table(run: Run) -> tuple[Batch, Bool[Tensor, "a b"]]:
    """Every pair in the model's ids, in order of a and then b, and which are for training."""
    task: Any = plain(run.task)
    if not callable(getattr(task, "table", None)):
        raise MissingCapability(task, "table(split)", "table of sums modulo p")
    p = len(task.classes)
    require_memory(48 * p**3, torch.device("cpu"), f"The logits for p={p}", "Use a smaller p.")
    whole, numbers = task.table("all"), torch.arange(p)
    pairs = torch.cartesian_prod(numbers, numbers)
    if not (whole.inputs[:, :2].equal(pairs) and whole.targets[:, -1].equal(pairs.sum(1) % p)):
        raise ValueError(
            f"fourier needs addition modulo {p}, but {name_of(task)}'s table is not every a and b "
            "in order, with their sum as the last target."
        )
    training = torch.zeros(p, p, dtype=torch.bool)
    training[task.table("train").inputs[:, :2].unbind(1)] = True
    return run.task.renumber(whole) if isinstance(run.task, Renumbered) else whole, training


def _logits(run: Run, batch: Batch) -> Float[Tensor, "a b c"]:
    p = math.isqrt(len(batch))
    logits = run.outputs(batch)[:, -1, batch.targets[:p, -1]].view(p, p, p)
    if not logits.isfinite().all():
        raise ValueError("The model's logits hold NaN or infinity, so they have no spectrum.")
    return logits


def _checked(frequencies: Iterable[int], p: int) -> list[int]:
    given = frequencies.tolist() if isinstance(frequencies, Tensor) else frequencies
    asked = listed("frequencies", given, MAX_REPEATS) if isinstance(given, Iterable) else [None]
    if not all(isinstance(k, Integral) and 1 <= int(k) <= p // 2 for k in asked):
        raise ValueError(
            f"frequencies must be a list of whole numbers from 1 to {p // 2}, such as another "
            f"result's .frequencies, not {frequencies!r:.60}."
        )
    return sorted(set(map(int, asked)))


def _copies(p: int) -> Tensor:
    """Each frequency k stands for -k too, unless they are the same."""
    return 2 - (2 * torch.arange(1, p // 2 + 1) == p).long()


def _power(rows: Float[Tensor, "number width"]) -> list[float]:
    power = torch.fft.rfft(rows.cpu().double(), dim=0)[1:].abs().square().sum(1)
    return F.normalize(power * _copies(len(rows)), p=1, dim=0).tolist()


def _random(waves: Waves, others: list[int], count: int, seed: int) -> dict[str, float]:
    """The mean losses for `count` of the other frequencies, if there are that many."""
    if count > len(others):
        return {}
    rng = stream(seed, "frequencies")
    orders = [torch.randperm(len(others), generator=rng)[:count].tolist() for _ in range(DRAWS)]
    draws = [[others[index] for index in order] for order in orders]
    return {
        "restricted": sum(map(waves.restricted, draws)) / DRAWS,
        "excluded": sum(map(waves.excluded, draws)) / DRAWS,
    }
