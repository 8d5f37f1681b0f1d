"""Features used together, and the mistakes of a first day."""

import json

import pytest
import torch

import interp as ip
from interp.cli import main
from interp.tasks import Automaton, Dyck, LabelledStrings, Table
from interp.training.train import fresh_run
from interp.views.extraction import failure_traces
from tests.importing.test_own_ids import fresh, shuffled

LAST = "blocks.1.hook_resid_post"


@pytest.fixture(scope="module")
def run():
    return fresh(Dyck(2, 3, 12, complete=True))


def backwards(run):
    """The same model with its tokens and classes numbered from the other end."""
    tokens, classes = run.task.vocabulary, run.task.classes
    model = shuffled(run, *(range(len(names))[::-1] for names in (tokens, classes)))
    return ip.Run(model, run.task, ids=tokens[::-1], class_ids=classes[::-1])


def test_a_batch_whose_ids_mean_something_else_is_refused(run):
    other = Dyck(1, 3, 12).sample(32)[:30].to("cpu")
    for call in (
        lambda: run.evaluate(other),
        lambda: run.outputs(other),
        lambda: ip.record(run, other, LAST),
        lambda: ip.probe(run, "depth", Dyck(1, 9, 12).sample(64)),
        lambda: ip.ablate(run, "heads", batch=other),
        lambda: ip.attribute(run, other),
        lambda: ip.logit_lens(run, other),
        lambda: ip.head_scores(run, other),
    ):
        with pytest.raises(ValueError, match=r"other ids: token 1 is '\)' there and '\[' here"):
            call()
    assert run.evaluate(Dyck(2, 5, 10).sample(8)).metrics["loss"] > 0


def test_a_second_list_of_strings_must_share_the_ids():
    run = fresh(LabelledStrings(["ab", "bc", "ca"], ["x", "y", "z"]))
    with pytest.raises(ValueError, match="token 0 is 'b' there and 'a' here"):
        run.evaluate(LabelledStrings(["bc", "cb"], ["x", "y"]).data)
    with pytest.raises(ValueError, match="class 0 is 'y' there and 'x' here"):
        run.evaluate(LabelledStrings(["ab", "bc"], ["y", "z"]).data)
    assert len(run.outputs(LabelledStrings(["cb", "ba"], ["x", "y"]).data)) == 2


def test_labelled_strings_with_own_ids(tmp_path):
    run = fresh(LabelledStrings(["ab", "b", "aab"], ["x", "y", "y"]))
    other, wanted = backwards(run), run.evaluate(run.task.data).metrics
    for batch in (other.task.data, other.task.renumber(run.task.data)):
        assert other.evaluate(batch).metrics == pytest.approx(wanted, abs=1e-5)
    with pytest.raises(ValueError, match="other ids"):
        other.evaluate(run.task.data)
    with pytest.raises(ValueError, match="other ids"):
        other.task.renumber(other.task.data)
    page = ip.report(other, tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<h1>LabelledStrings</h1>" in page and "Renumbered" not in page


def test_a_scratchpad_with_own_ids():
    run = fresh(Automaton("C3", length=6, scratchpad=True))
    both = run, backwards(run)
    ours, theirs = (each.task.machine.trace("0111", each).table for each in both)
    assert ours.equals(theirs)
    ours, theirs = (each.task.free_run(each.model, each.task.sample(16)) for each in both)
    assert both[1].task.renumber(ours).inputs.equal(theirs.inputs)
    assert not ours.inputs.equal(run.task.sample(16).inputs)


def test_the_explorer_keeps_its_length_slider_with_own_ids():
    explorer = ip.explore(backwards(fresh(Automaton("C3", length=8))), length=5, off="L0H1")
    assert explorer.scene.batch.inputs.shape == (1, 5) and explorer.scene.state.off == ("L0H1",)
    explorer.close()


def test_the_explorer_opens_a_table():
    xs = torch.arange(12.0).sin()
    run = fresh(Table(xs, 2 * xs))
    explorer, names = ip.explore(run, seed=3, lens=True), {"run": run}
    exec(explorer.code.rpartition("\n")[0], names)
    assert torch.allclose(names["outputs"][0], explorer.scene.outputs)
    with pytest.raises(ValueError, match="no control"):
        explorer.set(noise=0.5)
    explorer.close()


def test_a_model_in_place_of_its_run_is_named(run):
    pairs = run.task.pairs("top", n=4)
    for tool, arguments in {
        **dict.fromkeys(["probe", "pca"], ("top",)),
        **dict.fromkeys(["patch", "path_patch", "find_circuit", "attribute"], (pairs,)),
        **dict.fromkeys(["logit_lens", "head_scores", "composition", "structural_probe"], ()),
        **dict.fromkeys(["das", "interchange"], (pairs, LAST)),
        "ablate": ("heads",),
        "erase": ("top", LAST),
        "steer": (torch.ones(16), LAST),
        "record": ("()", LAST),
    }.items():
        with pytest.raises(TypeError, match=f"{tool} takes a Run, not a Transformer"):
            getattr(ip, tool)(run.model, *arguments)


def test_wrong_types_are_named(run):
    batch = run.task.sample(4)
    with pytest.raises(TypeError, match="are tensors"):
        ip.Pairs(batch.inputs, batch.inputs, [1] * 4, [2] * 4)
    with pytest.raises(TypeError, match="hook names"):
        ip.record(run, batch, 1)
    with pytest.raises(TypeError, match=r"batch\.latents"):
        ip.erase(run, batch.latents["top"], LAST, batch=batch)
    with pytest.raises(TypeError, match=r"colored_tokens\(run, input\)"):
        ip.colored_tokens(run.model, "()")


def test_eval_prints_strict_json_and_refuses_what_it_cannot_do(run, tmp_path, capsys):
    (data := tmp_path / "shallow.txt").write_text("()\n")
    command = ["eval", str(run.save(tmp_path / "run")), "--data", str(data), "--json"]
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out)["no_open_when_full"] is None
    for extra, message in ((["--by", "depth"], "Leave out"), (["--device", "gpu"], "no device")):
        assert main(command + extra) == 1 and message in capsys.readouterr().err


def test_a_short_trace_has_whole_ticks():
    (panel,) = failure_traces({"()": ([0, 1], [1.0, -1.0])}, failed=True).axes
    low, high = panel.get_xlim()
    assert [tick for tick in panel.get_xticks() if low <= tick <= high] == [0, 1]


def test_a_renumbered_task_samples_as_the_task_does():
    run = fresh(ip.tasks.ModularAddition(p=5))
    assert backwards(run).evaluate().metrics == pytest.approx(run.evaluate().metrics, abs=1e-5)


def test_failures_are_found_where_the_start_token_comes_again():
    run = fresh_run(ip.tasks.Induction(symbols=3, length=6))
    assert len(ip.find_failures(run).table) > 0
