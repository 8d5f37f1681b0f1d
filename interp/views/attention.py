"""The attention of a run on one input."""

from collections.abc import Sequence

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from interp.activations.record import reading, record
from interp.activations.sites import Site
from interp.analysis.sequences import annotated
from interp.core.limits import require_memory
from interp.core.words import counted
from interp.nn.attention import estimate_pattern_memory
from interp.tasks import Batch
from interp.training.run import Data, Run, require_run
from interp.views.attention_view import AttentionView


def attention(
    run: Run,
    input: Data | None = None,
    layer: int | Sequence[int] | None = None,
    *,
    value_weighted: bool = False,
) -> AttentionView:
    """Every head's pattern, in all layers or in some. The result displays itself.

    `input` is a string, a batch of one sequence, or one sequence's ids [pos] or vectors [pos, d].
    Without it, a fresh sample is used. `value_weighted` multiplies each weight by the length of
    what the head would write from that key, so attention that moves nothing fades.

    >>> import interp as ip
    >>> attention(ip.load("dyck"), "([{}])", layer=1).patterns.shape
    torch.Size([4, 7, 7])
    """
    batch, config = one_sequence(run, input, "attention"), run.model.config
    if not any(name.endswith("hook_pattern") for name in run.model.hook_dict):
        raise ValueError(f"A {config.outline} model has no attention.")
    every = range(config.n_layers)
    layers = every if layer is None else [layer] if isinstance(layer, int) else layer
    if not layers or any(not -len(every) <= each < len(every) for each in layers):
        raise ValueError(f"The layers are 0 to {every[-1]}, not {layer}.")
    layers = list(dict.fromkeys(every[each] for each in layers))
    patterns = _record_patterns(run, batch, layers)
    if value_weighted:
        patterns *= _value_lengths(run, batch, layers)[:, None].to(patterns)
    links = run.task.links(batch) if batch.mask.any() else {}
    return AttentionView(
        patterns,
        run.task.labels(batch.inputs[0]),
        [f"L{each}H{head}" for each in layers for head in range(config.n_heads)],
        causal=config.causal,
        signed=config.attention == "linear",
        links={name: keys[0] for name, keys in links.items()},
        quantity="weight × length of value" if value_weighted else "weight",
        copy=False,
    )


@torch.no_grad()
def _record_patterns(run: Run, batch: Batch, layers: list[int]) -> Float[Tensor, "head query key"]:
    """Return the patterns of `layers` for one sequence, as float32 on the CPU."""
    model, length = run.model, batch.real.shape[1]
    head_count = model.config.n_heads
    result_bytes = 4 * len(layers) * head_count * length**2
    working_bytes = estimate_pattern_memory(
        head_count, length**2, next(model.parameters()).element_size()
    )
    subject = f"Attention over {length:,} positions in {counted(len(layers), 'layer')}"
    hint = "Give a shorter input, or choose fewer layers with layer=."
    if model.device.type == "cpu":
        result_bytes += working_bytes
    else:
        require_memory(working_bytes, model.device, subject, hint)
    require_memory(result_bytes, torch.device("cpu"), subject, hint)
    patterns = torch.empty(len(layers), head_count, length, length, dtype=torch.float32)
    slots = {
        Site(f"blocks.{layer}.attn.hook_pattern"): slot
        for layer, slot in zip(layers, patterns, strict=True)
    }

    def copy_pattern(site: Site, pattern: Float[Tensor, "1 head query key"]) -> None:
        slots[site].copy_(pattern[0])

    # Recording the last layer's output ends the pass there.
    with reading(model, list(slots), copy_pattern):
        record(run, batch, Site(f"blocks.{max(layers)}.attn.hook_z", head=0, positions=0))
    return rearrange(patterns, "layer head query key -> (layer head) query key")


def one_sequence(run: Run, input: Data | None, tool: str) -> Batch:
    """One input without its padding, and with its answers if the task can give them."""
    require_run(run, tool)
    if isinstance(input, Tensor) and input.ndim == 1 + input.is_floating_point():
        input = input[None]
    batch = run.task.sample(1) if input is None else run.as_batch(input)
    if len(batch) != 1:
        raise ValueError(f"{tool} shows one sequence, not {len(batch)}. Pass batch[0].")
    real = batch.real[0]
    batch = batch.map(lambda tensor: tensor[:, real])
    return batch if isinstance(input, Batch | None) else annotated(run.task, batch)


def _value_lengths(run: Run, batch: Batch, layers: list[int]) -> Float[Tensor, "head key"]:
    """‖v W_O‖, as in Kobayashi et al. (2020)."""
    lengths = []
    for name, values in record(run, batch, [f"blocks.{i}.attn.hook_v" for i in layers]).items():
        W_O = run.model.get_parameter(name.replace("hook_v", "W_O")).detach().to(values)
        lengths.append(
            (rearrange(values, "1 key head d_head -> head key d_head") @ W_O).norm(dim=2)
        )
    return torch.cat(lengths)
