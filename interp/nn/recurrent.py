"""Recurrent baselines, which the trainer, recorder and probes take like a transformer."""

import contextlib
from collections.abc import Iterator

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from interp.core.padding import gather_columns, get_column_order, has_padding_before_tokens
from interp.core.seeds import stream
from interp.nn.config import ModelConfig
from interp.nn.hook_point import Hook
from interp.nn.hooked import HookedModel, Inputs, Memory
from interp.nn.layers import Embed, Stream, Unembed, full_precision

CELLS = {"rnn": nn.RNN, "gru": nn.GRU, "lstm": nn.LSTM}


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """Its layers round to TF32, have no gradients in eval mode, and move weights lent to them."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


class RecurrentBlock(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.hook_resid_pre = Hook()
        width = config.d_model
        cell = CELLS[config.architecture](width, width, batch_first=True, device="meta")
        self.cell = cell.to_empty(device="cpu")  # drawing its weights would use the global seed
        self.hook_resid_post = Hook()

    def forward(
        self, x: Stream, memory: Memory, column_order: Int[Tensor, "batch pos"] | None
    ) -> Stream:
        """Run the cell over the columns in `column_order`, which puts the padding last."""
        x = self.hook_resid_pre(x)
        if column_order is not None:
            x = gather_columns(x, column_order)
        with full_precision(x), contextlib.nullcontext() if self.training else _without_cudnn():
            hidden, memory[self] = self.cell(x, memory.get(self))
        if column_order is not None:
            hidden = gather_columns(hidden, column_order.argsort(1))
        return self.hook_resid_post(hidden)


class Recurrent(HookedModel):
    """A stack of RNN, GRU or LSTM layers.

    A layer's input is at `blocks.L.hook_resid_pre` and its hidden state at `hook_resid_post`.
    An edit there reaches the layers above, not the same layer's next step.

    >>> Recurrent(ModelConfig(architecture="lstm", d_vocab=5))(torch.tensor([[1, 2]])).shape
    torch.Size([1, 2, 5])
    """

    @torch.inference_mode(False)
    def __init__(self, config: ModelConfig, seed: int = 0) -> None:
        super().__init__(config)
        if config.architecture not in CELLS:
            raise ValueError(f"A recurrent model's architecture is one of {', '.join(CELLS)}.")
        self.embed = Embed(config)
        self.hook_embed = Hook()
        self.blocks = nn.ModuleList(RecurrentBlock(config) for _ in range(config.n_layers))
        self.unembed = Unembed(config)
        self.reset_parameters(seed)
        self.setup()
        self.eval()

    @torch.no_grad()
    def reset_parameters(self, seed: int = 0) -> None:
        config, rng = self.config, stream(seed, "weights")
        for name, parameter in self.named_parameters():
            fan_in = (config.d_input or 1) if name == "embed.W_E" else 3 * config.d_model
            noise = torch.randn(parameter.shape, generator=rng) * fan_in**-0.5
            parameter.copy_(noise * (parameter.ndim > 1))

    def forward(
        self,
        inputs: Inputs,
        attention_mask: Bool[Tensor, "batch pos"] | None = None,
        *,
        memory: Memory | None = None,
    ) -> Float[Tensor, "batch pos d_output"]:
        """Logits or real values. `attention_mask` is False on padding, at either end."""
        inputs = self.checked(inputs)
        mask, column_order = self.begin_pass(inputs, attention_mask, memory), None
        if mask is not None and has_padding_before_tokens(mask):
            column_order = get_column_order(mask)
        x, memory = self.hook_embed(self.embed(inputs)), {} if memory is None else memory
        for block in self.blocks:
            x = block(x, memory, column_order)
        return self.unembed(x)
