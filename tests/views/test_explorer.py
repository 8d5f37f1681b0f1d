"""The explorer without a browser: its numbers, its drawings and the Python that it offers."""

import base64
import gc
import io
import re
import tracemalloc
from xml.etree import ElementTree

import ipywidgets
import nbformat
import numpy as np
import pytest
import torch
from PIL import Image

import interp as ip
from interp.activations.edges import components
from interp.views.explorer import draw_prompts, fitted, switched_off
from scripts import run_notebooks

AWKWARD = ("<bos>", "</script>", "$x$", '"', "&amp;")


class Echo(ip.Task):
    """Repeat the token. It has no oracle, no variables and no answers for typed text."""

    vocabulary = AWKWARD

    def draw(self, n, rng):
        ids = torch.randint(len(AWKWARD), (n, 6), generator=rng)
        return ip.Batch(ids, ids)


class RunningSum(ip.Task):
    @property
    def variables(self):
        return {"sum": ip.Variable("real"), "odds": ip.Variable("simplex")}

    def draw(self, n, rng):
        xs = torch.randn(n, 7, 3, generator=rng)
        return ip.Batch(xs, xs.cumsum(1), latents={"sum": xs.cumsum(1), "odds": xs.softmax(2)})


def trained(task, checkpoints=0, **model):
    config = ip.ModelConfig(**{"n_layers": 1, "d_model": 8, "n_heads": 2, **model})
    return ip.train(task, config, steps=4, batch_size=4, checkpoints=checkpoints, progress=False)


def drawing(explorer, panel):
    """Parsed as XML, so markup that is not escaped fails here."""
    return ElementTree.fromstring(f"<div>{explorer.controls.panels[panel].value}</div>")


def texts(element):
    return [text.text for text in element.iter("text")]


def rows(explorer):
    names, cells = drawing(explorer, "strip")
    labels = [text.text for text in names.iter("text") if text.get("class") == "label"]
    groups = [g for g in cells.iter("g") if g.get("class", "").startswith("row")]
    return dict(reversed([*zip(labels, map(texts, groups), strict=True)]))


def pixels(explorer):
    address = next(drawing(explorer, "head").iter("image")).get("href")
    return np.array(Image.open(io.BytesIO(base64.b64decode(address.split(",")[1]))).convert("RGBA"))


@pytest.fixture(scope="module")
def built():
    return ip.built.dyck(ip.tasks.Dyck(k=4, depth=4, length=32))


