import json
from itertools import permutations

import pytest
import torch

from interp.tasks import (
    PCFG,
    Automaton,
    Balanced,
    Batch,
    Dyck,
    LabelledStrings,
    LinearRegression,
    MissingCapability,
    Task,
)
from interp.tasks.labels import make_class_lookup
from interp.tasks.renumbered import Numbering

FLARE = {"(0": "(", "(1": "[", ")0": ")", ")1": "]"}


@pytest.fixture
def write(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "content",
    [
        "([])\n()",
        "\ufeff([])\r\n()\r\n",
        "([])\r()\r",
        "\n  ( [\t] ) \n \n\n()\n\n",
        "(a (b b) a) END\n(a a) END\n",
    ],
)
def test_lines_as_people_save_them(write, content):
    assert Dyck().read(write("s.txt", content)).inputs.equal(Dyck().encode(["([])", "()"]).inputs)


def test_whole_strings_keep_their_end_token(write):
    task = Dyck(2, 2, complete=True)
    batch = task.read(str(write("k2_m2.dev", "(b b) END\n")))
    assert batch.targets[batch.mask].tolist() == [1, 3, task.end_id]


@pytest.mark.parametrize(
    "labels", [(True, False), (1, 0), ("Balanced", "unbalanced"), ("1", "FALSE")]
)
def test_json_labels(write, labels):
    batch = Balanced().read(write("s.JSON", json.dumps(list(zip(["", ")("], labels, strict=True)))))
    assert batch.targets[batch.mask].tolist() == [1, 0]


@pytest.mark.parametrize("task", [Balanced(2, 3), Automaton("balanced-2-3", predict="membership")])
def test_labels_that_differ_from_the_oracle_are_kept_and_reported(write, task):
    with pytest.warns(UserWarning, match="1 of 2 labels differ .* entry 2"):
        batch = task.read(write("s.json", '[["()", true], ["(((())))", true]]'))
    assert batch.targets[batch.mask].tolist() == [1, 1]
    assert task.oracle(batch).argmax(2)[batch.mask].tolist() == [1, 0]


@pytest.mark.parametrize("ending", ["", "\n", "\n\n\n"])
def test_empty_lines_in_a_flare_folder_are_strings(write, ending):
    write("labels.txt", "1\n1\n0\n\n")
    path = write("main.tok", "(0 )0\n\n)1" + ending)
    for given in path, path.parent:
        assert Balanced().read(given).real.sum(1).tolist() == [4, 2, 3]
    with pytest.warns(UserWarning, match="Left out 1 of 3 strings: labelled"):
        assert Dyck().read(path).real.sum(1).tolist() == [3, 1]
    with pytest.warns(UserWarning, match="Left out 1 of 3 strings: empty"):
        assert Automaton("balanced-2-3").read(path, FLARE).real.sum(1).tolist() == [2, 1]


def test_a_users_task_reads_files(write):
    class Running(Task):
        vocabulary = ("no", "yes")

        def draw(self, n, rng):
            raise AssertionError("plain lines need no samples")

        def annotate(self, inputs, real):
            return Batch(inputs, inputs, real, {"total": inputs.cumsum(1)}, real)

    batch = Running().read(write("s.txt", "yes no yes\nno"))
    assert batch.latents["total"][batch.real].tolist() == [1, 1, 2, 0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.txt", "()\n\n(x)", "Line 3 .*'x' after"),
        ("s.txt", "\n()\n(]", "Line 3 is not in Dyck"),
        ("s.txt", " \n", "no strings"),
        ("s.txt", "()".encode("utf-16"), "not UTF-8"),
        ("s.json", '["()", "?"]', "Entry 2 .*'\\?'"),
        ("s.json", '[["()", "maybe"]]', "label of entry 1 is 'maybe'"),
        ("s.json", '[["()", 1], "()"]', "entry 2 has a label"),
        ("s.json", '[["()", 1, 2]]', "Entry 1 must be"),
        ("s.json", '{"()": 1}', "must hold a list"),
        ("s.json", '[\n["()", True]]', "not valid JSON.*line 2"),
        ("main.tok", "()\n()\n()", "3 lines, but labels.txt has 2"),
        ("main.tok", "()", "1 lines, but labels.txt has 2"),
    ],
)
def test_bad_files_are_explained(write, name, content, message):
    write("labels.txt", "1\n1\n")
    with pytest.raises(ValueError, match=f"Cannot read .*{name}.*{message}"):
        Dyck().read(write(name, content))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("Train.txt", "011\tTRUE\n\tTRUE\n1\tFALSE\n"),
        ("Train.tsv", "011\t1\r\n\r\n\t1\t\r\n1\t0"),
        ("Train.txt", "Label\tText\n1\t011\n1\t\n0\t1\n"),
        ("Train.tsv", '"011"\t"1.00E+00"\n""\t"1e+00"\n"1"\t"0.0e+00"'),
        ("train.a", "3 2\n1 3 0 1 1\n1 0\n0 1 1\n"),
        ("train.a", "3\t2\r\n1\t3\t0 1 1\r\n\r\n1\t0\r\n0\t1\t1"),
    ],
)
def test_tab_separated_and_abbadingo_files(write, name, content):
    path = write(name, content)
    task = LabelledStrings.from_file(path)
    assert task.data.inputs.tolist() == [[2, 0, 1, 1, 3], [2, 3, 4, 4, 4], [2, 1, 3, 4, 4]]
    for batch in task.data, task.read(path):
        assert batch.inputs.equal(task.data.inputs)
        assert batch.targets[batch.mask].tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    "content",
    [
        "2 2\n-1 3 0 1 1\n-1 2 1 0\n",  # Abbadingo's test sets
        "2 2\n3 0 1 1\n2 1 0\n",  # PAutomaC
        "0 1 1\n1 0\n",
        "\t011\n\t10\t\n",
    ],
)
def test_only_the_strings_of_an_unlabelled_file_are_read(write, content):
    task = Automaton("parity")
    assert task.read(write("s.txt", content)).inputs.equal(task.encode(["011", "10"]).inputs)


