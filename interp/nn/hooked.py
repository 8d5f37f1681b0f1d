"""What every hooked model shares: input validation, padding, sampling and weights."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens.config import TransformerBridgeConfig

from interp.core.limits import require_memory
from interp.core.padding import AttentionMask, infer_attention_mask
from interp.nn.caching import CachingModule
from interp.nn.config import ModelConfig
from interp.nn.generation import generate_tokens

Inputs = Int[Tensor, "batch pos"] | Float[Tensor, "batch pos d_input"]
Memory = dict[Any, Any]  # what each layer keeps about the positions that it has already read


class HookedModel(CachingModule, ABC):
    """A sequence model with TransformerLens hooks, which every tool accepts.

    `config` is its `ModelConfig`; `cfg` describes it to TransformerLens's own tools.

    >>> import interp as ip
    >>> model = ip.load("dyck").model
    >>> isinstance(model, HookedModel), "blocks.0.hook_resid_post" in model.hook_dict
    (True, True)
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if not (config.d_vocab or config.d_input):
            raise ValueError("A model needs d_vocab (for tokens) or d_input (for vectors).")
        size = 4 * config.size * (config.n_layers if config.tied else 1)  # they are tied once made
        require_memory(size, torch.device("cpu"), "This model", "Make it narrower or shallower.")
        self.config = config
        self.bos_id: int | None = None  # `Run` sets it if the start token is also the padding
        self.is_training_step = False  # see `training_step`
        self.tokenizer: Any = None  # a Hugging Face tokenizer, if the model came with one
        self.cfg = TransformerBridgeConfig(
            n_layers=config.n_layers,
            d_model=config.d_model,
            n_heads=config.n_heads,
            d_head=config.head_width,
            d_mlp=config.mlp_width or None,
            n_ctx=config.n_ctx or 2048,
            d_vocab=config.d_vocab or -1,
            d_vocab_out=config.output_width,
            act_fn=config.act_fn,
            attn_only=config.attn_only,
            attention_dir=config.attention_dir,
            normalization_type=config.normalization_type,
            positional_embedding_type="rotary" if config.positions == "rotary" else "standard",
            eps=config.eps,
            device="cpu",
        )

    @abstractmethod
    def forward(
        self,
        inputs: Inputs,
        attention_mask: Bool[Tensor, "batch pos"] | None = None,
        *,
        memory: Memory | None = None,
    ) -> Float[Tensor, "batch pos d_output"]:
        """Logits or real values. Calls that share a `memory` continue one sequence."""

    @abstractmethod
    def reset_parameters(self, seed: int = 0) -> None:
        """Draw the weights that training starts from."""

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return next(self.parameters()).device

    @property
    def predicts_next_token(self) -> bool:
        """Whether the model is causal and has one output for each token id."""
        return self.config.causal and self.config.output_width == self.config.d_vocab

    @torch.inference_mode(False)  # weights created in inference mode could never have gradients
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self.cfg.device, self.cfg.dtype = str(self.device), next(self.parameters()).dtype
        return self

    @contextlib.contextmanager
    def training_step(self) -> Iterator[None]:
        """Skip the input checks, which wait for the device. The padding must come last."""
        vars(self)["is_training_step"] = True
        try:
            yield
        finally:
            vars(self).update(is_training_step=False, current_attention_mask=None)

    def checked(self, inputs: Inputs) -> Inputs:
        """The inputs on the model's device, or an error that says what is wrong with them."""
        vocab, width = self.config.d_vocab, self.config.d_input
        wanted = "integer token ids [batch, pos]" if vocab else f"vectors [batch, pos, {width}]"
        if not isinstance(inputs, Tensor):
            raise TypeError(
                f"This model takes a tensor of {wanted}, not a {type(inputs).__name__}. "
                "For a Batch pass batch.inputs; for text, task.encode(texts).inputs."
            )
        tail = () if vocab else (width,)
        if inputs.ndim < 2 or inputs.shape[2:] != tail or inputs.is_floating_point() == bool(vocab):
            raise ValueError(f"This model takes {wanted}, not {inputs.dtype} {list(inputs.shape)}.")
        if not vocab:
            return inputs.to(next(self.parameters()))
        if self.is_training_step or not inputs.numel():
            return inputs.to(self.device, torch.long)
        if not 0 <= inputs.min() <= inputs.max() < vocab:
            is_token = infer_attention_mask(inputs)
            if len(invalid_ids := inputs[is_token & ((inputs < 0) | (inputs >= vocab))]):
                raise ValueError(
                    f"Token id {invalid_ids[0]} is outside the vocabulary, 0 to {vocab - 1}."
                )
        return inputs.to(self.device, torch.long)

    def infer_attention_mask(self, inputs: Inputs) -> AttentionMask:
        """Return a mask that is false on padding: `config.pad_id`, or the id -1."""
        if inputs.is_floating_point():
            return inputs.new_ones(inputs.shape[:2], dtype=torch.bool)
        return self.get_mask_function()(inputs)

    def get_mask_function(self) -> Callable[[Int[Tensor, "batch pos"]], AttentionMask]:
        """Return `infer_attention_mask` for token ids, without a reference to this model."""
        return partial(
            infer_attention_mask,
            pad_id=self.config.pad_id,
            is_causal=self.config.causal,
            bos_id=getattr(self.tokenizer, "bos_token_id", self.bos_id),
        )

    def begin_pass(
        self, inputs: Inputs, attention_mask: AttentionMask | None, memory: Memory | None
    ) -> AttentionMask | None:
        """Return the attention mask of a forward pass, or None if it has no padding.

        Hooks that select positions read the result from `current_attention_mask`. The inputs are
        appended to `memory["inputs"]`, so that an intervention can recompute the whole sequence.

        Raises:
            ValueError: `attention_mask` has the wrong shape, or is combined with `memory`.
        """
        if memory is not None:
            if attention_mask is not None or not self.config.causal:
                raise ValueError("A memory needs a causal model and no attention mask.")
            memory["inputs"] = (*memory.get("inputs", ()), inputs)
        elif attention_mask is not None:
            if attention_mask.shape != inputs.shape[:2]:
                raise ValueError(
                    f"attention_mask must be {list(inputs.shape[:2])}, "
                    f"not {list(attention_mask.shape)}."
                )
            attention_mask = attention_mask.to(self.device, torch.bool)
        elif not (inputs.is_floating_point() or (self.is_training_step and self.config.causal)):
            attention_mask = self.infer_attention_mask(inputs).to(self.device)
        if attention_mask is not None and not self.is_training_step and attention_mask.all():
            attention_mask = None
        self.set_current_attention_mask(attention_mask)
        return attention_mask

    def set_current_attention_mask(self, attention_mask: AttentionMask | None) -> None:
        """Publish the mask of the pass that is starting, unless that pass is being compiled."""
        if not torch.compiler.is_compiling():
            vars(self)["current_attention_mask"] = attention_mask

    def compute_next_token_loss(
        self, logits: Float[Tensor, "batch pos d_vocab"], tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, ""]:
        """Return TransformerLens's loss: mean next-token cross-entropy, without the padding."""
        if not self.predicts_next_token:
            raise ValueError(
                'return_type="loss" needs a causal model that predicts its own tokens. '
                "For the task's loss, use run.evaluate."
            )
        targets = tokens[:, 1:]
        if (attention_mask := self.current_attention_mask) is not None:
            targets = targets.where(attention_mask[:, 1:] & attention_mask[:, :-1], -100)
        return F.cross_entropy(rearrange(logits[:, :-1], "batch pos id -> batch id pos"), targets)

    @torch.no_grad()
    def generate(
        self,
        tokens: Int[Tensor, "batch pos"],
        max_new_tokens: int,
        *,
        temperature: float = 1.0,
        seed: int = 0,
        stop_id: int | None = None,
    ) -> Int[Tensor, "batch pos+new"]:
        """Continue each sequence by sampling. Temperature 0 takes the argmax.

        Each prompt continues from its last token and keeps its left padding. Sequences that are
        shorter than the longest, or have produced `stop_id`, end in padding. Without a padding
        token, a stopped sequence repeats `stop_id`, and other padding is -1.
        """
        return generate_tokens(self, tokens, max_new_tokens, temperature, seed, stop_id)

    def weights(self) -> dict[str, Tensor]:
        """A copy of every parameter by name, in TransformerLens's shapes. Tied ones appear once."""
        return {name: parameter.detach().clone() for name, parameter in self.named_parameters()}

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Copy in tensors of exactly the names and shapes that `weights` has, or change nothing.

        The prefixes that `torch.compile` and `DataParallel` add to names are ignored.
        """
        given = {re.sub(r"^(_orig_mod\.|module\.)+", "", name): t for name, t in weights.items()}
        own = dict(self.named_parameters())
        faults = [f"{name} is missing" for name in own if name not in given]
        for name, tensor in given.items():
            if name not in own:
                faults.append(f"{name} has no place in the model")
            elif tensor.shape != own[name].shape:
                faults.append(f"{name} is {list(tensor.shape)}, not {list(own[name].shape)}")
        if faults:
            raise ValueError(f"The weights do not fit the model: {'; '.join(faults[:10])}.")
        for name, parameter in own.items():
            parameter.copy_(given[name])

    def rows_at_once(self, length: int) -> int:
        """How many sequences a pass takes: enough to be efficient, few enough to stay in cache."""
        size = length * max(4 * self.config.d_model, self.config.n_heads * length)
        if self.device.type != "cpu":
            return max(1, 2**27 // size)
        return max(1, 2**20 // size, min(4, 2**22 // size))  # a lone sequence leaves threads idle
