"""From a run to a minimal machine and the evidence for it."""

from typing import Literal

import pandas as pd

from interp.activations.sites import Sites
from interp.analysis.entry import validate_arguments
from interp.analysis.extraction.candidates import ENOUGH, Search
from interp.analysis.extraction.clusters import cluster, default_sites
from interp.analysis.extraction.lstar import lstar
from interp.analysis.extraction.naming import named
from interp.analysis.extraction.result import Extraction
from interp.analysis.extraction.teacher import Teacher
from interp.analysis.extraction.words import Spelling
from interp.core.limits import require_count, unknown
from interp.core.seeds import stream
from interp.core.stats import PROPORTION, ratio_interval
from interp.training import Run

METHODS = ("lstar", "clusters")
MAX_STATES = 4096
CONFIDENT = 0.9  # the least mean confidence of a model whose answers are worth describing
EXPLAINED = 0.9  # the share of the commonest answer's disagreements that a machine must remove
# The second size is used if the first leaves the verdict open. Even perfect agreement needs 183
# strings for a lower confidence limit of 98%.
MIN_TEST_STRINGS = (16, 256)


@validate_arguments()
def extract_automaton(
    run: Run,
    method: Literal["lstar", "clusters"] = "lstar",
    *,
    sites: Sites | None = None,
    max_states: int = 256,
    symbols: int = 2**15,
    seed: int = 0,
) -> Extraction:
    """The minimal machine that answers as the model does, and how well it does so on fresh strings.

    "lstar" puts questions to the model. "clusters" groups its activations at `sites`, by default
    those of the last layers. Neither sees the task's machine, hidden variables or oracle. For a
    task that predicts the next token, the machine accepts the prefixes that the model finds legal.
    About `symbols` symbols guide the search, and as many again judge its result, or 256 strings
    if fewer cannot decide whether it is reliable.

    >>> import interp as ip
    >>> run = ip.built.counter(ip.tasks.Automaton("C3", length=16))
    >>> found = extract_automaton(run)
    >>> found.reliable, found.machine.counterexample(run.task.machine)
    (True, None)
    """
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    if sites is not None and method != "clusters":
        raise ValueError('Only method="clusters" reads activations at `sites`.')
    require_count("seed", seed, least=0)
    require_count("max_states", max_states)
    require_count("symbols", symbols, least=1024)
    if max_states > MAX_STATES:
        raise ValueError(f"max_states is at most {MAX_STATES:,}, not {max_states:,}.")
    teacher = Teacher(run)
    spelling = teacher.spelling
    sampled = symbols // 4 if spelling.after else symbols  # then each prefix costs a whole pass
    pool = teacher.ask(spelling.sample(sampled, 2 * seed), strict=False)
    if method == "lstar":
        search = lstar(teacher, pool, max_states, symbols, stream(seed, "extraction"))
    else:
        sites = default_sites(run.model) if sites is None else sites
        search = cluster(teacher, pool, sites, max_states, seed)

    for min_strings in MIN_TEST_STRINGS:
        fresh = teacher.ask(spelling.sample(sampled, 2 * seed + 1, min_strings), strict=False)
        right, counts = fresh.real & ~fresh.against(search.best.machine), fresh.real.sum(1)
        agreement, low, high = ratio_interval(right.sum(1), counts, support=PROPORTION).tolist()
        if not low < ENOUGH <= agreement or len(counts) >= MIN_TEST_STRINGS[-1]:
            break
    commonest = pool.ids[pool.real].bincount().argmax()
    baseline = int((fresh.ids == commonest).sum()) / int(counts.sum())
    confidence = float(fresh.confidence[fresh.real].mean())
    machine = named(search.best.machine, spelling)
    doubts = {
        f"the model is unsure of its answers (mean confidence {confidence:.2f})": (
            confidence < CONFIDENT
        ),
        "the model forbids no token": spelling.generative and machine.n_states == 1,
        f"the agreement is not clearly above {ENOUGH:.0%}": low < ENOUGH,
        "the commonest answer does nearly as well": (
            low >= ENOUGH and 1 - agreement > (1 - EXPLAINED) * (1 - baseline)
        ),
    }
    settings = {
        "method": method,
        "answers": "legal next tokens" if spelling.generative else "likeliest class",
        "max_states": max_states,
        "symbols": symbols,
        "seed": seed,
        "strings": len(counts),
        "positions": int(counts.sum()),
        "disagreements": int(counts.sum() - right.sum()),
        "tokens_read": teacher.tokens_read,
        "ending": search.ending,
    }
    held = tuple(doubt for doubt, holds in doubts.items() if holds)
    table = _table(search, spelling)
    return Extraction(machine, agreement, (low, high), baseline, confidence, held, table, settings)


def _table(search: Search, spelling: Spelling) -> pd.DataFrame:
    return pd.DataFrame(
        {
            **candidate.origin,
            "states": named(candidate.machine, spelling).n_states,
            "agreement": candidate.agreement,
            "chosen": candidate is search.best,
        }
        for candidate in search.tried
    )
