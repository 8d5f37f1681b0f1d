"""The hooked transformer."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from interp.core.padding import has_padding_before_tokens
from interp.core.seeds import stream
from interp.nn.attention import Attention, Layout
from interp.nn.config import ModelConfig
from interp.nn.hook_point import Hook
from interp.nn.hooked import HookedModel, Inputs, Memory
from interp.nn.layers import MLP, Embed, PosEmbed, Stream, Unembed, norm
from interp.tasks.task import MAX_LENGTH

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge

PerHead = Float[Tensor, "batch pos head d_model"]


class Block(nn.Module):
    """Attention and then an MLP, each reading the normalised stream and adding to it."""

    hook_out_is_single_residual_stream = True  # TransformerLens's logit lens asks for these two
    mlp_input_includes_attn = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.hook_resid_pre = Hook()
        self.hook_attn_in = Hook()  # [batch, pos, head, d_model]
        self.ln1 = norm(config)
        self.attn = Attention(config)
        self.hook_attn_out = Hook()
        if not config.attn_only:
            self.hook_resid_mid = Hook()
            self.hook_mlp_in = Hook()
            self.ln2 = norm(config)
            self.mlp = MLP(config)
            self.hook_mlp_out = Hook()
        self.hook_resid_post = Hook()

    def forward(self, resid: Stream, layout: Layout) -> Stream:
        resid = self.hook_resid_pre(resid)
        resid = resid + self.hook_attn_out(self._attend(resid, layout))
        if not self.config.attn_only:
            resid = self.hook_resid_mid(resid)
            resid = resid + self.hook_mlp_out(self.mlp(self.ln2(self.hook_mlp_in(resid))))
        return self.hook_resid_post(resid)

    def _attend(self, resid: Stream, layout: Layout) -> Stream:
        normalised = self.ln1(resid)
        hook_all = self.hook_attn_in
        copies = hook_all(resid.unsqueeze(2).expand(-1, -1, self.config.n_heads, -1))

        def per_head(hook: Hook) -> PerHead | None:
            if not (hook_all.live or hook.live):
                return None
            # The norm's own hooks fire once, on the shared stream; their edits reach every head.
            edits = normalised - self.ln1.unhooked(resid)
            return self.ln1.unhooked(hook(copies)) + edits[:, :, None]

        return self.attn(normalised, layout, per_head)


class Transformer(HookedModel):
    """A transformer with TransformerLens's classic hook names and weight shapes.

    It maps token ids [batch, pos] or vectors [batch, pos, d_input] to [batch, pos, d_output].

    >>> model = Transformer(ModelConfig(d_vocab=5, n_ctx=8))
    >>> logits, cache = model.run_with_cache(torch.tensor([[1, 2, 3]]))
    >>> cache["pattern", 0].shape
    torch.Size([1, 4, 3, 3])
    """

    @torch.inference_mode(False)
    def __init__(self, config: ModelConfig, seed: int | None = 0) -> None:
        """With no seed the weights are zero, ready for `load_weights`."""
        super().__init__(config)
        if config.architecture != "transformer":
            raise ValueError(f"This config is for {config.outline}: use ip.nn.build(config).")
        if config.positions == "learned" and not config.n_ctx:
            raise ValueError("Learned positions need n_ctx, the length of the longest input.")
        self.embed = Embed(config)
        self.hook_embed = Hook()
        if config.positions not in ("rotary", "none"):
            self.pos_embed = PosEmbed(config)
            self.hook_pos_embed = Hook()
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.ln_final = norm(config)
        self.unembed = Unembed(config)
        if config.tied:  # the layers share weights, but each keeps its own hooks
            for block in self.blocks[1:]:
                for name, parameter in self.blocks[0].named_parameters():
                    owner, _, field = name.rpartition(".")
                    setattr(block.get_submodule(owner), field, parameter)
        if seed is not None:
            self.reset_parameters(seed)
        self.setup()
        self.eval()

    @torch.no_grad()
    def reset_parameters(self, seed: int = 0) -> None:
        config, rng = self.config, stream(seed, "weights")
        inner = config.init_scale * config.d_model**-0.5
        damped = config.init_scale * (2 * config.n_layers) ** -0.5
        deviations = {
            "W_E": (config.d_input or 1) ** -0.5,
            "W_pos": 0.3,
            **dict.fromkeys(["W_Q", "W_K", "W_V", "W_in"], inner),
            "W_O": damped * (config.n_heads * config.head_width) ** -0.5,
            "W_out": damped * max(config.mlp_width, 1) ** -0.5,
            "W_U": 0.5 * config.d_model**-0.5,
        }
        for name, parameter in self.named_parameters():
            field = name.rpartition(".")[2]
            if field in deviations:
                parameter.copy_(torch.randn(parameter.shape, generator=rng) * deviations[field])
            else:
                parameter.fill_(field == "w")
        if config.positions == "scalar":
            self.W_E[:, -1] = 0
        if config.raw_stream:
            self.W_E.copy_(torch.eye(config.d_model))
            self.W_U.zero_()[-1] = -1

    def forward(
        self,
        inputs: Inputs,
        attention_mask: Bool[Tensor, "batch pos"] | None = None,
        *,
        memory: Memory | None = None,
        layout: Layout | None = None,
        return_type: str | None = "logits",
    ) -> Float[Tensor, "batch pos d_output"]:
        """Logits or real values. `attention_mask` is False on padding, at either end.

        Calls that share a `memory` continue one sequence. A `layout` replaces both, to set every
        position and visible key by hand. `return_type="loss"` gives the next-token loss instead.
        """
        if return_type not in ("logits", "loss", None):
            raise ValueError(f'return_type must be "logits", "loss" or None, not {return_type!r}.')
        inputs = self.checked(inputs)
        if layout is None:
            layout = self.layout(inputs, attention_mask, memory)
        else:
            self.set_current_attention_mask(None)
        resid = self.embed(inputs)
        if self.config.positions == "scalar":  # the last coordinate holds the position alone
            resid = F.pad(resid[..., :-1], (0, 1))
        resid = self.hook_embed(resid)
        if self.config.positions not in ("rotary", "none"):
            placed = self.pos_embed(layout.positions).to(resid.dtype)
            resid = resid + self.hook_pos_embed(placed.expand_as(resid))
        for block in self.blocks:
            resid = block(resid, layout)
        outputs = self.unembed(self.ln_final(resid))
        return self.compute_next_token_loss(outputs, inputs) if return_type == "loss" else outputs

    def layout(
        self,
        inputs: Inputs,
        attention_mask: Bool[Tensor, "batch pos"] | None = None,
        memory: Memory | None = None,
    ) -> Layout:
        """The positions and visible keys of an ordinary forward pass."""
        config, length = self.config, inputs.shape[1]
        start = 0 if memory is None else memory.get("length", 0)
        if config.positions == "learned" and start + length > (config.n_ctx or 0):
            raise ValueError(
                f"The input has {start + length} positions, but this model has learned only "
                f"{config.n_ctx}. Other kinds of positions have no such limit."
            )
        if length > MAX_LENGTH and config.attention == "softmax" and not config.window:
            raise ValueError(
                f"The input has {length:,} positions, and full softmax attention takes at most "
                f"{MAX_LENGTH:,}, as its work grows with their square."
            )
        mask = self.begin_pass(inputs, attention_mask, memory)
        if memory is not None:
            memory["length"] = start + length
        index = torch.arange(start, start + length, device=self.device)
        if mask is not None and config.causal and not self.is_training_step:
            # No token attends to later padding, so the unmasked kernels are exact.
            mask = mask if has_padding_before_tokens(mask) else None
        if mask is None:
            visible = (index < length - 1)[None, None] if config.mask_query else None
            return Layout(index[None], visible, memory)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        if config.causal:  # padding sees itself, so that no row of a pattern is empty
            return Layout(
                positions, mask[:, None] & (index <= index[:, None]) | (index == index[:, None])
            )
        if config.mask_query:
            mask = mask & (positions < positions[:, -1:])
        return Layout(positions, mask[:, None])

    def to_bridge(self) -> "TransformerBridge":
        """A TransformerLens native model with a copy of the weights, if it can express them."""
        from interp.nn.bridge import to_bridge

        return to_bridge(self)

    # What follows is what TransformerLens's own tools ask of a model.

    def _stacked(self, name: str) -> Tensor:
        return torch.stack([block.get_parameter(name) for block in self.blocks])

    W_E = property(lambda self: self.embed.W_E, doc="[d_vocab or d_input, d_model]")
    W_pos = property(lambda self: self.pos_embed.W_pos, doc="[n_ctx, d_model]")
    W_U = property(lambda self: self.unembed.W_U, doc="[d_model, d_output]")
    b_U = property(lambda self: self.unembed.b_U, doc="[d_output]")
    W_Q = property(lambda self: self._stacked("attn.W_Q"), doc="[layer, head, d_model, d_head]")
    W_K = property(lambda self: self._stacked("attn.W_K"), doc="[layer, head, d_model, d_head]")
    W_V = property(lambda self: self._stacked("attn.W_V"), doc="[layer, head, d_model, d_head]")
    W_O = property(lambda self: self._stacked("attn.W_O"), doc="[layer, head, d_head, d_model]")
    W_in = property(lambda self: self._stacked("mlp.W_in"), doc="[layer, d_model, d_mlp]")
    W_out = property(lambda self: self._stacked("mlp.W_out"), doc="[layer, d_mlp, d_model]")

    def accumulated_bias(
        self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True
    ) -> Float[Tensor, " d_model"]:
        """The sum of the output biases before a layer, or before its MLP."""

        def biases() -> Iterator[Tensor]:
            for index, block in enumerate(self.blocks[: layer + mlp_input]):
                yield block.get_parameter("attn.b_O")
                if index < layer and include_mlp_biases and not self.config.attn_only:
                    yield block.get_parameter("mlp.b_out")

        return sum(biases(), torch.zeros_like(self.W_U[:, 0]))

    def tokens_to_residual_directions(
        self, tokens: int | Int[Tensor, "..."]
    ) -> Float[Tensor, "... d_model"]:
        """The unembedding vector of each output id."""
        return self.W_U.T[tokens]

    def to_tokens(
        self, tokens: Int[Tensor, "batch pos"] | str, prepend_bos: bool = True, **_: Any
    ) -> Int[Tensor, "batch pos"]:
        """Token ids as they are, or one text by the model's tokenizer if it has one."""
        if isinstance(tokens, str) and self.tokenizer is not None:
            start = [self.tokenizer.bos_token_id] if prepend_bos else []
            ids = start + self.tokenizer.encode(tokens, add_special_tokens=False)
            return self.checked(torch.tensor([ids], dtype=torch.long))
        return self.checked(tokens)  # type: ignore[arg-type]

    def set_use_attn_result(self, on: bool) -> None:
        """Whether a cache of everything includes `hook_result`."""
        self.cfg.use_attn_result = on

    def set_use_split_qkv_input(self, on: bool) -> None:
        """Whether a cache of everything includes `hook_q_input`, and those of k and v."""
        self.cfg.use_split_qkv_input = on

    def set_use_attn_in(self, on: bool) -> None:
        """Whether a cache of everything includes `hook_attn_in`."""
        self.cfg.use_attn_in = on

    def set_use_hook_mlp_in(self, on: bool) -> None:
        """Whether a cache of everything includes `hook_mlp_in`."""
        self.cfg.use_hook_mlp_in = on
