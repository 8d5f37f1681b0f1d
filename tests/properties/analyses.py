"""Finds every public analysis, and builds a call of it from the names of its parameters.

A new analysis is therefore covered without a new test. If it has a required parameter that is not
in `get_arguments`, or needs another kind of run than `get_case` gives it, its tests fail.
"""

import dataclasses
import functools
import inspect

import pandas as pd
import torch

import interp as ip
from interp.training.train import fresh_run
from tests.analysis import test_lm_toys as toys

SITE = "blocks.0.hook_resid_post"
DATA_PARAMETERS = ("batch", "data")
TASKS = {
    "padding token": ip.tasks.Dyck(k=2, depth=3, length=10),
    "no padding token": ip.tasks.Automaton("gridworld-4", length=10),
    "mixed lengths": ip.tasks.Automaton("tomita-4", length=10, predict="membership"),
    "vectors": ip.tasks.LinearRegression(d=2, points=5),
    "paired": ip.tasks.LinearRegression(d=2, points=5, layout="paired"),
    "pool": ip.tasks.LinearRegression(d=2, points=5, pool=4, noise=0.5),
    "modular": ip.tasks.ModularAddition(p=7),
    "grammar": ip.tasks.PCFG(length=6),
}
VARIABLES = {
    "padding token": "top",
    "no padding token": "state",
    "mixed lengths": "state",
    "vectors": "moment",
}
# The analyses that need one kind of task. The others take any of `VARIABLES`.
REQUIRED_TASKS = {
    "fourier": "modular",
    "masked_prediction": "grammar",
    "parse_probe": "grammar",
    "structural_probe": "padding token",
    "extract_automaton": "no padding token",
    "icl.diversity": "pool",
    **dict.fromkeys(["icl.repeat", "icl.scaling", "icl.weight_products"], "paired"),
    **dict.fromkeys(["icl.compare", "icl.curves", "icl.layers", "icl.probe_solution"], "vectors"),
}
# Optional arguments that keep the calls short.
LLC_OPTIONS = {"chains": 2, "steps": 20, "step_size": 1e-5}
OPTIONS = {
    "das": {"steps": 2},
    "extract_automaton": {"symbols": 1024, "max_states": 4},
    "find_circuit": {"method": "gradients", "steps": 1},
    "find_failures": {"n": 2, "tokens": 2**10},
    "llc": LLC_OPTIONS | {"strict": False},
    "llc_sweep": LLC_OPTIONS | {"localization": 1, "n_beta": 10},
    "masked_prediction": {"windows": [1]},
    "parse_probe": {"sites": SITE},
    "probe": {"sites": SITE},
    "steer": {"site": SITE, "strengths": [1]},
    "structural_probe": {"sites": SITE, "rank": 2},
    "icl.compare": {"max_steps": 1, "n": 32},
    "icl.repeat": {"times": 2, "n": 32},
    **{f"icl.{name}": {"n": 32} for name in ("curves", "diversity", "layers", "scaling")},
    **{f"icl.{name}": {"n": 64} for name in ("probe_solution", "weight_products")},
    **{f"lm.{name}": {"shots": 2, "queries": 8} for name in ("accuracy", "dual_form")},
    "lm.compare": {"shots": 2, "queries": 8, "learning_rate": 0.1},
    "lm.order_sensitivity": {"shots": 2, "queries": 8, "learning_rate": 0.1, "orders": 2},
    "lm.induction_heads": {"length": 8},
}
# These return or draw raw activations, so that NaN is visible in them. They have their own tests.
RAW_TOOLS = {"attention", "explore", "intervene", "open_recording", "record"}
SUBJECT_PARAMETERS = {"run", "runs", "subject", "predictors", "model"}


def get_parameters(name):
    return inspect.signature(ANALYSES[name]).parameters


ANALYSES = {
    prefix + name: function
    for prefix, module in {"": ip, "icl.": ip.icl, "lm.": ip.lm}.items()
    for name in module.__all__
    if inspect.isfunction(function := getattr(module, name))
    and next(iter(inspect.signature(function).parameters)) in SUBJECT_PARAMETERS
    and name not in RAW_TOOLS
}
BATCH_ANALYSES = [
    name
    for name in ANALYSES
    if get_parameters(name).keys() & DATA_PARAMETERS and not name.startswith("lm.")
]
PAIR_ANALYSES = [name for name in ANALYSES if "pairs" in get_parameters(name) and name != "report"]


@dataclasses.dataclass(frozen=True)
class Case:
    run: ip.Run
    batch: ip.Batch
    pairs: ip.Pairs | None
    variable: str | None


@functools.cache
def make_case(task_name, attention_dir="causal"):
    task, variable = TASKS[task_name], VARIABLES.get(task_name)
    model = {"n_layers": 1, "d_model": 8, "n_heads": 2, "n_ctx": 16, "attention_dir": attention_dir}
    run = fresh_run(task, {} if task_name == "paired" else model)
    run.checkpoints = {0: run.model.weights()}
    pairs = task.pairs(variable, n=48) if variable else None
    return Case(run, task.sample(48), pairs, variable)


def get_case(name, task_name="padding token", attention_dir="causal"):
    task_name = REQUIRED_TASKS.get(name, task_name)
    return make_case(task_name, "bidirectional" if task_name == "grammar" else attention_dir)


def get_arguments(name, case):
    """Return a value for each parameter name that an analysis may require."""
    direction = torch.arange(8.0)
    if name.startswith("lm."):
        return {"data": toys.data(), "texts": "a b", "demonstrations": [0, 30]}
    return {
        **dict.fromkeys(["run", "subject"], case.run),
        **dict.fromkeys(["runs", "predictors"], (case.run,)),
        **dict.fromkeys(DATA_PARAMETERS, case.batch),
        **dict.fromkeys(["target", "variable"], case.variable),
        "pairs": None if name == "report" else case.pairs,
        "site": ip.Site(SITE, subspace=direction[:, None]) if name == "interchange" else SITE,
        "sites": SITE,
        "direction": direction,
        "edges": [("embed", "L0H0.v"), ("L0H0", "logits")],
    }


def call_analysis(name, case, **overrides):
    available = get_arguments(name, case) | overrides
    if name.startswith("lm.") and "model" not in available:
        available["model"] = toys.random_model(n_layers=1)
    arguments = {
        key: available[key]
        for key, parameter in get_parameters(name).items()
        if parameter.default is parameter.empty
        or key in overrides
        or key in (*DATA_PARAMETERS, "target", "pairs")
    }
    return ANALYSES[name](**OPTIONS.get(name, {}) | arguments)


def assert_same_table(result, expected):
    pd.testing.assert_frame_equal(result.table, expected.table, atol=2e-3, rtol=2e-3)
