"""From the state of the controls to the numbers that are drawn."""

import contextlib
import copy
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from interp.activations.edges import components
from interp.activations.record import record
from interp.analysis.icl import best_gd
from interp.analysis.probes.probe import probe
from interp.analysis.probes.result import Probe
from interp.analysis.reading.lens import compute_lens
from interp.core.limits import require_memory
from interp.learners import Learner
from interp.tasks import Batch, Regression, Task
from interp.tasks.renumbered import plain
from interp.tasks.task import BadString, Text
from interp.training import Evaluation, Run
from interp.views.explorer.prompts import Fit, adjustable, draw_prompts, fitted
from interp.views.explorer.state import State
from interp.views.explorer.switches import Means, means_of, replaced

REFERENCE = {"tokens": 2048, "seed": 1, "least": 8}  # the fresh samples behind scores and means
PROBE_ROWS = 4000
GD_PROMPTS = 512
MAX_TOKENS = 4096
PROMPT_CONTROLS = ("examples", "noise", "scale", "seed")
Outputs = Float[Tensor, "pos d_output"]


@dataclass
class Scene:
    """One sequence, and what the model makes of it with the switches as they are."""

    state: State
    task: Task
    batch: Batch
    answered: bool  # false for typed text, if the task cannot annotate it
    outputs: Outputs
    intact: Outputs  # with nothing switched off
    fresh: Evaluation  # on the reference
    fresh_intact: Evaluation
    oracle: Outputs | None = None
    patterns: dict[str, Float[Tensor, "query key"]] = field(default_factory=dict)
    links: Int[Tensor, " query"] | None = None  # the key that the task gives each query, or -1
    shares: dict[str, float] = field(default_factory=dict)  # of each head's attention, on those
    without_head: Evaluation | None = None  # with only the enlarged head off
    hidden: list[Float[Tensor, "pos unit"]] = field(default_factory=list)  # if recurrent
    lens: dict[str, Outputs] = field(default_factory=dict)
    probe: Probe | None = None
    readouts: dict[str, Shaped[Tensor, "pos ..."]] = field(default_factory=dict)
    fit: Fit | None = None

    @property
    def tokens(self) -> list[str]:
        return self.task.labels(self.batch.inputs[0])


