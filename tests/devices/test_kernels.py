"""What only a real GPU can show: that its kernels give the CPU's answers, and that models learn."""

import copy

import pytest
import torch

import interp as ip
from tests.devices.test_training import MODELS, train
from tests.training.test_train import SMALL, Majority

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU"),
    pytest.mark.filterwarnings("error:Training goes on without a CUDA graph"),
]
SHAPES = MODELS | {
    "plain": {},
    "odd width": {"d_model": 30, "n_heads": 1},
    "hidden query": {"attention_dir": "bidirectional", "mask_query": True},
}


@pytest.mark.parametrize("length", [5, 70])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("mixed", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", SHAPES)
def test_outputs_and_gradients_agree_with_the_cpu(name, mixed, padded, length):
    model = ip.nn.build(ip.ModelConfig(d_vocab=2, n_ctx=length, **SMALL | SHAPES[name])).train()
    tokens = Majority(length=length).sample(3).inputs
    real = torch.arange(length) < torch.tensor([[length], [4], [3]]) if padded else None
    with torch.autocast("cuda", torch.bfloat16, enabled=mixed):
        found = (moved := copy.deepcopy(model).cuda())(tokens, real)
    wanted = model(tokens, real)
    slopes = [
        torch.autograd.grad(outputs.square().sum(), each.embed.W_E)[0]
        for each, outputs in [(moved, found), (model, wanted)]
    ]
    for ours, theirs in [(found, wanted), slopes]:
        assert (ours.cpu() - theirs).norm() <= (0.1 if mixed else 0.005) * theirs.norm()


@pytest.mark.parametrize(
    "model, options",
    [
        ({}, {}),
        ({}, {"compile": True}),
        ({}, {"compile": True, "curriculum": ip.Curriculum({"length": 3}, stages=10, every=10)}),
        ({"architecture": "lstm"}, {}),
    ],
    ids=["default", "compiled", "compiled curriculum", "lstm"],
)
def test_a_model_learns_and_scores_the_same_on_the_cpu(model, options, tmp_path):
    task, settings = ip.tasks.Automaton("flipflop", 12), {"steps": 300, "batch_size": 32}
    run = train(task, model, precision="auto", out=tmp_path, **options, **settings)
    assert run.scores["accuracy"] > 0.9
    on_cpu = ip.load(tmp_path, device="cpu").evaluate().metrics
    assert on_cpu == pytest.approx(run.scores, abs=2e-3)


@pytest.mark.parametrize("together", [True, False, "auto"])
def test_a_sweep_uses_a_process_for_each_gpu(together, tmp_path):
    seeds = {"seed": range(2 * torch.cuda.device_count())}
    task = ip.tasks.Automaton("flipflop", 12)
    runs = ip.sweep(task, seeds, out=tmp_path, steps=300, together=together, progress=False)
    assert (runs.table["status"] == "done").all() and (runs.table["accuracy"] > 0.9).all()
    assert {run.trained_on for run in runs} <= {
        torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())
    }


def test_analyses_agree_with_the_cpu():
    def answers(device):
        dyck, linear = ip.load("dyck", device=device), ip.load("regression", device=device)
        pairs = dyck.task.pairs("top", n=16, length=12)
        return [
            ip.probe(dyck, "depth", max_rows=5000).table["score"].to_numpy(),
            ip.attention(dyck, "([{}])").patterns,
            ip.patch(dyck, pairs).recovered,
            ip.icl.compare(linear, n=64).table["distance"].to_numpy(),
            ip.icl.layers(linear, n=64).table["error"].to_numpy(),
        ]

    torch.testing.assert_close(answers("cuda"), answers("cpu"), atol=0.02, rtol=0)
