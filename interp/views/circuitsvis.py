"""Draw circuitsvis components with no network, sending the library to a notebook only once.

circuitsvis's own display code connects to the internet and repeats its 1.3 MB of JavaScript in
every figure, so only that JavaScript is used here and the Python package is never imported.
"""

import functools
import html
import importlib.metadata
import json
import re
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from interp.views.script import MIME_TYPE, call, on_page, pack

# The cell and the request whose output holds the library; None until it has been sent.
_holder: tuple[str | None, str | None] | None = None


@dataclass(frozen=True)
class Chart:
    """A circuitsvis component with its props, and the picture shown until, or unless, it draws."""

    component: str
    props: dict[str, Any]
    picture: str  # a PNG in base 64
    alt: str
    width: int  # of the zoomed pattern, in pixels
    colours: list[str]  # of the colour bar, evenly spaced
    ends: tuple[str, str]  # the colour bar's labels
    notice: str

    def for_notebook(self) -> str:
        """JavaScript for a cell's output, with the library if the notebook still needs it."""
        return _script(self._fields(), library=_claim_library())

    def for_page(self) -> str:
        """An HTML fragment that needs nothing else."""
        image = f'<img src="data:image/png;base64,{self.picture}" alt="{html.escape(self.alt)}">'
        return on_page(image, _script(self._fields(), library=True))

    def _fields(self) -> dict[str, Any]:
        return {
            **vars(self),
            "props": pack(json.dumps(self.props, separators=(",", ":"), allow_nan=False)),
            "waiting": f"For the interactive view, run: from {__name__} import resend; resend()",
        }


def resend() -> None:
    """Send the library again, to a browser that never saw it. Waiting views then draw."""
    from IPython.display import display

    display({MIME_TYPE: _script({}, library=True), "text/plain": ""}, raw=True)


def _claim_library() -> bool:
    """Whether this output must carry the library: it is the first, or it replaces the first."""
    global _holder
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()  # slow to import
    request = getattr(shell, "parent_header", None) or {}
    cell = request.get("metadata", {}).get("cellId")
    message = request.get("header", {}).get("msg_id")
    if _holder is None or (cell is not None and cell == _holder[0] and message != _holder[1]):
        _holder = (cell, message)
        return True
    return False


def _script(fields: dict[str, Any], *, library: bool) -> str:
    """JavaScript that shows `fields` in the variable `element`."""
    version, packed = _library()
    view = {**fields, "version": version, "library": packed if library else None}
    return call("circuitsvis.js", view)


@functools.cache
def _library() -> tuple[str, str]:
    """A checksum of the installed circuitsvis's JavaScript, and that JavaScript, packed."""
    package = importlib.metadata.distribution("circuitsvis")
    source = Path(str(package.locate_file("circuitsvis/dist/cdn/iife.js"))).read_text("utf-8")
    source = source.partition("//# sourceMappingURL=iife")[0]
    # Have `render` return its React root: nothing else can free the charts of a cleared output.
    source = re.sub(r"(\.createRoot\([^;]*;([\w$]+)\.render\([\w$]+\))}", r"\1;return \2}", source)
    return f"{zlib.crc32(source.encode()):08x}", pack(source)
