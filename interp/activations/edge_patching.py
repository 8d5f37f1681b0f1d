"""Patching any set of a transformer's edges."""

import contextlib
import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from interp.activations.edges import Graph, Mask, writers, written
from interp.activations.intervene import Change
from interp.activations.record import capture, reading
from interp.activations.sites import Site
from interp.core.limits import require_memory
from interp.nn import Transformer
from interp.nn.hooked import Inputs, Memory
from interp.nn.layers import Stream

Weights = Float[Tensor, "destination source"]
Outputs = Float[Tensor, "pair pos d_output"]


class EdgePatcher:
    """Runs clean inputs while chosen edges carry what their source wrote on the corrupt inputs.

    A destination reads `stream + Σ patched[d, s] · (corrupt[s] - current[s])`. Each pass resumes
    at the first layer whose edges differ from those of the pass before. A causal model reads the
    start that clean and corrupt inputs share only once. If only position `at` is read, the last
    layer computes that one alone, and it stands in for every output position.
    """

    @torch.no_grad()
    def __init__(
        self, model: Transformer, clean: Inputs, corrupt: Inputs, at: int | None = None
    ) -> None:
        config = model.config
        self.model, self.graph, self.length = model, Graph(config), clean.shape[1]
        end = self.length if at is None or not config.causal else at % self.length + 1
        watched = model.hooked  # hooks may rely on seeing every position
        last = at is not None and at % self.length == end - 1
        self._narrow = last and not watched and not config.window
        if self._narrow:
            clean, corrupt = clean[:, :end], corrupt[:, :end]
        tokens = clean.shape[0] * clean.shape[1]
        streams = 3 * len(self.graph.sources) + 9 * config.n_layers + 12 * config.n_heads
        require_memory(
            4 * tokens * (streams * config.d_model + 3 * config.n_heads * clean.shape[1]),
            model.device,
            "Patching the edges of these pairs",
            "Use fewer or shorter pairs.",
        )
        shared = _shared(clean, corrupt) if config.causal and not watched else 0
        memory: Memory | None = {} if shared else None
        self._before = [model(clean[:, :shared], memory=memory)] if shared else []
        self._layout = model.layout(model.checked(clean)[:, shared:], memory=memory)
        embeds, self._writers = writers(model)
        self._ends: list[Stream] = [
            sum(each[:, shared:] for each in capture(model, embeds, partial(model, side)).values())  # type: ignore[misc]
            for side in (clean, corrupt)
        ]
        self._projections = [
            Site(name) for name in model.hook_dict if name[-2:] in ("_q", "_k", "_v")
        ]
        # What each source writes on the corrupt inputs, less what it wrote in the latest pass.
        self._gaps = self._ends[0].new_zeros(len(self.graph.sources), *self._ends[0].shape)
        self._gaps[0] = self._ends[1] - self._ends[0]
        counts = [1 if site.head_axis is None else config.n_heads for site in self._writers]
        self._gaps_of = dict(zip(self._writers, self._gaps[1:].split(counts), strict=True))
        self._corrupt: dict[str, Tensor] = {}
        self._latest: dict[str, Tensor] = {}
        self._patched = torch.zeros_like(self.graph.exists)
        self._streams = [self._ends[1]]  # the input of each layer in the latest pass
        with reading(model, self._writers + self._projections, partial(_keep, self._corrupt)):
            self.corrupt_outputs = self._run(0, self._patched)
        self._streams = [self._ends[0]]
        self.clean_outputs = self._advance(0, self._patched, [])

    @torch.no_grad()
    def outputs(self, patched: Mask) -> Outputs:
        """The outputs with these edges patched."""
        changed, layers = (patched != self._patched).any(1).tolist(), self.graph.layer
        start = layers[changed.index(True) if any(changed) else -1]
        same = [d for d, layer in enumerate(layers) if layer == start and not changed[d]]
        return self._advance(start, patched, same)

    def gradients(self, metric: Callable[[Outputs], Tensor], shares: list[float]) -> Weights:
        """Each edge's (corrupt - clean) · ∂ metric / ∂ destination.

        The gradient is a mean over inputs that lie these `shares` of the way to the corrupt ones.
        """
        self.outputs(torch.zeros_like(self._patched))
        streams, total = self._streams, torch.zeros(self._patched.shape)
        for share in shares:
            weights = torch.zeros_like(total, requires_grad=True)
            self._streams = [torch.lerp(self._ends[0], self._ends[1], share)]
            with torch.enable_grad():
                value = metric(self._run(0, weights))
                if not value.requires_grad:
                    raise ValueError('This metric has no gradient: use method="exact".')
                total += torch.autograd.grad(value, weights)[0]
        self._streams = streams
        return total / len(shares)

    def _advance(self, start: int, patched: Mask, same: Collection[int]) -> Outputs:
        """A pass from which the next can resume."""
        with (
            reading(self.model, self._writers, self._measure),
            reading(self.model, self._projections, partial(_keep, self._latest)),
        ):
            outputs = self._run(start, patched, same)
        self._patched = patched.clone()
        return outputs

    def _measure(self, site: Site, activation: Tensor) -> None:
        gap = written(self.model, site, self._corrupt[site.name] - activation)
        self._gaps_of[site][:, :, -gap.shape[2] :] = gap

    def _run(self, start: int, patched: Mask | Weights, same: Collection[int] = ()) -> Outputs:
        """The destinations in `same` have the input that they had in the latest pass."""
        model, resid, layout = self.model, self._streams[start], self._layout
        layout = dataclasses.replace(layout, memory=copy.copy(layout.memory))  # a pass adds to it
        self._streams = self._streams[: start + 1]
        for layer in range(start, len(model.blocks)):
            # Leaving `model.hooks` visits every hook of the model, which takes as long as a layer.
            with contextlib.ExitStack() as stack:
                for name, change in self._changes(layer, patched, same):
                    point = model.hook_dict[f"blocks.{layer}.{name}"]
                    stack.enter_context(point.register_forward_hook(partial(_hook, change)))
                resid = model.blocks[layer](resid, layout)
            self._streams.append(resid)
        outputs = model.unembed(model.ln_final(self._inputs(patched, [-1], resid)[0]))
        if self._narrow:
            return outputs.expand(-1, self.length, -1)
        return torch.cat([*self._before, outputs], 1)

    def _inputs(
        self, patched: Mask | Weights, destinations: list[int], resid: Stream
    ) -> Float[Tensor, "destination pair pos d_model"]:
        """What some destinations of one stage read, given the stream at its last few positions."""
        rows = patched[destinations]
        used = self.graph.exists[destinations[0]] if rows.requires_grad else rows.any(0)
        if not (sources := used.nonzero()[:, 0].tolist()):
            return resid.expand(len(rows), -1, -1, -1)
        span = slice(sources[0], sources[-1] + 1)
        gaps = self._gaps[span, :, -resid.shape[1] :].flatten(1)
        return resid.flatten().addmm(rows[:, span].to(resid), gaps).unflatten(1, resid.shape)

    def _changes(
        self, layer: int, patched: Mask | Weights, same: Collection[int]
    ) -> list[tuple[str, Change]]:
        config, first = self.model.config, self.graph.layer.index(layer)
        narrow = self._narrow and layer == config.n_layers - 1
        by_hook: dict[str, dict[int, Tensor]] = {}
        for (hook, head), values in self._head_inputs(layer, patched, same, narrow).items():
            by_hook.setdefault(hook, {})[head] = values
        changes: list[tuple[str, Change]] = [
            (hook, partial(_set_heads, heads)) for hook, heads in by_hook.items()
        ]
        if narrow:
            query = "attn.hook_rot_q" if config.positions == "rotary" else "attn.hook_q"
            stream = "hook_resid_post" if config.attn_only else "hook_resid_mid"
            changes += [(hook, lambda x: x[:, -1:]) for hook in (query, stream)]
        mlp = first + 3 * config.n_heads
        if not config.attn_only and (patched.requires_grad or patched[mlp].any()):
            changes.append(("hook_mlp_in", lambda x: self._inputs(patched, [mlp], x)[0]))
        return changes

    def _head_inputs(
        self, layer: int, patched: Mask | Weights, same: Collection[int], narrow: bool
    ) -> dict[tuple[str, int], Float[Tensor, "pair pos d_head"]]:
        """The patched queries, keys and values, by hook and head.

        Only one that is patched in part, and not as it was in the latest pass, has to be computed.
        """
        block: Any = self.model.blocks[layer]
        heads, first = self.model.config.n_heads, self.graph.layer.index(layer)
        rows = patched[first : first + 3 * heads, self.graph.exists[first]]
        places = [(f"attn.hook_{kind}", head) for kind in "qkv" for head in range(heads)]
        counts = [None] * len(rows) if rows.requires_grad else rows.sum(1).tolist()
        found, waiting = {}, defaultdict[int | None, list[int]](list)
        for row, ((hook, head), count) in enumerate(zip(places, counts, strict=True)):
            if count == rows.shape[1] or (count and first + row in same):
                known = self._corrupt if count == rows.shape[1] else self._latest
                found[hook, head] = known[f"blocks.{layer}.{hook}"][:, :, head]
            elif count != 0:
                waiting[-1 if narrow and row < heads else None].append(row)
        for start, own in waiting.items():
            resid = self._streams[layer][:, start:]
            inputs = block.ln1.unhooked(self._inputs(patched, [first + i for i in own], resid))
            W, b = (
                torch.cat([getattr(block.attn, f"{part}_{kind}").detach() for kind in "QKV"])[own]
                for part in "Wb"
            )
            projected = torch.baddbmm(b[:, None], inputs.flatten(1, 2), W)
            each = projected.unflatten(1, resid.shape[:2])
            found |= {places[row]: values for row, values in zip(own, each, strict=True)}
        return found


def _shared(clean: Inputs, corrupt: Inputs) -> int:
    """How many positions come before the first difference in any pair. The last never counts."""
    equal = rearrange(clean == corrupt, "pair pos ... -> pos (pair ...)").all(1)
    return int(equal[:-1].cumprod(0).sum())


def _keep(found: dict[str, Tensor], site: Site, activation: Tensor) -> None:
    found[site.name] = activation


def _set_heads(heads: dict[int, Tensor], x: Tensor) -> Float[Tensor, "pair pos head d_head"]:
    for head, values in heads.items():
        x[:, -values.shape[1] :, head] = values
    return x


def _hook(change: Change, _point: object, _inputs: object, activation: Tensor) -> Tensor:
    return change(activation)
