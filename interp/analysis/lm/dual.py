"""Dai et al.'s dual form: attention to demonstrations as an update to a linear map."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.analysis.entry import validate_arguments
from interp.analysis.lm.passes import Context, Reading, read
from interp.analysis.lm.texts import FewShot
from interp.analysis.lm.tokens import Prompts, language_model
from interp.core.limits import require_count
from interp.core.numbers import wide
from interp.core.result import Result
from interp.core.stats import NONNEGATIVE, ratio_interval
from interp.nn import Transformer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Heads = Float[Tensor, "query layer head d_head"]
EXACT = 1e-4  # a relative error that rounding explains


@dataclass(frozen=True, repr=False)
class DualForm(Result):
    """Each form's relative error in the heads' outputs, by layer, with intervals over queries.

    - "dual form": (W_ZSL + ΔW) q, all from the pass with the demonstrations.
    - "zero-shot W and q": the same with W_ZSL and q from a pass without them.
    - "without ΔW": W_ZSL q alone.
    - "even attention": the mean of the values, which ignores q.

    `update` is ΔW = Σ v kᵀ over the demonstrations' tokens.
    """

    table: pd.DataFrame
    update: Float[Tensor, "layer head d_head d_head"]
    settings: Mapping[str, Any]

    @property
    def summary(self) -> str:
        errors = self._brief()
        mean, dual = errors.mean(), errors["dual form"]
        if dual.isna().all():
            return "Every head's output is zero, so there is nothing to reproduce."
        if dual.max() < EXACT:
            return (
                f"The dual form is exact: its relative error is at most {dual.max():.0e}. "
                f"Without ΔW it is {mean['without ΔW']:.0%}."
            )
        return (
            f"The dual form is not exact: it misses the heads' outputs by {dual.mean():.0%} "
            f"({dual.min():.0%} to {dual.max():.0%} across layers) at its best scale. An unrelated "
            f"vector misses by nearly 100%, and even attention by {mean['even attention']:.0%}."
        )

    def _brief(self) -> pd.DataFrame:
        return wide(self.table["error"], 0)

    def plot(self, ax: Any = None) -> "Figure":
        from interp.views.lm import errors_by_layer

        return errors_by_layer(self.table, ax)


@validate_arguments()
@torch.no_grad()
def dual_form(
    model: Transformer, data: FewShot, *, shots: int = 8, queries: int | None = None, seed: int = 0
) -> DualForm:
    """How well (W_ZSL + ΔW) q gives each head's output at the last token of a few-shot prompt.

    Linear attention divides it by the number of tokens. Softmax gives it no scale, so there each
    head gets the best one for each query, and the error is the sine of the angle between the two.

    >>> import interp as ip, transformers
    >>> model = ip.Transformer(ip.ModelConfig(attention="linear", d_vocab=384, n_ctx=256))
    >>> model.tokenizer, data = transformers.ByT5Tokenizer(), ip.lm.example_texts(n=8)
    >>> dual_form(model, data, shots=2).summary.startswith("The dual form is exact")
    True
    """
    model = language_model(model)
    prompts = Prompts(model, data)
    require_count("shots", shots)
    asked, pool = data.split(queries, shots, seed)
    rows = data.draw(pool, shots, seed)
    questions = prompts.questions(asked, after=rows)
    context = Context.of(model, prompts.prefix(rows))
    start, shown = context[: len(prompts.start)], context[len(prompts.start) :]
    few, zero = (read(model, each, questions, [[0]]) for each in (context, start))
    update = shown.values.mT @ shown.keys

    def times(matrix: Tensor, q: Heads) -> Heads:
        return torch.einsum("lhvk,nlhk->nlhv", matrix, q)

    def zero_shot(found: Reading) -> Heads:
        return times(start.values.mT @ start.keys, found.q) + found.own_linear

    forms = {
        "dual form": zero_shot(few) + times(update, few.q),
        "zero-shot W and q": zero_shot(zero) + times(update, zero.q),
        "without ΔW": zero_shot(few),
        "even attention": context.values.sum(2) + few.own_values,
    }
    z, tables = few.z.cpu().double(), {}
    lengths = len(context) + torch.tensor([len(each) for each in questions]).view(-1, 1, 1, 1)
    for name, form in forms.items():
        guess = form.cpu().double() / lengths
        if model.config.attention != "linear":
            scale = (guess * z).sum(3, keepdim=True) / guess.square().sum(3, keepdim=True)
            guess = guess * scale.nan_to_num(0)
        errors = (guess - z).norm(dim=3) / z.norm(dim=3)
        is_finite = errors.isfinite()
        totals = errors.where(is_finite, 0).sum(2)
        by_layer = ratio_interval(totals, is_finite.sum(2), support=NONNEGATIVE)
        tables[name] = pd.DataFrame(by_layer.T.numpy(), None, ["error", "low", "high"])
    settings = {"data": data, "queries": len(asked), "demonstrations": rows, "seed": seed}
    return DualForm(pd.concat(tables, names=["form", "layer"]), update.cpu(), settings)
