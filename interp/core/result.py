"""The base of every analysis result."""

import html
import io
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from numbers import Number
from pathlib import Path
from typing import TYPE_CHECKING, Any

from interp.core.saving import write_file

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_SUFFIXES = (".svg", ".pdf", ".png", ".html", ".csv", ".json")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n", "＝", "＋", "－", "＠")
_ROWS = 24  # of a displayed table


class Result(ABC):
    """An answer with its numbers (`table`), its figure (`plot`) and the `settings` behind it.

    A subclass supplies `plot`, and `table` and `settings` as attributes or properties. In a
    notebook it then shows its `summary`, its figure and its table.

    >>> import interp as ip
    >>> run = ip.load("dyck")
    >>> result = run.evaluate(run.task.sample(4))
    >>> isinstance(result, Result), result.table.index.tolist(), result.settings["sequences"]
    (True, ['loss', 'close_accuracy'], 4)
    """

    if TYPE_CHECKING:

        @property
        def table(self) -> pd.DataFrame: ...

        @property
        def settings(self) -> Mapping[str, Any]: ...

    @property
    def summary(self) -> str:
        """What was found, in plain sentences."""
        return ""

    def numbers(self) -> Any:
        """What a curve or a sweep follows of this result, in any form that `named_numbers` takes.

        By default, the table's columns that have intervals, or all of them if none has. A result
        with a field `interval` is about the one number in the field before it.
        """
        from interp.core.numbers import Estimate, with_intervals

        fields = list(getattr(self, "__dataclass_fields__", ()))
        if "interval" in fields[1:]:
            name = fields[fields.index("interval") - 1]
            return {name: Estimate(getattr(self, name), *vars(self)["interval"])}
        return with_intervals(self.table)

    @abstractmethod
    def plot(self, ax: Any = None) -> "Figure":
        """Draw the result on new axes, or on `ax` (a list of axes if it has several panels)."""

    def save(self, path: str | Path) -> Path:
        """Write the figure (.svg, .pdf, .png), a page (.html) or the numbers (.csv, .json)."""
        path = Path(path).expanduser()
        suffix = path.suffix.lower()
        if suffix not in _SUFFIXES:
            raise ValueError(f"Cannot save {path.name}: use one of {', '.join(_SUFFIXES)}.")
        write_file(path, self._as(suffix))
        return path

    def _as(self, suffix: str) -> str | bytes:
        if suffix == ".csv":
            return _escape_formulas(self._flat_table()).to_csv(index=False)
        if suffix == ".json":
            rows = json.loads(self._flat_table().to_json(orient="records", double_precision=15))
            content = {"summary": self.summary, "settings": dict(self.settings), "table": rows}
            return json.dumps(content, indent=1, default=repr)
        if suffix == ".html":
            head = f'<!doctype html>\n<meta charset="utf-8">\n<title>{type(self).__name__}</title>'
            return f"{head}\n{self._html()}\n"
        self.plot().savefig(picture := io.BytesIO(), format=suffix[1:], dpi=200)
        return picture.getvalue()

    def _flat_table(self) -> "pd.DataFrame":
        return self.table.reset_index(drop=not any(self.table.index.names))

    def _brief(self) -> "pd.DataFrame | None":
        """The part of the table worth displaying, if any."""
        return self.table

    def _script(self) -> str | None:
        """JavaScript that puts an interactive version in `element`, if there is one."""
        return None

    def _html(self) -> str:
        """An HTML fragment that needs nothing else."""
        from interp.views.script import on_page

        script = self._script()
        return on_page(self._static(), script) if script else self._static()

    def _static(self) -> str:
        """The summary, figure and table, for wherever no script runs."""
        from interp.views.style import png_base64

        picture = png_base64(self.plot())
        image = f'<img src="data:image/png;base64,{picture}" alt="{type(self).__name__}">'
        return self._around(image)

    def _around(self, figure: str) -> str:
        """A figure's HTML between the summary and the short table."""
        parts = [f'<p style="max-width:52em">{html.escape(self.summary)}</p>'] * bool(self.summary)
        parts.append(figure)
        if (brief := self._brief()) is not None:
            table = brief.to_html(float_format=_number, max_rows=_ROWS, border=0, na_rep="–")
            parts.append(f'<div style="overflow-x:auto">{table}</div>')
            if len(brief) > _ROWS:
                parts.append(f"<p>{_ROWS} of {len(brief):,} rows; .table has them all.</p>")
        # The classes stop Jupyter from typesetting text between dollar signs.
        return f'<div class="mathjax_ignore tex2jax_ignore">{"".join(parts)}</div>'

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        bundle = {"text/html": self._static(), "text/plain": repr(self)}
        if script := self._script():
            bundle["application/javascript"] = script
        return bundle

    def __repr__(self) -> str:
        brief = self._brief()
        table = "" if brief is None else brief.to_string(float_format=_number, max_rows=_ROWS)
        return f"{self.summary}\n{table}".strip()


def _escape_formulas(table: "pd.DataFrame") -> "pd.DataFrame":
    """Put an apostrophe before each text cell or header that a spreadsheet would evaluate."""

    def escape_value(value: Any) -> Any:
        is_formula = not isinstance(value, Number) and str(value).startswith(_FORMULA_PREFIXES)
        return f"'{value}" if is_formula else value

    escaped = table.rename(columns=escape_value)
    for index, dtype in enumerate(table.dtypes):
        if dtype.kind == "O":  # also the string and categorical types
            values = table.iloc[:, index].to_numpy(dtype=object, copy=True)
            for row, value in enumerate(values):
                values[row] = escape_value(value)
            escaped.isetitem(index, values)
    return escaped


def _number(value: float) -> str:
    return f"{value:.4g}"
