import itertools

import pytest
import torch

import interp as ip
from interp.tasks import Induction
from interp.tasks.task import BadString

TASK = Induction()


@pytest.mark.parametrize("task", [TASK, Induction(2, 4, 0), Induction(40, 33, 0.3)], ids=repr)
def test_it_passes_the_checks(task):
    assert not ip.check_task(task, n=256).unchecked


def test_variables_and_links_equal_a_plain_scan():
    batch = TASK.sample(16)
    links = TASK.links(batch)
    for row, ids in enumerate(batch.inputs.tolist()):
        sources, copies = {}, {}
        for at, token in enumerate(ids):
            if at and TASK.symbols not in (ids[at - 1], token):
                sources[ids[at - 1]] = at
            source = sources.get(token, 0)
            assert {name: int(value[row, at]) for name, value in batch.latents.items()} == {
                "answer": ids[source],
                "predictable": source > 0,
                "previous": ids[max(0, at - 1)],
                "source": source,
                "distance": at - source + 1 if source else 0,
            }
            assert links["earlier successor"][row, at] == (source or -1)
            assert links["earlier copy"][row, at] == copies.get(token, -1)
            if token != TASK.symbols:
                copies[token] = at


def test_the_oracle_equals_a_sum_over_all_permutations():
    task = Induction(symbols=4, length=12, breaks=0.3)
    batch = task.sample(24)
    for ids, laws in zip(batch.inputs.tolist(), task.oracle(batch).exp(), strict=True):
        alive = list(itertools.permutations(range(4)))
        for at, token in enumerate(ids):
            if at and 4 not in (ids[at - 1], token):
                alive = [each for each in alive if each[ids[at - 1]] == token]
            nexts = range(4) if token == 4 else [each[token] for each in alive]
            wanted = [0.7 * nexts.count(symbol) / len(nexts) for symbol in range(4)]
            assert laws[at].tolist() == pytest.approx([*wanted, 0.3], abs=1e-6)


def test_samples_follow_the_oracle():
    batch = TASK.sample(1024)
    ideal = TASK.oracle(batch)
    entropy = torch.special.entr(ideal.exp()).sum(2).mean()
    assert float(TASK.loss(ideal, batch).mean()) == pytest.approx(float(entropy), abs=0.015)
    assert TASK.metrics(ideal, batch)["accuracy"].mean() == 1


def test_no_rule_of_positions_solves_it():
    """Even with the best key chosen for each query position, copying it is mostly wrong."""
    batch = TASK.sample(1024)
    where = TASK.metrics(TASK.oracle(batch), batch)["accuracy"].where
    right = (batch.inputs[:, None] == batch.targets[..., None]) & where[..., None]
    assert right.sum(0).tril().amax(1).sum() / where.sum() < 0.2


def test_the_in_context_score_is_late_loss_less_early_loss():
    batch = TASK.sample(64)
    losses = TASK.loss(ideal := TASK.oracle(batch), batch).values
    score = TASK.metrics(ideal, batch)["in_context_score"].mean()
    assert float(score) == pytest.approx(float(losses[:, 48:].mean() - losses[:, :8].mean()))
    assert abs(TASK.metrics(torch.zeros_like(ideal), batch)["in_context_score"].mean()) < 1e-5


@pytest.mark.parametrize(("variable", "changed"), [("answer", 1), ("source", 2)])
@pytest.mark.parametrize("length", [8, 9, 64])
def test_pairs_are_valid_minimal_and_change_the_answer(variable, changed, length):
    pairs = TASK.pairs(variable, n=64, length=length)
    for ids, answers in (pairs.clean, pairs.answers), (pairs.corrupt, pairs.counterfactuals):
        assert TASK.annotate(ids, ids >= 0).latents["answer"][:, -1].equal(answers)
    assert (pairs.answers != pairs.counterfactuals).all()
    assert ((pairs.clean != pairs.corrupt).sum(1) == changed).all()


def test_padding_changes_nothing():
    alone, both = TASK.encode("b a | b"), TASK.encode(["b a | b", "abcabcabc"])
    assert TASK.oracle(both)[0, :5].equal(TASK.oracle(alone)[0])
    assert TASK.oracle(both).isnan().sum() == 0 and both.latents["predictable"][0].sum() == 1


def test_bad_input_is_refused():
    with pytest.raises(BadString, match=r"String 1 .*'c' at position 4 is not what followed"):
        TASK.encode(["abab", "abac"])
    with pytest.raises(BadString, match="'b' at position 5 followed another"):
        TASK.encode("a b | c b")
    with pytest.raises(ValueError, match="Choose from: answer, source"):
        TASK.pairs("distance")
    with pytest.raises(ValueError, match="6 symbols and length 8"):
        TASK.pairs("source", length=7)
