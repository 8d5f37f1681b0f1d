"""The base of tasks that split a finite data set into a training set and a test set."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, ClassVar, Self

import torch
from jaxtyping import Bool, Int
from pydantic import Field, SerializerFunctionWrapHandler, model_serializer
from torch import Tensor

from interp.tasks.task import Task

DEFAULT_TEST_FRACTION = 0.2


class HoldoutTask(Task):
    """`draw` uses the training set and `sample` the test set, which are disjoint.

    With `test_fraction=0` both use all the data, so scores are training scores. The split's
    settings are then omitted from the stored ones, which is how release 0.1 stored every run.
    """

    test_fraction: float = Field(DEFAULT_TEST_FRACTION, ge=0, le=1)
    split_seed: int = Field(0, ge=0)
    unsplit_settings: ClassVar[Mapping[str, Any]] = {"test_fraction": 0, "split_seed": 0}
    draws_on_host = True

    @model_serializer(mode="wrap")
    def _omit_unused_split(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        settings = serialize(self)
        if all(settings.get(name) == value for name, value in self.unsplit_settings.items()):
            return {name: settings[name] for name in settings if name not in self.unsplit_settings}
        return settings

    def align_with_stored(self, settings: Mapping[str, Any]) -> Self:
        # Stored settings are complete. Partial ones come from a recipe file and keep the defaults.
        if settings.keys() == type(self).model_fields.keys() - self.unsplit_settings.keys():
            return self.replace(**self.unsplit_settings)
        return self


def assign_ids(keys: Iterable[Hashable]) -> Int[Tensor, " row"]:
    """An id for each key, in order of first occurrence. Equal keys get equal ids."""
    ids: dict[Hashable, int] = {}
    return torch.tensor([ids.setdefault(key, len(ids)) for key in keys])


def select_one_row_per_id(ids: Int[Tensor, " row"], rng: torch.Generator) -> Int[Tensor, " id"]:
    """For each id from 0, the index of a uniformly random row that has it."""
    order, counts = torch.randperm(len(ids), generator=rng), ids.bincount()
    return order[ids[order].argsort(stable=True)][counts.cumsum(0) - counts]


def make_test_mask(
    strata: Int[Tensor, " unit"], test_fraction: float, rng: torch.Generator
) -> Bool[Tensor, " unit"]:
    """A random `test_fraction` of the units of each stratum, to within one unit.

    A fraction strictly between 0 and 1 leaves neither set empty if there are two units or more.
    """
    unit_count = len(strata)
    test_count = round(test_fraction * unit_count)
    if 0 < test_fraction < 1:
        test_count = min(max(test_count, 1), unit_count - 1)
    order = torch.randperm(unit_count, generator=rng)
    order = order[strata[order].argsort(stable=True)]
    # Systematic sampling: evenly spaced units, from a random offset.
    offset = torch.randint(unit_count, (), generator=rng)
    selected = (torch.arange(test_count) * unit_count + offset) // max(test_count, 1)
    return torch.zeros(unit_count, dtype=torch.bool).index_fill_(0, order[selected], True)
