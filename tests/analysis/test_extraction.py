import random

import pytest
import torch

import interp as ip
from interp import built
from interp.analysis.extraction.sparse import skipping_zeros
from interp.automata import catalogue
from interp.tasks import Automaton, Balanced, Batch, Dyck
from scripts.check_extraction import truth

METHODS = ["lstar", "clusters"]
TINY = {"n_layers": 2, "d_model": 32, "n_heads": 2}


def assert_exact(found, task):
    assert found.machine.counterexample(truth(task)) is None
    assert found.machine.n_states <= truth(task).minimise().n_states
    assert found.reliable, found.summary


class Oracle(ip.Run):
    """A run whose outputs are its task's own, after `spoil(logits, batch)`."""

    def __init__(self, task, spoil=lambda logits, batch: logits):
        width = len(task.classes or task.vocabulary)
        config = ip.ModelConfig(1, 4, 1, d_vocab=len(task.vocabulary), d_output=width, n_ctx=1)
        super().__init__(ip.Transformer(config), task)
        self.spoil = spoil

    def outputs(self, data):
        batch = self.task.annotate(data, data != (self.task.pad_id or -1))
        return self.spoil(self.task.oracle(batch).clamp(min=-20), batch)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("build", "task"),
    [
        (built.counter, Automaton("C5", 32)),
        (built.counter, Automaton("tomita-6", 16, "membership")),
        (built.flipflop, Automaton("flipflop", 32)),
        (built.prefix_scan, Automaton("S3", 8)),
        (built.prefix_scan, Automaton("tomita-5", 8, "output")),
        (built.dyck, Dyck(1, 4, 32)),
    ],
)
def test_hand_built_models_give_their_machine(build, task, method):
    found = ip.extract_automaton(build(task), method)
    assert_exact(found, task)
    assert found.agreement == 1
    # Clopper-Pearson over the strings, less a few empty ones.
    assert found.interval == pytest.approx((0.025 ** (1 / found.settings["strings"]), 1), abs=1e-4)


def test_a_whole_stack_comes_out_of_legal_tokens_but_not_out_of_one_position():
    run = built.dyck(Dyck(2, 3, 32))
    found = ip.extract_automaton(built.disguise(run))
    assert_exact(found, run.task)
    assert found.machine.n_states == 16
    assert not ip.extract_automaton(run, "clusters", sites="blocks.1.hook_resid_post").reliable


def test_the_end_token_is_part_of_the_language():
    machine = ip.extract_automaton(built.dyck(Dyck(2, 2, 40, complete=True))).machine
    words = ["( [ ] ) </s>", "( [", "( </s>", "( ) </s> (", "</s>"]
    assert [machine.accepts(word) for word in words] == [True, True, False, False, False]


@pytest.mark.parametrize("seed", range(8))
def test_random_machines_come_back(seed):
    rng = random.Random(seed)
    n, k = rng.randint(2, 12), rng.randint(2, 4)
    moves, outputs = ([[rng.randrange(m) for _ in range(k)] for _ in range(n)] for m in (n, 2))
    kinds = [{}, {"outputs": [row[0] for row in outputs]}, {"edge_outputs": outputs}]
    task = Automaton(ip.Machine.from_table(moves, **kinds[seed % 3]), 32, "output")
    assert_exact(ip.extract_automaton(Oracle(task)), task)


def test_states_that_samples_never_reach_are_found():
    machine = ip.Machine.from_regex("[01]*1{18}[01]*")
    task = Automaton(machine, 40, "output", members=0)
    assert not task.sample(2000).targets.any()
    assert_exact(ip.extract_automaton(Oracle(task)), task)


def test_a_label_at_the_end_token_is_read_for_every_prefix():
    found = ip.extract_automaton(Oracle(Balanced(1, 2, 14)))
    verdicts = ip.Machine(**dict(found.machine) | {"output_names": ("reject", "accept")})
    assert found.reliable
    assert verdicts.counterexample(catalogue("balanced-1-2")) is None


@pytest.mark.parametrize(
    ("task", "steps", "methods"),
    [
        (Automaton("flipflop", 16), 120, ["lstar"]),
        (Automaton("gridworld-4", 16), 250, ["lstar"]),
        (Automaton("tomita-2", 16, "output"), 80, METHODS),
        (Automaton("tomita-4", 16, "output"), 200, METHODS),
        (Dyck(2, 2, 16), 200, ["lstar"]),
    ],
)
def test_trained_models_give_their_machine(task, steps, methods):
    run = ip.train(task, TINY, steps=steps, seed=1, precision="fp32", device="cpu", progress=False)
    for method in methods:
        assert_exact(ip.extract_automaton(run, method), task)


def test_the_zoo_gridworld_gives_its_machine():
    run = ip.load("gridworld")
    found = ip.extract_automaton(run)
    assert_exact(found, run.task)
    assert found.moore.counterexample(run.task.machine) is None
    assert found.interval[0] <= found.agreement <= found.interval[1]


