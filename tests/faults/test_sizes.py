"""Absurd sizes are refused within a second of processor time, under a cap on memory."""

import os
import resource
import shutil
import tempfile
import warnings
from pathlib import Path

import pytest
import torch

import interp as ip
from interp.core import limits
from tests.faults.children import TooSlow, cap_memory, cpu_limit, in_child
from tests.faults.things import V1

ROOM = 2**30
CALLS = {
    "samples": """
        dyck.task.sample(N)
        dyck.task.pairs("top", N)
        dyck.task.pairs("top", length=N)
        dyck.sample(N)
        dyck.sample(least=N)
        linear.task.prompts(N)
        ip.check_task(dyck.task, N)
        tasks.Automaton("S5").sample(N)
        tasks.Balanced().sample(N)
        tasks.LabelledStrings(["a", "b"], [0, 1]).sample(N)
        tasks.Table(torch.eye(20, 2), range(20)).sample(N)
        tasks.HMMMixture().sample(N)
        tasks.HMMMixture().prompts(N)
        tasks.HMMMixture().prompts(2, example_length=N)
        tasks.Induction().sample(N)
        tasks.ModularAddition().sample(N)
        tasks.PCFG().sample(N)
    """,
    "tasks": """
        tasks.Dyck(k=N)
        tasks.Dyck(depth=N)
        tasks.Dyck(length=N)
        tasks.Dyck(min_length=N)
        tasks.Balanced(length=N)
        tasks.Automaton("parity", N)
        tasks.Automaton("tomita-3", min_length=N)
        tasks.LinearRegression(d=N)
        tasks.LinearRegression(points=N)
        tasks.LinearRegression(pool=N)
        tasks.LinearRegression(d=4096, pool=2**22).sample(1)
        tasks.LinearRegression(d=4096, points=50_000).sample(1)
        tasks.ReLURegression(hidden=N)
        tasks.ReLURegression(d=512, points=50_000, hidden=2**14).sample(1)
        tasks.TreeRegression(depth=N)
        tasks.SparseRegression(nonzero=N)
        tasks.HMMMixture(N)
        tasks.HMMMixture(entities=N)
        tasks.HMMMixture(symbols=N)
        tasks.Induction(symbols=N)
        tasks.ModularAddition(N)
        tasks.PCFG(length=N)
        tasks.PCFG("S -> " + "'a' " * M + "[1]")
    """,
    "machines": """
        tasks.Automaton("S12")
        catalogue("A12")
        catalogue("S8-all")
        catalogue(f"C{N}")
        catalogue("C2x" * M + "C2")
        catalogue(f"dyck-{N}-{N}")
        catalogue("dyck-8-10")
        catalogue("x" * M)
        ip.Machine.from_generators([[*range(1, 12), 0], [1, 0, *range(2, 12)]])
        ip.Machine.from_generators([range(N)])
        ip.Machine.from_step(lambda n, _: n + 1, 0, [0])
        ip.Machine.from_step(lambda n, _: 0, 0, range(N))
        ip.Machine.from_step(lambda n, _: 0, 0, [0], states=range(N))
        ip.Machine.from_table([range(N)])
        ip.Machine.from_regex("a" * 10 * M)
        ip.Machine.from_regex("(" * M + ")" * M)
        ip.Machine.from_regex("(" * 2000 + "a" + ")" * 2000)
        ip.Machine.from_regex(f"a{{{N}}}")
        ip.Machine.from_regex("((a{999}){999}){999}")
        ip.Machine.from_regex("(a|b)*a(a|b){40}")
        ip.Machine.from_regex("(a|b)*a(a|b){1000}")
        ip.Machine.from_regex("a", range(N))
    """,
    "texts": """
        dyck.task.encode("()" * (M // 2))
        dyck.task.encode([["(", ")"] * (M // 2)])
        dyck.task.encode(["()" * 49_000, *["()"] * 1000])
        dyck.outputs("()" * (M // 2))
        dyck.model(torch.zeros(1, M, dtype=torch.long))
        endless.outputs(torch.zeros(1, M, dtype=torch.long))
        endless.model.generate(torch.zeros(1, 1, dtype=torch.long), N)
        ip.attention(dyck, "()" * (M // 2))
        ip.attention(endless, "()" * 49_000)
        ip.record(endless, "()" * 49_000, "*hook_pattern")
        ip.record(dyck, "()", "x" * M)
        ip.explore(dyck, "()" * (M // 2))
        ip.head_scores(endless, "()" * 49_000)
        ip.logit_lens(dyck, "()" * (M // 2))
        tasks.LabelledStrings(["a" * M, "b"], [0, 1]).sample(1)
        tasks.PCFG().encode("the " * M)
        lm.classify(toy, shots, ["a " * M])
    """,
    "models": """
        ip.ModelConfig(n_layers=N)
        ip.Transformer(ip.ModelConfig(d_vocab=N, n_ctx=8))
        ip.Transformer(ip.ModelConfig(d_vocab=8, n_ctx=N))
        ip.Transformer(ip.ModelConfig(d_vocab=8, n_ctx=8, d_output=N))
        ip.Transformer(ip.ModelConfig(d_vocab=8, n_ctx=8, d_mlp=N))
        ip.nn.build(ip.ModelConfig(d_vocab=8, d_model=2**15, architecture="lstm"))
        ip.train(dyck.task, steps=N)
        ip.train(dyck.task, batch_size=N)
        ip.train(dyck.task, position_shift=N)
        ip.train(dyck.task, checkpoints=N)
        ip.train(dyck.task, {"d_model": 256}, checkpoints=list(range(1, 1000)))
        ip.sweep(dyck.task, {"seed": range(N)}, out="sweep")
        ip.sweep(dyck.task, {"seed": [0]}, out="sweep", workers=N)
        ip.built.dyck(tasks.Dyck(length=100_000))
        ip.built.prefix_scan(tasks.Automaton("S5"))
        ip.built.counter(tasks.Automaton("C8", 100_000))
        ip.built.gradient_descent(linear.task, N, 0.1)
        ip.built.disguise(automaton, decoys=N)
    """,
    "learners": """
        learners.GD(N, 0.1)(xs, ys)
        learners.GDPlusPlus(N, 0.1, 0.1)(xs, ys)
        learners.GradientBoosting(N)(xs, ys)
        learners.ReLUNetwork(hidden=N)(xs, ys)
        learners.ReLUNetwork(steps=N)(xs, ys)
        learners.NGram(N).fit(ids, ids, ids >= 0, 2)
        learners.NGram().fit(ids, ids, ids >= 0, N)(ids)
        learners.OLS()(torch.zeros(1, M, 2), torch.zeros(1, M))
        learners.NearestNeighbours()(torch.zeros(1, M, 2), torch.zeros(1, M))
    """,
    "analyses": """
        ip.das(dyck, pairs, SITE, rank=N)
        ip.das(dyck, pairs, SITE, steps=N)
        ip.extract_automaton(automaton, max_states=N)
        ip.extract_automaton(automaton, symbols=N)
        ip.find_circuit(dyck, pairs, method="gradients", steps=N)
        ip.find_failures(automaton, tokens=N)
        ip.llc(dyck, chains=N)
        ip.llc(dyck, steps=N)
        ip.llc(dyck, batch_size=N)
        ip.llc_sweep(dyck, chains=N)
        ip.over_checkpoints(dyck, steps=range(N))
        ip.pca(dyck, "depth", max_rows=N)
        ip.pca(dyck, "depth", components=N)
        ip.probe(dyck, "depth", max_rows=N)
        ip.probe(dyck, "depth", method="mlp", size=N)
        ip.probe(dyck, "depth", offsets=range(N))
        ip.structural_probe(dyck, rank=N)
        ip.fourier(ip.load("grokking"), range(1, N))
        ip.masked_prediction(ip.load("pcfg"), windows=range(N))
        ip.parse_probe(ip.load("pcfg"), method="mlp", size=N, batch=tasks.PCFG().sample(64))
        ip.Site(SITE, positions=range(N))
        ip.steer(dyck, torch.ones(8), SITE, strengths=range(N))
    """,
    "in context": """
        icl.best_gd(linear.task, N)
        icl.best_gd(linear.task, n=N)
        icl.compare(linear, max_steps=N)
        icl.compare(linear, n=N)
        icl.curves(linear, n=N)
        icl.curves(linear, examples=[N])
        icl.layers(linear, n=N)
        icl.probe_solution(linear, n=N)
        icl.repeat(linear, times=N)
        icl.repeat(linear, n=N)
        icl.scaling(linear, n=N)
        icl.weight_products(linear, n=N)
        lm.accuracy(toy, shots, shots=[N])
        lm.accuracy(toy, shots, shots=[2], draws=N)
        lm.accuracy(toy, shots, shots=[2], queries=N)
        lm.compare(toy, shots, shots=2, draws=N)
        lm.dual_form(toy, shots, shots=N)
        lm.example_texts(n=N)
        lm.induction_heads(toy, n=N, length=4)
        lm.induction_heads(toy, length=N)
        lm.order_sensitivity(toy, shots, shots=2, orders=N)
    """,
    "files": """
        ip.Machine.read(huge("m.dot"))
        ip.Machine.read(text("m.dot", "digraph {" + "{" * M + "}" * M + "}"))
        ip.Machine.read(text("m.dot", "digraph {" + "a -> a [label=x];" * 2 * M + "}"))
        ip.Machine.read(text("m.dot", "digraph {" + "->".join(map(str, range(M))) + "}"))
        ip.Machine.read(text("m.dot", "digraph {%s -> %s}" % (("{%s}" % NAMES,) * 2)))
        ip.Machine.read(text("m.dot", "digraph {%s -> %s}" % ((NAMES.replace(" ", ","),) * 2)))
        ip.Machine.read(text("m.dot", "\\n" * M + "x"))
        ip.Machine.read(text("m.dot", 'digraph {__start->a a->b [label="%s"]}' % ("(" * 16000)))
        dyck.task.read(huge("strings.txt"))
        dyck.task.read(text("strings.txt", "()" * (M // 2)))
        dyck.task.read(text("strings.json", "[" * M))
        dyck.task.read(text("strings.csv", "text\\n" + "()" * (M // 2)))
        tasks.Table.from_csv(huge("table.csv"), "y")
        tasks.Table.from_csv(text("table.csv", "x,y\\n1," + "1" * 100_000 + "x"), "y")
        tasks.Table.from_csv(text("table.csv", "x," * 30_000 + "y\\n1,1"), "y")
        tasks.Table.from_csv(text("table.csv", NAMES.replace(" ", ",") + ",y\\n1,1"), "y")
        tasks.PCFG.from_file(huge("grammar.txt"))
        ip.load(huge("a/run.json"))
        ip.load(text("a/run.json", '{"task":' * M))
        ip.load(huge("run/weights.safetensors"))
        ip.retrain(text("recipe.json", '{"task": {"type": "Dyck"}, "model": {"d_mlp": %d}}' % N))
        ip.open_recording(huge("a/recording.json").parent, dyck)
        ip.FittedProbe.load(huge("a/probe.json").parent)
        ip.FittedProbe.load(huge("probe/probe.safetensors").parent)
        ip.import_model(huge("model.pt"))
        ip.import_model(huge("model.safetensors"))
        ip.import_model({}, config=huge("config.json"))
        ip.import_model({}, config=huge("config.yaml"))
        ip.import_model({}, config=text("config.yaml", "[" * 30_000))
        ip.import_model({}, config=text("config.yaml", DOUBLING + "model: {family: *a40}"))
        ip.import_model({}, config=text("config.yaml", MERGING + "model: {family: gpt2}"))
    """,
}


