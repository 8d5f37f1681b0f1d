"""The rules of docs/architecture.md that import-linter cannot express."""

import ast
from pathlib import Path

import interp

PACKAGE = Path(interp.__file__).parent


def sources(*leaving_out):
    paths = (path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))
    return {
        str(path): (PACKAGE / path).read_text(encoding="utf-8")
        for path in paths
        if path.parts[0] not in leaving_out
    }


def test_lower_packages_import_views_only_when_they_draw():
    assert not [
        name
        for name, text in sources("views", "cli.py").items()
        for node in ast.parse(text).body
        if isinstance(node, ast.Import | ast.ImportFrom) and "interp.views" in ast.unparse(node)
    ]


def test_only_activations_attaches_hooks():
    assert not [
        name for name, text in sources("activations").items() if ".register_forward" in text
    ]
