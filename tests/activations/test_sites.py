import numpy as np
import pytest
import torch

from interp import ModelConfig, Site, Transformer
from interp.activations.sites import SiteEntry, residual_stream, resolve

MODEL = Transformer(ModelConfig(d_model=16, n_heads=2, d_vocab=5, n_ctx=8))
STREAM, Z, PATTERN = "hook_embed", "blocks.0.attn.hook_z", "blocks.0.attn.hook_pattern"


def numbered(*shape):
    return torch.arange(np.prod(shape)).reshape(shape).float()


def test_wildcards_expand_in_order_and_repeats_collapse():
    found = resolve(MODEL, ["blocks.*.hook_resid_post", "blocks.1.hook_resid_post"])
    assert list(map(str, found)) == residual_stream(MODEL)[1:]


def test_each_layout_is_narrowed_along_its_own_axes():
    z, pattern, basis = numbered(2, 5, 2, 3), numbered(2, 2, 5, 5), numbered(3, 2)
    assert Site(Z, 1, [0, -1]).select(z).equal(z[:, [0, 4], 1])
    assert Site(Z, 0, slice(1, 3), basis).select(z).equal(z[:, 1:3, 0] @ basis)
    assert Site(PATTERN, positions=0).select(pattern).equal(pattern[:, :, :1])
    assert Site(PATTERN, 1, 3).select(pattern).equal(pattern[:, 1, 3:4])


@pytest.mark.parametrize("at", [-1, [0, -2], slice(-2, None), slice(1, None, 2), 3, None])
def test_a_position_mask_follows_each_sequence(at):
    real = torch.arange(5) < torch.tensor([[5], [3], [2]])
    for mask, length in zip(Site(STREAM, positions=at).position_mask(real), [5, 3, 2], strict=True):
        chosen = [] if at == 3 >= length else np.arange(length)[slice(None) if at is None else at]
        assert mask.nonzero()[:, 0].tolist() == sorted(set(np.atleast_1d(chosen).tolist()))


def test_arrays_and_ranges_are_positions_too():
    for at in (range(2), (0, 1), torch.arange(2), np.arange(2)):
        assert str(Site(Z, np.int64(1), at)) == f"{Z}[head 1, positions [0, 1]]"
    assert str(Site(Z, positions=slice(2, None))) == f"{Z}[positions 2:]"


@pytest.mark.parametrize("at", [None, -1, [1, 2], slice(None, 4, 2)])
def test_a_site_survives_json(at):
    site = Site(Z, 1, at, numbered(8, 2) / 3)
    back = SiteEntry.model_validate_json(SiteEntry.of(site).model_dump_json()).build()
    assert (back.name, back.head, back.positions) == (Z, 1, at)
    assert back.subspace.equal(site.subspace)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: resolve(MODEL, "blocks.0.hook_resid_pots"), "closest are: blocks.0.hook_resid_p"),
        (lambda: resolve(MODEL, []), "No sites"),
        (lambda: resolve(MODEL, [3]), "hook name"),
        (lambda: resolve(MODEL, Site(STREAM, head=0)), "not split by head"),
        (lambda: resolve(MODEL, Site(Z, head=2)), "0 to 1"),
        (lambda: resolve(MODEL, [Site(Z, subspace=torch.eye(8)) for _ in "ab"]), "both called"),
        (lambda: Site(Z, positions=0.5), "whole number"),
        (lambda: Site(Z, positions=torch.tensor([True, False])), "whole number"),
        (lambda: Site(STREAM, positions=5).select(numbered(1, 5, 2)), "position 5 is out of range"),
        (lambda: Site(STREAM, subspace=torch.eye(3)).select(numbered(1, 5, 2)), r"\[2, rank\]"),
    ],
)
def test_bad_sites_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
