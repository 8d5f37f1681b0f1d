"""A user's own table of features and labels as an in-context regression task."""

import functools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from pydantic import model_validator
from torch import Tensor

from interp.core.config import as_python
from interp.core.files import naming
from interp.core.seeds import stream
from interp.core.words import counted
from interp.learners.tensors import Inputs, Labels
from interp.tasks import shifts
from interp.tasks.batch import Batch
from interp.tasks.holdout import (
    DEFAULT_TEST_FRACTION,
    HoldoutTask,
    assign_ids,
    make_test_mask,
    select_one_row_per_id,
)
from interp.tasks.labels import find_missing_label, normalise_label, require_consistent_spelling
from interp.tasks.regression import Prompts, Regression
from interp.tasks.sheet import Column, Sheet
from interp.tasks.summary_rows import reject_captioned_summaries, reject_column_sums

# Shifts that only change the features' axes or the labels, so that each row keeps its own label.
_KEEP_LABELS = ("standard", "skewed", "ill_conditioned", "noisyLR", "scale-x", "scale-y")


@dataclass(frozen=True, eq=False)
class _Rows:
    """The training set or the test set as tensors, with each group's rows together."""

    description: str
    group_names: list[str]
    xs: Float[Tensor, "row d"]
    ys: Float[Tensor, " row"]
    sizes: Int[Tensor, " group"]


@dataclass(frozen=True, eq=False)
class _Split:
    train: _Rows
    test: _Rows
    label_mean_square: float


