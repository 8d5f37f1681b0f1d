"""The benchmarks cover the public surface, and their harness reports what happened."""

import inspect
import re
import sys
import types
from functools import reduce
from pathlib import Path

import pytest
import torch

import interp as ip
from benchmarks import __main__ as bench
from benchmarks import commands, timing
from benchmarks.cases import FAILED, Case, measure
from interp import cli

SOURCE = "\n".join(path.read_text() for path in Path(bench.__file__).parent.glob("*.py"))
# Settings, containers, base classes and results, which the operations take or return.
NOT_OPERATIONS = """
    Batch Curriculum Evaluation Recipe Result Score Task Variable built.BuiltRun icl.Report
    learners.FittedNGram learners.Learner learners.LinearLearner nn.HookedModel nn.Recurrent
    tasks.Prompts tasks.Regression tasks.Renumbered
"""


def named(path):
    return reduce(getattr, path.split("."), ip)


def public(module, prefix=""):
    for name in module.__all__:
        found = getattr(module, name)
        if inspect.ismodule(found):
            yield from public(found, f"{prefix}{name}.")
        elif callable(found) and not (inspect.isclass(found) and issubclass(found, Exception)):
            yield prefix + name, found


def test_every_public_operation_is_in_a_benchmark():
    code = re.sub(r'(?s)""".*?"""', "", SOURCE)
    paths = {*re.findall(r"\bip\.(\w+(?:\.\w+)?)", code), *NOT_OPERATIONS.split()}
    used = [named(path) for path in paths] + [named(path.split(".")[0]) for path in paths]
    used += [named(path) for path in re.findall(r"\bip\.(\w+\.\w+)\.", code)]
    assert [name for name, found in public(ip) if not any(found is each for each in used)] == []


def test_every_method_of_a_machine_and_every_command_is_in_a_benchmark():
    kinds = types.FunctionType | classmethod
    methods = [name for name, value in vars(ip.Machine).items() if isinstance(value, kinds)]
    assert [m for m in methods if not m.startswith(("_", "model_")) and f".{m}" not in SOURCE] == []
    offered = set(re.findall(r'^ +"(\w+)": \w+,$', inspect.getsource(cli.main), re.MULTILINE))
    assert offered - {line.split()[0] for line in commands.LINES} == {
        "lab"
    }  # JupyterLab's own time


@pytest.mark.skipif(timing._reset_mark() is None, reason="needs Linux's high-water mark")
def test_each_side_gets_its_own_peak_and_a_share_of_the_time_keeps_it():
    large, small = timing.race(lambda: torch.ones(2**24), lambda: torch.ones(1), rounds=1)
    line = timing.row("work", "baseline", large / 10, small / 10)
    assert line["baseline MB"] == pytest.approx(67, abs=10) and line["interp MB"] < 10


def test_a_wrong_answer_fails_its_row_alone():
    wrong = Case("wrong", "", (1,), torch.ones, baseline="zeros", theirs=torch.zeros)
    right = Case("right", "", (1, 10), torch.ones, baseline="ones", theirs=torch.ones)
    first, second = measure([wrong, right])
    assert FAILED in first and "ratio" not in first
    assert FAILED not in second and second["size"] == "1 / 10"


def test_a_failed_section_keeps_its_rows_and_the_other_sections(monkeypatch, capsys):
    def broken():
        yield {"work": "before"}
        raise RuntimeError("out of luck")

    for name, run in {"icl": broken, "lm": lambda: [{"work": "after"}]}.items():
        monkeypatch.setitem(sys.modules, f"benchmarks.{name}", types.SimpleNamespace(run=run))
    assert bench.main(["icl", "lm"]) == "Something failed in: icl."
    assert re.search(r"(?s)before.*out of luck.*after", capsys.readouterr().out)