def text(name, content):
    (path := Path(name)).parent.mkdir(exist_ok=True)
    path.write_text(content)
    return path


def huge(name):
    """A file of 100 GB that takes no room."""
    os.truncate(path := text(name, ""), 10**11)
    return path


def subjects():
    from tests.analysis import test_lm_toys as toys

    shutil.copytree(V1 / "finished", "run")
    shutil.copytree(V1 / "probe", "probe")
    dyck = ip.load("run")
    config = dyck.model.config.replace(positions="rotary")
    steps = range(40)
    return {
        **{name: getattr(ip, name) for name in ("tasks", "learners", "icl", "lm")},
        **{"ip": ip, "torch": torch, "catalogue": ip.automata.catalogue},
        **{"text": text, "huge": huge, "M": 10**6, "SITE": "blocks.0.hook_resid_post"},
        "NAMES": " ".join(f"s{n}" for n in range(20_000)),
        "DOUBLING": "a0: &a0 [x]\n"
        + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in steps),
        "MERGING": "a0: &a0 {x: 1}\n"
        + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in steps),
        **{"dyck": dyck, "pairs": dyck.task.pairs("top", 64)},
        "endless": ip.Run(ip.Transformer(config), dyck.task.replace(length=100_000)),
        "automaton": ip.built.flipflop(ip.tasks.Automaton("flipflop", 32)),
        "linear": ip.load("linear-attention"),
        **{"toy": toys.random_model(), "shots": toys.data()},
        **{"xs": torch.ones(2, 4, 3), "ys": torch.ones(2, 4), "ids": torch.ones(2, 4).long()},
    }


