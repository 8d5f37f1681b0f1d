"""Making data: sampling, oracles, pairs, checks, typed strings and files."""

import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import interp as ip
from benchmarks.cases import DEVICE, Case, close, equal, measure


def sampled():
    tasks = {
        "Dyck": ip.tasks.Dyck(),
        "Dyck, length 1,000": ip.tasks.Dyck(length=1000),
        "Balanced": ip.tasks.Balanced(),
        "Automaton, 120 states": ip.tasks.Automaton("S5"),
        "Induction": ip.tasks.Induction(),
        "ModularAddition": ip.tasks.ModularAddition(),
        "HMMMixture": ip.tasks.HMMMixture(),
        "PCFG": ip.tasks.PCFG(),
        "LinearRegression": ip.tasks.LinearRegression(d=20, points=41),
        "SparseRegression": ip.tasks.SparseRegression(d=20, points=41),
        "ReLURegression": ip.tasks.ReLURegression(d=20, points=41),
        "TreeRegression": ip.tasks.TreeRegression(d=20, points=41),
    }
    for name, task in tasks.items():
        sample = partial(task.sample, device=DEVICE)
        yield Case(f"sample, {name}", "sequences", (100, 1000), sample)
        if task.defines("oracle"):
            yield Case(f"oracle, {name}", "sequences", (100, 1000), task.oracle, sample)
    dyck, linear = tasks["Dyck"], tasks["LinearRegression"]
    paired = {"Dyck": "top", "Automaton, 120 states": "state", "LinearRegression": "weights"}
    for name, variable in paired.items():
        yield Case(f"pairs, {name}", "pairs", (100, 1000), partial(tasks[name].pairs, variable))
    yield Case("links, Dyck", "sequences", (100, 1000), dyck.links, dyck.sample)
    yield Case("prompts, LinearRegression", "prompts", (100, 1000), linear.prompts)
    yield Case("check_task, Dyck", "sequences", (100, 1000), partial(ip.check_task, dyck))
    grammar = tasks["PCFG"]

    def sentences(n):
        return grammar.unmasked(grammar.sample(n))

    for method in (grammar.parse, grammar.marginals, grammar.log_probability):
        yield Case(f"PCFG.{method.__name__}", "sentences", (100, 1000), method, sentences)


def files(folder):
    task = ip.tasks.Dyck(k=2, length=40)

    def strings(n):
        return ["".join(task.labels(row[1:])) for row in task.sample(n).inputs]

    def written(name, text):
        def write(n):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text(strings(n)))
            return folder / name

        return write

    def labelled(texts):
        return "text,label\n" + "".join(f"{text},{int(text[-1] == ')')}\n" for text in texts)

    def flare(texts):
        (folder / "flare" / "labels.txt").write_text("1\n" * len(texts))
        return "".join(" ".join(text) + "\n" for text in texts)

    case = partial(Case, unit="strings of 39", sizes=(1000, 10_000))
    yield case("encode", ours=task.encode, data=strings)
    formats = {
        "lines": written("a.txt", "\n".join),
        "JSON": written("a.json", json.dumps),
        "CSV": written("a.csv", lambda texts: "\n".join(["text", *texts])),
        "FLaRe": written("flare/main.tok", flare),
    }
    for name, write in formats.items():
        yield case(f"read, {name}", ours=task.read, data=write)
    read, write = ip.tasks.LabelledStrings.from_file, written("labelled.csv", labelled)
    yield case(
        "LabelledStrings.from_file",
        ours=read,
        data=write,
        baseline="pandas, which only reads",
        theirs=pd.read_csv,
        agree=lambda ours, theirs: equal(list(ours.texts), theirs["text"].tolist()),
    )
    for work, ours in {"split": lambda t: t.split(0.25), "sample": lambda t: t.sample(256)}.items():
        yield case(f"LabelledStrings.{work}", ours=ours, data=lambda n: read(write(n)))

    def sheet(n):
        numbers = np.random.default_rng(0).normal(size=(n, 9)).round(4)
        pd.DataFrame(numbers, columns=list("abcdefghy")).to_csv(folder / "t.csv", index=False)
        return folder / "t.csv"

    table = partial(ip.tasks.Table.from_csv, target="y", d=8)
    rows = partial(Case, unit="rows of 9", sizes=(5000, 50_000))
    yield rows(
        "Table.from_csv",
        ours=table,
        data=sheet,
        baseline="pandas, which only reads",
        theirs=pd.read_csv,
        agree=lambda ours, theirs: close(torch.tensor(ours.ys), torch.tensor(theirs["y"].tolist())),
    )
    yield rows("Table.sample", ours=lambda t: t.sample(256), data=lambda n: table(sheet(n)))


def run():
    yield from measure(sampled())
    with tempfile.TemporaryDirectory() as folder:
        yield from measure(files(Path(folder)))