@pytest.mark.parametrize("strength", [1, 0.1])
def test_rare_slips_add_no_states(strength):
    def slip(logits, batch):
        digest = (batch.inputs * torch.arange(7, 7 + logits.shape[1]) ** 3).cumsum(1)
        hit = (digest % 151 == 3) & (torch.arange(logits.shape[1]) > 8)
        return logits.where(~hit[..., None], logits.roll(1, 2) * strength)

    task = Automaton("tomita-5", 32, "output")
    found = ip.extract_automaton(Oracle(task, slip), max_states=64)
    assert_exact(found, task)
    assert 0.99 < found.agreement < 0.999


@pytest.mark.parametrize(
    ("task", "method"),
    [
        (Automaton("gridworld-9", 32), "lstar"),
        (Automaton("parity", 32), "clusters"),
        (Dyck(2, 2, 32), "lstar"),
    ],
)
def test_an_untrained_model_gives_nothing_reliable(task, method):
    sizes = {"d_vocab": len(task.vocabulary), "d_output": len(task.classes or task.vocabulary)}
    run = ip.Run(ip.Transformer(ip.ModelConfig(1, 16, 2, n_ctx=32, **sizes)), task)
    found = ip.extract_automaton(run, method)
    assert not found.reliable
    assert found.summary.startswith("Found nothing reliable")
    assert found.settings["tokens_read"] < 200_000


def test_perfect_agreement_with_a_model_that_knows_nothing_is_not_reliable():
    run = built.dyck(Dyck(2, 2, 16))
    run.model.load_weights({name: 0 * value for name, value in run.model.weights().items()})
    found = ip.extract_automaton(run)
    assert (found.agreement, found.doubts) == (1, ("the model forbids no token",))


def test_fewer_symbols_make_the_model_read_less():
    run = built.counter(Automaton("C5", 32))
    found = ip.extract_automaton(run, symbols=2048)
    assert_exact(found, run.task)
    assert found.settings["strings"] == 256  # the 64 in 2,048 symbols cannot establish 98%
    assert found.settings["tokens_read"] < 10_000 + 256 * 32


def test_a_machine_too_large_is_not_passed_off():
    found = ip.extract_automaton(built.dyck(Dyck(2, 6, 32)), max_states=20)
    assert not found.reliable
    assert "limit of 20 states" in found.summary


def test_no_question_is_asked_past_a_forbidden_token():
    found = ip.extract_automaton(built.dyck(Dyck(8, 10, 32)))
    assert "limit of 256 states" in found.summary
    assert found.settings["tokens_read"] < 300_000


def test_the_result_describes_the_model_whatever_the_task_says():
    class Blind(ip.Task):
        vocabulary = ("0", "1")
        classes = ("0", "1", "2")

        def draw(self, n, rng):
            inputs = torch.randint(2, (n, 16), generator=rng)
            return Batch(inputs, torch.zeros_like(inputs))

    model = built.counter(Automaton("C3", 16)).model
    for task, method in zip([Blind(), Automaton("gridworld-3", 16)], METHODS, strict=True):
        found = ip.extract_automaton(ip.Run(model, task), method)
        assert found.machine.counterexample(catalogue("C3")) is None


def test_the_result_shows_and_saves_itself(tmp_path):
    task = Automaton("tomita-3", 16, "output")
    found = ip.extract_automaton(Oracle(task))
    assert (found.moore.kind, found.moore.counterexample(task.machine)) == ("dfa", None)
    assert found.table["chosen"].sum() == 1
    assert found.table.equals(ip.extract_automaton(Oracle(task)).table)
    assert found.plot().axes[0].collections
    assert "of 5 states" in found.save(tmp_path / "found.html").read_text()


def test_misuse_is_named():
    run = built.counter(Automaton("parity", 8))
    both_ways = ip.Transformer(run.model.config.replace(attention_dir="bidirectional"))
    for message, arguments in {
        "lstar, clusters": {"method": "kmeans"},
        "Only method": {"sites": "blocks.0.hook_resid_post"},
        "at most 4,096": {"max_states": 10**6},
        "symbols must be": {"symbols": 10},
        "every position": {"method": "clusters", "sites": "blocks.0.attn.hook_pattern"},
        "real numbers": {"run": ip.load("regression")},
        "causal": {"run": ip.Run(both_ways, run.task)},
        "between the symbols": {"run": built.counter(Automaton("parity", 8, scratchpad=True))},
        "not numbers": {"run": Oracle(run.task, lambda logits, _: logits * torch.nan)},
        "takes a Run": {"run": run.model},
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            ip.extract_automaton(**{"run": run} | arguments)


def test_skipping_zero_weights_changes_no_output_and_yields_to_hooks():
    run = built.prefix_scan(Automaton("S4", length=4))
    quick, batch = skipping_zeros(run), run.task.sample(16)
    assert quick is not run and quick.model.W_E is run.model.W_E
    torch.testing.assert_close(quick.outputs(batch), run.outputs(batch))
    with ip.intervene(run, "blocks.0.mlp.hook_post", 0):
        assert skipping_zeros(run) is run
    dense = run.untrained()
    assert skipping_zeros(dense) is dense
