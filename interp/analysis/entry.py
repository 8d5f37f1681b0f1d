"""What happens to the arguments of every public analysis before it starts."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from interp.analysis.pair_positions import align_pairs
from interp.core.autograd import allow_gradients
from interp.core.padding import has_padding_before_tokens
from interp.nn import HookedModel
from interp.tasks import Batch, Pairs
from interp.tasks.unlabelled import drop_unlabelled_pairs
from interp.training import Run
from interp.training.validation import move_padding_to_end, require_finite_weights, sanitize_batch

DATA_PARAMETERS = ("data", "batch")  # a tensor under these names holds inputs
PER_COLUMN_PARAMETERS = ("target", "where", "links", "tree", "depths", "recording")


def validate_arguments[**P, R](
    *, keep_padding_side: bool = False
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Return the decorator that gives an analysis the common treatment of its arguments.

    - NaN or infinity in weights, or in inputs outside the padding, raises `ValueError`.
    - Values under the padding are replaced, so that they cannot affect the result.
    - Padding moves to the end of each row, so that column t is position t. `keep_padding_side` is
      for an analysis that returns values in the columns of its inputs.
    - Pairs whose answer is -100 are left out, unless the analysis has a custom `metric`.
    - The analysis runs outside `torch.inference_mode`, because it may need gradients.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        @allow_gradients
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{function.__name__}() {error}") from None
            _prepare(bound.arguments, keep_padding_side)
            return function(*bound.args, **bound.kwargs)

        return call

    return decorate


def _prepare(arguments: dict[str, Any], keep_padding_side: bool) -> None:
    """Validate `arguments`, and replace them in place."""
    subjects = [item for value in arguments.values() for item in _get_items(value)]
    for subject in subjects:
        if isinstance(subject, Run | HookedModel):
            require_finite_weights(subject.model if isinstance(subject, Run) else subject)
    run = next((subject for subject in subjects if isinstance(subject, Run)), None)

    def prepare_batch(batch: Batch) -> Batch:
        batch = sanitize_batch(batch, run.model.config.pad_id if run else None)
        return batch if keep_padding_side else _align_batch(batch, arguments)

    for name, value in list(arguments.items()):
        if isinstance(value, Batch):
            arguments[name] = prepare_batch(value)
        elif isinstance(value, dict) and all(isinstance(item, Batch) for item in value.values()):
            arguments[name] = {key: prepare_batch(batch) for key, batch in value.items()}
        elif run and isinstance(value, Pairs):
            if arguments.get("metric") is None:  # a custom metric does not read the answers
                value = drop_unlabelled_pairs(value)
            arguments[name], metric = align_pairs(run.model, value, arguments.get("metric"))
            if metric is not None:
                arguments["metric"] = metric
        elif run and isinstance(value, Tensor) and name in DATA_PARAMETERS:
            batch = run.as_batch(value)
            if not keep_padding_side and has_padding_before_tokens(batch.real):
                arguments[name] = _align_batch(batch, arguments)


def _get_items(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else [value]


def _align_batch(batch: Batch, arguments: dict[str, Any]) -> Batch:
    aligned = move_padding_to_end(batch)
    for name in PER_COLUMN_PARAMETERS if aligned is not batch else ():
        value = arguments.get(name)
        is_per_sequence = isinstance(value, Tensor) and value.ndim < 2
        if not (value is None or isinstance(value, str) or is_per_sequence):
            raise ValueError(
                f"The batch has padding before its tokens, so the columns of `{name}` are not "
                f"positions. Put the padding last, in the batch and in `{name}`."
            )
    return aligned
