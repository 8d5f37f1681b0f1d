"""The `config.yaml` of a run of dtsip/in-context-learning: its model's settings and its task."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from interp import tasks
from interp.core.files import read_bytes
from interp.core.limits import require_count
from interp.importing.assemble import refuse
from interp.importing.gpt2 import SETTINGS
from interp.importing.scalars import parse_scalar

CONFIG = "config.yaml"
MAX_BYTES, MAX_VALUES, MAX_DEPTH = 2**16, 10_000, 32
# Each task of theirs, with their names for its settings and ours.
TASKS: dict[str, tuple[type[tasks.Regression], dict[str, str]]] = {
    "linear_regression": (tasks.LinearRegression, {}),
    "noisy_linear_regression": (tasks.LinearRegression, {"noise_std": "noise"}),
    "sparse_linear_regression": (tasks.SparseRegression, {"sparsity": "nonzero"}),
    "relu_2nn_regression": (tasks.ReLURegression, {"hidden_layer_size": "hidden"}),
    "decision_tree": (tasks.TreeRegression, {"depth": "depth"}),
}
_NEUTRAL = {"scale": 1, "renormalize_ys": False}
_TRAINING_ONLY = ("dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop", "name")
_SIZES = {"n_head": "n_heads", "n_layer": "n_layers", "n_embd": "d_model", "n_dims": "d_input"}


def read_config(path: Path) -> dict[str, Any]:
    content = read_bytes(path, MAX_BYTES)
    try:
        _check_extent(content)
        config = yaml.safe_load(content)
    # A value that does not fit its tag, such as "!!bool maybe", fails with a built-in error.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError(f"{path} is not plain YAML: {error}") from None
    _get(config, "model.family")
    return config


def _check_extent(content: bytes) -> None:
    """Aliases let a few lines stand for billions of values."""
    values, sizes, opened = 0, dict[str | None, int](), []
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES  # until it ends, so that it cannot hold itself
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if values > MAX_VALUES or len(opened) > MAX_DEPTH:
            raise ValueError(f"it has over {MAX_VALUES:,} values or {MAX_DEPTH} levels.")


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    family = _get(config, "model.family")
    refuse({f"the model family {family!r}": family != "gpt2"})
    names = SETTINGS | _SIZES
    values = {name: value for name, value in config["model"].items() if value is not None}
    unknown_names = values.keys() - {*names, "family", "n_positions", *_TRAINING_ONLY}
    if unknown_names:
        raise ValueError(
            f"{CONFIG} has model settings that dtsip/in-context-learning does not, and that could "
            f"change the outputs: {', '.join(sorted(map(str, unknown_names)))}. If they do not, "
            "remove them from the file, or use ip.import_model(path, config={}, n_heads=...)."
        )
    required = {ours: _get(config, f"model.{theirs}") for theirs, ours in _SIZES.items()}
    return required | {names[name]: value for name, value in values.items() if name in names}


def task_of(config: Mapping[str, Any]) -> tasks.Regression:
    """The task at the end of the curriculum."""
    name, training = _get(config, "training.task"), config["training"]
    kind, names = TASKS.get(str(name), (None, {}))
    if not isinstance(options := training.get("task_kwargs") or {}, Mapping):
        raise ValueError(f"task_kwargs in {CONFIG} must name settings, not be {options!r:.60}.")
    options = {
        option: parse_scalar(f"{option} in {CONFIG}", value)
        if option in names | _NEUTRAL
        else value
        for option, value in options.items()
    }
    lacking = [f"the task {name!r}"] if kind is None else []
    lacking += [
        f"{option}={value!r}"
        for option, value in options.items()
        if option not in names and (option, value) not in _NEUTRAL.items()
    ]
    if (data := training.get("data", "gaussian")) != "gaussian":
        lacking.append(f"the data {data!r}")
    if lacking or kind is None:
        raise ValueError(
            f"No built-in task has {' or '.join(lacking)}. Write it as an ip.tasks.Regression "
            "and pair it with the model: ip.Run(ip.import_model(folder), task)."
        )
    d = _get_scalar(config, "model.n_dims")
    active = _get_scalar(config, "training.curriculum.dims.end")
    require_count("model.n_dims", d)
    require_count("training.curriculum.dims.end", active)
    return kind(
        d=d,
        points=_get_scalar(config, "training.curriculum.points.end"),
        active=active if active < d else None,
        **{ours: options[theirs] for theirs, ours in names.items() if theirs in options},
    )


def describe_training_pool(config: Mapping[str, Any]) -> str | None:
    """Describe how the imported task differs from a finite training set, if there was one."""
    for name in ("num_tasks", "num_training_examples"):
        if count := parse_scalar(f"{name} in {CONFIG}", config["training"].get(name)):
            return (
                f"It was trained with {name}={count}, and that pool was not saved. The imported "
                "task samples new functions, so its scores are held-out scores."
            )
    return None


def _get_scalar(config: Mapping[str, Any], path: str) -> Any:
    return parse_scalar(f"{path} in {CONFIG}", _get(config, path))


def _get(config: Any, path: str) -> Any:
    for name in path.split("."):
        if not isinstance(config, Mapping) or name not in config:
            raise ValueError(f"{CONFIG} has no {path}, as a dtsip/in-context-learning run's does.")
        config = config[name]
    return config
