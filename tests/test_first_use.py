"""What a newcomer types: it works, or the error says what to type instead."""

import dataclasses

import pytest
import torch
from matplotlib.colors import to_hex

import interp as ip
from interp.core.words import synonyms

REGRESSION = ip.tasks.LinearRegression(d=2, points=5, layout="paired")


class Echo(ip.Task):
    """Repeat the first token. `slip` names a mistake in the pairs."""

    slip: str = ""
    vocabulary = ("a", "b")
    variables = {"first": ip.Variable("class", "The first token")}  # noqa: RUF012

    def draw(self, n, rng):
        ids = torch.randint(2, (n, 6), generator=rng)
        return self.annotate(ids, torch.ones_like(ids, dtype=torch.bool))

    def annotate(self, inputs, real):
        first = inputs[:, :1].expand_as(inputs)
        return ip.Batch(inputs, first, latents={"first": first}, real=real)

    def draw_pairs(self, variable, n, rng):
        clean = self.draw(n, None if self.slip == "unseeded" else rng).inputs
        corrupt = clean if self.slip == "no clone" else clean.clone()
        corrupt[:, 0] ^= 1
        answers = [clean[:, 0], corrupt[:, 0]][:: -1 if self.slip == "swapped" else 1]
        if self.slip == "tuple":
            return clean, corrupt
        return ip.Pairs(clean, corrupt, *answers)


@pytest.fixture(scope="module")
def dyck():
    return ip.Run(ip.load("dyck").model, ip.load("dyck").task.replace(length=12))


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    options = {"steps": 2, "batch_size": 8, "workers": 0, "together": False, "progress": False}
    return ip.sweep(REGRESSION, {"seed": range(3)}, out=tmp_path_factory.mktemp("s"), **options)


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        ("tuple", r"returns a tuple, not ip.Pairs\("),
        ("swapped", "disagree about the clean answers"),
        ("no clone", "equal sides"),
        ("unseeded", "different pairs"),
    ],
)
def test_check_task_finds_wrong_pairs(slip, message):
    with pytest.raises(ValueError, match=message):
        ip.check_task(Echo(slip=slip))


def test_right_pairs_pass_and_are_named_by_their_variable():
    assert not ip.check_task(Echo()).unchecked
    assert Echo().pairs("first").corruption == "a change of first"


