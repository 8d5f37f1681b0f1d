"""Embeddings, norms and MLPs, with TransformerLens's classic names and shapes."""

import functools
import math

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.nn.config import ModelConfig
from interp.nn.hook_point import Hook
from interp.nn.hooked import Inputs

Stream = Float[Tensor, "batch pos d_model"]
_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_new": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


def weight(*shape: int, learned: bool = True) -> nn.Parameter:
    """A parameter that starts at zero, and stays there unless it is `learned`."""
    return nn.Parameter(torch.zeros(shape), requires_grad=learned)


def affine(
    x: Float[Tensor, "batch pos d_in"], W: Float[Tensor, "d_in d_out"], b: Float[Tensor, " d_out"]
) -> Float[Tensor, "batch pos d_out"]:
    """x @ W + b.

    On a CPU with AVX-512, a large float32 product runs as a 1x1 convolution. That goes to oneDNN,
    which uses those units on every make of processor, as the BLAS library does not. The dilation
    changes nothing, except that torch then picks oneDNN on a single thread too.
    """
    large = _AVX512 and x.is_cpu and x.numel() >= 768 * W.shape[0] and min(W.shape) >= 32
    if large and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
        image = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
        product = F.conv2d(image, W.T[:, :, None, None], b, dilation=2)
        return product.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
    return F.linear(x, W.T, b)


def full_precision(x: Tensor) -> torch.autocast:
    """A context without mixed precision, for real-valued inputs and outputs."""
    return torch.autocast(x.device.type, enabled=False)


class Embed(nn.Module):
    """A table for token ids, or an affine map for vectors."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        learned = not config.raw_stream
        self.W_E = weight(config.d_vocab or config.d_input or 0, config.d_model, learned=learned)
        if config.d_input:
            self.b_E = weight(config.d_model, learned=learned and config.bias)

    def forward(self, inputs: Inputs) -> Stream:
        if not inputs.is_floating_point():
            return F.embedding(inputs.clamp(min=0), self.W_E)  # padding may have the id -1
        with full_precision(inputs):
            return F.linear(inputs, self.W_E.T, self.b_E)


class PosEmbed(nn.Module):
    """The vector that is added to the stream at each position."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        if config.positions == "learned":
            self.W_pos = weight(config.n_ctx or 0, config.d_model)

    def forward(self, positions: Int[Tensor, "*batch pos"]) -> Float[Tensor, "*batch pos d_model"]:
        config = self.config
        if config.positions == "learned":
            return F.embedding(positions, self.W_pos)
        if config.positions == "scalar":
            scale = config.position_scale or config.n_ctx or 1
            return F.pad(positions[..., None] / scale, (config.d_model - 1, 0))
        turns = angles(positions, config.d_model)
        interleaved = rearrange([turns.sin(), turns.cos()], "phase ... pair -> ... (pair phase)")
        return interleaved[..., : config.d_model]


def angles(positions: Int[Tensor, "*batch pos"], width: int) -> Float[Tensor, "*batch pos pairs"]:
    """position / 10000^(2i / width) for each pair i of coordinates."""
    steps = torch.arange(0, width, 2, device=positions.device)
    return positions[..., None] * (steps * (-math.log(10000) / width)).exp()


class Norm(nn.Module):
    """LayerNorm or RMSNorm. The gain and bias, if any, come after `hook_normalized`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        kind = config.normalization_type or ""
        self.centres, self.eps = kind.startswith("LN"), config.eps
        self.w = weight(config.d_model) if kind in ("LN", "RMS") else None
        self.b = weight(config.d_model, learned=config.bias) if kind == "LN" else None
        self.hook_scale = Hook()  # [batch, pos, 1]
        self.hook_normalized = Hook()  # [batch, pos, d_model]

    def unhooked(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        if self.centres:
            return F.layer_norm(x, x.shape[-1:], self.w, self.b, self.eps)
        return F.rms_norm(x, x.shape[-1:], self.w, self.eps)

    def forward(self, x: Stream) -> Stream:
        if not (self.hook_scale.live or self.hook_normalized.live):
            return self.unhooked(x)
        if self.centres:
            x = x - x.mean(-1, keepdim=True)
        scale = self.hook_scale((x.square().mean(-1, keepdim=True) + self.eps).sqrt())
        x = self.hook_normalized(x / scale)
        x = x if self.w is None else x * self.w
        return x if self.b is None else x + self.b


class NoNorm(nn.Identity):
    def unhooked(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        return x


def norm(config: ModelConfig) -> Norm | NoNorm:
    return Norm(config) if config.normalization_type else NoNorm()


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.W_in = weight(config.d_model, config.mlp_width)
        self.b_in = weight(config.mlp_width, learned=config.bias)
        self.W_out = weight(config.mlp_width, config.d_model)
        self.b_out = weight(config.d_model, learned=config.bias)
        self.act_fn = config.act_fn
        self.hook_pre = Hook()  # [batch, pos, d_mlp]
        self.hook_post = Hook()  # [batch, pos, d_mlp]

    def forward(self, x: Stream) -> Stream:
        pre = self.hook_pre(affine(x, self.W_in, self.b_in))
        return affine(self.hook_post(ACTIVATIONS[self.act_fn](pre)), self.W_out, self.b_out)  # type: ignore[operator]


class Unembed(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        learned = not config.raw_stream
        self.W_U = weight(config.d_model, config.output_width, learned=learned)
        self.b_U = weight(config.output_width, learned=learned and config.bias)

    def forward(self, x: Stream) -> Float[Tensor, "batch pos d_output"]:
        with full_precision(x):
            return F.linear(x.to(self.W_U.dtype), self.W_U.T, self.b_U)
