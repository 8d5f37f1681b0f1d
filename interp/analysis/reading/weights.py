"""QK and OV circuits, and how much of one head's output the next can read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import FactoredMatrix

from interp.activations.edges import Graph, transformer
from interp.analysis.entry import validate_arguments
from interp.core.limits import require_memory, unknown
from interp.core.result import Result
from interp.core.seeds import stream
from interp.nn.layers import NoNorm, Norm
from interp.tasks import Task
from interp.training import Run
from interp.training.run import require_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ROTATIONS = 200


@dataclass(frozen=True, repr=False)
class Composition(Result):
    """`qk` and `ov` are [layer, head, d_model, d_model], with each layer's norm folded in.

    `full_qk` is [layer, head, query input, key input] and `full_ov` is [layer, head, input,
    output]. All four are `FactoredMatrix`es. The table has a row for each edge between heads: its
    composition `score`, the `chance` score when the source is rotated at random, and the `ceiling`
    below which all edges stay at once in 95% of such rotations.
    """

    table: pd.DataFrame
    qk: FactoredMatrix
    ov: FactoredMatrix
    full_qk: FactoredMatrix
    full_ov: FactoredMatrix
    heads: list[str]
    task: Task
    settings: Mapping[str, Any]

    @property
    def summary(self) -> str:
        if self.table.empty:
            return "No head of a one-layer model reads another. See .qk, .ov and .plot_head(name)."
        best, above = self.table.iloc[0], int(self.table["above_chance"].sum())
        return (
            f"{above} of {len(self.table)} edges between heads compose more than random rotations "
            f"do. The strongest is {best['source']} → {best['destination']}, at "
            f"{best['score']:.2f} against {best['chance']:.2f} by chance. Weights show what a head "
            "could read; find_circuit shows what it uses."
        )

    def _brief(self) -> pd.DataFrame | None:
        return None if self.table.empty else self.table.head(10)

    def plot(self, ax: Any = None) -> "Figure":
        """Q, K and V composition in three panels; for one layer, the first head's circuits."""
        from interp.views.reading import composition_grids

        if self.table.empty:
            return self.plot_head(self.heads[0], ax)
        return composition_grids(self.table, self.heads, ax)

    def plot_head(self, head: str, ax: Any = None) -> "Figure":
        """The full QK and OV circuits of a head such as "L1H0", in two panels."""
        from interp.views.reading import head_circuits

        if head not in self.heads:
            raise unknown("head", head, self.heads)
        index = divmod(self.heads.index(head), self.qk.shape[1])
        qk, ov = ((each.A[index] @ each.B[index]).cpu() for each in (self.full_qk, self.full_ov))
        inputs = self.task.vocabulary
        return head_circuits(head, qk, ov, inputs, self.task.classes or inputs, ax)


def folded(
    norm: Norm | NoNorm, W: Float[Tensor, "... d_model d_out"]
) -> Float[Tensor, "... d_model d_out"]:
    """The matrix that does the norm's centring and gain, then W. The scale and bias remain."""
    if isinstance(norm, NoNorm):
        return W
    W = W if norm.w is None else norm.w[:, None] * W
    return W - W.mean(-2, keepdim=True) if norm.centres else W


@validate_arguments()
@torch.no_grad()
def composition(run: Run, *, seed: int = 0) -> Composition:
    """Every head's QK and OV circuits, and the Q, K and V composition of Elhage et al. (2021).

    A score is ‖OV · R‖ / (‖OV‖ ‖R‖) in the Frobenius norm, where R is the later head's QK, its
    transpose, or its OV. With rotary positions, QK is that of a query and key at one position.

    >>> import interp as ip
    >>> found = composition(ip.load("dyck"))
    >>> found.full_ov[1, 0].AB.shape
    torch.Size([19, 19])
    """
    require_run(run, "composition")
    model = transformer(run.model, "composition")
    config, heads = model.config, Graph(model.config).heads
    size = 12 * len(heads) ** 2 * (min(config.head_width, config.d_model) ** 2 + ROTATIONS)
    require_memory(size, model.device, "Composition between all heads", "Use a smaller model.")
    blocks: Any = model.blocks
    Q, K, V = (
        torch.stack([folded(block.ln1, getattr(block.attn, name)) for block in blocks]).float()
        for name in ("W_Q", "W_K", "W_V")
    )
    visible = torch.eye(config.d_model, device=model.device)  # the part that later norms let by
    if (config.normalization_type or "").startswith("LN"):
        visible -= 1 / config.d_model
    qk, ov = FactoredMatrix(Q, K.mT), FactoredMatrix(V, model.W_O.float() @ visible)

    W_E, W_U = model.W_E.detach().float(), folded(model.ln_final, model.W_U).detach().float()
    return Composition(
        _table(qk, ov, visible, heads, seed),
        qk,
        ov,
        FactoredMatrix(W_E @ qk.A, qk.B @ W_E.T),
        FactoredMatrix(W_E @ ov.A, ov.B @ W_U),
        heads,
        run.task,
        {"rotations": ROTATIONS, "seed": seed},
    )


def _table(
    qk: FactoredMatrix,
    ov: FactoredMatrix,
    visible: Float[Tensor, "d_model d_model"],
    heads: list[str],
    seed: int,
) -> pd.DataFrame:
    layers = torch.arange(len(heads)) // qk.shape[1]
    exists = (layers[:, None] < layers).expand(3, -1, -1)
    edges = [(heads[s], f"{heads[h]}.{'qkv'[kind]}") for kind, s, h in exists.nonzero().tolist()]
    table = pd.DataFrame(edges, columns=["source", "destination"])
    if not edges:
        return table.reindex(columns=[*table, "score", "chance", "ceiling", "above_chance"])
    writes = ov.collapse_l().flatten(0, 1)
    reads = torch.stack([each.collapse_r().flatten(0, 1) for each in (qk, qk.T, ov)])
    rng, turn = stream(seed, "rotations"), torch.empty(visible.shape)
    turns = (torch.nn.init.orthogonal_(turn, generator=rng) for _ in range(ROTATIONS))
    null = torch.stack([_scores(writes @ R.to(visible) @ visible, reads)[exists] for R in turns])
    first, second = null.chunk(2)  # one half sets each edge's scale, the other how far chance goes
    chance, spread = first.mean(0), first.std(0).clamp(min=1e-6)
    ceiling = chance + spread * ((second - chance) / spread).amax(1).quantile(
        0.95, interpolation="higher"
    )
    score = _scores(writes, reads)[exists]
    table[["score", "chance", "ceiling"]] = torch.stack([score, chance, ceiling], 1).numpy()
    table["above_chance"] = (score > ceiling + 1e-5).numpy()
    return table.sort_values("score", ascending=False, ignore_index=True)


def _scores(
    writes: Float[Tensor, "source rank d_model"], reads: Float[Tensor, "kind head d_model rank"]
) -> Float[Tensor, "kind source head"]:
    """Zero where a head's matrix is zero."""
    norm = torch.linalg.matrix_norm
    both = norm(torch.einsum("sam,khmb->kshab", writes, reads))
    return (both / norm(writes)[:, None] / norm(reads)[:, None]).nan_to_num(0, 0).cpu()
