"""What the explorer's controls hold, and the values that each can take for a run."""

from typing import Any

from pydantic import Field

from interp.activations.edges import components
from interp.core.config import Config
from interp.core.limits import unknown
from interp.tasks import BUILT_IN
from interp.tasks.renumbered import plain
from interp.training import Run
from interp.views.explorer.prompts import adjustable, most_examples
from interp.views.explorer.switches import WAYS

SHORT = 28  # the length of the first sample of a long task
LONGEST_SAMPLE = 1024
SCALES = (0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0, 4.0)
GD_STEPS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64)
Choices = dict[str, list[Any]]


class State(Config):
    """Every control. One that does not apply to a run stays at its default."""

    input: str | None = None  # typed text, or None for a sample
    seed: int = Field(0, ge=0)
    length: int | None = None  # of a sample
    start: int = Field(0, ge=0)  # the first position in sight
    step: int | None = None
    off: tuple[str, ...] = ()
    how: str = "mean"
    head: str | None = None
    link: str | None = None
    lens: bool = False
    probe: str | None = None
    examples: int | None = None
    noise: float | None = None
    scale: float | None = None
    gd_steps: int | None = None


def choices_for(run: Run) -> Choices:
    """The values of each control that applies to this run and has a list of them."""
    task, parts = run.task, list(components(run.model))
    choices: Choices = {"probe": [None, *task.variables]}
    if parts:
        heads = [name for name in parts if "H" in name]
        choices |= {"how": list(WAYS), "head": heads, "lens": [False, True]}
        if links := list(task.links(task.sample(1))):
            choices["link"] = [*links, None]
    if run.checkpoints:
        choices["step"] = sorted({*run.checkpoints, run.step})
    if adjustable(task):
        choices["examples"] = list(range(1, most_examples(run, task) + 1))
        choices["noise"] = sorted({task.noise, *(level / 20 for level in range(41))})
        choices |= {"scale": list(SCALES), "gd_steps": list(GD_STEPS)}
    elif isinstance(length := dict(plain(task)).get("length"), int) and length > 4:
        choices["length"] = sorted({*range(4, min(length, LONGEST_SAMPLE)), length})
    return choices


def first_state(run: Run, choices: Choices) -> State:
    """The finished model on the task's own distribution. A causal one gets a short sample."""
    task, config = run.task, run.model.config
    values = {name: options[0] for name, options in choices.items() if name != "head"}
    if "step" in choices:
        values["step"] = run.step
    if "length" in choices:
        length = choices["length"][-1]
        # In a task of the user's own, another length may be another problem.
        shorten = config.causal and type(plain(task)) in BUILT_IN.values()
        values["length"] = min(length, SHORT) if shorten else length
    if adjustable(task):
        values["examples"] = min(task.points - 1, choices["examples"][-1])
        values |= {"noise": task.noise, "scale": 1.0, "gd_steps": min(config.n_layers, 6)}
    return State(**values)


def changed(run: Run, choices: Choices, state: State, changes: dict[str, Any]) -> State:
    """The state with some controls moved, after checking that they can be."""
    parts = components(run.model)
    free = ["seed", "start", *["input"] * bool(run.task.vocabulary), *["off"] * bool(parts)]
    for name in changes:
        if name not in choices and name not in free:
            raise unknown("control, for this run, called", name, [*free, *choices])
    if isinstance(changes.get("off"), str):
        changes = {**changes, "off": [changes["off"]]}
    state = state.replace(**changes)
    for name in changes.keys() & choices.keys():
        if (value := getattr(state, name)) not in choices[name]:
            raise unknown(f"choice of {name}", value, map(str, choices[name]))
    for name in set(state.off) - set(parts):
        raise unknown("head or MLP", name, parts)
    return state.replace(off=tuple(name for name in parts if name in state.off))
