"""Changing activations while a model runs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Real

import torch
from jaxtyping import Float
from torch import Tensor

from interp.activations.continuation import recompute_continuations
from interp.activations.sites import Site, Sites, resolve
from interp.core.padding import AttentionMask
from interp.nn import HookedModel
from interp.training.run import Run

Activation = Float[Tensor, "batch ..."]
Change = Callable[[Activation], Activation]
Edit = float | Float[Tensor, "..."] | Change


@contextlib.contextmanager
def editing(model: HookedModel, changes: Sequence[tuple[Site, Change]]) -> Iterator[None]:
    """Replace each site's part of its activation by `change(part)`, after any other hooks."""
    with contextlib.ExitStack() as stack:
        continuation = None
        if any(site.positions is not None for site, _ in changes):
            continuation = stack.enter_context(recompute_continuations(model))

        def hook(site: Site, change: Change, _point: object, _args: object, x: Tensor) -> Tensor:
            edit = partial(_changed, site, change)
            if continuation is not None and continuation.is_active:
                return continuation.apply_edit(site, edit, x)
            return edit(x, model.current_attention_mask)

        for site, change in changes:
            point = model.hook_dict[site.name]
            stack.enter_context(point.register_forward_hook(partial(hook, site, change)))
        yield


def always(value: Tensor) -> Change:
    """The change that puts in one value."""
    return lambda _: value


@contextlib.contextmanager
def intervene(
    run: Run | HookedModel, sites: Sites, to: Edit | Mapping[str, Edit]
) -> Iterator[None]:
    """Within the block, every forward pass has these sites changed, and nothing else.

    `to` is a number, a tensor, a function from the old value to the new, or a mapping from site
    names to those, such as `ip.record` returns. Shapes are those that `ip.record` gives for the
    site. A tensor with a row for each sequence is used up in order when a batch runs in parts.
    During generation, positions refer to the whole sequence so far, so -1 is its latest token.

    >>> import interp as ip
    >>> run = ip.load("dyck")
    >>> with intervene(run, "blocks.*.attn.hook_z", 0):
    ...     run.evaluate(run.task.sample(16)).metrics["close_accuracy"] < 0.9
    True
    """
    model = run.model if isinstance(run, Run) else run
    changes = [(site, _change(site, to)) for site in resolve(model, sites)]
    with editing(model, changes):
        yield
    for _, change in changes:
        if isinstance(change, _Constant) and change.used:
            raise change.mismatch(change.used)


class _Constant:
    """Gives a fixed value. If that has a row for each sequence, each pass takes the next rows."""

    def __init__(self, site: Site, value: Tensor) -> None:
        self.site, self.value, self.used = site, value, 0

    def __call__(self, old: Activation) -> Activation:
        if self.value.ndim != old.ndim or len(self.value) == 1:
            return self.value
        start, stop = self.used, self.used + len(old)
        if stop > len(self.value):
            raise self.mismatch(stop)
        self.used = stop % len(self.value)
        return self.value[start:stop]

    def mismatch(self, sequences: int) -> ValueError:
        return ValueError(
            f"The value for {self.site} has {len(self.value)} sequences, "
            f"but the model ran on {sequences}."
        )


def _change(site: Site, to: Edit | Mapping[str, Edit]) -> Change:
    if isinstance(to, Mapping):
        if str(site) not in to:
            raise ValueError(f"There is no value for {site}, only for {', '.join(map(str, to))}.")
        to = to[str(site)]
    if callable(to):
        return to
    if not isinstance(to, Real | Tensor):
        raise TypeError(f"Set {site} to a number, a tensor or a function, not {type(to).__name__}.")
    return _Constant(site, torch.as_tensor(to))


def _changed(
    site: Site, change: Change, whole: Activation, attention_mask: AttentionMask | None
) -> Activation:
    place = Site(site.name, site.head, site.positions)
    old = site.select(whole, attention_mask)
    new = _fitted(site, change(old.clone()), old)
    if site.subspace is not None:  # the least change that gives these coordinates
        step = (new - old) @ torch.linalg.pinv(site.subspace.to(old))
        new = place.select(whole, attention_mask) + step
    if site.head is None and site.positions is None:
        return new.clone(memory_format=torch.contiguous_format)
    entries = torch.arange(whole.numel(), device=whole.device).view_as(whole)
    changed = whole.flatten().scatter(
        0, place.select(entries, attention_mask).flatten(), new.flatten()
    )
    return changed.view_as(whole)


def _fitted(site: Site, new: Tensor, old: Activation) -> Activation:
    if not isinstance(new, Tensor):
        raise TypeError(f"The function for {site} must return a tensor, not {type(new).__name__}.")
    sizes = zip(reversed(new.shape), reversed(old.shape), strict=False)
    if new.ndim > old.ndim or any(given not in (1, wanted) for given, wanted in sizes):
        raise ValueError(f"{site} is {list(old.shape)}, which {list(new.shape)} does not fit.")
    return new.to(old).expand_as(old)