def test_errors_say_what_to_type(dyck, seeds, tmp_path):
    batch, run = dyck.task.sample(8), seeds.run(seed=0)
    mistakes = {
        r"Echo\(\)": lambda: ip.train(Echo),
        r"Automaton\(machine\)": lambda: ip.train(ip.automata.catalogue("parity")),
        r"Machine.read\('m.dot'\)": lambda: ip.tasks.Automaton("m.dot"),
        "score one by mask": lambda: ip.Batch(batch.inputs, batch.inputs[:, 0]),
        r"keyword: batch=": lambda: ip.erase(dyck, "top", batch),
        r"how to ablate": lambda: ip.ablate(dyck, "heads", batch),
        r"keyword: sites=": lambda: ip.probe(dyck, "top", "blocks.0.hook_resid_post"),
        r"ip.Run\(model, task\)": lambda: ip.icl.compare(run.model, REGRESSION),
        "candidates=": lambda: ip.icl.compare(run, ip.learners.OLS()),
        "side_by_side": lambda: ip.icl.curves([run, run]),
        "grid {'seed'": lambda: ip.sweep(REGRESSION, seed=[0, 1], out=tmp_path),
        "grid {'lr'": lambda: ip.sweep(REGRESSION, {"seed": [0]}, lr=[1, 2], out=tmp_path),
        "run.task": lambda: ip.sweep(run, {"seed": [0]}, out=tmp_path),
        "such as seed=0": lambda: ip.load(seeds.settings["out"]),
        "function of a run": lambda: seeds.map("evaluate"),
        "takes no head": lambda: ip.record(dyck, "()", ip.Site("L0H1", head=2)),
        "heads are 0 to 3": lambda: ip.record(dyck, "()", "L0H9"),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
            mistake()


def test_a_circuits_nodes_are_sites(dyck):
    batch, pairs = dyck.task.sample(16), dyck.task.pairs("top", n=8)
    sites = [ip.Site("blocks.1.attn.hook_z", head=2), "blocks.0.hook_mlp_out"]
    named = ip.ablate(dyck, ["L1H2", "L0MLP"], batch=batch).table
    assert named.equals(ip.ablate(dyck, sites, batch=batch).table)
    assert ip.patch(dyck, pairs, "L1H2").table.equals(ip.patch(dyck, pairs, sites[0]).table)


def test_batch_and_data_name_the_same_argument(dyck):
    batch = dyck.task.sample(24)
    assert ip.logit_lens(dyck, batch=batch).table.equals(ip.logit_lens(dyck, batch).table)
    assert ip.ablate(dyck, "mlp", data=batch).settings["sequences"] == 24
    assert ip.pca(dyck, variable="top", data=batch).table.equals(ip.pca(dyck, "top", batch).table)
    with pytest.raises(TypeError, match="Give it once"):
        synonyms(batch="data")(dict)(batch=1, data=2)


def test_one_typed_string_is_evaluated_and_counted_as_one(dyck):
    batch = dyck.task.encode("([])")
    assert dyck.evaluate("([])").table.equals(dyck.evaluate(batch).table)
    for found in (batch, dyck.evaluate(batch), ip.ablate(dyck, "mlp", "zero", batch)):
        assert "1 sequence" in repr(found) and "1 sequences" not in repr(found)


def test_a_run_in_memory_is_retrained_with_its_own_task():
    run = ip.train(Echo(), {"d_model": 8, "n_layers": 1}, steps=2, seed=3, progress=False)
    assert ip.retrain(run, progress=False).losses.equal(run.losses)
    assert not ip.retrain(run, seed=4, progress=False).losses.equal(run.losses)


def test_a_sweep_shows_a_score_named_error(seeds):
    assert seeds.table["error"].tolist() == [""] * 3
    assert seeds.table["error_score"].tolist() == [run.scores["error"] for run in seeds]
    assert "error_score" in repr(seeds)


def test_a_sweep_counts_verdicts_and_takes_several_analyses(seeds):
    def verdict(run):
        return "yes" if run.seed else "no"

    assert seeds.map(verdict).values.to_dict("list") == {"no": [1, 0, 0], "yes": [0, 1, 1]}
    both = seeds.map({"says": verdict, "twice": lambda run: 2 * run.seed})
    assert both.table["mean"].to_dict() == {"says no": 1 / 3, "says yes": 2 / 3, "twice": 2}


def test_a_figure_of_seeds_names_them_and_says_what_it_leaves_out(seeds):
    figure = seeds.map(lambda run: [run.seed**2] * 7).plot()
    assert [tick.get_text() for tick in figure.axes[0].get_xticklabels()] == ["0", "1", "2"]
    assert figure.axes[0].lines[-1].get_ydata()[0] == pytest.approx(5 / 3)
    assert "first 6 of 7" in figure.get_supxlabel()


def test_a_reports_numbers_hold_its_verdict_and_one_candidate_needs_no_list():
    for subject, is_gd in ((ip.learners.GD(1, 0.4), True), (ip.learners.OLS(), False)):
        own = ip.learners.Averaging()
        report = ip.icl.compare(subject, REGRESSION, max_steps=1, n=32, candidates=own)
        assert report.numbers()["is gradient descent"] is is_gd and own.name in report.table.index


def test_a_rate_comes_with_the_evidence_for_it(seeds):
    run = seeds.run(seed=0)
    assert ip.icl.best_gd(run, n=64) == ip.icl.best_gd(run.task, n=64)
    found = ip.icl.weight_products(run, n=64)
    assert f"{found.table['loss']['halfway from trained to GD']:.3g}" in found.summary


def test_a_baseline_keeps_its_colour():
    def colours(*baselines):
        found = ip.icl.curves(ip.learners.GD(1, 0.4), REGRESSION, baselines=baselines, n=8)
        return {line.get_label(): to_hex(line.get_color()) for line in found.plot().axes[0].lines}

    ols, ridge = ip.learners.OLS(), ip.learners.Ridge
    few, many = colours(ols, ridge(1)), colours(ridge(1), ridge(2), ip.learners.Lasso(), ols)
    assert few.items() <= many.items() and len(set(many.values())) == 5


def test_a_classifiers_failures_get_a_bar_each():
    task = ip.tasks.Balanced(2, 3, 8, read_at="start")
    run = ip.train(task, {"d_model": 8, "n_layers": 1}, steps=1, progress=False)
    with torch.no_grad():
        run.model.get_parameter("unembed.b_U")[1] = 5  # it calls everything balanced
    found = ip.find_failures(run, tokens=4096)
    assert [bar.get_width() < -4 for bar in found.plot().axes[0].patches] == [True]
    traces = {"": ([0], [-1.0]), "((": ([0], [-2.0])}
    panel = dataclasses.replace(found, traces=traces).plot().axes[0]
    assert [bar.get_width() for bar in panel.patches] == [-1, -2]
    assert [tick.get_text() for tick in panel.get_yticklabels()] == ["(empty)", "(("]


def test_an_extraction_gives_the_size_of_the_machine_that_it_draws(tmp_path):
    table = {"A": {"x": "B", "y": "A"}, "B": {"x": "B", "y": "C"}, "C": {"x": "B", "y": "A"}}
    machine = ip.Machine.from_table(table, outputs={"A": "idle", "B": "beep", "C": "coffee"})
    run = ip.built.prefix_scan(ip.tasks.Automaton(machine, length=8, predict="output"))
    found = ip.extract_automaton(run, symbols=2048)
    assert "2 states (3 with its outputs on states" in found.summary
    assert ip.Machine.read(found.machine.save(tmp_path / "m.dot")).counterexample(machine) is None


def test_the_shuffled_control_is_at_chance_on_average_but_not_in_each_draw():
    """Features that are the class itself: each class goes wholly to one random label."""
    run = ip.train(ip.tasks.Automaton("S3-all", 6), {"d_model": 8}, steps=1, progress=False)
    batch = run.task.sample(100)
    tables = [ip.probe(run, batch.inputs, batch, "hook_embed", seed=s).table for s in range(16)]
    scores = torch.tensor([table["shuffled"].item() for table in tables])
    spread = (1 / 6 * 5 / 6 / 6) ** 0.5  # of the share of six classes that keep their label
    assert abs(scores.mean() - 1 / 6) < 3 * spread / 4 and scores.std() > spread / 2
