"""Reading tensors and settings from files, without running anything that they hold."""

import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from interp.core.files import read_json
from interp.core.limits import unknown
from interp.core.stored import refuse_pointer
from interp.importing.unpickling import load_pickled_checkpoint

Weights = dict[str, Tensor]
SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "state.pt",
)
# The tensor by which each layout is known. Whatever comes before it is a wrapper's prefix.
ANCHORS = {
    "embed.W_E": "hooked",
    "embed.weight": "bridge",
    "_read_in.weight": "garg",
    "wpe.weight": "gpt2",
}


def weights_file(path: Path) -> Path:
    """A file as it is, or the one checkpoint in a folder."""
    if not path.is_dir():
        return path
    found = [path / name for name in USUAL_NAMES if (path / name).is_file()][:1]
    found = found or sorted(file for file in path.iterdir() if file.suffix.lower() in SUFFIXES)
    if not found:
        raise FileNotFoundError(f"{path} holds no checkpoint: no {', '.join(SUFFIXES)} file.")
    if len(found) > 1:
        listed = ", ".join(file.name for file in found[:10])
        raise ValueError(f"{path} holds several checkpoints. Give the path of one: {listed}.")
    return found[0]


def read_object(path: Path) -> dict[str, Any]:
    content = read_json(path)
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def read(path: Path) -> Mapping[Any, Any]:
    """What a checkpoint holds, on the CPU."""
    if path.name.endswith(".index.json"):
        places = read_object(path).get("weight_map")
        names: list[Any] = list(places.values()) if isinstance(places, dict) else [None]
        if not all(isinstance(n, str) and re.fullmatch(r"[^/\\\0]+\.\w+", n) for n in names):
            raise ValueError(f'"weight_map" in {path} must give a file beside it for each tensor.')
        files = (path.with_name(name) for name in sorted(set(names)) if not name.endswith(".json"))
        return {name: tensor for file in files for name, tensor in read(file).items()}
    with path.open("rb") as file:
        refuse_pointer(path, file.read(40))
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        content = load_pickled_checkpoint(path)
    except Exception as error:  # a damaged file fails in many ways
        named = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and named:
            raise ValueError(
                f"{path} holds a pickled {named[1]}, and opening that could run code. Where it was "
                "made, save tensors alone: torch.save(model.state_dict(), path)."
            ) from None
        raise ValueError(
            f"{path} is cut short, or is not a PyTorch or safetensors checkpoint."
        ) from error
    if not isinstance(content, Mapping):
        raise ValueError(f"{path} holds a {type(content).__name__}, not a state dict.")
    return content


def get_layouts(content: Mapping[Any, Any]) -> set[str]:
    """Return the layouts of the models in a checkpoint."""
    return {layout for _, (layout, _) in _state_dicts(content, "")}


def state_dict(content: Mapping[Any, Any], key: str | None) -> tuple[str, Weights]:
    """The layout and the tensors of the one model in a checkpoint, without wrappers' prefixes."""
    found = dict(_state_dicts(content, ""))
    if not found:
        raise ValueError(
            "These are not the weights of a HookedTransformer, a native TransformerLens bridge, "
            "a GPT-2 or a dtsip/in-context-learning model, which have one of "
            f"{', '.join(ANCHORS)}. The first names are: {', '.join(map(str, [*content][:8]))}."
        )
    if key is None and len(found) > 1:
        listed = " or ".join(f"key={name!r}" for name in found)
        raise ValueError(f"The checkpoint holds {len(found)} models. Choose one: {listed}.")
    if key is not None and key not in found:
        raise unknown("model under the key", key, filter(None, found))
    return found[key or next(iter(found))]


def _state_dicts(content: Mapping[Any, Any], place: str) -> Iterator[tuple[str, Any]]:
    tensors = {
        re.sub(r"(?<![^.])(_orig_mod|module)\.", "", str(name)): value
        for name, value in content.items()
        if isinstance(value, Tensor)
    }
    for anchor, layout in ANCHORS.items():
        if named := [name for name in tensors if f".{name}".endswith(f".{anchor}")]:
            prefix = min(named, key=len).removesuffix(anchor)
            yield place, (layout, {name.removeprefix(prefix): t for name, t in tensors.items()})
            return
    for name, value in content.items():
        if isinstance(value, Mapping) and place.count("/") < 2:
            yield from _state_dicts(value, f"{place}/{name}".removeprefix("/"))
