import itertools
import math

import numpy as np
import pytest
import torch

import interp as ip
from interp.tasks import NO_TARGET, HMMMixture
from interp.tasks.task import BadString

SMALL = HMMMixture(3, length=24, entities=2, properties=4)


def random_hmm(seed, states, zeros):
    rng = np.random.default_rng(seed)

    def rows(count, width):
        values = rng.random((count, width)) * (rng.random((count, width)) >= zeros)
        values[np.arange(count), rng.integers(width, size=count)] += 0.2
        return values / values.sum(1, keepdims=True)

    return {
        "start": rows(1, states)[0],
        "transitions": rows(states, states),
        "emissions": rows(states, 3),
    }


def coin(*chances):
    return {"start": [1], "transitions": [[1]], "emissions": [chances]}


def given(zeros, length=4):
    hmms = [random_hmm(seed, states, zeros) for seed, states in enumerate([2, 3, 1])]
    return HMMMixture(hmms, length, ["a", "b", "c"], prior=[0.5, 0.3, 0.2])


def enumerated(task, word):
    """P(concept, the word, the next state), summed over every hidden path."""
    joint = np.zeros((len(task.concepts), 3))
    for concept, hmm in enumerate(task.concepts):
        for path in itertools.product(range(len(hmm.start)), repeat=len(word) + 1):
            chance = task.prior[concept] * hmm.start[path[0]]
            for state, symbol, following in zip(path, word, path[1:], strict=False):
                chance *= hmm.emissions[state][symbol] * hmm.transitions[state][following]
            joint[concept, path[-1]] += chance
    return joint


@pytest.mark.parametrize("zeros", [0, 0.6])
def test_inference_equals_enumeration_of_hidden_paths(zeros):
    task, refused = given(zeros), 0
    assert task.mixture().forgets == (not zeros)
    for word in (w for size in range(4) for w in itertools.product(range(3), repeat=size)):
        text, joint = [["abc"[symbol] for symbol in word]], enumerated(task, word)
        if not joint.sum():
            refused += 1
            with pytest.raises(BadString, match="no concept can emit"):
                task.encode(text)
            continue
        batch = task.encode(text)
        following = [enumerated(task, (*word, symbol)).sum() for symbol in range(3)]
        for found, exact in [
            (batch.latents["posterior"], joint.sum(1)),
            (batch.latents["belief"], joint.sum(0)),
            (task.oracle(batch).exp(), np.array([*following, 0])),
        ]:
            assert np.allclose(found[0, -1], exact / joint.sum(), atol=1e-6)
    assert zeros or not refused


@pytest.mark.parametrize("zeros", [0, 0.6])
def test_samples_follow_the_enumerated_law(zeros):
    task, n = given(zeros, length=3), 40_000
    batch = task.sample(n)
    concepts, states = batch.latents["concept"][:, -1], batch.latents["state"][:, -1]
    cells = ((batch.inputs[:, 1] * 3 + batch.inputs[:, 2]) * 3 + concepts) * 3 + states
    exact = np.ravel([enumerated(task, word) for word in itertools.product(range(3), repeat=2)])
    assert (abs(cells.bincount(minlength=81).numpy() - n * exact) <= 4.5 * (n * exact) ** 0.5).all()


def test_a_concept_comes_back_from_thousands_of_nats_behind():
    task = HMMMixture([coin(0.01, 0.99), coin(0.99, 0.01)], symbols=["H", "T"])
    batch = task.encode("H" * 1000 + "T" * 1001)
    assert batch.latents["posterior"][0, 1000].tolist() == [0, 1]
    assert batch.latents["posterior"][0, -1].tolist() == pytest.approx([0.99, 0.01], abs=1e-4)


