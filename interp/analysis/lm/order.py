"""How much the order of the demonstrations matters, in context and in training (Shen et al.)."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.analysis.entry import validate_arguments
from interp.analysis.lm.finetune import RATES, Loss, Rates, fine_tune
from interp.analysis.lm.intervals import share_interval
from interp.analysis.lm.passes import Reading, logits
from interp.analysis.lm.texts import FewShot
from interp.analysis.lm.tokens import language_model
from interp.analysis.lm.trial import Trial, rate_note
from interp.core.limits import MAX_REPEATS, require_count
from interp.core.numbers import wide
from interp.core.result import Result
from interp.core.stats import NONNEGATIVE, PROPORTION, Support, ratio_interval
from interp.core.words import synonyms
from interp.nn import Transformer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TOP = 10
_LOGITS_AT_ONCE = 2**23


@dataclass(frozen=True, repr=False)
class OrderSensitivity(Result):
    """Four measures for each way of learning, with 95% intervals over queries.

    - "sensitivity": each next token's standard deviation over orders, summed over the vocabulary.
    - "shift": the summed change of those probabilities from zero-shot. A learner that does
      nothing is insensitive too, so read the sensitivity against this.
    - "answer flips": the share of queries whose label depends on the order.
    - "top-10 overlap": with the likeliest tokens in context, under the next order.
    """

    table: pd.DataFrame
    settings: Mapping[str, Any]

    @property
    def summary(self) -> str:
        values = self._brief()
        few, tuned = values["in context"], values["fine-tuned"]
        return (
            f"Over {len(self.settings['orders'])} orders, next-token probabilities vary by "
            f"{few['sensitivity']:.2g} in context and by {tuned['sensitivity']:.2g} after "
            f"fine-tuning ({rate_note(self.settings)}), having moved {few['shift']:.2g} and "
            f"{tuned['shift']:.2g} from zero-shot. The answer depends on the order for "
            f"{few['answer flips']:.0%} and {tuned['answer flips']:.0%} of "
            f"{self.settings['queries']} queries. Intervals are over queries only."
        )

    def _brief(self) -> pd.DataFrame:
        return wide(self.table["value"], 1)

    def plot(self, ax: Any = None) -> "Figure":
        from interp.views.lm import order_bars

        return order_bars(self.table, ax)


@synonyms(lr="learning_rate")
@validate_arguments()
@torch.no_grad()
def order_sensitivity(
    model: Transformer,
    data: FewShot,
    *,
    shots: int = 16,
    queries: int | None = None,
    orders: int = 10,
    learning_rate: Rates = RATES,
    loss: Loss = "text",
    seed: int = 0,
) -> OrderSensitivity:
    """Show one set of demonstrations, and train on it as `compare` does, in several `orders`.

    >>> import interp as ip, transformers
    >>> model = ip.Transformer(ip.ModelConfig(n_layers=1, d_model=16, d_vocab=384, n_ctx=256))
    >>> model.tokenizer, data = transformers.ByT5Tokenizer(), ip.lm.example_texts(n=8)
    >>> found = order_sensitivity(model, data, shots=2, orders=2, learning_rate=0.01)
    >>> found.table.loc["sensitivity"].index.tolist()
    ['in context', 'fine-tuned']
    """
    model = language_model(model)
    require_count("shots", shots, least=2)
    require_count("orders", orders, least=2, most=MAX_REPEATS)
    if orders > (possible := math.factorial(min(shots, 20))):
        raise ValueError(f"{shots} demonstrations have only {possible} orders, not {orders}.")
    trial = Trial(
        model,
        data,
        shots=shots,
        queries=queries,
        draws=1,
        rates=learning_rate,
        loss=loss,
        seed=seed,
    )
    shuffled, zero = trial.orders(trial.draws[0], orders), trial.prompted(model, [])[0].final
    runs = [(trial.prompts.examples(rows), trial.rate) for rows in shuffled]
    tuned = fine_tune(model, trial.prompts, runs, loss)
    ways: dict[str, Iterable[Reading]] = {
        "in context": (trial.prompted(model, rows)[0] for rows in shuffled),
        "fine-tuned": (each.read(trial.prompts, trial.questions) for each in tuned),
    }
    rows, tops = {}, {}
    for way, readings in ways.items():
        finals, answers = zip(*((x.final, x.labels.argmax(1)) for x in readings), strict=True)
        spread, shift, tops[way] = _spread(model, torch.stack(finals, 1), zero)
        shared = tops[way][..., None] == tops["in context"].roll(-1, 1)[:, :, None]
        overlap = shared.any(3).flatten(1)
        overlap_count = torch.tensor(overlap.shape[1])
        rows[way] = {
            "sensitivity": ratio_interval(spread, support=NONNEGATIVE).tolist(),
            "shift": ratio_interval(shift, support=Support(0, 2)).tolist(),
            "answer flips": share_interval((torch.stack(answers) != answers[0]).any(0).cpu()),
            f"top-{TOP} overlap": ratio_interval(
                overlap.sum(1), overlap_count, support=PROPORTION
            ).tolist(),
        }
    index = pd.MultiIndex.from_product([list(rows[way]), list(rows)], names=["measure", "learning"])
    table = pd.DataFrame([rows[way][name] for name, way in index], index, ["value", "low", "high"])
    return OrderSensitivity(table, {**trial.settings, "orders": shuffled})


def _spread(
    model: Transformer,
    finals: Float[Tensor, "query order d_model"],
    zero: Float[Tensor, "query d_model"],
) -> tuple[Float[Tensor, " query"], Float[Tensor, " query"], Int[Tensor, "query order top"]]:
    """The sensitivity, the shift and the likeliest tokens."""
    vocabulary, found = model.config.output_width, []
    both = torch.cat([zero[:, None], finals], 1)
    for part in both.split(max(1, _LOGITS_AT_ONCE // (both.shape[1] * vocabulary))):
        every = logits(model, part.flatten(0, 1)).softmax(1).unflatten(0, part.shape[:2])
        before, after = every[:, :1], every[:, 1:]
        variance = (after - after.mean(1, keepdim=True)).square().sum(1) / (after.shape[1] - 1)
        likeliest = after.topk(min(TOP, vocabulary)).indices
        found.append((variance.sqrt().sum(1), (after - before).abs().sum(2).mean(1), likeliest))
    spread, shift, top = map(torch.cat, zip(*found, strict=True))
    return spread, shift, top
