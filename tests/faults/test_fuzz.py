"""Whatever a file holds, its reader gives a result that can be used, or a ValueError."""

import contextlib
import json
import shutil

import pytest
import safetensors.torch
import torch
import yaml

import interp as ip
from interp.training.card import TaskEntry
from tests.faults.mutations import damaged_bytes, damaged_data, fuzz
from tests.faults.things import V1, built
from tests.fixtures.v1.write import TEXTS
from tests.importing import test_gpt2, test_lens

tasks = ip.tasks
DYCK, BALANCED = tasks.Dyck(k=2, depth=3, length=10), tasks.Balanced(k=2, depth=3, length=10)
WHOLE = tasks.Dyck(k=2, depth=3, length=10, complete=True)
DOTS = [
    'digraph {\n__start0 -> a;\na -> b [label="x/1"];\nb -> a [label="x / 2"];\n}',
    "strict digraph g {node [shape=doublecircle] i [shape=point]; i -> p; {p q} -> q [label=0]}",
    'digraph { a [shape=record, label="{a|1}"]; __start0 -> a; a -> a [label=<x>] } // end',
]
DOT_WORDS = [
    b"subgraph s {",
    b"graph",
    b"--",
    b"label=",
    b'interp="{}"',
    b"/*",
    b"__start0",
    b"\\N",
]
REGEX_WORDS = [
    w.encode()
    for w in [
        r"(?i)",
        r"(?s:",
        r"(?x)",
        r"(?a)",
        r"(?L)",
        r"(?u)",
        r"\b",
        r"\d",
        r"\1",
        r"\N{",
        r"{2,}",
        r"{0}",
        r"^",
        r"$",
        r"[^",
    ]
]
CORPORA = {
    "yao.txt": (b"(a (b b) a) END\n(a a) END\n", WHOLE.read),
    "lines.txt": (b"([])\n()\n", DYCK.read),
    "pairs.json": (b'[["()", true], [["(", "]"], 0]]', BALANCED.read),
    "pairs.csv": (b'text;label\n"()";true\n(];0\n', BALANCED.read),
    "own.json": (
        b'[["ab", "x"], [["b", "a"], 1]]',
        lambda p: tasks.LabelledStrings.from_file(p).data,
    ),
    "own.csv": (b"text,label\nab,1\nb,2.0\n", lambda p: tasks.LabelledStrings.from_file(p).data),
    "table.csv": (
        b"x,g,y\n1,a,2.5\n-2,a,1e1\n3,a,4\n4,a,5\n",
        lambda path: tasks.Table.from_csv(path, "y", group="g", points=2).sample(2),
    ),
    "main.tok": (b"(0 )0\n\n(1 )0\n", BALANCED.read),
    "labels.txt": (b"1\n1\n0\n", lambda path: BALANCED.read(path.parent)),
    "grammar.txt": (
        b"%start S\nS -> A 'b' [0.5] | 'c' [1/2] # end\nA -> S S [.4] | [0.6]\n",
        lambda path: tasks.PCFG.from_file(path, length=4).sample(2),
    ),
}


def test_dot(tmp_path):
    path, texts = tmp_path / "m.dot", [text.encode() for text in DOTS]
    for name in ("tomita-2", "parity"):
        ip.automata.catalogue(name).write(path)
        texts.append(path.read_bytes())

    def attempt(rng):
        path.write_bytes(damaged_bytes(rng.choice(texts), rng, DOT_WORDS))
        if rng.random() < 0.2:
            hint = damaged_data({"kind": "mealy", "alphabet": ["x"], "outputs": ["2", "1"]}, rng)
            path.write_text(DOTS[0].replace("{", f"{{interp={json.dumps(json.dumps(hint))};"))
        kind, separator = (
            rng.choice([None] * 6 + ["dfa", "moore", "mealy"]),
            rng.choice([None, ","]),
        )
        ip.Machine.read(path, kind=kind, separator=separator).minimise()

    fuzz(500, attempt)


def test_patterns():
    def attempt(rng):
        pattern = rng.choice([b"(ab|c)*a{1,3}", b"^[a-c]+?(?:b|)$", b"(?P<n>a.)\\Z"])
        pattern = damaged_bytes(pattern, rng, REGEX_WORDS).decode(errors="ignore")[:60]
        ip.Machine.from_regex(pattern, rng.choice([None, "abc"]))

    fuzz(400, attempt)


@pytest.mark.parametrize("name", CORPORA)
def test_corpora_tables_and_grammars(name, tmp_path):
    for each, (content, _) in CORPORA.items():
        (tmp_path / each).write_bytes(content)
    content, read = CORPORA[name]
    assert len(read(tmp_path / name))

    def attempt(rng):
        (tmp_path / name).write_bytes(damaged_bytes(content, rng))
        if name.endswith(".json") and rng.random() < 0.5:
            (tmp_path / name).write_text(json.dumps(damaged_data(json.loads(content), rng)))
        read(tmp_path / name)

    fuzz(100, attempt)


