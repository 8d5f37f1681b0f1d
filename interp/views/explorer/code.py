"""The Python that reproduces a state."""

from IPython.core.getipython import get_ipython

from interp.activations.fingerprints import model_hash
from interp.core.files import shipped
from interp.training import Run, zoo
from interp.views.explorer.bench import (
    GD_PROMPTS,
    PROBE_ROWS,
    PROMPT_CONTROLS,
    REFERENCE,
    Scene,
    sampler,
)
from interp.views.explorer.prompts import adjustable
from interp.views.explorer.state import State

_ASSIGNED = {
    *("checkpoint", "prompts", "batch", "gd", "reference", "probe", "outputs", "scores"),
    *("attention", "hidden", "lens", "readouts", "fit"),
}


def origin(run: Run) -> tuple[str, str]:
    """The name under which the code refers to a run, and a line that defines or explains it."""
    for name, value in list(getattr(get_ipython(), "user_ns", {}).items()):
        if value is run and not name.startswith("_"):
            return ("run", f"run = {name}") if name in _ASSIGNED else (name, "")
    if run.folder and run.folder.parent == shipped("models").resolve():
        stored = zoo.load(run.folder)
        if stored.task == run.task and model_hash(stored.model) == model_hash(run.model):
            return "run", f"run = ip.load({run.folder.name!r})"
    return "run", "# run is the Run that was given to ip.explore"


def python_for(scene: Scene, explored: Run, source: tuple[str, str], first: State) -> str:
    """Code that computes what is on the screen. `first` is the state that needs no arguments."""
    state, (name, definition) = scene.state, source
    run = name if state.step in (None, explored.step) else "checkpoint"
    helpers = ["draw_prompts", "fitted"] * bool(scene.fit) + ["switched_off"] * bool(state.off)
    before = [
        "import interp as ip",
        helpers and f"from interp.views.explorer import {', '.join(helpers)}",
        definition,
        run != name and f"{run} = {name}.at({state.step})",
        *_input(scene, explored, run),
        f"reference = {run}.sample({_keywords(REFERENCE)})",
        state.probe and f"probe = ip.probe({run}, {state.probe!r}, max_rows={PROBE_ROWS})",
    ]
    inside = [
        f"outputs = {run}.outputs(batch)",
        f"scores = {run}.evaluate(reference)",
        scene.patterns and f"attention = ip.attention({run}, batch)",
        scene.hidden and f"hidden = ip.record({run}, batch, 'blocks.*.hook_resid_post')",
        state.lens and f"lens = ip.logit_lens({run}, batch)",
        state.probe and f"readouts = [probe.fitted(s).predict({run}, batch) for s in probe.sites]",
        scene.fit and f"fit = fitted({run}, prompts, gd)",
    ]
    lines = [str(line) for line in before if line]
    if state.off:
        means = ", reference" * (state.how == "mean")
        lines.append(f"with switched_off({run}, {list(state.off)}{means}):")
    lines += ["    " * bool(state.off) + str(line) for line in inside if line]
    moved = {key: value for key, value in state if value != getattr(first, key)}
    arguments = ", ".join(filter(None, [name, _keywords(moved)]))
    return "\n".join([*lines, f"ip.explore({arguments})"])


def _input(scene: Scene, explored: Run, run: str) -> list[str]:
    state, task = scene.state, explored.task
    if adjustable(task):
        settings = _keywords({name: getattr(state, name) for name in PROMPT_CONTROLS})
        return [
            f"prompts = draw_prompts({run}.task, {settings})",
            "batch = prompts.batch[0]",
            f"gd = ip.icl.best_gd({run}.task, steps={state.gd_steps}, n={GD_PROMPTS})",
        ]
    if state.input is not None:
        return [f"batch = {run}.{'task.encode' if scene.answered else 'as_batch'}({state.input!r})"]
    shorter = "" if sampler(task, state) is task else f".easier(length={state.length})"
    return [f"batch = {run}.task{shorter}.sample(1, seed={state.seed})"]


def _keywords(values: dict[str, object] | dict[str, int]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())
