import functools

import pytest
import torch

import interp as ip
from interp.training.compilation import compile_blocks, compile_first_shape
from interp.training.loop import Loop
from interp.training.train import fresh_run
from tests.training.test_train import SMALL, TASK, train

STAGE_COUNT = 10  # above Dynamo's default limit of 8 compilations for one function
CURRICULUM = ip.Curriculum({"length": 3}, stages=STAGE_COUNT, every=1)


@pytest.fixture
def graph_call_counts(monkeypatch):
    """Replace the compiler backend. The list has the number of calls to each compiled graph."""
    counts = []

    def compile_graph(graph, example_inputs):
        index = len(counts)
        counts.append(0)

        def run_graph(*args):
            counts[index] += 1
            return graph(*args)

        return run_graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=compile_graph))
    torch.compiler.reset()
    return counts


def test_one_graph_serves_every_layer_and_curriculum_stage(graph_call_counts):
    model = SMALL | {"n_layers": 3, "positions": "rotary"}
    settings = {"steps": STAGE_COUNT, "curriculum": CURRICULUM, "precision": "fp32"}
    compiled, eager = (train(model=model, compile=on, **settings) for on in (True, False))
    assert graph_call_counts == [3 * (STAGE_COUNT + 1)]  # one pass is the warm-up
    torch.testing.assert_close(compiled.losses, eager.losses)


def test_batched_seeds_are_compiled_for_the_final_curriculum_stage_only(graph_call_counts):
    settings = {"batch_size": 2, "curriculum": CURRICULUM, "precision": "fp32"}
    loop = Loop(*(fresh_run(TASK, SMALL, None, seed, settings) for seed in (0, 1)), compile=True)
    loop.stepper.model.train()
    for _ in range(STAGE_COUNT):
        loop.advance()
    assert graph_call_counts == [2]  # the warm-up and the last step


def test_earlier_compilations_in_the_process_do_not_disable_later_ones(graph_call_counts):
    def double(tensor):
        return 2 * tensor

    for rank in range(STAGE_COUNT):
        compile_first_shape(double)(torch.ones([2] * rank))
    assert graph_call_counts == [1] * STAGE_COUNT


def test_an_error_in_the_forward_pass_leaves_the_blocks_uncompiled(graph_call_counts):
    model = fresh_run(TASK, SMALL).model
    with pytest.raises(ValueError, match="positions"):
        compile_blocks(model, dynamic_length=False)(torch.zeros(1, 99, dtype=torch.long))
    model(TASK.sample(1).inputs)
    assert not graph_call_counts
