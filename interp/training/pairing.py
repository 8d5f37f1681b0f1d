"""Checking that a model can take a task, and settling their ids."""

from interp.nn import HookedModel
from interp.tasks import BUILT_IN, Task
from interp.tasks.renumbered import Names, Numbering, Renumbered, name_of, plain
from interp.training.task_samples import call_or_none


def paired(model: HookedModel, task: Task, ids: Names | None, class_ids: Names | None) -> Task:
    """The task in the model's ids, once it is clear that the model can take it."""
    if not isinstance(model, HookedModel) or not isinstance(task, Task):
        raise TypeError(
            f"Run takes a model and a task, not a {type(model).__name__} and a "
            f"{type(task).__name__}. ip.import_model converts a model from elsewhere."
        )
    config, name = model.config, name_of(task)
    if (task.vocabulary is None) != (config.d_vocab is None):
        kinds = ("vectors", "tokens") if config.d_input else ("tokens", "vectors")
        raise ValueError(f"The model reads {kinds[0]}, but {name} has {kinds[1]}.")
    if ids is not None or class_ids is not None:
        task = plain(task)
        sizes = config.d_vocab or 0, config.output_width
        task = Renumbered(task=task, numbering=Numbering.of(task, ids, class_ids, *sizes))
    for what, names, size in (
        ("tokens", task.vocabulary, config.d_vocab or 0),
        ("classes", task.classes, config.output_width),
    ):
        if len(names or ()) > size:
            raise ValueError(
                f"The model has {size} {what}, but {name} has {len(names or ())}: "
                f"{' '.join(names or ())[:200]}. Say which are the model's, with ids or class_ids."
            )
    overruled = ids is not None and (
        task.pad_id is not None or config.pad_id not in task.unused_ids
    )
    if config.pad_id != task.pad_id and (config.pad_id is None or overruled):
        model.config = config.replace(pad_id=task.pad_id)
    elif task.pad_id not in (None, config.pad_id):
        raise ValueError(
            f"The model pads with id {config.pad_id}, but {name} with {task.pad_id}. "
            "Give the model's own ids: Run(model, task, ids=...)."
        )
    if _starts_with_padding_token(task):
        model.bos_id = task.pad_id
    return task


def _starts_with_padding_token(task: Task) -> bool:
    """Whether the task's start token has the padding id, as in GPT-2. No built-in task's has."""
    if task.pad_id is None or type(plain(task)) in BUILT_IN.values():
        return False
    batch = call_or_none(lambda: task.sample(2))
    return batch is not None and bool((batch.real & (batch.inputs == task.pad_id))[:, 0].all())