class Bench:
    """Works on a copy of the model, since JupyterLab runs widgets' callbacks while cells run."""

    def __init__(self, run: Run) -> None:
        self.run = copy.copy(run)
        self.run.model, self.run.checkpoints = copy.deepcopy(run.model), dict(run.checkpoints)
        self.reference = run.sample(**REFERENCE)
        self.parts = components(run.model)
        self.at, self.means = lru_cache(4)(self._at), lru_cache(4)(self._means)
        self.score, self.probe = lru_cache(32)(self._score), lru_cache(32)(self._probe)
        self.gd = lru_cache(16)(self._gd)

    def _at(self, step: int | None) -> Run:
        return self.run if step is None or step == self.run.step else self.run.at(step)

    def _means(self, step: int | None) -> Means:
        return means_of(self.at(step), self.reference)

    def _off(
        self, step: int | None, off: tuple[str, ...], how: str
    ) -> contextlib.AbstractContextManager[None]:
        means = self.means(step) if off and how == "mean" else None
        return replaced(self.at(step).model, off, means)

    def _score(self, step: int | None, off: tuple[str, ...] = (), how: str = "") -> Evaluation:
        with self._off(step, off, how):
            run = self.at(step)  # `run.evaluate` would reject the NaN weights that this view shows
            return Evaluation.of(run.task, run.outputs, self.reference)

    def _probe(self, step: int | None, variable: str) -> Probe:
        return probe(self.at(step), variable, max_rows=PROBE_ROWS)

    def _gd(self, steps: int) -> Learner:
        assert isinstance(self.run.task, Regression)
        return best_gd(self.run.task, steps, n=GD_PROMPTS)

    @torch.no_grad()
    def scene(self, state: State) -> Scene:
        run, task, drawn = self.at(state.step), self.run.task, None
        if adjustable(task):
            drawn = draw_prompts(task, *(getattr(state, name) for name in PROMPT_CONTROLS))
            task, batch = drawn.task, drawn.batch[0]
        else:
            batch = self._sequence(state)
        answered = state.input is None or task.defines("annotate")
        intact, whole = run.outputs(batch)[0].float().cpu(), self.score(state.step)
        fresh = self.score(state.step, state.off, state.how) if state.off else whole
        scene = Scene(state, task, batch, answered, intact, intact, fresh, whole)
        if answered and task.defines("oracle"):
            scene.oracle = task.oracle(batch)[0]
        if state.probe:
            scene.probe = self.probe(state.step, state.probe)
        with self._off(state.step, state.off, state.how):
            self._look_inside(run, scene)
            if drawn and state.gd_steps:
                scene.fit = fitted(run, drawn, self.gd(state.gd_steps))
        if scene.patterns:
            self._judge_heads(scene)
        return scene

    def _sequence(self, state: State) -> Batch:
        run, task = self.run, self.run.task
        if state.input is None:
            batch = sampler(task, state).sample(1, state.seed)
            batch = batch.map(lambda tensor: tensor[:, batch.real[0]])
        else:
            try:
                batch = (task.encode if task.defines("annotate") else run.as_batch)(state.input)
            except BadString as error:
                raise ValueError(f"The input {error.fault}") from None
        if (length := batch.real.shape[1]) > MAX_TOKENS:
            raise ValueError(f"The input has {length:,} tokens; the limit here is {MAX_TOKENS:,}.")
        size = 16 * len(self.parts) * length**2
        require_memory(size, run.model.device, "This input's attention", "Give a shorter one.")
        return batch

    def _look_inside(self, run: Run, scene: Scene) -> None:
        state, batch = scene.state, scene.batch
        if state.off:
            scene.outputs = run.outputs(batch)[0].float().cpu()
        sites = "blocks.*.attn.hook_pattern" if self.parts else "blocks.*.hook_resid_post"
        found = [each[0].float().cpu() for each in record(run, batch, sites).values()]
        if self.parts:
            heads = [name for name, site in self.parts.items() if site.head is not None]
            scene.patterns = dict(zip(heads, torch.cat(found), strict=True))
        else:
            scene.hidden = found
        if state.lens:  # without answers, which spares the lens its controls
            lens = compute_lens(
                run, Batch(batch.inputs, batch.targets, torch.zeros_like(batch.mask))
            )
            scene.lens = dict(zip(lens.table.index, lens.values[:, 0].float().cpu(), strict=True))
        if scene.probe:
            for site in scene.probe.readouts:
                scene.readouts[site] = scene.probe.fitted(site).predict(run, batch)[0].cpu()

    def _judge_heads(self, scene: Scene) -> None:
        """Until a head is chosen, the truest to the task's structure or the sharpest is shown."""
        state = scene.state
        if state.link and scene.answered:
            scene.links = keys = scene.task.links(scene.batch)[state.link][0]
            if len(queries := (keys >= 0).nonzero()[:, 0]):
                for name, pattern in scene.patterns.items():
                    weights = torch.nn.functional.normalize(pattern.abs(), p=1)
                    scene.shares[name] = float(weights[queries, keys[queries]].mean())
        rank = scene.shares or {n: float(p.amax(1).mean()) for n, p in scene.patterns.items()}
        head = state.head or max(rank, key=rank.__getitem__)
        scene.state = state.replace(head=head)
        scene.without_head = self.score(state.step, (head,), state.how)


def sampler(task: Task, state: State) -> Task:
    """The task at the length that the slider asks for."""
    if state.length is None or state.length == dict(plain(task))["length"]:
        return task
    return task.easier(length=state.length)


def as_typed(task: Task, batch: Batch) -> str:
    """Text that encodes to this sequence, or nothing if there is none."""

    def read(text: Text) -> list[int]:
        try:
            return task.tokenize(text)
        except ValueError:
            return []

    ids, labels = batch.inputs[0].tolist(), task.labels(batch.inputs[0])
    # The task fills in some tokens itself, such as the start token or a scratchpad's states.
    filled_in = {
        *read(""),
        *(i for i, label in set(zip(ids, labels, strict=True)) if not read([label])),
    }
    symbols = [label for id_, label in zip(ids, labels, strict=True) if id_ not in filled_in]
    return next((text for text in (" ".join(symbols), "".join(symbols)) if read(text) == ids), "")