CASES = {
    "dyck": (lambda: ip.load("dyck"), {"input": "([{}", "off": ["L0MLP", "L1H1"], "lens": True}),
    "whole strings": (
        lambda: trained(ip.tasks.Dyck(k=2, depth=2, length=40, complete=True), checkpoints=2),
        {"step": 1, "off": ["L0H0"], "seed": 3},
    ),
    "bidirectional": (
        lambda: trained(ip.tasks.Balanced(length=12), attention_dir="bidirectional"),
        {"off": ["L0H1"], "how": "zero", "probe": "depth"},
    ),
    "membership": (
        lambda: trained(ip.tasks.Automaton("tomita-4", 9, "membership"), attn_only=True),
        {"input": "0110", "lens": True},
    ),
    "scratchpad": (lambda: ip.load("parity-scratchpad"), {"length": 9}),
    "recurrent": (lambda: ip.load("parity-lstm"), {"input": "1101", "probe": "state"}),
    "hand-built": (
        lambda: ip.built.flipflop(ip.tasks.Automaton("flipflop", 12)),
        {"off": ["L0H0"], "link": None},
    ),
    "interleaved": (
        lambda: ip.load("regression"),
        {"examples": 4, "noise": 0.5, "scale": 2.0, "gd_steps": 2, "off": ["L1H2"]},
    ),
    "paired": (lambda: ip.load("linear-attention"), {"examples": 20, "off": ["L0H0"]}),
    "recurrent trees": (
        lambda: trained(ip.tasks.TreeRegression(d=2, points=5), architecture="gru"),
        {"seed": 2},
    ),
    "own tokens": (lambda: trained(Echo()), {"input": '<bos> " </script>', "off": ["L0MLP"]}),
    "own vectors": (lambda: trained(RunningSum()), {"probe": "odds", "lens": True, "seed": 1}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_copied_python_reproduces_the_screen(case):
    make, controls = CASES[case]
    run = make()
    explorer = ip.explore(run)
    explorer.set(**controls)
    assert explorer.message == ""
    assert all(np.array_equal(getattr(explorer.state, k), v) for k, v in controls.items())
    *lines, reopen = explorer.code.splitlines()
    names = {} if "ip.load" in explorer.code else {"run": run}
    exec("\n".join(lines), names)

    scene, real = explorer.scene, names["batch"].real[0]
    assert torch.equal(names["batch"].inputs[0, real], scene.batch.inputs[0])
    torch.testing.assert_close(names["outputs"][0, real], scene.outputs)
    assert names["scores"].metrics == pytest.approx(scene.fresh.metrics)
    assert torch.equal(scene.outputs, scene.intact) == ("off" not in controls)
    if scene.patterns:
        assert names["attention"].head_names == list(scene.patterns)
        shown = torch.stack(list(scene.patterns.values()))
        torch.testing.assert_close(names["attention"].patterns, shown)
    else:
        torch.testing.assert_close([h[0] for h in names["hidden"].values()], scene.hidden)
    if "lens" in controls:
        shown = torch.stack(list(scene.lens.values()))
        torch.testing.assert_close(names["lens"].values[:, 0, real], shown)
    if "probe" in controls:
        again = [each[0, real] for each in names["readouts"]]
        torch.testing.assert_close(again, list(scene.readouts.values()), atol=1e-4, rtol=1e-4)
    if isinstance(run.task, ip.tasks.Regression):
        assert names["fit"].curves.equals(scene.fit.curves)
    reopened = eval(reopen, names)
    assert reopened.state == explorer.state
    assert rows(reopened) == rows(explorer)
    assert not run.model.hooked


def test_predictions_and_hidden_variables_line_up_with_the_input(built):
    found = rows(ip.explore(built, "([]{", lens=True))
    assert found["input"] == ["<s>", "(", "[", "]", "{"]
    assert found["oracle"] == ["∗", ")", "]", ")", "}"]
    assert found["model"][1:] == found["oracle"][1:] != found["embed"][1:]
    assert found["depth"] == ["0", "1", "2", "1", "2"]
    assert found["top"] == ["empty", "(", "[", "(", "{"]
    assert found["close_accuracy"] == ["✓"] * 4


def test_the_head_that_matches_brackets_is_found_and_missed_when_off(built):
    explorer = ip.explore(built, "([]{}<>")
    assert explorer.state.head == "L1H0" and explorer.scene.shares["L1H0"] > 0.99
    assert explorer.scene.links.tolist() == [-1, 1, 2, 1, 4, 1, 6, 1]
    assert pixels(explorer)[1:, :, 3].argmax(1).tolist() == explorer.scene.links[1:].tolist()
    explorer.controls.switches["L1H0"].click()
    assert "✗" in rows(explorer)["close_accuracy"]
    assert explorer.scene.fresh.metrics["close_accuracy"] < 0.3
    explorer.controls.switches["L1H0"].click()
    assert explorer.scene.fresh.metrics["close_accuracy"] == 1
    assert max(ip.explore(built.untrained()).scene.shares.values()) < 0.3


def test_probes_read_a_variable_only_where_it_is():
    found = rows(ip.explore(ip.load("parity-lstm"), "1101001", probe="state"))
    assert found["L0"] == found["state"] == list("1001110") != found["embed"]


def test_switching_off_agrees_with_ablate_on_padded_sequences():
    run = trained(ip.tasks.Balanced(length=12))
    batch, names = run.task.sample(32), ["L0H1", "L0MLP"]
    sites = [components(run.model)[name] for name in names]
    for how, reference in (("mean", batch), ("zero", None)):
        with switched_off(run, names, reference):
            loss = run.evaluate(batch).metrics["loss"]
        wanted = ip.ablate(run, sites, how, batch, together=True).table["loss"].item()
        assert loss == pytest.approx(wanted, rel=1e-5) != run.evaluate(batch).metrics["loss"]


def test_the_slider_shows_each_checkpoint():
    run = trained(ip.tasks.Automaton("parity", 8), checkpoints=2)
    explorer = ip.explore(run, "0110")
    slider = explorer.controls.values["step"]
    assert slider.options == (1, 2, 4) and slider.value == 4
    slider.value = 2
    torch.testing.assert_close(explorer.scene.outputs, run.at(2).outputs("0110")[0])
    assert "step" not in ip.explore(run.untrained()).controls.values


def test_a_model_that_is_gradient_descent_lies_on_its_line():
    task = ip.tasks.LinearRegression(d=3, points=9, layout="paired")
    gd = ip.learners.GD(2, 0.4)
    fit = fitted(ip.built.gradient_descent(task, steps=2, lr=0.4), draw_prompts(task, 8), gd)
    assert np.allclose(fit.curves["model"], fit.curves[gd.name], atol=1e-4)
    assert np.allclose(fit.curves["least squares"], fit.curves["truth"], atol=1e-4)
    assert not np.allclose(fit.curves["model"], fit.curves["truth"], atol=0.05)
    on_line = np.interp(fit.examples["x"], fit.curves.index, fit.curves["truth"])
    assert np.allclose(fit.examples["y"], on_line, atol=1e-4)


def test_each_regression_control_moves_one_thing():
    task = ip.tasks.LinearRegression(d=3)
    xs, ys = task.unpack(draw_prompts(task, 10).batch)
    fewer = draw_prompts(task, 4, scale=2.0).batch
    torch.testing.assert_close(task.unpack(fewer)[0], 2 * xs[:, [0, 1, 2, 3, 10]])
    exact = torch.linalg.vecdot(task.unpack(fewer)[0], fewer.latents["weights"][:, :1])
    torch.testing.assert_close(task.unpack(fewer)[1], exact)
    same, noisy = task.unpack(draw_prompts(task, 10, noise=0.5).batch)
    assert torch.equal(same, xs) and (noisy - ys).std() == pytest.approx(0.5, abs=0.05)


def test_a_sample_fills_the_box_with_text_that_gives_it_back(built):
    for run in (built, ip.load("parity-scratchpad"), trained(ip.tasks.Balanced(length=12))):
        explorer = ip.explore(run)
        first = explorer.scene.batch.inputs
        explorer.controls.sample.click()
        text = explorer.controls.values["input"].value
        assert torch.equal(run.task.encode(text).inputs, explorer.scene.batch.inputs)
        assert not torch.equal(first, explorer.scene.batch.inputs)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("(x", "'x' after '('"), ("(]", "does not match"), ("()" * 3000, "limit here is 4,096")],
    ids=["symbol", "mismatch", "length"],
)
def test_a_bad_entry_shows_a_message_and_clears_the_figures(built, text, cause):
    explorer = ip.explore(built)
    box, panels = explorer.controls.values["input"], explorer.controls.panels
    box.value = text
    assert cause in drawing(explorer, "message")[0].text and explorer.scene is None
    assert [name for name, panel in panels.items() if panel.value] == ["message"]
    box.value = "()"
    assert rows(explorer)["input"] == ["<s>", "(", ")"] and not panels["message"].value


