"""Path patching: what a component changes through one route alone."""

from functools import partial

import torch
from torch import Tensor

from interp.activations.edges import components
from interp.activations.intervene import editing
from interp.activations.record import capture
from interp.activations.sites import Site, Sites, resolve
from interp.analysis.entry import validate_arguments
from interp.analysis.metric import MetricFunction
from interp.analysis.patching.result import Patching
from interp.analysis.patching.twins import Direction, Twins
from interp.nn import HookedModel, Transformer
from interp.tasks import Pairs
from interp.training import Run
from interp.training.run import require_run

# The hook at which each kind of receiver reads its own copy of the stream.
INPUTS = {
    **{f"hook_{x}{end}": f"attn.hook_{x}_input" for x in "qkv" for end in ("", "_input")},
    "hook_attn_in": "hook_attn_in",
    "hook_mlp_in": "hook_mlp_in",
}


@validate_arguments()
@torch.no_grad()
def path_patch(
    run: Run,
    pairs: Pairs,
    to: Sites = "outputs",
    metric: MetricFunction | None = None,
    *,
    direction: Direction = "denoise",
) -> Patching:
    """Patch what the embedding, each head and each MLP sends directly `to` some receivers.

    Every other reader of the stream still sees the sender's own output. The receivers are
    "outputs", or sites at `hook_q`, `hook_k`, `hook_v`, `hook_attn_in` (all three) or
    `hook_mlp_in`. The values are [sender], for the senders that come before a receiver.

    >>> import interp as ip
    >>> run = ip.load("dyck")
    >>> to = ip.Site("blocks.1.attn.hook_v", head=0)
    >>> path_patch(run, run.task.pairs("top", n=16, length=12), to).table.index[-1]
    'blocks.0.hook_mlp_out'
    """
    require_run(run, "path_patch")
    model = run.model
    if not isinstance(model, Transformer):
        raise ValueError("Path patching needs a transformer's residual stream. Use ip.patch.")
    receivers = _receivers(model, to)
    senders = [each for each in _senders(model) if each[0] < max(receivers.values())]
    twins = Twins.of(
        run,
        pairs,
        metric,
        direction,
        base=[written for *_, written in senders],
        source=[sender.name for _, sender, _ in senders],
    )
    scores = []
    for stage, sender, written in senders:
        with editing(model, [twins.swap(sender)]):
            sent = capture(model, [Site(written)], partial(model, twins.base.inputs))[written]
        step = sent - twins.base.activations[written]
        later = [site for site, its_stage in receivers.items() if its_stage > stage]
        changes = [(site, partial(torch.add, _for(twins, site, step))) for site in later]
        scores.append(twins.metric(twins.outputs(changes)))
    names = "the outputs" if to == "outputs" else " and ".join(map(str, receivers))
    settings = twins.settings | {"over": f"the paths into {names}"}
    axes = {"sender": [str(sender) for _, sender, _ in senders]}
    return Patching(torch.stack(scores), axes, twins.metric, [], settings)


def _senders(model: HookedModel) -> list[tuple[int, Site, str]]:
    """Each sender's stage, its site, and the hook through which it writes to the stream."""
    found = [(-1, Site("hook_embed"), "blocks.0.hook_resid_pre")]
    for site in components(model).values():
        layer, mlp = int(site.name.split(".")[1]), site.head is None
        found.append((2 * layer + mlp, site, site.name if mlp else f"blocks.{layer}.hook_attn_out"))
    return found


def _receivers(model: HookedModel, to: Sites) -> dict[Site, int]:
    """Each receiver's input, with its stage."""
    layers = model.config.n_layers
    if to == "outputs":
        return {Site(f"blocks.{layers - 1}.hook_resid_post"): 2 * layers}
    found = {}
    for site in resolve(model, to):
        end = site.name.rpartition(".")[2]
        if end not in INPUTS or site.subspace is not None:
            raise ValueError(
                f'{site} is not a receiver. Use "outputs", or hook_q, hook_k, hook_v, hook_attn_in '
                "or hook_mlp_in without a subspace."
            )
        layer = int(site.name.split(".")[1])
        reader = Site(f"blocks.{layer}.{INPUTS[end]}", site.head, site.positions)
        found[reader] = 2 * layer + (end == "hook_mlp_in")
    return found


def _for(twins: Twins, receiver: Site, step: Tensor) -> Tensor:
    """A change to the stream, shaped for one receiver."""
    step = twins.select(Site("stream", None, receiver.positions), step)
    return step[:, :, None] if receiver.head_axis and receiver.head is None else step