def test_lines_of_bits_are_not_an_abbadingo_file(write):
    assert Automaton("parity").read(write("s.txt", "1 1\n1 1 0")).real.sum(1).tolist() == [2, 3]


def test_abbadingo_symbols_with_several_digits(write):
    assert LabelledStrings.from_file(write("a", "2 12\n1 1 10\n0 1 11")).symbols == ("10", "11")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("01\t1\n10\n11\t0", "Line 2 is '10'.*one tab and a label"),
        ("7\t01\t1\n8\t11\t0", "Line 1 .*pass text="),
        ("1\t01\n0\t11\n1\t100", "pass text=1, label=0"),
        ("word\tparity\n01\t1\n11\t0\n1\t1", "Line 1 looks like a header.*text='word'"),
        ("01,1\n11,0", "separated by ','.*text=0, label=1"),
        ("1 010\n0 11\n1 1", "separated by ' '.*a tab"),
        ("3 2\n1 1 1\n0 2 1 1", "announces 3 strings, but 2 follow"),
        ("3 2\n1 1 1\n0 2 1\n0 1 0", "Line 3 is '0 2 1'"),
        ("2 2\n1 1 1\n-1 1 0", "label of line 3 means unknown"),
    ],
)
def test_labels_are_never_read_as_symbols(write, content, message):
    with pytest.raises(ValueError, match=message):
        Automaton("parity").read(write("s.txt", content))


def test_class_ids_and_booleans_need_one_meaning():
    assert make_class_lookup(["a", "A", "b"]) == {"0": 0, "1": 1, "2": 2, "a": 0, "A": 1, "b": 2}
    assert make_class_lookup(["-1", "1"]) == {"-1": 0, "1": 1}
    assert make_class_lookup(["yes", "no"]) == {"true": 0, "false": 1, "yes": 0, "no": 1}


@pytest.mark.parametrize(
    ("word", "spelling"), [*permutations(["\u00e9t\u00e9", "e\u0301te\u0301"])]
)
def test_accents_match_in_either_encoding(write, word, spelling):
    task = PCFG(f"S -> 'un' '{word}'")
    assert task.vocabulary[1] == word
    for batch in (
        task.encode(f"un {spelling}"),
        task.encode([["un", spelling]]),
        task.encode("un \u00e9te\u0301"),
        task.read(write("s.txt", f"un {spelling}")),
        task.read(write("s.txt", f"{spelling} x"), {word: "un", "x": spelling}),
    ):
        assert batch.inputs.tolist() == [[0, 1]]
    assert Numbering.of(task, [spelling, "un", "<mask>", "<pad>"], None, 4, 4).tokens[:2] == (1, 0)


def test_other_refusals(tmp_path):
    with pytest.raises(ValueError, match=r"must hold main\.tok"):
        Dyck().read(tmp_path)
    with pytest.raises(FileNotFoundError):
        Dyck().read(tmp_path / "absent.txt")
    with pytest.raises(MissingCapability, match="vocabulary"):
        LinearRegression().read(tmp_path)


@pytest.mark.parametrize(
    ("task", "symbols"),
    [(Balanced(2, 3), None), (Automaton("balanced-2-3", predict="membership"), FLARE)],
)
def test_the_oracle_agrees_with_every_flare_label(corpus, task, symbols):
    folder = corpus("flare-dyck-2-3")
    batch = task.read(folder, symbols)
    labels = list(map(int, (folder / "labels.txt").read_text().split()))
    assert len(labels) == 1000 and task.oracle(batch).argmax(2)[batch.mask].tolist() == labels


def test_the_oracle_agrees_with_the_bracket_classifiers_data(corpus):
    task, path = Balanced(1, 20), corpus("bracket-classifier/brackets_data.json")
    batch = task.read(path)
    labels = [label for _, label in json.loads(path.read_text())]
    assert task.oracle(batch).argmax(2)[batch.mask].tolist() == labels


def test_yaos_development_file_looks_like_our_samples(corpus):
    task = Dyck(8, 10, 701, complete=True)
    theirs, ours = task.read(corpus("dyck-yao/k8_m10.dev")), task.sample(4928)
    assert (len(theirs), theirs.mask.sum()) == (4928, 200_124)
    cumulative = [b.real.sum(1).bincount(minlength=702).cumsum(0) / 4928 for b in (theirs, ours)]
    assert (cumulative[0] - cumulative[1]).abs().max() < 0.033  # Kolmogorov-Smirnov at 1%
    depths = [b.latents["depth"][b.mask].bincount() / b.mask.sum() for b in (theirs, ours)]
    assert torch.allclose(*depths, atol=0.01)


def test_yaos_test_file_fits_the_long_distribution(corpus):
    task = Dyck(8, 10, 1401, complete=True, min_length=701)
    batch = task.read(corpus("dyck-yao/k8_m10.test"))
    ours = task.sample(100)
    losses = [task.loss(task.oracle(each), each).mean().item() for each in (batch, ours)]
    assert batch.mask.sum(1).min() == ours.mask.sum(1).min() == 703
    assert losses[0] == pytest.approx(losses[1], abs=0.005)
