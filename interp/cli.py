"""The `interp` command. Heavy modules load only once a command needs them."""

import json
import math
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Annotated, Literal

import tyro

import interp as ip
from interp.core.files import shipped

OFFLINE_FLAGS = (
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
)
# JupyterLab asks whether to fetch news even when it has no feed, and the box covers outputs.
JUPYTER_CONFIG = Path(__file__).with_name("jupyter")
TOUR = "01_tour.ipynb"
Source = Annotated[str, tyro.conf.Positional]


def train(
    source: Source,
    out: Path | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    optimizer: Literal["muon", "adamw"] | None = None,
    seed: int | None = None,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    compile: bool = False,
) -> int:
    """Train a model from a recipe.

    Args:
        source: A name from `interp zoo --recipes`, a run's folder, or a JSON recipe file.
        out: Where to save the run. By default runs/NAME.
        steps: Replaces the recipe's value, as do the next four options.
        device: By default CUDA when present, else the CPU.
        resume: Continue the run in `out`.
        overwrite: Replace the run in `out`.
        compile: Use torch.compile, which pays off in long runs on a GPU.
    """
    out = out or Path("runs", Path(source).stem)
    given = {
        "steps": steps,
        "batch_size": batch_size,
        "lr": lr,
        "optimizer": optimizer,
        "seed": seed,
    }
    changes = {name: value for name, value in given.items() if value is not None}
    run = ip.retrain(
        source,
        out=out,
        device=device,
        resume=resume,
        overwrite=overwrite,
        compile=compile,
        **changes,
    )
    print(f"{run}\nSaved in {out}" + ("" if run.finished else "; --resume continues it."))
    return 0 if run.finished else 130


def sweep(
    source: Source,
    axes: Annotated[tuple[str, ...], tyro.conf.Positional],
    out: Path | None = None,
    workers: int | None = None,
    slurm: bool = False,
    device: str | None = None,
) -> int:
    """Train a recipe for every combination of some settings. Repeat the command to go on.

    Args:
        source: A name from `interp zoo --recipes`, a run's folder, or a JSON recipe file.
        axes: Such as seed=0,1,2 n_layers=1,2 positions=learned,rotary.
        out: Where to save the runs. By default sweeps/NAME.
        workers: How many processes. By default one for each GPU, or else for each core.
        slurm: Submit the runs to Slurm, and wait for them.
    """
    from interp.training.card import Card
    from interp.training.zoo import find

    grid = {}
    for axis in axes:
        name, _, values = axis.partition("=")
        if not values or name in grid:
            raise ValueError(f"Give each axis once, as in seed=0,1,2, not {axis!r}.")
        grid[name] = [_literal(value.strip()) for value in values.split(",")]
    card, out = Card.read(find(source, recipes=True)), out or Path("sweeps", Path(source).stem)
    sizes = {"d_vocab", "d_input", "d_output", "n_ctx", "pad_id"}  # they follow each cell's task
    runs = ip.sweep(
        card.task.build(),
        grid,
        model=card.model and card.model.model_dump(exclude=sizes),
        recipe=card.recipe,
        seed=0 if "seed" in grid else card.seed,
        out=out,
        workers=workers,
        slurm=slurm,
        device=device,
    )
    print(f"{runs.summary}\n{runs.scores.table.to_string()}\nSaved in {out}")
    return int(len(runs) < len(runs.table))


def _literal(text: str) -> object:
    """A number, True, False or None, also as JSON writes them. Anything else is text."""
    try:
        return json.loads("null" if text == "None" else text.lower())
    except ValueError:
        return text


def evaluate(
    source: Source,
    n: int | None = None,
    seed: int = 0,
    data: Path | None = None,
    by: str | None = None,
    as_json: Annotated[bool, tyro.conf.arg(name="json")] = False,
    device: str | None = None,
) -> int:
    """Score a model on newly sampled or held-out sequences, or on a file.

    Args:
        source: A zoo name or a run's folder.
        n: How many sequences to sample, at most the whole test set. By default about 130,000
            tokens' worth.
        data: A corpus to score instead of samples.
        by: Break the main metric down by "position", "length" or a hidden variable.
        as_json: Print only the metrics, as JSON. One that is not finite is null.
    """
    if as_json and by:
        raise ValueError("--json prints only the overall metrics. Leave out --by or --json.")
    run = ip.load(source, device=device)
    if data is not None:
        batch = run.task.read(data)
    else:
        batch = run.sample(seed=seed) if n is None else run.task.sample(n, seed)
    result = run.evaluate(batch)
    metrics = {name: x if math.isfinite(x) else None for name, x in result.metrics.items()}
    print(json.dumps(metrics) if as_json else result.by(by) if by else result)
    return 0


def report(
    source: Source,
    out: Annotated[Path, tyro.conf.arg(aliases=["-o"])] = Path("report.html"),
    seed: int = 0,
    device: str | None = None,
) -> int:
    """Write one self-contained page: scores, probes, heads, circuit and in-context verdict.

    Args:
        source: A zoo name or a run's folder.
        out: The page to write.
    """
    print(f"Wrote {ip.report(ip.load(source, device=device), out, seed=seed)}")
    return 0


def zoo(recipes: bool = False) -> int:
    """List the trained models.

    Args:
        recipes: Also list the recipes that come without weights.
    """
    table = ip.zoo(recipes)[["model", "metric", "score", "description"]]
    print(table.rename_axis(None).to_string(na_rep="-", float_format="{:.4g}".format))
    return 0


def lab(
    folder: Annotated[Path, tyro.conf.Positional] = Path("interp-notebooks"),
    port: int | None = None,
    browser: bool = True,
) -> int:
    """Open JupyterLab on the tour.

    Args:
        folder: Your copies of the notebooks. Missing ones are added; none is ever replaced.
        port: By default the first free one from 8888.
        browser: Whether to open a browser window.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for notebook in shipped("notebooks").glob("*.ipynb"):
        if not (folder / notebook.name).exists():
            shutil.copyfile(notebook, folder / notebook.name)
    command = [sys.executable, "-m", "jupyterlab", *OFFLINE_FLAGS]
    command += [
        f"--ServerApp.root_dir={folder.resolve()}",
        f"--LabApp.default_url=/lab/tree/{TOUR}",
        "--allow-root",
        "--MappingKernelManager.transport_encryption=auto",
    ]
    if port is not None:
        command.append(f"--port={port}")
    if not browser:
        command.append("--no-browser")
    paths = os.pathsep.join(filter(None, [os.getenv("JUPYTER_CONFIG_PATH"), str(JUPYTER_CONFIG)]))
    os.execve(sys.executable, command, {**os.environ, "JUPYTER_CONFIG_PATH": paths})


def main(arguments: list[str] | None = None) -> int:
    commands = {
        "train": train,
        "sweep": sweep,
        "eval": evaluate,
        "report": report,
        "zoo": zoo,
        "lab": lab,
    }
    try:
        return tyro.extras.subcommand_cli_from_dict(
            commands,  # type: ignore[arg-type]
            prog="interp",
            description="A mechanistic-interpretability workbench.",
            args=arguments,
            config=(tyro.conf.FlagCreatePairsOff,),
        )
    except (ValueError, OSError, MemoryError, FloatingPointError, NotImplementedError) as error:
        message = re.sub(r"\b(resume|overwrite)=True", r"--\1", str(error))
        print(f"interp: {message}", file=sys.stderr)
        return 1
