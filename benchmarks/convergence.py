"""Time to the zoo's target scores, against the papers' optimisers on a Hugging Face GPT-2.

Both sides have the same task and size, and three seeds. Scoring is left off the clock. On a CPU
each has one thread and is timed in CPU seconds. It takes about an hour, so it runs only when named.
"""

import sys
import time
from typing import NamedTuple

import torch
from torch import nn
from transformers import GPT2Config, GPT2Model

from benchmarks.timing import row
from interp.core.devices import pick
from interp.training.card import Card
from interp.training.loop import Loop
from interp.training.train import fresh_run
from interp.training.zoo import find

STEPS_PER_LOOK = 100
PATIENCE = 5.5  # the baseline is stopped after this many times our time


class Race(NamedTuple):
    recipe: str
    metric: str
    goal: float
    tested: int
    paper: str
    batch_size: int
    rates: tuple[float, ...]  # the best one counts

    def reached(self, score):
        return score <= self.goal if self.metric == "error" else score >= self.goal


RACES = [
    Race("dyck-quick", "close_accuracy", 0.995, 256, "Yao et al.", 10, (1e-3, 1e-2)),
    Race("gridworld-quick", "accuracy", 0.995, 256, "Liu et al.", 16, (1e-4,)),
    Race("regression", "error", 0.03, 1280, "Garg et al.", 64, (1e-4,)),
]


class GPT2(nn.Module):
    """Hugging Face's model, between the read-in and read-out that a config asks for."""

    def __init__(self, config):
        super().__init__()
        self.backbone = GPT2Model(
            GPT2Config(
                **{"n_embd": config.d_model, "n_layer": config.n_layers, "n_head": config.n_heads},
                **{"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
                **{"bos_token_id": None, "eos_token_id": None},
                vocab_size=config.d_vocab or 1,
                n_positions=config.n_ctx,
                use_cache=False,
            )
        )
        self.read_in = nn.Linear(config.d_input, config.d_model) if config.d_input else None
        self.read_out = nn.Linear(config.d_model, config.output_width)

    def forward(self, inputs):
        embedded = (self.read_in or self.backbone.wte)(inputs)
        return self.read_out(self.backbone(inputs_embeds=embedded).last_hidden_state)


def theirs(run, race, lr):
    torch.manual_seed(run.seed)
    device = run.model.device
    model, rng = GPT2(run.model.config).to(device), torch.Generator(device).manual_seed(run.seed)
    optimizer = torch.optim.Adam(model.parameters(), lr=lr, fused=True)

    def step():
        batch = run.task.draw(race.batch_size, rng)
        run.task.loss(model(batch.inputs), batch).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def until_goal(race, task, model, step, most_steps=10**7, limit=float("inf")):
    """Seconds of training and the score, when the goal or a limit is reached."""
    test = task.sample(race.tested, seed=1, device=next(model.parameters()).device)
    clock, seconds = time.perf_counter if test.inputs.is_cuda else time.process_time, 0.0
    for _ in range(most_steps // STEPS_PER_LOOK):
        model.train()
        start = clock()
        for _ in range(STEPS_PER_LOOK):
            step()
        next(model.parameters()).sum().item()  # waits for the device
        seconds += clock() - start
        with torch.no_grad():
            outputs = torch.cat([model.eval()(part) for part in test.inputs.split(64)])
        score = task.metrics(outputs, test)[race.metric].mean().item()
        if race.reached(score) or seconds > limit:
            break
    return seconds, score


def measure(race, seed):
    card = Card.read(find(race.recipe, recipes=True))
    run = fresh_run(card.task.build(), card.model, card.recipe, seed).to(pick())
    ours, score = until_goal(race, run.task, run.model, Loop(run).advance, run.recipe.steps)
    work = f"{race.recipe}, seed {seed}: {score:.4f}" + ", short" * (not race.reached(score))
    limit, tries = PATIENCE * ours, []
    for lr in race.rates:
        seconds, reached = until_goal(race, run.task, *theirs(run, race, lr), limit=limit)
        tries.append((not race.reached(reached), seconds, reached, lr))
        limit = min(limit, seconds)
    stopped, seconds, reached, lr = min(tries)
    baseline = f"{race.paper}, Adam at {lr:g}: {reached:.4f}" + ", stopped" * stopped
    found = row(work, baseline, seconds, ours, 5)
    print(found, file=sys.stderr, flush=True)
    return found


def run(races=RACES, seeds=range(3)):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return [measure(race, seed) for seed in seeds for race in races]
    finally:
        torch.set_num_threads(threads)