@pytest.mark.parametrize(
    ("controls", "cause"),
    [
        ({"off": ["L9H0"]}, "no head or MLP 'L9H0'"),
        ({"probe": "height"}, "no choice of probe 'height'"),
        ({"noise": 1}, "no control, for this run, called 'noise'"),
        ({"input": "x"}, "'x' is not one of the symbols"),
    ],
)
def test_bad_arguments_raise(built, controls, cause):
    with pytest.raises(ValueError, match=cause):
        ip.explore(built, **controls)
    with pytest.raises(TypeError, match="takes a Run"):
        ip.explore(built.model)


def test_tokens_appear_as_typed_and_text_without_answers_says_so():
    explorer = ip.explore(trained(Echo()))
    assert rows(explorer)["target"] == rows(explorer)["input"]
    explorer.set(input=" ".join(AWKWARD))
    assert list(rows(explorer)) == ["model", "input"] and rows(explorer)["input"] == list(AWKWARD)
    assert set(AWKWARD) <= set(texts(drawing(explorer, "head")))
    assert "defines annotate" in explorer.controls.panels["notice"].value
    assert repr(" ".join(AWKWARD)) in drawing(explorer, "code")[0][0].text


def test_a_bidirectional_pattern_shows_every_cell_with_its_sign():
    explorer = ip.explore(ip.load("linear-attention"))
    pattern, image = explorer.scene.patterns["L0H0"].numpy(), pixels(explorer).astype(int)
    shown = np.sign(image[..., 2] - image[..., 0]) * image[..., 3] / 254
    assert np.allclose(shown, pattern / np.abs(pattern).max(), atol=0.005)
    assert np.triu(shown, 1).min() < 0 < np.triu(shown, 1).max()