def damage(path, content, rng):
    """Write a file with its bytes damaged or, more often, what they stand for."""
    if path.suffix == ".npy" or rng.random() < 0.25:
        head = rng.choice([128, 2000, len(content)])
        path.write_bytes(damaged_bytes(content[:head], rng) + content[head:])
    elif path.suffix == ".json":
        path.write_text(json.dumps(damaged_data(json.loads(content), rng)))
    elif path.suffix == ".yaml":
        path.write_text(yaml.dump(damaged_data(yaml.safe_load(content), rng)))
    elif path.suffix == ".pt":
        torch.save(damaged_data(torch.load(path, weights_only=True), rng), path)
    elif isinstance(tensors := damaged_data(safetensors.torch.load(content), rng), dict):
        kept = {name: t for name, t in tensors.items() if isinstance(t, torch.Tensor)}
        safetensors.torch.save_file(kept, path)


def fuzz_folder(folder, rounds, use):
    originals = {path: path.read_bytes() for path in sorted(folder.glob("[!.]*"))}
    use()

    def attempt(rng):
        for path, content in originals.items():
            path.write_bytes(content)
        damage(path := rng.choice(list(originals)), originals[path], rng)
        use()

    fuzz(rounds, attempt)


@pytest.mark.filterwarnings("ignore:The curriculum")
def test_runs(tmp_path):
    folder = shutil.copytree(V1 / "unfinished", tmp_path / "run")

    def use():
        run = ip.load(folder, device="cpu")
        repr(run), run.history, run.outputs("()"), [run.at(step) for step in run.checkpoints]
        if run.recipe and run.recipe.steps < 20:
            run.folder, run.recipe = None, run.recipe.replace(steps=run.step + 1)
            with contextlib.suppress(ip.TrainingDiverged):
                run.resume(progress=False)

    fuzz_folder(folder, 80, use)


@pytest.mark.parametrize("name", tasks.BUILT_IN)
def test_the_settings_of_a_stored_task(name):
    coin = {"start": [1], "transitions": [[1]], "emissions": [[0.5, 0.5]]}
    arguments = {
        "Automaton": ["tomita-2", 6],
        "HMMMixture": [[coin], 6],
        "LabelledStrings": [["a", "b"], "xy"],
        "PCFG": ["S -> 'a' S [0.5] | 'b' [0.5]", 4],
        "Table": [[1, 2, 3], [1, 2, 4]],
    }
    stored = TaskEntry.of(tasks.BUILT_IN[name](*arguments.get(name, ()))).model_dump(mode="json")
    settings = stored["settings"]
    fuzz(40, lambda rng: TaskEntry(name, damaged_data(settings, rng)).build().sample(2))


def test_hand_built_runs(tmp_path):
    fuzz_folder(built(0).save(tmp_path), 40, lambda: repr(ip.built.load(tmp_path)))


def test_recordings(tmp_path):
    folder, run = shutil.copytree(V1 / "recording", tmp_path / "kept"), ip.load(V1 / "finished")
    fuzz_folder(folder, 200, lambda: [t.sum() for t in ip.open_recording(folder, run).values()])


def test_probes(tmp_path):
    folder, run = shutil.copytree(V1 / "probe", tmp_path / "kept"), ip.load(V1 / "finished")
    fuzz_folder(folder, 150, lambda: ip.FittedProbe.load(folder).predict(run, TEXTS))


@pytest.mark.parametrize("layout", ["hooked", "rotary", "bridge", "gpt2", "garg"])
def test_checkpoints(layout, tmp_path):
    config = test_lens.SIZES | test_lens.TOLD | {"normalization_type": "LN", "eps": 1e-5}
    config |= {"attn_scale": -1, "attn_scores_soft_cap": -1, "pad_id": 0, "final_rms": False}
    if layout == "gpt2":
        test_gpt2.gpt2().save_pretrained(tmp_path, max_shard_size="20KB")
        (tmp_path / "generation_config.json").unlink()
    elif layout == "garg":
        test_gpt2.garg_folder(tmp_path)
        (tmp_path / "model_100.pt").unlink()
    else:
        weights = test_lens.classic(rotary=layout == "rotary")
        if layout == "rotary":
            config |= {"positional_embedding_type": "rotary", "rotary_adjacent_pairs": False}
        if layout == "bridge":
            weights = dict(test_lens.native(weights).state_dict())
        torch.save(weights, tmp_path / "model.pt")
        (tmp_path / "config.json").write_text(json.dumps(config))
    read = ip.import_run if layout == "garg" else ip.import_model
    fuzz_folder(tmp_path, 40, lambda: read(tmp_path))
