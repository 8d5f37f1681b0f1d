"""The faults that these tests must catch. On a GPU, this checks the simulation's rules."""

import numpy as np
import pytest
import torch

from interp.core.devices import no_waiting

ONES = torch.ones(3)
FAULTS = {
    "a stray tensor": lambda x: x + ONES,
    "a stray factory": lambda x: x * torch.arange(3),
    "a stray scalar in a list": lambda x: torch.stack([x[0], ONES[0]]),
    "a stray index": lambda x: x.gather(0, ONES.long()),
    "a GPU index into a CPU tensor": lambda x: ONES[x.long()],
    "a CPU value at GPU indices": lambda x: x.__setitem__(x.long(), ONES),
    "adding into a CPU scalar": lambda x: torch.zeros(()).add_(x[0]),
    "numpy": lambda x: x.numpy(),
    "an array": np.asarray,
    "a CPU generator": lambda x: x.normal_(generator=torch.Generator()),
    "a GPU generator": lambda x: torch.rand(3, generator=torch.Generator("cuda")),
    "a product of integers": lambda x: x.long()[None] @ x.long()[:, None],
    "an LSTM's backward pass in eval mode": lambda x: (
        torch.nn.LSTM(3, 2).cuda().eval()(x[None])[0].sum().backward()
    ),
}
WAITS = {
    "item": lambda x: x.sum().item(),
    "a branch": lambda x: bool(x.all()),
    "a list": lambda x: x.tolist(),
    "a copy to the host": lambda x: x.cpu(),
    "a copy from the host": lambda x: ONES.to(x.device),
    "a new tensor": lambda x: torch.tensor([1.0], device=x.device),
    "a mask": lambda x: x[x > 0],
    "a list of indices": lambda x: x[[0, 2]],
    "a number at indices": lambda x: x.__setitem__(x.long(), 1),
    "unique": lambda x: x.unique(),
    "a checked factorisation": lambda x: torch.linalg.cholesky(x.diag()),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_raises(name):
    x = torch.ones(3, device="cuda")
    with pytest.raises((RuntimeError, TypeError), match=r"device|(?i:cuda|cudnn)"):
        FAULTS[name](x)


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_raises_only_where_it_is_forbidden(name):
    x = torch.ones(3, device="cuda")
    WAITS[name](x)
    with no_waiting(), pytest.raises(RuntimeError, match="synchronizing"):
        WAITS[name](x)


def test_what_cuda_allows_passes():
    x = torch.ones(3, device="cuda", requires_grad=True)
    with no_waiting():
        (slope,) = torch.autograd.grad((x * ONES.sum()).where(x > 0, 0).sum(), x)
        slope[1:] = 0
    assert slope.is_cuda and not ONES.is_cuda and not slope.cpu().is_cuda
    assert slope[torch.tensor([0, 2])].tolist() == [3, 0]


def test_a_graph_does_nothing_until_replayed_and_then_reads_tensors_but_not_python():
    total, x = torch.zeros(2, device="cuda"), torch.ones(2, device="cuda")
    graph, scale = torch.cuda.CUDAGraph(), 2
    with torch.cuda.graph(graph):
        total += x * scale
    assert total.tolist() == [0, 0]
    graph.replay()
    x[1:], scale = 5, 100
    graph.replay()
    assert total.tolist() == [4, 12]
