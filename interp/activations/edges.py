"""A transformer as a graph of edges through the residual stream."""

import torch
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor

from interp.activations.sites import Site
from interp.nn import HookedModel, ModelConfig, Transformer

Edge = tuple[str, str]
Mask = Bool[Tensor, "destination source"]


def transformer(model: HookedModel, tool: str) -> Transformer:
    """The model, if it has attention heads and a residual stream."""
    if not isinstance(model, Transformer):
        raise ValueError(
            f"{tool} needs a transformer, but a {model.config.outline} model has no attention "
            "heads and no stream that is a sum of parts."
        )
    return model


class Graph:
    """Whatever writes to the stream is a source, and whatever reads it later is a destination.

    Both lists are in the order of computation. `exists[d, s]` says whether there is an edge, and
    `owner[d]` is the number of the source that d belongs to; "logits" has the one past the last.

    >>> Graph(ModelConfig(n_layers=1, n_heads=1, attn_only=True)).destinations
    ['L0H0.q', 'L0H0.k', 'L0H0.v', 'logits']
    """

    def __init__(self, config: ModelConfig) -> None:
        self.sources = ["embed"]
        rows = []  # a destination's name, owner and layer, and how many sources precede it
        for layer in range(config.n_layers):
            before = len(self.sources)
            self.sources += [f"L{layer}H{head}" for head in range(config.n_heads)]
            after = len(self.sources)
            for kind in "qkv":
                heads = range(before, after)
                rows += [(f"{self.sources[h]}.{kind}", h, layer, before) for h in heads]
            if not config.attn_only:
                self.sources.append(f"L{layer}MLP")
                rows.append((self.sources[-1], after, layer, after))
        rows.append(("logits", len(self.sources), config.n_layers, len(self.sources)))
        self.destinations, self.owner, self.layer, upstream = map(list, zip(*rows, strict=True))
        self.exists = torch.arange(len(self.sources)) < torch.tensor(upstream)[:, None]
        self.heads = [name for name in self.sources if "H" in name]

    def names(self, mask: Mask) -> list[Edge]:
        """The (source, destination) of each edge in the mask."""
        return [(self.sources[s], self.destinations[d]) for d, s in mask.nonzero().tolist()]

    def connected(self, mask: Mask) -> Mask:
        """The edges that lie on a path from "embed" to "logits". No others can matter."""
        feeds = torch.zeros(len(self.sources) + 1, len(self.sources) + 1)
        feeds[:, :-1].index_add_(0, torch.tensor(self.owner), mask.float())
        fed, heard = torch.zeros(2, len(feeds))
        fed[0] = heard[-1] = 1
        for _ in range(2 * self.layer[-1] + 1):
            fed, heard = (fed + feeds @ fed).sign(), (heard + heard @ feeds).sign()
        return mask & fed[:-1].bool() & heard[self.owner, None].bool()


def written(
    model: Transformer, site: Site, activation: Float[Tensor, "batch pos ..."]
) -> Float[Tensor, "source batch pos d_model"]:
    """What each head at a `hook_z`, or the one source at another site, adds to the stream."""
    if site.head_axis is None:
        return activation[None]
    W_O = model.get_parameter(site.name.replace("hook_z", "W_O")).detach()
    outputs = rearrange(activation, "batch pos head d_head -> head (batch pos) d_head") @ W_O
    return rearrange(outputs, "head (batch pos) d -> head batch pos d", batch=len(activation))


def writers(model: Transformer) -> tuple[list[Site], list[Site]]:
    """The sites that sum to "embed", and those that `written` turns into the other sources."""
    return (
        [Site(name) for name in model.hook_dict if name in ("hook_embed", "hook_pos_embed")],
        [
            Site(name)
            for layer in range(model.config.n_layers)
            for name in (f"blocks.{layer}.attn.hook_z", f"blocks.{layer}.hook_mlp_out")
            if name in model.hook_dict
        ],
    )


def components(model: HookedModel) -> dict[str, Site]:
    """Where each head and MLP writes, by its name in circuit diagrams."""
    config, found = model.config, {}
    for layer in range(config.n_layers if isinstance(model, Transformer) else 0):
        for head in range(config.n_heads):
            found[f"L{layer}H{head}"] = Site(f"blocks.{layer}.attn.hook_z", head)
        if not config.attn_only:
            found[f"L{layer}MLP"] = Site(f"blocks.{layer}.hook_mlp_out")
    return found
