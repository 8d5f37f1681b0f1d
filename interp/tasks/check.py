"""Finding the usual mistakes in a new task."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Bool
from torch import Tensor

from interp.automata import Machine
from interp.core.limits import require_count
from interp.core.padding import PADDING_ID
from interp.core.seeds import stream
from interp.tasks.batch import NO_TARGET, Batch
from interp.tasks.renumbered import name_of, plain
from interp.tasks.task import Task


class TaskError(ValueError):
    """A task breaks the contract that the tools rely on. `problems` lists how.

    >>> class Unnamed(Task):
    ...     def draw(self, n, rng):
    ...         return Batch(torch.ones(n, 4).long(), torch.ones(n, 4))
    >>> try:
    ...     check_task(Unnamed())
    ... except TaskError as error:
    ...     error.problems
    ['inputs are integers, so `vocabulary` must list a name for each.']
    """

    def __init__(self, task: Task, problems: list[str]) -> None:
        self.problems = problems
        super().__init__("\n- ".join([f"{type(task).__name__} has problems:", *problems]))


@dataclass(frozen=True, repr=False)
class TaskCheck:
    """A task that passed, and what could not be checked."""

    task: Task
    unchecked: list[str]

    def __repr__(self) -> str:
        notes = [f"Not checked: {note}." for note in self.unchecked]
        return "\n".join([f"{name_of(self.task)} passes every check.", *notes])


@torch.inference_mode(False)
def check_task(task: Task, n: int = 1024) -> TaskCheck:
    """Raise a `TaskError` that lists everything wrong with a task, judging by n sequences.

    It checks shapes and ranges, determinism, variables that see the future, the loss, metrics,
    links and pairs, and that the oracle and `annotate` agree with `draw`.

    >>> from interp.tasks import Dyck
    >>> check_task(Dyck(k=2, depth=3, length=16))
    Dyck passes every check.
    """
    require_count("n", n)
    if n > 1024:
        first_batch(task, 8)
        task.require_room(n, f"Checking {n:,} sequences", "Lower n.")
    batch = first_batch(task, n)
    problems = list(_randomness(task, n, batch))
    if task.defines("draw_test"):
        test_batch = task.draw_test(n, stream(0, "check"))
        problems += _contents(task, test_batch, min(n, len(test_batch)))
    if task.defines("sample"):  # it may add variables that would slow training down
        batch = task.sample(n)
    problems += _variables(task, batch)
    if not problems:
        problems = [
            *_future(task, batch),
            *_scores(task, batch),
            *_links(task, batch),
            *_pairs(task),
            *_saving(task),
        ]
    if problems:
        raise TaskError(task, list(dict.fromkeys(problems)))
    unchecked = []
    if _causal(task) and not _twins(batch)[1].any() and not task.defines("annotate"):
        unchecked.append("whether variables see the future, as no two sequences start alike")
    return TaskCheck(task, unchecked)


def first_batch(task: Task, n: int) -> Batch:
    """n sequences, after checking that a model could be trained on them."""
    if not isinstance(task, Task):
        way_out = ""
        if isinstance(task, type) and issubclass(task, Task):
            way_out = f" Make one from the class: {task.__name__}()."
        elif isinstance(task, Machine):
            way_out = " Make one from the machine: ip.tasks.Automaton(machine)."
        raise TypeError(f"Expected a task, such as ip.tasks.Dyck(), not {task!r}.{way_out}")
    batch = task.draw(n, stream(0, "check"))
    if not isinstance(batch, Batch):
        raise TaskError(task, [f"draw returns a {type(batch).__name__}, not a Batch."])
    if problems := list(_contents(task, batch, n)):
        raise TaskError(task, problems)
    return batch


def _contents(task: Task, batch: Batch, n: int) -> Iterator[str]:
    if len(batch) != n:
        yield f"draw({n}, rng) returns {len(batch)} sequences."
    if task.longest is not None and batch.mask.shape[1] > task.longest:
        yield f"a batch has {batch.mask.shape[1]} positions, but `longest` is {task.longest}."
    if not batch.mask.any():
        yield "mask is False everywhere, so nothing is scored."
    if (batch.mask & ~batch.real).any():
        yield "mask scores some padding."
    if (batch.real[:, 1:] & ~batch.real[:, :-1]).any():
        yield "padding comes before real positions; it must come last."
    for name, tensor in batch.tensors().items():
        if not tensor[batch.mask if name == "targets" else batch.real].isfinite().all():
            yield f"{name} holds NaN or infinity."
    if not batch.inputs.is_floating_point():
        yield from _ids(
            "inputs",
            batch.inputs[batch.real | (batch.inputs != PADDING_ID)],
            task.vocabulary,
            "vocabulary",
        )
    if not batch.targets.is_floating_point():
        if batch.targets.ndim != 2:
            yield f"integer targets must be [batch, pos], not {list(batch.targets.shape)}."
        scored = batch.targets[batch.mask].long()
        names = task.classes or task.vocabulary
        yield from _ids("targets", scored[scored != NO_TARGET], names, "classes")


def _ids(what: str, ids: Tensor, names: object, attribute: str) -> Iterator[str]:
    if not hasattr(names, "__len__"):
        yield f"{what} are integers, so `{attribute}` must list a name for each."
    elif ids.numel() and not 0 <= ids.min() <= ids.max() < len(names):
        yield (
            f"{what} run from {ids.min()} to {ids.max()}, but `{attribute}` allows "
            f"0 to {len(names) - 1}."
        )


def _differing(one: Batch, other: Batch) -> list[str]:
    ours, theirs = one.tensors(), other.tensors()
    return [name for name in ours if name not in theirs or not ours[name].equal(theirs[name])]


def _randomness(task: Task, n: int, batch: Batch) -> Iterator[str]:
    if names := _differing(batch, task.draw(n, stream(0, "check"))):
        yield (
            f"one seed gives different {names[0]} each time: pass generator=rng to every random "
            "call, and keep no state."
        )


def _variables(task: Task, batch: Batch) -> Iterator[str]:
    for name in sorted(batch.latents.keys() - task.variables.keys()):
        yield f"latent {name!r} is not declared in `variables`."
    for name, variable in task.variables.items():
        if name not in batch.latents:
            yield f"variable {name!r} is missing from the batch's latents."
            continue
        values = batch.latents[name][batch.real]
        if variable.kind == "class":
            if values.is_floating_point() or values.ndim != 1 or values.long().min() < 0:
                yield f"class variable {name!r} must be one integer from 0 per position."
            elif variable.classes:
                yield from _ids(
                    f"the values of {name!r}", values.long(), variable.classes, "classes"
                )
        elif variable.kind == "simplex" and (
            values.ndim != 2 or values.min() < 0 or (values.sum(1) - 1).abs().max() > 1e-3
        ):
            yield f"simplex variable {name!r} must be [batch, pos, k] probabilities that sum to 1."


def _twins(batch: Batch) -> tuple[Batch, Bool[Tensor, "batch-1 pos"]]:
    """The sequences in dictionary order, and where each has the same prefix as the next."""
    rows = batch.inputs.flatten(1).tolist()
    ordered = batch[sorted(range(len(rows)), key=rows.__getitem__)]
    same = (ordered.inputs[1:] == ordered.inputs[:-1]).reshape(*ordered.real[1:].shape, -1).all(2)
    return ordered, (same & ordered.real[1:] & ordered.real[:-1]).cumprod(1).bool()


def _apart(one: Tensor, other: Tensor) -> Bool[Tensor, "batch pos"]:
    close = torch.isclose(one.double(), other.double(), rtol=1e-4, atol=1e-5)
    return ~close.reshape(*one.shape[:2], -1).all(2)


def _causal(task: Task) -> list[str]:
    return [name for name, variable in task.variables.items() if variable.causal]


def _future(task: Task, batch: Batch) -> Iterator[str]:
    """Compare sequences that start alike and, where the task can, each with its own prefixes."""
    ordered, alike = _twins(batch)
    trials = [(ordered[1:], ordered[:-1], alike)]
    if task.defines("annotate"):
        again = task.annotate(batch.inputs, batch.real)
        for name in task.variables.keys() & again.latents.keys():
            if (_apart(batch.latents[name], again.latents[name]) & batch.real).any():
                yield f"draw and annotate disagree about {name!r}."
        known = batch.mask & again.mask
        if not again.targets.is_floating_point():
            known = known & (again.targets != NO_TARGET)
        if (_apart(batch.targets, again.targets) & known).any():
            yield "draw and annotate disagree about the targets."
        length = batch.mask.shape[1]
        stops = {max(1, length // 3), max(1, length - 2), max(1, length - 1)}
        for stop in stops if _causal(task) else ():  # other tasks may well refuse a prefix
            whole = again.map(lambda tensor, stop=stop: tensor[:, :stop])  # type: ignore[misc]
            trials.append((whole, task.annotate(whole.inputs, whole.real), whole.real))
    for name in _causal(task):
        if any(name not in b.latents for _, b, _ in trials):
            yield f"variable {name!r} is missing from the latents that annotate gives."
        elif any((_apart(a.latents[name], b.latents[name]) & at).any() for a, b, at in trials):
            yield (
                f"variable {name!r} sees the future: it differs between sequences that are equal "
                "so far. Its value at t must follow from the inputs up to t; for a hidden cause, "
                "declare Variable(..., causal=False)."
            )


def output_width(task: Task, batch: Batch) -> int:
    """How many numbers a model must output at each position."""
    if batch.targets.is_floating_point():
        return batch.targets[0, 0].numel()
    return len(task.classes or task.vocabulary or ())


def real_valued(task: Task) -> bool:
    """Whether the targets are real numbers, and not classes."""
    return task.sample(1).targets.is_floating_point()


def _scores(task: Task, batch: Batch) -> Iterator[str]:
    blank = torch.zeros(*batch.mask.shape, output_width(task, batch), requires_grad=True)
    loss = task.loss(blank, batch)
    for name, score in {"loss": loss, **task.metrics(blank.detach(), batch)}.items():
        if not isinstance(score, tuple) or {part.shape for part in score} != {batch.mask.shape}:
            yield f"{name} must be a Score of two tensors shaped [batch, pos]."
            return
    if not loss.values.requires_grad:
        yield "loss has no gradient with respect to the outputs."
    if task.defines("oracle"):
        ideal = task.oracle(batch)
        if ideal.shape != blank.shape:
            yield f"oracle returns {list(ideal.shape)}, not the outputs' {list(blank.shape)}."
        elif not task.loss(ideal, batch).mean() <= 1.05 * loss.mean():
            yield "the oracle's loss is worse than that of a model that outputs zeros."


def _links(task: Task, batch: Batch) -> Iterator[str]:
    for name, keys in task.links(batch).items():
        if (
            keys.shape != batch.mask.shape
            or keys.is_floating_point()
            or ((keys < -1) | (keys >= batch.real.sum(1, keepdim=True))).any()
        ):
            yield f"link {name!r} must give each position a position of its sequence, or -1."


def _pairs(task: Task) -> Iterator[str]:
    for name in task.variables if task.defines("draw_pairs") else ():
        try:
            pairs, again = task.pairs(name, 16), task.pairs(name, 16)
        except (ValueError, NotImplementedError):  # not every variable need have pairs
            continue
        except TypeError as error:
            yield f"the pairs for {name!r} cannot be drawn: {error}"
            continue
        if not (pairs.clean.equal(again.clean) and pairs.corrupt.equal(again.corrupt)):
            yield f"one seed gives different pairs for {name!r} each time: pass generator=rng."
        if pairs.clean.equal(pairs.corrupt):
            yield f"the pairs for {name!r} have equal sides. Change a clone of the clean inputs."
        elif pairs.answers is not None and task.defines("annotate"):
            real = torch.ones(pairs.clean.shape[:2], dtype=torch.bool)
            known = task.annotate(pairs.clean, real)
            if known.targets.ndim == 2:
                targets = known.targets[:, pairs.at, None]
                scored = known.mask[:, pairs.at, None] & (targets != NO_TARGET)
                if (_apart(targets, pairs.answers[:, None]) & scored).any():
                    yield f"the pairs for {name!r} and annotate disagree about the clean answers."


def _saving(task: Task) -> Iterator[str]:
    task = plain(task)
    try:
        type(task).model_validate_json(task.model_dump_json())
    except ValueError as error:
        yield f"its fields cannot be saved as JSON and read back: {error}"
