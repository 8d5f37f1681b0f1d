"""The settings of a model."""

from typing import Literal, Self

from pydantic import Field, model_validator

from interp.core.config import Config


class ModelConfig(Config):
    """An architecture. Training fills in the sizes of the inputs and outputs from the task.

    >>> ModelConfig(n_layers=1, d_model=32, attention="linear", attn_only=True).head_width
    8
    """

    n_layers: int = Field(2, ge=1, le=1000)
    d_model: int = Field(64, ge=1, le=2**15)
    n_heads: int = Field(4, ge=1, le=1024)
    d_head: int | None = Field(None, ge=1)  # d_model / n_heads if not given
    d_mlp: int | None = Field(None, ge=1)  # 4 * d_model if not given
    attn_only: bool = False
    act_fn: Literal["gelu", "gelu_new", "relu", "silu"] = "gelu"
    normalization_type: Literal["LNPre", "LN", "RMSPre", "RMS"] | None = "LNPre"
    eps: float = Field(1e-5, gt=0)
    attention: Literal["softmax", "linear", "kernel"] = "softmax"
    attention_dir: Literal["causal", "bidirectional"] = "causal"
    mask_query: bool = False  # nothing attends to the last position, as in von Oswald et al.
    positions: Literal["learned", "sinusoidal", "rotary", "scalar", "none"] = "learned"
    position_scale: float | None = Field(None, gt=0)  # the N of position / N; n_ctx if not given
    tied: bool = False  # every layer uses the first one's weights
    bias: bool = True
    raw_stream: bool = False  # the stream is the input itself; the output, minus its last entry
    architecture: Literal["transformer", "rnn", "gru", "lstm"] = "transformer"
    init_scale: float = Field(1.0, ge=0)  # multiplies the initial weights of the blocks

    d_vocab: int | None = Field(None, ge=1)  # for token inputs
    d_input: int | None = Field(None, ge=1)  # for vector inputs
    d_output: int | None = Field(None, ge=1)  # classes or real values; d_vocab if not given
    n_ctx: int | None = Field(None, ge=1)  # the longest input, a limit only for learned positions
    pad_id: int | None = Field(None, ge=0)
    window: int | None = Field(None, ge=1)  # a query sees keys fewer than this many positions away

    @property
    def head_width(self) -> int:
        """`d_head`, or its default."""
        return self.d_head or max(1, self.d_model // self.n_heads)

    @property
    def mlp_width(self) -> int:
        """`d_mlp`, or its default. Zero if there are no MLPs."""
        return 0 if self.attn_only else self.d_mlp or 4 * self.d_model

    @property
    def output_width(self) -> int:
        """`d_output`, or its default."""
        return self.d_output or self.d_vocab or 1

    @property
    def size(self) -> int:
        """How many weights the matrices have, which is nearly all of them."""
        ends = (self.d_vocab or self.d_input or 0) + self.output_width
        if self.architecture == "transformer":
            layer = 4 * self.n_heads * self.head_width + 2 * self.mlp_width
            ends += (self.n_ctx or 0) * (self.positions == "learned")
        else:
            layer = {"rnn": 2, "gru": 6, "lstm": 8}[self.architecture] * self.d_model
        return self.d_model * (ends + layer * (1 if self.tied else self.n_layers))

    @property
    def causal(self) -> bool:
        """Whether a position sees only itself and earlier ones."""
        return self.attention_dir == "causal"

    @property
    def outline(self) -> str:
        """The architecture in a few words."""
        kind = self.attention if self.architecture == "transformer" else self.architecture.upper()
        return f"{self.n_layers}x{self.d_model} {kind}" + (
            f", window {self.window}" * bool(self.window)
        )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.architecture != "transformer":
            if not self.causal or self.tied or self.raw_stream or self.window:
                raise ValueError(
                    "a recurrent model is causal, and has no tied layers, window or raw stream"
                )
        elif self.d_head is None and self.d_model % self.n_heads:
            raise ValueError(
                f"d_model={self.d_model} is not a multiple of n_heads={self.n_heads}: "
                "change one of them, or give d_head"
            )
        if self.positions == "rotary" and self.head_width % 2:
            raise ValueError(f"rotary positions need an even d_head, not {self.head_width}")
        if self.d_vocab and self.d_input:
            raise ValueError("give d_vocab for tokens or d_input for vectors, not both")
        if self.mask_query and self.causal:
            raise ValueError('mask_query needs attention_dir="bidirectional"')
        if self.mask_query and self.window == 1:
            raise ValueError("with mask_query and window=1 the last position would see nothing")
        if self.raw_stream and (
            self.d_vocab or self.d_input not in (None, self.d_model) or self.output_width != 1
        ):
            raise ValueError("raw_stream needs vector inputs of width d_model and one output")
        return self
