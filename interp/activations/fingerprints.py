"""Hashes that tie a recording or a probe to the weights and inputs that it came from."""

import hashlib
from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor

from interp.nn import HookedModel
from interp.tasks import Batch


def digest(header: bytes, tensors: Iterable[Tensor] = ()) -> str:
    """The SHA-256 of some bytes and then some tensors."""
    state = hashlib.sha256(header)
    for tensor in tensors:
        state.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return state.hexdigest()


def model_hash(model: HookedModel) -> str:
    """A fingerprint of a model's architecture and weights, the same on every device."""
    return digest(model.config.model_dump_json(exclude_defaults=True).encode(), model.parameters())


def inputs_hash(batch: Batch) -> str:
    """A fingerprint of a batch's inputs, whatever lies under the padding."""
    pieces = (tensor for part in batch.split(1024) for tensor in (part.real, visible_inputs(part)))
    return digest(str(list(batch.inputs.shape)).encode(), pieces)


def visible_inputs(batch: Batch) -> Float[Tensor, "batch pos width"]:
    """The inputs as float64 vectors, with -1 in place of padding."""
    return batch.inputs.reshape(*batch.real.shape, -1).double().where(batch.real[..., None], -1)
