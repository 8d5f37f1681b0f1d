"""pyproject.toml declares what the code imports, and the Python version is stated once."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]
CONFIG = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
# The first two run as programs, and the views read the third's JavaScript from its files.
NOT_IMPORTED = {"jupyterlab", "graphviz-pure", "circuitsvis"}


def normalize_name(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def get_imported_modules(directory):
    modules = set()
    for path in (ROOT / directory).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    top_level_modules = {module.partition(".")[0] for module in modules}
    return top_level_modules - sys.stdlib_module_names - {"interp"}


def test_the_dependencies_are_what_the_package_imports():
    distributions = packages_distributions()
    imported = {normalize_name(distributions[name][0]) for name in get_imported_modules("interp")}
    assert imported | NOT_IMPORTED == set(map(normalize_name, CONFIG["project"]["dependencies"]))


def test_every_dependency_is_locked():
    lines = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    locked = {normalize_name(line) for line in lines if "==" in line}
    groups = [CONFIG["project"]["dependencies"], *CONFIG["dependency-groups"].values()]
    assert {normalize_name(requirement) for group in groups for requirement in group} <= locked


def test_every_file_names_the_same_python_version():
    version = (ROOT / ".python-version").read_text(encoding="utf-8").strip()
    assert CONFIG["project"]["requires-python"] == f">={version}"
    assert CONFIG["tool"]["mypy"]["python_version"] == version
    assert CONFIG["tool"]["ruff"]["target-version"] == f"py{version.replace('.', '')}"
    assert f"python{version}" in (ROOT / "Makefile").read_text(encoding="utf-8")
    assert f"Python {version}" in (ROOT / "README.md").read_text(encoding="utf-8")