def test_a_state_comes_back_from_thousands_of_nats_behind():
    emissions = [[0.01, 0.99, 0], [0.98, 0.01, 0.01]]
    hmm = {"start": [0.5, 0.5], "transitions": torch.eye(2), "emissions": emissions}
    task = HMMMixture([hmm], symbols=["H", "T", "!"])
    batch = task.encode("T" * 500 + "!")
    assert batch.latents["belief"][0, -2:].tolist() == [[1, 0], [0, 1]]
    exact = 500 * math.log(0.01 / 0.99) + math.log(0.01)
    assert task.oracle(batch)[0, 500, 2].item() == pytest.approx(exact)


def test_blocks_of_positions_and_both_arithmetics_agree(monkeypatch):
    tokens, mixture = SMALL.sample(8).targets, SMALL.mixture()
    whole = mixture.predict(tokens)
    monkeypatch.setattr("interp.tasks.markov._AT_ONCE", 1000)
    assert torch.allclose(mixture.predict(tokens), whole, atol=1e-5)
    careful = type(mixture)(**vars(mixture) | {"forgets": False})
    assert torch.allclose(careful.predict(tokens), whole, atol=1e-5)


def test_equal_concepts_leave_the_prior_as_it_is():
    task = HMMMixture([random_hmm(0, 3, 0)] * 2, length=50, prior=[0.25, 0.75])
    assert torch.allclose(task.sample(4).latents["posterior"], torch.tensor([0.25, 0.75]))


@pytest.mark.parametrize(
    "task", [SMALL, SMALL.replace(noise=0), given(0.6), SMALL.easier(length=1)]
)
def test_it_passes_the_checks_and_is_saved(task):
    assert not ip.check_task(task, n=128).unchecked
    assert HMMMixture.model_validate_json(task.model_dump_json()) == task


def test_the_divergence_is_the_avoidable_loss():
    batch = SMALL.sample(2000)
    blank, ideal = torch.zeros(2000, 24, len(SMALL.vocabulary)), SMALL.oracle(batch)
    excess = SMALL.loss(blank, batch).mean() - SMALL.loss(ideal, batch).mean()
    assert SMALL.metrics(blank, batch)["kl"].mean().item() == pytest.approx(excess.item(), abs=0.01)
    assert SMALL.metrics(ideal, batch)["kl"].values.abs().max() < 1e-6


def test_a_text_is_the_same_alone_and_padded():
    task = HMMMixture([coin(0, 0.5, 0.5), coin(0, 0.1, 0.9)])  # the padding's id is impossible
    alone, both = task.encode("1 2"), task.encode(["<s> 1 2", "2 2 2 1 1"])
    assert both.targets[0, :3].tolist() == [1, 2, NO_TARGET]
    assert torch.allclose(both.latents["posterior"][:1, :3], alone.latents["posterior"])
    assert torch.allclose(task.oracle(both)[:1, :3], task.oracle(alone))
    assert not task.oracle(both).isnan().any()
    with pytest.raises(BadString, match="String 1 needs a symbol at position 2"):
        task.encode(["1", "1 <s>"])
    with pytest.raises(BadString, match="no concept can emit '0' at position 2"):
        task.encode("1 0 2")


def test_unseen_concepts_share_the_symbols_and_not_the_moves():
    seen, unseen = SMALL.mixture(), SMALL.unseen().mixture()
    assert SMALL.unseen().vocabulary == SMALL.vocabulary
    assert seen.emissions.equal(unseen.emissions) and seen.emissions.any(1).all()
    assert (seen.transitions[:, None] - unseen.transitions).abs().amax((2, 3)).min() > 0.05
    assert SMALL.replace(concepts=6).mixture().transitions[3:].equal(unseen.transitions)