def test_nan_is_visible():
    run = trained(ip.tasks.Automaton("parity", 8))
    with torch.no_grad():
        run.model.embed.W_E[0] = torch.nan
    explorer = ip.explore(run, "011", head="L0H0", lens=True)
    assert rows(explorer)["L0 MLP"] == ["NaN"] * 3
    assert "NaN" in texts(drawing(explorer, "head")) and (pixels(explorer)[..., 3] == 255).all()


def test_a_long_input_gets_a_window_and_means_past_the_reference():
    run = trained(ip.tasks.Automaton("parity", 8), positions="rotary")
    explorer = ip.explore(run, "0" * 200 + "1", off=["L0H0"])
    assert "Positions 0 to 127 of 201 tokens" in explorer.controls.panels["notice"].value
    slider = explorer.controls.values["start"]
    slider.value = slider.max
    assert rows(explorer)["input"] == ["0"] * 127 + ["1"] and pixels(explorer).shape[:2] == (
        128,
        128,
    )
    assert explorer.scene.outputs.isfinite().all()


def test_the_model_is_never_hooked_and_a_failure_leaves_nothing_attached(built, monkeypatch):
    explorer, seen = ip.explore(built, off=["L1H0"]), []

    def fail(run, *_):
        seen.append((run.model, run.model.hooked, built.model.hooked))
        raise RuntimeError("out of luck")

    monkeypatch.setattr("interp.views.explorer.bench.compute_lens", fail)
    explorer.controls.values["lens"].value = True
    ((model, its_own, the_users),) = seen
    assert its_own and not the_users and not model.hooked
    assert explorer.message == "RuntimeError: out of luck"


def test_memory_is_flat_over_200_moves_and_closing_frees_the_widgets():
    def alive():
        gc.collect()
        tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
        return (
            tensors,
            len(ipywidgets.widgets.widget._instances),
            tracemalloc.get_traced_memory()[0],
        )

    run, before = trained(ip.tasks.Automaton("parity", 4), checkpoints=2, n_heads=1), alive()
    explorer, marks = ip.explore(run), []
    for move in range(212):
        explorer.set(seed=move, step=(1, 2, 4)[move % 3], off=["L0H0"] * (move % 2))
        if move in (11, 181, 211):
            marks.append(alive())
        if move == 175:  # tracing is slow, so it covers only the last moves
            tracemalloc.start()
    tracemalloc.stop()
    assert marks[0][:2] == marks[2][:2] and marks[2][2] - marks[1][2] < 50_000
    explorer.close()
    assert alive()[1] == before[1]


def test_a_notebook_that_is_written_back_keeps_the_picture(tmp_path):
    source = 'import interp as ip\nip.explore(ip.load("dyck"), "([<")'
    path = tmp_path / "explore.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), path)
    text = run_notebooks.render(path)
    (output,) = nbformat.reads(text, 4).cells[0].outputs
    picture = base64.b64decode(re.search('base64,(.*?)"', output.data["text/html"])[1])
    words = [each.text for each in ElementTree.fromstring(picture).findall(".//{*}text")]
    assert {"<s>", "<", "oracle", "L1MLP"} <= set(words) and len(text) < 100_000