class Table(Regression, HoldoutTask):
    """Prompts of `points` different rows of a table, all from one of its `groups` if it has any.

    `standardise` gives each feature mean 0 and variance 1, and the labels mean 0 and a variance
    equal to the number of features, as in `LinearRegression`. A larger `d` adds features that are
    zero, for a model that reads more than the table has. `points` is 2d + 1 unless given.

    `test_fraction` of the distinct rows of each group, or with `split_by="group"` of the groups,
    are held out: training never draws them, and `sample` and `prompts` use no others. The default
    split depends on the table's size, so that both sets have enough rows for a prompt.

    >>> xs = torch.randn(100, 3)
    >>> Table(xs, xs.sum(1), d=5).sample(2).inputs.shape
    torch.Size([2, 22, 5])
    """

    xs: tuple[tuple[float, ...], ...]
    ys: tuple[float, ...]
    groups: tuple[str, ...] | None = None
    standardise: bool = True
    split_by: Literal["row", "group"] = "row"
    unsplit_settings: ClassVar[Mapping[str, Any]] = {
        **HoldoutTask.unsplit_settings,
        "split_by": "row",
    }

    def __init__(self, /, xs: Any, ys: Any, **settings: Any) -> None:
        xs, ys = _array("xs", xs), _array("ys", ys)
        xs, ys = (xs[:, None] if xs.ndim == 1 else xs), (ys[:, 0] if ys.shape[1:] == (1,) else ys)
        if xs.ndim != 2 or not xs.size or ys.shape != xs.shape[:1]:
            raise ValueError(
                f"xs must be [rows, features] and ys [rows], not {[*xs.shape]} and {[*ys.shape]}."
            )
        settings.setdefault("points", 2 * settings.setdefault("d", xs.shape[1]) + 1)
        if (groups := settings.get("groups")) is not None:
            groups = as_python(groups.cpu() if isinstance(groups, Tensor) else groups)
            for row, name in enumerate(groups := list(groups)):
                if not isinstance(name, str) and not normalise_label(name):
                    raise ValueError(f"groups[{row}] is {name!r}. Give every row a group.")
            settings["groups"] = list(map(str, np.asarray(groups).tolist()))
        super().__init__(**settings | {"xs": xs.tolist(), "ys": ys.tolist()})
        if self.test_fraction and not settings.keys() >= {"split_by", "test_fraction"}:
            # Stored as settings, so that `replace(points=...)` and a curriculum keep the split.
            defaults = self._choose_split(settings.get("split_by"))
            vars(self).update({name: defaults[name] for name in defaults.keys() - settings.keys()})

    def _choose_split(self, split_by: str | None) -> dict[str, Any]:
        """The default `split_by` and `test_fraction`."""
        group_names = self.groups or [""] * len(self.ys)
        sizes = assign_ids(row[0] for row in {*zip(group_names, self.xs, self.ys, strict=True)})
        sizes = sizes.bincount()
        min_size = int(sizes.min())
        comparison_size = self.points - 1 + max(8, 2 * self.d)  # the prompts of `icl.compare`
        if split_by is None:
            split_by = "group" if len(sizes) > 1 and min_size < 2 * comparison_size else "row"
        if split_by == "group":
            test_fraction = DEFAULT_TEST_FRACTION
        elif min_size < 2 * self.points:
            test_fraction = 1.0  # too few rows for training, but enough to score another model
        else:
            test_fraction = min(max(DEFAULT_TEST_FRACTION, comparison_size / min_size), 0.5)
        return {"split_by": split_by, "test_fraction": test_fraction}

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if len(self.xs[0]) > self.d:
            raise ValueError(f"the table has {len(self.xs[0])} features, more than d={self.d}")
        if self.noise or self.covariance or self.distribution != "normal":
            raise ValueError("a table has its own noise, covariance and distribution")
        if self.groups is not None and len(self.groups) != len(self.ys):
            raise ValueError(f"there are {len(self.groups)} groups for {len(self.ys)} rows")
        if self.split_by == "group" and len(set(self.groups or ())) < 2:
            raise ValueError('split_by="group" needs at least two groups')
        if min(self.ys) == max(self.ys):
            raise ValueError(f"every label is {self.ys[0]}, so there is nothing to predict")
        return self

    @classmethod
    def from_csv(
        cls,
        path: str | Path,
        target: Column,
        features: Sequence[Column] | None = None,
        *,
        group: Column | None = None,
        decimal: Literal[".", ","] = ".",
        **settings: Any,
    ) -> Self:
        """From a CSV file. The `features` are by default all the other columns that have a name."""
        if decimal not in (".", ","):
            raise ValueError(f'decimal is "." or ",", not {decimal!r}.')
        features = [features] if isinstance(features, str) else features
        with naming(path):
            sheet = Sheet.read(Path(path).expanduser(), [target])
            taken = {sheet.place(column) for column in (target, group) if column is not None}
            if features is None:
                others = (name for place, name in enumerate(sheet.header) if place not in taken)
                features = [name for name in others if not re.fullmatch(r"(Unnamed: \d+)?", name)]
            if not features or not sheet.rows or sheet.place(target) in map(sheet.place, features):
                raise ValueError("It needs some rows, and features other than the target.")
            columns = [*features, target]
            reject_captioned_summaries(sheet, set(map(sheet.place, columns)))
            values = np.array([sheet.numbers(column, decimal) for column in columns]).T
            reject_column_sums(values, sheet.rows[-1][0])
            groups = None if group is None else _read_groups(sheet, group)
            return cls(values[:, :-1], values[:, -1], groups=groups, **settings)

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        sizes = [("rows", len(self.ys)), ("features", len(self.xs[0]))]
        sizes += [("groups", len(set(self.groups)))] if self.groups else []
        shown = ("d", "points", "layout", "standardise")
        scored_on = "training rows"
        if self.test_fraction:
            scored_on = counted(len(self._holdout.test.ys), "held-out row")
        settings = [(name, getattr(self, name)) for name in shown]
        return [*sizes, *settings, ("scored_on", scored_on)]

    @functools.cached_property
    def _holdout(self) -> _Split:
        group_names, inverse = np.unique(self.groups or [""] * len(self.ys), return_inverse=True)
        group_ids = torch.from_numpy(inverse)
        is_train, is_test = self._make_split_masks(group_ids)
        xs, ys = (torch.tensor(part, dtype=torch.float64) for part in (self.xs, self.ys))
        if self.standardise:
            xs, ys = _standardise(xs, is_train), _standardise(ys, is_train) * xs.shape[1] ** 0.5
        xs = F.pad(xs, (0, self.d - xs.shape[1]))
        xs[:, self.active or self.d :] = 0
        order = group_ids.argsort(stable=True)

        def select_rows(description: str, mask: Bool[Tensor, " row"]) -> _Rows:
            rows = order[mask[order]]
            ids, sizes = group_ids[rows].unique(return_counts=True)
            names = group_names[ids.numpy()].tolist()
            return _Rows(description, names, xs[rows].float(), ys[rows].float(), sizes)

        train = select_rows("training", is_train)
        test = select_rows("distinct held-out", is_test) if self.test_fraction else train
        return _Split(train, test, float(ys[order].float().square().mean()))

    def _make_split_masks(
        self, group_ids: Int[Tensor, " row"]
    ) -> tuple[Bool[Tensor, " row"], Bool[Tensor, " row"]]:
        """The training rows with their duplicates, and one copy of each held-out row."""
        rng = stream(self.split_seed, "holdout")
        row_ids = assign_ids(zip(group_ids.tolist(), self.xs, self.ys, strict=True))
        distinct_rows = select_one_row_per_id(row_ids, rng)
        if self.split_by == "group":
            strata = torch.zeros_like(group_ids.unique())
            is_held_out = make_test_mask(strata, self.test_fraction, rng)[group_ids[distinct_rows]]
        else:
            is_held_out = make_test_mask(group_ids[distinct_rows], self.test_fraction, rng)
        is_test = torch.zeros(len(row_ids), dtype=torch.bool)
        is_test[distinct_rows[is_held_out]] = True
        return ~is_held_out[row_ids], is_test

    @property
    def error_scale(self) -> float:
        return self._holdout.label_mean_square

    def defines(self, method: str) -> bool:
        return method != "draw_pairs" and super().defines(method)

    def function(self, xs: Inputs, rng: torch.Generator) -> Labels:
        raise ValueError(
            "A table has labels for its own rows only, and this needs them for others."
        )

    def draw_inputs(self, n: int, points: int, rng: torch.Generator) -> Inputs:
        return self._draw_examples(self._holdout.test, n, points, rng)[0]

    def draw(self, n: int, rng: torch.Generator) -> Batch:
        return self._batch(*self._draw_examples(self._holdout.train, n, self.points, rng), {})

    def draw_test(self, n: int, rng: torch.Generator) -> Batch:
        """Each held-out row occurs at each position of at most one prompt."""
        if not self.test_fraction:
            return self.draw(n, rng)
        rows, host_rng = self._holdout.test, _make_host_generator(rng)
        self._require_rows(rows, self.points)
        # Each group is a cycle in random order, and a prompt has fixed offsets from its query.
        group_ids = torch.arange(len(rows.sizes)).repeat_interleave(rows.sizes)
        order = torch.randperm(len(group_ids), generator=host_rng)
        order = order[group_ids[order].argsort(stable=True)]
        offsets = F.pad(_distinct(rows.sizes - 1, self.points - 1, host_rng) + 1, (0, 1))
        queries = torch.randperm(len(group_ids), generator=host_rng)[:n]
        group = group_ids[queries]
        starts = (rows.sizes.cumsum(0) - rows.sizes)[group, None]
        indices = order[starts + (queries[:, None] + offsets[group]) % rows.sizes[group, None]]
        return self._batch(rows.xs[indices].to(rng.device), rows.ys[indices].to(rng.device), {})

    def get_example_ids(self, batch: Batch) -> Int[Tensor, "batch pos"]:
        """Rows are identified by a random projection of their features and label."""
        values = torch.cat([batch.inputs, batch.targets[..., None]], 2).cpu().double()
        weights = torch.rand(values.shape[2], generator=stream(0, "row ids"), dtype=torch.float64)
        return (values * weights).sum(2).unique(return_inverse=True)[1]

    def _prompts(self, n: int, rng: torch.Generator, shift: str | None) -> Prompts:
        change = shifts.find(shift)
        if (shift or "standard").partition("=")[0].strip() not in _KEEP_LABELS:
            raise ValueError(
                f"The shift {shift!r} needs labels for inputs that are not in the table. "
                f"These work: {', '.join(_KEEP_LABELS)}."
            )
        xs, ys = self._draw_examples(self._holdout.test, n, self.points, rng)
        ys = change.labels(ys, self.error_scale, rng)
        return Prompts(change.inputs(xs, rng)[0], ys, None, ys)

    def _require_rows(self, rows: _Rows, points: int) -> None:
        row_count = int(rows.sizes.min()) if len(rows.sizes) else 0
        if row_count >= points:
            return
        source = "the table"
        if self.groups and row_count:
            source = f"the group {rows.group_names[int(rows.sizes.argmin())]!r}"
        raise ValueError(
            f"A prompt takes {points} different rows, queries included, and {source} has "
            f"{counted(row_count, f'{rows.description} row')} with "
            f"test_fraction={self.test_fraction:.3g}. Lower points, add rows or change "
            "test_fraction: 1 scores a model from elsewhere on every row, and 0 trains and scores "
            "on the same rows."
        )

    def _draw_examples(
        self, rows: _Rows, n: int, points: int, rng: torch.Generator
    ) -> tuple[Inputs, Labels]:
        self._require_rows(rows, points)
        host_rng = _make_host_generator(rng)
        group = torch.randint(len(rows.sizes), (n,), generator=host_rng)
        indices = _distinct(rows.sizes[group], points, host_rng)
        indices += (rows.sizes.cumsum(0) - rows.sizes)[group, None]
        return rows.xs[indices].to(rng.device), rows.ys[indices].to(rng.device)


