"""What the two comparisons with fine-tuning share: the split, the draws and the learning rate."""

from collections.abc import Mapping
from typing import Any

import torch

from interp.analysis.lm.finetune import Loss, Rates, best_rate, checked_rates
from interp.analysis.lm.passes import Context, Reading, read
from interp.analysis.lm.texts import FewShot
from interp.analysis.lm.tokens import Prompts
from interp.core.limits import MAX_REPEATS, require_count
from interp.core.seeds import stream
from interp.nn import Transformer

MOST_SPARE = 32  # texts on which the learning rate is chosen


class Trial:
    """Sets of demonstrations, to be shown or trained on, and held-out queries."""

    def __init__(
        self,
        model: Transformer,
        data: FewShot,
        *,
        shots: int,
        queries: int | None,
        draws: int,
        rates: Rates,
        loss: Loss,
        seed: int,
    ) -> None:
        self.prompts, self.loss, self.seed = Prompts(model, data), loss, seed
        require_count("shots", shots)
        require_count("draws", draws, most=MAX_REPEATS)
        asked, pool = data.split(queries, shots, seed)
        self.draws = [data.draw(pool, shots, seed, number) for number in range(draws)]
        self.questions = self.prompts.questions(asked, after=self.prompts.longest(self.draws))
        self.truth = self.prompts.truth(asked)
        spare = data.draw(pool, shots + min(MOST_SPARE, len(asked)), seed)[shots:]
        self.rate, tried = best_rate(
            model, self.prompts, self.draws[0], spare, checked_rates(rates), loss
        )
        self.settings: dict[str, Any] = {
            "data": data,
            "shots": shots,
            "queries": len(asked),
            "demonstrations": self.draws,
            "learning_rate": self.rate,
            "validation_loss": tried,
            "loss": loss,
            "seed": seed,
        }

    def orders(self, rows: list[int], count: int) -> list[list[int]]:
        """That many different orders of the rows, starting with their own."""
        rng, found = stream(self.seed, "orders"), [rows]
        while len(found) < count:
            order = [rows[index] for index in torch.randperm(len(rows), generator=rng).tolist()]
            if order not in found:
                found.append(order)
        return found

    def prompted(self, model: Transformer, rows: list[int]) -> tuple[Reading, Context]:
        """The answers after these demonstrations, and the demonstrations' keys and values."""
        context = Context.of(model, self.prompts.prefix(rows))
        found = read(model, context, self.questions, self.prompts.choices)
        return found, context[len(self.prompts.start) :]


def rate_note(settings: Mapping[str, Any]) -> str:
    """The learning rate in words, with a warning if the best may lie outside those tried."""
    rate, tried = settings["learning_rate"], settings["validation_loss"]
    edge = {min(tried): ", the lowest tried", max(tried): ", the highest tried"} if tried else {}
    return f"learning rate {rate:g}{edge.get(rate, '')}"
