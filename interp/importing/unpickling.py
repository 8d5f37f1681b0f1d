"""Loading a pickled checkpoint with `weights_only=True`, including its ordinary metadata.

Each permitted class name is mapped to an inert placeholder, so the named class is never imported
or called. Only configs' fields and NumPy scalars keep their values.
"""

import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import serialization


class PickledFields:
    """A pickled config object: its attributes, without its class."""


class _Metadata:
    """A pickled value that importing does not need. Its arguments and state are discarded."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    def __repr__(self) -> str:
        return "<a pickled object>"


class _NumpyDtype:
    def __init__(self, code: str, *flags: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # the byte order


def _decode_numpy_scalar(dtype: _NumpyDtype, content: Any) -> Any:
    is_plain = dtype.code[1] in "biufU" and isinstance(content, bytes)
    return np.frombuffer(content, dtype.code).item() if is_plain else _Metadata()


_PATH_CLASSES = ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
_NUMPY_CORES = ("numpy.core", "numpy._core")
_METADATA_NAMES = (
    "torch.torch_version.TorchVersion",
    *(f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in _PATH_CLASSES),
    *(f"datetime.{name}" for name in ("date", "datetime", "time", "timedelta", "timezone")),
    *("zoneinfo.ZoneInfo", "time.struct_time", "decimal.Decimal", "fractions.Fraction"),
    "uuid.UUID",
    *(f"builtins.{name}" for name in ("bool", "bytes", "dict", "float", "int", "list", "str")),
    *(f"builtins.{name}" for name in ("frozenset", "range", "slice", "tuple")),
    *(f"{core}.multiarray._reconstruct" for core in _NUMPY_CORES),
    *(f"numpy.{name}" for name in ("ndarray", *(kind.__name__ for kind in np.sctypeDict.values()))),
    *(f"numpy.random._pickle.__{x}_ctor" for x in ("bit_generator", "generator", "randomstate")),
    *("numpy.random._mt19937.MT19937", "numpy.random._pcg64.PCG64"),
    *(f"numpy.random.bit_generator.{x}SeedSequence" for x in ("", "__pyx_unpickle_")),
)
_CONFIG_NAMES = (
    "transformer_lens.HookedTransformerConfig.HookedTransformerConfig",
    "transformer_lens.config.HookedTransformerConfig.HookedTransformerConfig",
    "transformer_lens.config.hooked_transformer_config.HookedTransformerConfig",
    "transformer_lens.config.transformer_bridge_config.TransformerBridgeConfig",
    "argparse.Namespace",
    "types.SimpleNamespace",
)
_PLACEHOLDERS: dict[str, Any] = {
    **dict.fromkeys(_METADATA_NAMES, _Metadata),
    **dict.fromkeys(_CONFIG_NAMES, PickledFields),
    **{f"{core}.multiarray.scalar": _decode_numpy_scalar for core in _NUMPY_CORES},
    "numpy.dtype": _NumpyDtype,
    # torch adds items only to built-in containers.
    "collections.defaultdict": lambda *arguments: {},
    "collections.deque": lambda *arguments: [],
    # A ZoneInfo is pickled as a call to a method that getattr looks up.
    "builtins.getattr": lambda *arguments: _Metadata,
}
_ALLOWLIST_LOCK = threading.Lock()


def load_pickled_checkpoint(path: Path) -> Any:
    """Load `path` onto the CPU. torch's process-wide allowlist is restored afterwards."""
    with _ALLOWLIST_LOCK:
        original = serialization.get_safe_globals()
        # torch resolves two entries of one name arbitrarily, so ours replace the user's.
        retained = [entry for entry in original if _get_entry_name(entry) not in _PLACEHOLDERS]
        try:
            _set_allowlist([*retained, *((value, name) for name, value in _PLACEHOLDERS.items())])
            return torch.load(path, map_location="cpu", weights_only=True)
        finally:
            # Entries that were added meanwhile, for example by a lazy import in torch, remain.
            current = serialization.get_safe_globals()
            added = [entry for entry in current if _get_entry_name(entry) not in _PLACEHOLDERS]
            _set_allowlist([*original, *added])


def _get_entry_name(entry: Any) -> str:
    return entry[1] if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__qualname__}"


def _set_allowlist(entries: list[Any]) -> None:
    serialization.clear_safe_globals()
    serialization.add_safe_globals(entries)