def outcomes(calls, sizes):
    """What went wrong with each call that was not refused in time and in our own words."""
    faults = {}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        os.chdir(folder)
        names = subjects()
        cap_memory(ROOM)
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))  # for a loop outside Python
        for call in calls:
            for size in sizes if "N" in compile(call, "", "eval").co_names else sizes[:1]:
                try:
                    with cpu_limit(1):
                        eval(call, names | {"N": size})
                    faults[call] = f"accepted {size:.0e}"
                except (Exception, TooSlow) as error:
                    ours = isinstance(error, ValueError) or "GB is free" in str(error)
                    if not ours or len(str(error)) > 1000:
                        faults.setdefault(call, f"{size:.0e}: {error!r:.200}")
    return faults


@pytest.mark.parametrize("group", CALLS)
def test_absurd_sizes_are_refused_at_once(group):
    calls = [line.strip() for line in CALLS[group].strip().splitlines()]
    assert in_child(outcomes, calls, [10**9, 10**18]) == {}


def sample_under(kind):
    cap_memory(2**28, kind)
    with pytest.raises(MemoryError, match=r"but 0\.[23] GB is free"):
        ip.tasks.Dyck().sample(100_000)
    return len(ip.tasks.Dyck().sample(5000))


@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_free_memory_is_what_the_process_may_take(kind):
    assert in_child(sample_under, kind) == 5000


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used", "prefix"),
    [
        ("0::/job/step", "", "memory.max", "memory.current", ""),
        (
            "4:memory:/job/step",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_",
        ),
    ],
)
def test_free_memory_is_what_the_job_may_take(
    line, folder, limit, used, prefix, tmp_path, monkeypatch
):
    (step := tmp_path / folder / "job" / "step").mkdir(parents=True)
    for group, most in {step: "max", step.parent: 10**9}.items():
        (group / limit).write_text(f"{most}\n")
        (group / used).write_text("900000000\n")
        (group / "memory.stat").write_text(f"anon 5\n{prefix}inactive_file 100000000\n")
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{line}\n")
    monkeypatch.setattr(limits, "PROC_CGROUP", tmp_path / "cgroup")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    limits.require_memory(1.9e8, torch.device("cpu"), "This", "")
    with pytest.raises(MemoryError, match=r"0\.2 GB is free"):
        limits.require_memory(2.1e8, torch.device("cpu"), "This", "")
