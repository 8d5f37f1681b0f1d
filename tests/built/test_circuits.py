import pytest
import torch

import interp as ip
from interp import built
from interp.activations.edge_patching import EdgePatcher
from interp.tasks import Automaton, Dyck

CASES = {
    "dyck-top": (built.dyck, Dyck(3, 4, 24), "top"),
    "dyck-depth": (built.dyck, Dyck(3, 4, 24), "depth"),
    "scan": (built.prefix_scan, Automaton("S3", 12), "state"),
    "counter": (built.counter, Automaton("C3", 12), "state"),
    "flipflop": (built.flipflop, Automaton("flipflop", 12), "state"),
}


@pytest.fixture(params=CASES)
def case(request):
    build, task, variable = CASES[request.param]
    return build(task), variable


def patching(run, clean, corrupt, at=slice(None)):
    """All edges, and a function that gives how far patching some of them moves the logits."""
    patcher = EdgePatcher(run.model, clean, corrupt)
    graph = patcher.graph

    def effect(edges):
        mask = torch.zeros_like(graph.exists)
        for source, destination in edges:
            mask[graph.destinations.index(destination), graph.sources.index(source)] = True
        return (patcher.outputs(mask) - patcher.clean_outputs)[:, at].abs().max()

    return set(graph.names(graph.exists)), effect


@pytest.mark.parametrize("hide", [False, True])
def test_nothing_outside_the_circuit_matters(case, hide):
    run = built.disguise(case[0]) if hide else case[0]
    edges, effect = patching(run, *run.task.sample(64).inputs.split(32))
    assert run.circuit < edges
    assert effect(edges - run.circuit) < 0.1
    assert effect(run.circuit) > 10


def test_every_edge_of_the_circuit_matters(case):
    run, _ = case
    run.model.double()
    inputs = run.task.sample(32).inputs
    clean = run.outputs(inputs).softmax(2)
    writers = {"embed": "blocks.0.hook_resid_pre"}
    for layer in range(run.model.config.n_layers):
        writers |= {f"L{layer}H0": f"blocks.{layer}.hook_attn_out"}
        writers |= {f"L{layer}MLP": f"blocks.{layer}.hook_mlp_out"}
    _, cache = run.model.run_with_cache(inputs)
    for source, destination in run.circuit:
        written = cache[writers[source]]
        if destination == "logits":
            site = f"blocks.{run.model.config.n_layers - 1}.hook_resid_post"
        elif destination.endswith("MLP"):
            site = f"blocks.{destination[1]}.hook_mlp_in"
        else:
            site = f"blocks.{destination[1]}.attn.hook_{destination[-1]}_input"
            written = written[:, :, None]
        with run.model.hooks([(site, lambda x, hook, written=written: x - written)]):
            assert (run.model(inputs).softmax(2) - clean).abs().max() > 0.2, (source, destination)


@pytest.mark.parametrize("hide", [False, True])
def test_circuit_for_is_what_patching_pairs_can_see(case, hide):
    run, variable = case
    run = built.disguise(run, seed=1) if hide else run
    pairs, truth = run.task.pairs(variable, 32, seed=5), run.circuit_for(variable)
    edges, effect = patching(run, pairs.clean, pairs.corrupt, at=pairs.at)
    assert truth <= run.circuit
    assert effect(edges - truth) < 0.1
    silent = {edge for edge in truth if effect([edge]) < 1}
    assert not silent


def test_a_disguise_keeps_the_function_and_hides_the_parts(case):
    run, _ = case
    hidden, batch = built.disguise(run, decoys=3), run.task.sample(32)
    assert hidden.model.config.n_heads == 4
    assert torch.allclose(
        hidden.outputs(batch).softmax(2), run.outputs(batch).softmax(2), atol=1e-3
    )
    for results in ip.record(hidden, batch, "blocks.*.attn.hook_result").values():
        assert results.std(0).amax((0, 2)).min() > 0.01  # every head's output follows the input
    assert (hidden.model.W_U.abs().sum(1) > 0).all()


def test_disguises_follow_their_seed_and_stack():
    run = built.prefix_scan(Automaton("C3", 8))
    one, same, other = (built.disguise(run, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(one.model.W_Q, same.model.W_Q)
    assert one.circuit == same.circuit != other.circuit
    twice = built.disguise(one, decoys=0)
    edges, effect = patching(twice, *run.task.sample(64).inputs.split(32))
    assert effect(edges - twice.circuit) < 0.1


def test_a_disguise_that_rounding_would_spoil_is_refused():
    run = built.counter(Automaton("parity", 16))
    with torch.no_grad():
        run.model.W_pos[:, 0] += 1e7  # an offset that the head takes away again
        run.model.blocks[0].attn.b_V -= 1e7
    with pytest.raises(ValueError, match="Rounding errors"):
        built.disguise(run)
    assert built.disguise(built.BuiltRun(run.model.double(), run.task, run.circuit)).circuit


def test_saving_keeps_weights_and_circuit(case, tmp_path):
    run, variable = built.disguise(case[0]), case[1]
    batch = run.task.sample(4)
    loaded = built.load(run.save(tmp_path))
    assert (loaded.circuit, loaded.task) == (run.circuit, run.task)
    assert loaded.circuit_for(variable) == run.circuit_for(variable)
    for again in (loaded, ip.load(tmp_path)):
        assert torch.equal(again.outputs(batch), run.outputs(batch))


def test_misuse_is_named(tmp_path):
    run = built.counter(Automaton("parity", 8))
    with pytest.raises(ValueError, match="Choose from: state"):
        run.circuit_for("depth")
    with pytest.raises(TypeError, match="hand-built"):
        built.disguise(run.untrained())
    with pytest.raises(ValueError, match="decoys"):
        built.disguise(run, decoys=-1)
    run.save(tmp_path)
    (tmp_path / "circuit.json").write_text("[]")
    with pytest.raises(ValueError, match="does not describe a circuit"):
        built.load(tmp_path)
    run.untrained().save(tmp_path, overwrite=True)
    with pytest.raises(ValueError, match="no hand-built run"):
        built.load(tmp_path)