def _read_groups(sheet: Sheet, column: Column) -> list[str]:
    groups = [unicodedata.normalize("NFC", cell) for cell in sheet.cells(column)]
    if (row := find_missing_label(groups)) is not None:
        raise ValueError(
            f"Line {sheet.rows[row][0]} has {groups[row]!r} for {column!r}, which denotes a "
            "missing value. Give the row a group or, if that is its name, rename the group."
        )
    require_consistent_spelling(groups, "groups")
    return groups


def _make_host_generator(rng: torch.Generator) -> torch.Generator:
    return stream(int(torch.randint(2**62, (), generator=rng, device=rng.device)), "rows")


def _standardise(
    values: Float[Tensor, "row ..."], is_train: Bool[Tensor, " row"]
) -> Float[Tensor, "row ..."]:
    """Scale by the training rows' statistics, or by all rows' where the former do not vary."""
    result = torch.zeros_like(values)
    for reference in values, values[is_train]:
        if len(reference):
            scaled = (values - reference.mean(0)) / reference.std(0, correction=0)
            result = scaled.where(reference.amax(0) > reference.amin(0), result)
    return result


def _distinct(sizes: Int[Tensor, " n"], count: int, rng: torch.Generator) -> Int[Tensor, "n count"]:
    """For each size, different numbers below it in a random order, by Floyd's algorithm."""
    dice = torch.rand(2, len(sizes), count, generator=rng, dtype=torch.float64)
    tops = sizes[:, None] - count + torch.arange(count)
    picks = (dice[0] * (tops + 1)).long()
    for index in range(1, count):
        taken = (picks[:, :index] == picks[:, index, None]).any(1)
        picks[:, index] = tops[:, index].where(taken, picks[:, index])
    return picks.gather(1, dice[1].argsort(1))


def _array(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values, float)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{name} must be an array of numbers ({error}). For a file, use Table.from_csv."
        ) from None
    if len(places := np.argwhere(~np.isfinite(array))):
        raise ValueError(f"{name} has NaN or infinity at {places[0].tolist()}.")
    return array
