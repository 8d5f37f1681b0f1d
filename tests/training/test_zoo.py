import pytest

import interp as ip
from interp.core.files import shipped
from interp.training.card import Card
from interp.training.train import fresh_run
from interp.training.zoo import find


@pytest.mark.parametrize("name", ip.zoo().index)
def test_a_model_scores_what_its_card_says(name):
    run = ip.load(name)
    result = run.evaluate(run.sample(40_000, seed=9, least=32))
    row = result.table.loc[result.main]
    assert run.finished
    assert run.description
    assert abs(run.scores[result.main] - row["value"]) <= 1.5 * (row["high"] - row["low"]) + 2e-3


def test_every_model_has_a_checksum_and_a_task_fingerprint():
    """scripts/update_zoo_metadata.py adds them."""
    cards = {name: Card.read(find(name)) for name in ip.zoo().index}
    assert [name for name, c in cards.items() if not (c.checksums and c.task_fingerprint)] == []


def test_the_first_models_meet_their_targets():
    def score(name, n):
        return ip.load(name).evaluate(ip.load(name).task.sample(n, seed=77)).metrics

    assert score("dyck", 512)["close_accuracy"] >= 0.995
    assert score("gridworld", 512)["accuracy"] >= 0.995
    assert score("regression", 2048)["error"] <= 0.03


def test_linear_attention_is_within_a_percent_of_the_best_step_on_the_same_prompts():
    run = ip.load("linear-attention")
    batch = run.task.sample(20_000, seed=77)
    xs, ys = run.task.unpack(batch)
    step = ip.learners.GD(1, 1.0)(xs, ys)[:, -1]
    rate = (step * ys[:, -1]).sum() / step.square().sum()
    best = (rate * step - ys[:, -1]).square().mean().item()
    assert rate.item() == pytest.approx(6.06, rel=0.03)
    assert run.evaluate(batch).metrics["loss"] <= 1.01 * best


def test_every_recipe_builds_its_model():
    recipes = ip.zoo(recipes=True).query("not weights").index
    assert len(recipes) >= 4
    for name in recipes:
        card = Card.read(find(name, recipes=True))
        assert fresh_run(card.task.build(), card.model, card.recipe).step == 0
    with pytest.raises(ValueError, match="recipe without weights"):
        ip.load(recipes[0])


def test_no_recipe_has_the_name_of_a_model():
    assert not {path.stem for path in shipped("models").glob("recipes/*.json")} & {*ip.zoo().index}


def test_the_zoo_stays_small():
    assert sum(path.stat().st_size for path in shipped("models").rglob("*")) < 30e6
