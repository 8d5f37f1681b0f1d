"""From a task and a few settings to a trained run."""

import contextlib
import platform
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from interp.core.devices import pick
from interp.core.limits import unknown
from interp.nn import ModelConfig, build
from interp.tasks import Task
from interp.tasks.check import first_batch, output_width
from interp.training import storage
from interp.training.loop import Loop, require_room
from interp.training.recipe import Recipe
from interp.training.run import Run


@torch.inference_mode(False)
def train(
    task: Task,
    model: ModelConfig | Mapping[str, Any] | None = None,
    recipe: Recipe | None = None,
    *,
    seed: int = 0,
    out: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: torch.device | str | None = None,
    compile: bool = False,
    progress: bool = True,
    description: str = "",
    **settings: Any,
) -> Run:
    """Train a fresh model on a task, and return the run.

    `model` is a whole `ModelConfig`, or a dict of changes to the task's default one. Other
    keywords, such as `steps`, `batch_size` and `lr`, change the `Recipe`. With `out`, the run is
    saved there as it goes; if that holds a run already, pass `resume` or `overwrite`.
    An interrupt returns the run so far.

    >>> from interp.tasks import ModularAddition
    >>> train(ModularAddition(p=5), {"d_model": 16}, steps=10, progress=False).step
    10
    """
    if resume and (overwrite or out is None):
        raise ValueError("resume=True needs `out`, and cannot be combined with overwrite=True.")
    run = fresh_run(task, model, recipe, seed, settings)
    run.description, device = description, pick(device)
    with contextlib.ExitStack() as stack:
        if out is not None:
            run = stack.enter_context(housed(run, Path(out), resume=resume, overwrite=overwrite))
        if run.to(device).finished:
            return run
        return start([run], compile).finish(progress)


@contextlib.contextmanager
def housed(run: Run, out: Path, *, resume: bool, overwrite: bool = False) -> Iterator[Run]:
    """A fresh run with the sole right to a folder; or, to `resume`, its stored self."""
    run.folder = out.expanduser().resolve()
    ways_out = "Pass resume=True to continue it, overwrite=True to replace it, or another out."
    with storage.claim(run.folder, replace=resume or overwrite, ways_out=ways_out):
        stored = resume and storage.occupied(run.folder)
        yield _same_run(run, Run.read(run.folder, run.task)) if stored else run


def start(runs: Sequence[Run], compile: bool = False) -> Loop:
    """The loop for some runs that are on their device, if it has room for them."""
    require_room(runs[0], len(runs))
    for run in runs:
        run.trained_on = hardware(run.model.device)
        if run.fingerprinted_task is None:  # the runs share one task
            run.fingerprinted_task = run.task, runs[0].get_task_fingerprint()
    return Loop(*runs, compile=compile)


def fresh_run(
    task: Task,
    model: ModelConfig | Mapping[str, Any] | None = None,
    recipe: Recipe | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] = {},
) -> Run:
    """A run at step 0."""
    model, recipe = planned(task, model, recipe, settings)
    return Run(build(model, seed), task, recipe, seed)


def require_recipe_settings(settings: Mapping[str, Any]) -> None:
    """Refuse a keyword that is no field of `Recipe`."""
    for name in settings.keys() - Recipe.model_fields.keys():
        if name in ModelConfig.model_fields:
            raise TypeError(f"{name} is a setting of the model: pass model={{{name!r}: ...}}.")
        raise unknown("training setting", name, Recipe.model_fields)


def planned(
    task: Task,
    model: ModelConfig | Mapping[str, Any] | None,
    recipe: Recipe | None,
    settings: Mapping[str, Any],
) -> tuple[ModelConfig, Recipe]:
    """The model and the recipe, with the task's defaults and sizes filled in."""
    batch = first_batch(task, 32)
    require_recipe_settings(settings)
    recipe = Recipe(**{**(dict(recipe) if recipe else task.default_recipe()), **settings})
    if recipe.curriculum:
        recipe.curriculum.task(task, 0)
    if not isinstance(model, ModelConfig | Mapping | None):
        raise TypeError(f"model must be a ModelConfig or a dict, not a {type(model).__name__}.")
    if not isinstance(model, ModelConfig):
        model = ModelConfig(**{**task.default_model(), **(model or {})})
    vectors = batch.inputs.is_floating_point()
    sizes = {
        "d_vocab": None if vectors else len(task.vocabulary or ()),
        "d_input": batch.inputs.shape[2] if vectors else None,
        "d_output": output_width(task, batch),
        "pad_id": task.pad_id,
    }
    for name, size in sizes.items():
        if getattr(model, name) not in (None, size):
            raise ValueError(f"The model has {name}={getattr(model, name)}; the task needs {size}.")
    length = (task.longest or batch.mask.shape[1]) + recipe.position_shift
    if model.n_ctx and model.n_ctx < length and model.positions == "learned":
        raise ValueError(f"The model has n_ctx={model.n_ctx}; training needs {length} positions.")
    if recipe.position_shift and model.architecture != "transformer":
        raise ValueError("position_shift needs a transformer; a recurrent model has no positions.")
    return model.replace(**sizes, n_ctx=model.n_ctx or length), recipe


def _same_run(wanted: Run, stored: Run) -> Run:
    ours, theirs = (
        {"seed": run.seed, **dict(run.model.config), **dict(run.recipe or {})}
        for run in (wanted, stored)
    )
    if changed := [name for name in ours if ours[name] != theirs.get(name)]:
        details = ", ".join(f"{name}={theirs.get(name)}, not {ours[name]}" for name in changed)
        raise ValueError(f"The run in {stored.folder} was started with {details}.")
    return stored


def hardware(device: torch.device) -> str:
    """What a run says that it was trained on."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} {device.type.upper()}, {torch.get_num_threads()} threads"
