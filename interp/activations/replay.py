"""Repeated passes over the same inputs, without the layers that come before every edit."""

from collections.abc import Iterable
from functools import partial
from typing import cast

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.activations.record import capture
from interp.activations.sites import Site
from interp.nn import HookedModel, Transformer
from interp.nn.hooked import Inputs


def untouched_blocks(model: HookedModel, sites: Iterable[Site]) -> int:
    """How many blocks finish before any of the sites. None may be skipped under other hooks."""
    if type(model) is not Transformer or model.hooked:
        return 0

    def before(name: str) -> int:
        if name.startswith("blocks."):
            return int(name.split(".")[1]) + name.endswith("hook_resid_post")
        return model.config.n_layers * name.startswith("ln_final.")

    return min((before(site.name) for site in sites), default=0)


class Replay:
    """The outputs for some inputs, with the first `skipped` blocks run once and for all.

    Make it before attaching any edits. It keeps one residual stream.

    >>> import interp as ip
    >>> model, ids = ip.load("dyck").model, torch.tensor([[0, 1, 2]])
    >>> Replay(model, ids, None, skipped=1)().allclose(model(ids), atol=1e-4)
    True
    """

    @torch.no_grad()
    def __init__(
        self,
        model: HookedModel,
        inputs: Inputs,
        mask: Bool[Tensor, "batch pos"] | None,
        skipped: int,
    ) -> None:
        self.model, self.inputs, self.mask, self.skipped = model, inputs, mask, skipped
        if skipped:
            self._site = site = Site(f"blocks.{skipped - 1}.hook_resid_post")
            size = model.rows_at_once(inputs.shape[1])
            parts = (self._given(slice(at, at + size)) for at in range(0, len(inputs), size))
            found = (capture(model, [site], partial(model, *part)) for part in parts)
            self._stream = torch.cat([each[site.name] for each in found])

    def __call__(
        self, rows: slice | Int[Tensor, " row"] = slice(None)
    ) -> Float[Tensor, "row pos d_output"]:
        if not self.skipped:
            return self.model(*self._given(rows))
        model = cast(Transformer, self.model)
        inputs, mask = self._given(rows)
        layout = model.layout(model.checked(inputs), mask)
        resid = model.hook_dict[self._site.name](self._stream[rows])
        for block in list(model.blocks)[self.skipped :]:
            resid = block(resid, layout)
        return model.unembed(model.ln_final(resid))

    def _given(self, rows: slice | Tensor) -> tuple[Inputs, Tensor | None]:
        return self.inputs[rows], None if self.mask is None else self.mask[rows]