def test_prompts_hold_independent_examples_and_the_true_concepts_answer():
    def turn(step):  # a, b, c in a cycle, and a state for the delimiter
        moves = 0.9 * np.eye(4)[[step % 3, (1 + step) % 3, (2 + step) % 3, 3]] + 0.025
        return {"start": [0.25] * 4, "transitions": moves, "emissions": np.eye(4)}

    task = HMMMixture([turn(1), turn(2)], 29, ["a", "b", "c", "|"], delimiter="|")
    batch = task.prompts(300, example_length=2)
    first, concept = batch.inputs[:, 1::3], batch.latents["concept"][:, :1]
    assert (batch.inputs[:, 3::3] == 3).all() and (first != 3).all()
    assert batch.targets[batch.mask].view(300, 10).equal((first + 1 + concept) % 3)
    assert batch.latents["examples"][0][batch.mask[0]].tolist() == list(range(10))
    assert batch.latents["state"][:, ::3].equal(first)
    assert (first[:, 1:] == first[:, :-1]).float().mean() == pytest.approx(1 / 3, abs=0.03)
    right = (task.oracle(batch).argmax(2) == batch.targets)[batch.mask].view(300, 10).float()
    assert right[:, 0].mean() == pytest.approx(0.5, abs=0.1) and right[:, -1].mean() > 0.99
    assert task.prompts(300, example_length=2).inputs.equal(batch.inputs)


def test_pairs_end_alike_and_differ_in_concept_and_answer():
    pairs = SMALL.pairs("concept", n=16)
    assert pairs.clean[:, -2:].equal(pairs.corrupt[:, -2:])
    real = torch.ones_like(pairs.clean, dtype=torch.bool)
    clean, corrupt = (SMALL.annotate(side, real) for side in (pairs.clean, pairs.corrupt))
    likeliest = [side.latents["posterior"][:, -1].argmax(1) for side in (clean, corrupt)]
    assert (likeliest[0] != likeliest[1]).all() and (pairs.answers != pairs.counterfactuals).all()
    assert SMALL.oracle(corrupt)[:, -1].argmax(1).equal(pairs.counterfactuals)
    with pytest.raises(ValueError, match="almost never"):
        SMALL.replace(concepts=1).pairs("concept")


FAIR = [coin(0.5, 0.5)]
STRICT = {"start": [1, 0], "transitions": [[1, 0], [0, 1]], "emissions": [[1, 0], [0, 1]]}


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("Row 0 of emissions must sum to 1, not 1.1", lambda: HMMMixture([coin(0.5, 0.6)])),
        ("negative", lambda: HMMMixture([coin(-0.5, 1.5)])),
        ("finite", lambda: HMMMixture([coin(math.nan, 1)])),
        ("transitions has 1 rows", lambda: HMMMixture([coin(1) | {"start": [1, 0]}])),
        ("Concept 1 emits 1 symbols, not 2", lambda: HMMMixture([*FAIR, coin(1)])),
        ("must differ", lambda: HMMMixture(FAIR, symbols=["a", "a"])),
        ("prior needs 1 probabilities", lambda: HMMMixture(FAIR, prior=[0.5, 0.5])),
        ("noise shapes random concepts", lambda: HMMMixture(FAIR, noise=0.5)),
        ("no symbol '/'", lambda: HMMMixture(FAIR, delimiter="/")),
        ("2 to 21 symbols", lambda: HMMMixture(symbols=50)),
        ("the limit is", lambda: HMMMixture(entities=10**9)),
        ("Only random concepts", lambda: HMMMixture(FAIR).unseen()),
        ("delimiter=", lambda: HMMMixture(FAIR).prompts(2)),
        ("delimiter can follow", lambda: HMMMixture([STRICT], delimiter="1").prompts(2)),
        ("always starts with", lambda: HMMMixture([STRICT], delimiter="0").prompts(2)),
        ("does not fit", lambda: SMALL.prompts(2, example_length=25)),
        ("no shift 'skewed'", lambda: SMALL.prompts(2, shift="skewed")),
        ("Ask for fewer", lambda: HMMMixture(length=100_000).sample(10**7)),
    ],
)
def test_bad_settings_are_named(message, make):
    with pytest.raises((ValueError, MemoryError), match=message):
        make()
