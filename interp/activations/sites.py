"""Places in a model. Every tool takes the same ones."""

import dataclasses
import fnmatch
import re
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, Self

import torch
from jaxtyping import Bool, Float
from pydantic import model_validator
from torch import Tensor

from interp.core.config import Config, as_python
from interp.core.limits import listed, unknown
from interp.core.padding import AttentionMask, get_columns, select_positions
from interp.nn import HookedModel
from interp.nn.hook_point import PATTERN_HOOKS, get_position_axis
from interp.tasks import Batch
from interp.tasks.task import MAX_LENGTH

NODE = re.compile(r"L(\d+)(?:H(\d+)|MLP)")  # a head or an MLP, as circuits name them
PER_HEAD = (  # [batch, pos, head, ...]
    *("hook_q", "hook_k", "hook_v", "hook_z", "hook_rot_q", "hook_rot_k", "hook_result"),
    *("hook_q_input", "hook_k_input", "hook_v_input", "hook_attn_in"),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """A hook name, in which * is a wildcard, optionally narrowed.

    `head` drops the head axis. `positions` keeps some positions (queries, in a pattern) and their
    axis; they count each sequence's own tokens, and negative ones count from its end.
    `subspace` [width, rank] gives the
    coordinates along its columns.

    >>> str(Site("blocks.0.attn.hook_z", head=2, positions=-1))
    'blocks.0.attn.hook_z[head 2, positions -1]'
    """

    name: str
    head: int | None = None
    positions: int | slice | Sequence[int] | None = None
    subspace: Float[Tensor, "width rank"] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"A site is a hook name or an ip.Site, not {self.name!r}.")
        if len(self.name) > 200:
            raise ValueError(f"No hook has a name as long as {self.name!r:.40}….")
        if self.head is not None:
            vars(self)["head"] = _whole("head", self.head)
        at: Any = as_python(self.positions)
        if isinstance(at, Sequence):
            vars(self)["positions"] = [
                _whole("position", one) for one in listed("positions", at, MAX_LENGTH)
            ]
        elif at is not None and not isinstance(at, slice):
            vars(self)["positions"] = _whole("position", at)

    def __str__(self) -> str:
        at: Any = self.positions
        if isinstance(at, slice):
            bounds = (at.start, at.stop, at.step)
            at = ":".join("" if end is None else str(end) for end in bounds).removesuffix(":")
        parts = [
            "" if self.head is None else f"head {self.head}",
            "" if at is None else f"positions {at}",
            "" if self.subspace is None else f"rank {self.subspace.shape[-1]}",
        ]
        return f"{self.name}[{', '.join(filter(None, parts))}]" if any(parts) else self.name

    @property
    def head_axis(self) -> int | None:
        """Which axis of the hook's activation runs over heads, if any does."""
        if self.name.endswith(PATTERN_HOOKS):
            return 1
        return 2 if self.name.endswith(PER_HEAD) else None

    def position_mask(self, real: Bool[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
        """This site's positions in each sequence, without the padding, which must come last."""
        if self.positions is not None:
            get_columns(self.positions, None, real.shape[1], f"Site {self.name!r}")  # validates
        lengths = real.sum(1)
        distinct, which = lengths.unique(return_inverse=True)
        masks = real.new_zeros(len(distinct), real.shape[1])
        at = [self.positions] if isinstance(self.positions, int) else self.positions
        for mask, n in zip(masks, distinct.tolist(), strict=True):
            inside = [i for i in at if -n <= i < n] if isinstance(at, Sequence) else at
            mask[:n][slice(None) if inside is None else inside] = True
        return masks[which] & real

    def select(
        self, activation: Float[Tensor, "batch ..."], attention_mask: AttentionMask | None = None
    ) -> Float[Tensor, "batch ..."]:
        """Return this site's part of its hook's activation. Padding needs an `attention_mask`."""
        if self.positions is not None:
            axis, subject = get_position_axis(self.name), f"Site {self.name!r}"
            activation = select_positions(activation, axis, self.positions, attention_mask, subject)
        if self.head is not None and self.head_axis:
            activation = activation.select(self.head_axis, self.head)
        if self.subspace is None:
            return activation
        if self.subspace.ndim != 2 or len(self.subspace) != activation.shape[-1]:
            raise ValueError(
                f"A subspace of {self.name} must be [{activation.shape[-1]}, rank], "
                f"not {list(self.subspace.shape)}."
            )
        return activation @ self.subspace.to(activation)


def _whole(what: str, value: Any) -> int:
    value = as_python(value)
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"A site's {what} is a whole number, not {value!r}.")
    return int(value)


class SiteEntry(Config):
    """A site as data, for files. `span` is the start, stop and step of a slice of positions."""

    name: str
    head: int | None = None
    positions: int | list[int] | None = None
    span: tuple[int | None, int | None, int | None] | None = None
    subspace: list[list[float]] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.subspace is not None and len({len(row) for row in self.subspace}) != 1:
            raise ValueError("the rows of a subspace must have one length")
        if self.span and (self.span[2] is not None and self.span[2] < 1):
            raise ValueError("the step of a span must be positive")
        return self

    @classmethod
    def of(cls, site: Site) -> "SiteEntry":
        at, subspace = site.positions, None if site.subspace is None else site.subspace.tolist()
        place: dict[str, Any] = (
            {"span": (at.start, at.stop, at.step)} if isinstance(at, slice) else {"positions": at}
        )
        return cls(name=site.name, head=site.head, subspace=subspace, **place)

    def build(self) -> Site:
        subspace = None if self.subspace is None else torch.tensor(self.subspace)
        at = slice(*self.span) if self.span else self.positions
        return Site(self.name, self.head, at, subspace)


Sites = str | Site | Sequence[str | Site]


def _spelled_out(site: Site) -> Site:
    """A circuit's node, such as "L0H1" or "L0MLP", is that part's output."""
    if not (node := NODE.fullmatch(site.name)):
        return site
    if site.head is not None:
        raise ValueError(f"{site.name} is one part already, so it takes no head.")
    hook, head = ("attn.hook_z", int(node[2])) if node[2] else ("hook_mlp_out", None)
    return dataclasses.replace(site, name=f"blocks.{node[1]}.{hook}", head=head)


def resolve(model: HookedModel, sites: Sites) -> list[Site]:
    """The sites with their wildcards expanded, after checking that the model has them."""
    if not isinstance(sites, Site | Iterable):
        hint = " Pass that by keyword: batch=..." * isinstance(sites, Batch)
        raise TypeError(
            f"Sites are hook names such as 'blocks.0.hook_resid_post', not {sites!r}.{hint}"
        )
    found: dict[str, Site] = {}
    for given in [sites] if isinstance(sites, str | Site) else sites:
        site = _spelled_out(given if isinstance(given, Site) else Site(given))
        exact = site.name in model.hook_dict
        names = [site.name] if exact else fnmatch.filter(model.hook_dict, site.name)
        if not names:
            raise unknown("hook", site.name, model.hook_dict)
        for one in (Site(name, site.head, site.positions, site.subspace) for name in names):
            if one.head is not None and one.head_axis is None:
                raise ValueError(f"{one.name} is not split by head.")
            if one.head is not None and not 0 <= one.head < model.config.n_heads:
                raise ValueError(f"The heads are 0 to {model.config.n_heads - 1}, not {one.head}.")
            if found.setdefault(str(one), one).subspace is not one.subspace:
                raise ValueError(f"Two sites are both called {one}. Join their subspaces.")
    if not found:
        raise ValueError("No sites were given.")
    return list(found.values())


def residual_stream(model: HookedModel) -> list[str]:
    """The stream as it enters the first layer and as it leaves each."""
    layers = range(model.config.n_layers)
    return ["blocks.0.hook_resid_pre", *(f"blocks.{layer}.hook_resid_post" for layer in layers)]


def resolve_or_stream(model: HookedModel, sites: Sites | None) -> list[Site]:
    """`resolve`, with the `residual_stream` as the default."""
    return resolve(model, residual_stream(model) if sites is None else sites)
