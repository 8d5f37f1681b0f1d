"""Telling a path from the name of a model to download."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from interp.importing import gpt2
from interp.importing.checkpoint import read_object

PREFIX = "hf://"
MAX_TIMEOUT_SECONDS = 2**31 // 1000  # the operating system takes milliseconds as a 32-bit integer
_OFFICIAL = (
    "distilbert/distilgpt2",
    *(f"openai-community/gpt2{size}" for size in ("", "-medium", "-large", "-xl")),
)
# "runs/a" looks like a model's name, so only these need no prefix. A typing slip stays local.
NAMES = {spelling: name for name in _OFFICIAL for spelling in (name, name.partition("/")[2])}
TOKENIZER_FILES = ("tokenizer.json", "vocab.json")
_SMALL_FILES = [*TOKENIZER_FILES, "merges.txt", "tokenizer_config.json", "*_tokens*.json"]
_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference


def locate(source: str | Path) -> Path:
    """The file or folder that `source` names, downloaded first if it is a model on the Hub."""
    if (path := Path(source).expanduser()).exists():
        return path
    if isinstance(source, str) and (source in NAMES or source.startswith(PREFIX)):
        return _download(NAMES.get(source, source.removeprefix(PREFIX)))
    hint = ""
    if isinstance(source, str) and source.count("/") == 1 and not path.suffix:
        hint = f" To download a model of that name from Hugging Face, pass {PREFIX + source!r}."
    raise FileNotFoundError(f"There is no file or folder {path}.{hint}")


def _download(name: str) -> Path:
    """Download a model into the Hub's cache and return its directory.

    The config is first, so that another architecture raises before its weights are fetched. The
    weights are last, so that a directory that has them also has the tokenizer.
    """
    from huggingface_hub import constants, hf_hub_download, snapshot_download
    from huggingface_hub.errors import XetDownloadError
    from huggingface_hub.utils import httpx

    # HF_HUB_ETAG_TIMEOUT overrides any argument, and a larger value raises OverflowError.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    try:
        with _suppress_hub_warnings():
            config_path = Path(hf_hub_download(name, "config.json"))
            gpt2.settings_of({"model_type": None} | read_object(config_path))
            directory = config_path.parent  # its name is the commit
            snapshot_download(name, revision=directory.name, allow_patterns=_SMALL_FILES)
            for pattern in _WEIGHT_PATTERNS:
                snapshot_download(name, revision=directory.name, allow_patterns=f"{pattern}*")
                if any(directory.glob(pattern)):
                    return directory
    # The Xet client reports a failed transfer as a RuntimeError.
    except (OSError, RuntimeError, httpx.HTTPError, XetDownloadError) as error:
        raise ConnectionError(
            f"Cannot download {name} from Hugging Face: {type(error).__name__}: {error}"
        ) from error
    raise ConnectionError(
        f"Cannot download {name} from Hugging Face: the Hub is unreachable, or the repository has "
        f"no {' or '.join(_WEIGHT_PATTERNS)}."
    )


@contextmanager
def _suppress_hub_warnings() -> Iterator[None]:
    """Hide the client's notices about tokens, symlinks and retries, unless it is set to verbose."""
    from huggingface_hub.utils import logging as hub_logging

    verbosity = hub_logging.get_verbosity()
    try:
        if verbosity == logging.WARNING:
            hub_logging.set_verbosity_error()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=UserWarning, module="huggingface_hub")
            yield
    finally:
        hub_logging.set_verbosity(verbosity)
