"""Labelled strings and regression tables."""

import numpy as np
import pandas as pd
import pytest
import torch

import interp as ip
from interp.tasks import Balanced, Dyck, LabelledStrings, Table

ROWS = [[1.0, 2.0], [-3.5, 4.0], [5.0, 1200.25]]


@pytest.fixture
def write(tmp_path):
    def save(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode())
        return tmp_path / name

    return save


def linear(rows=300, d=5, seed=0):
    rng = np.random.default_rng(seed)
    xs = rng.normal(size=(rows, d))
    return xs, xs @ rng.normal(size=d)


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("text,label\n(),true\n,1\n((,0\n", {}),
        ('\ufeffMy strings;\r\n\r\n Label ;TEXT;\r\nTRUE;"()";\r\n;;\r\n1.0;;\r\nFalse;((;', {}),
        ("sep=\t\nid\ts\ty\n1\t()\t1\nid\ts\ty\n2\t\t1\n3\t((\t0", {"text": "s", "label": "y"}),
        ("(),balanced\n,balanced\n((,unbalanced", {"text": 0, "label": 1}),
    ],
)
def test_a_csv_of_strings_as_people_save_it(write, content, columns):
    batch = Balanced().read(write(content), **columns)
    assert batch.inputs.equal(Balanced().encode(["()", "", "(("]).inputs)
    assert batch.targets[batch.mask].tolist() == batch.latents["label"][:, 0].tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("s,y\n(),1", "No column is named 'text'.*first row has: s, y"),
        ("text,y\n(),1", "which column has the labels"),
        ("text,label\n(),1\n\n()", "Line 4 has no value for 'label'"),
        ("text,label\n(,),1", "Line 2 has 3 cells"),
        ('text,label\n"(),1\n(),0', "Line 2 is not valid CSV"),
        ("text,text,label\n(),(),1", "Several columns"),
        ("text,label\n(),1\n()(),1\n(,0\nTotal,2", "Line 5 is a 'Total' row"),
        ("id,text,label\n1,(),1\n2,(,0\nSum,,1", "Line 4 is a 'Sum' row"),
        ("text,label\n(),1\n#NAME?,0", "Line 3 has the spreadsheet error"),
        ("", "no rows"),
    ],
)
def test_bad_csvs_of_strings(write, content, message):
    for read in Balanced().read, LabelledStrings.from_file:
        with pytest.raises(ValueError, match=f"Cannot read .*{message}"):
            read(write(content))


def test_labels_for_typed_strings():
    with pytest.warns(UserWarning, match="1 of 2 labels differ"):
        batch = Balanced().encode(["()", "(("], labels=np.array([False, False]))
    assert batch.targets[batch.mask].tolist() == [0, 0]
    with pytest.raises(ValueError, match="2 strings and 1 labels"):
        Balanced().encode(["()", "(("], labels=[1])
    with pytest.raises(ValueError, match="takes no labels"):
        Dyck().encode(["()"], labels=[1])


def test_strings_become_tokens_and_classes(write):
    task = LabelledStrings.from_file(write('text,label\n"b, a",10\na a,9\nNA,10'))
    assert task.vocabulary[:3] == ("NA", "a", "b,") and task.classes == ("9", "10")
    assert task.data.inputs.tolist() == [[3, 2, 1, 4], [3, 1, 1, 4], [3, 0, 4, 5]]
    typed = task.encode(["a a", "a NA"])
    assert typed.targets[typed.mask].tolist() == [0, ip.tasks.NO_TARGET]
    assert LabelledStrings(["\u00e9", "e\u0301"], [0, 1]).symbols == ("\u00e9",)
    bare = LabelledStrings(pd.Series(["ab", "b"]), torch.tensor([1.0, 0.0]), start=False, end=False)
    assert bare.data.mask.tolist() == [[False, True], [True, False]] and bare.classes == ("0", "1")


@pytest.mark.parametrize(
    ("texts", "labels", "message"),
    [
        (["a", "b"], [1], "2 texts and 1 labels"),
        (["a", "b"], [1, float("nan")], "Text 1, 'b', has no label"),
        (["a", 7], [1, 0], "Text 1 is 7"),
        (["a", "b"], ["x", "x"], "two are needed"),
        (["a", "b"], ["yes", "Yes."], "differ only in case"),
        (["a", "b"], pd.array([1, None]), "Text 1, 'b', has no label"),
        (["a b", "ab", "ba", "aa", "bb", "aab"], [0, 1] * 3, "Only 1 of 6 texts have whitespace"),
        (["", ""], [0, 1], "every text is empty"),
    ],
)
def test_bad_strings(texts, labels, message):
    with pytest.raises(ValueError, match=message):
        LabelledStrings(texts, labels)


def test_strings_train_evaluate_probe_and_save(tmp_path):
    texts = [format(number, "09b") for number in range(512)] * 2
    task = LabelledStrings(texts, [text[0] for text in texts])
    ip.check_task(task, 64)
    train, test = task.split(0.25)
    assert len(test.texts) == 256 and not set(train.texts) & set(test.texts)
    run = ip.train(train, {"n_layers": 1, "d_model": 16}, steps=80, lr=0.02, progress=False)
    run = ip.load(run.save(tmp_path))
    assert run.task == train and repr(run.task).endswith("scored_on='77 held-out texts')")
    assert run.evaluate(test.data).metrics["accuracy"] == 1
    assert sorted(run.evaluate().batch.inputs.tolist()) == sorted(train.test_data.inputs.tolist())
    found = ip.probe(run, "label", task.data, where=task.data.mask, controls=False)
    assert found.table["score"].iloc[0] < 0.65 and found.table["score"].iloc[1] == 1


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("a,y\n1,2\n-3.5,4\n5,1200.25\n", {}),
        (",a,y\n0,1,2\n1,-3.5,4\n2,5,1.20025e3\n", {}),
        ("Results\n\nY;A\n2;1\n4;−3,5\n1200,25;5\n", {"decimal": ","}),
        ("name,a,y\nu,1,2\nv,-3.5,4\nw,5,1200.25\n", {"features": ["a"]}),
    ],
)
def test_a_csv_of_numbers_as_people_save_it(write, content, options):
    table = Table.from_csv(write(content), "y", **options)
    assert [[*xs, y] for xs, y in zip(table.xs, table.ys, strict=True)] == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;y\n1,5;2\n3;4", "Line 2 has '1,5' for 'a'.*decimal=','"),
        ("a,y\n1,2\nNaN,4", "Line 3 has 'NaN'"),
        ("a,y\n1,2\n3,", "Line 3 has no value for 'y'"),
        ("name,y\nu,2\nv,3", r"features=\["),
        (",a,y\n,1,2\n,3,4\nTotal,4,6", "Line 4 is a 'Total'"),
        ("a,y\n1,2\n3,4\nAverage:,3", "Line 4 is a 'Average:'"),
        ("a,y\n1,2\n3,4\n5,1.5\n9,7.5", "Line 5 is the sum of the rows above"),
        ("a,y\n1,2\n3,#DIV/0!", "Line 3 has '#DIV/0!'"),
        ("a,b\n1,2", "No column is named 'y'"),
        ("a,y\n", "needs some rows"),
    ],
)
def test_bad_csvs_of_numbers(write, content, message):
    with pytest.raises(ValueError, match=f"Cannot read .*{message}"):
        Table.from_csv(write(content), "y")


def test_a_subtotal_is_found_in_any_row(write):
    path = write("k,a,y\nu,1,2\nu Total,1,2\n" + "v,3,4\n" * 9)
    with pytest.raises(ValueError, match="Line 3 is a 'u Total' row"):
        Table.from_csv(path, "y", features=["a"])


def test_categories_named_like_summaries_are_examples(write):
    content = "grade,x,y\naverage,1,2\ntotal,2,5\naverage,3,1\ntotal,4,4"
    assert len(Table.from_csv(write(content), "y", group="grade").ys) == 4
    task = LabelledStrings.from_file(write("text,label\nsum,1\nab,0\nba,1\ntotal,0"))
    assert task.texts == ("sum", "ab", "ba", "total")


def test_group_names_are_normalised_and_must_be_present(write):
    path = write("g,x,\u00e9\n\u00e9,1,2\ne\u0301,2,5")
    assert Table.from_csv(path, "e\u0301", group="g").groups == ("\u00e9", "\u00e9")
    with pytest.raises(ValueError, match="Line 3 has '#N/A' for 'g'"):
        Table.from_csv(write("g,x,y\na,1,2\n#N/A,2,5"), "y", group="g")
    with pytest.raises(ValueError, match="groups 'a' and 'A' differ only in case"):
        Table.from_csv(write("g,x,y\na,1,2\nA,2,5"), "y", group="g")
    with pytest.raises(ValueError, match=r"groups\[1\] is nan"):
        Table([1, 2], [1, 2], groups=["a", float("nan")])


@pytest.mark.parametrize(
    "label", ["NA", "n/a", "NaN", "null", "None", "?", "-", "#N/A", "#DIV/0!", "#WERT!", "Err:502"]
)
def test_missing_labels_are_classes_only_if_named(write, label):
    path = write(f"text,label\nab,x\nba,y\nbb,{label}")
    with pytest.raises(ValueError, match=r"label of line 4 .* missing value"):
        LabelledStrings.from_file(path)
    with pytest.raises(ValueError, match=r"label of text 1 .* missing value"):
        LabelledStrings(["a", "b"], ["x", label])
    task = LabelledStrings.from_file(path, names=["x", "y", label])
    assert LabelledStrings(**task.model_dump()).classes == ("x", "y", label)


def test_one_word_among_numeric_labels_is_not_a_class(write):
    path = write("text,label\nab,0\nba,unsure\nbb,1")
    with pytest.raises(ValueError, match="label of line 3 is 'unsure'"):
        LabelledStrings.from_file(path)
    assert len(LabelledStrings.from_file(path, names=[0, 1, "unsure"]).classes) == 3


@pytest.mark.parametrize("labels", [("+", "-"), ("none", "some"), ("#ad", "#win")])
def test_class_names_that_resemble_missing_values(labels):
    assert LabelledStrings(["a", "b"], labels).classes == labels


@pytest.mark.parametrize(
    ("classes", "label", "expected"),
    [
        (["1", "2"], "1", 0),
        (["1", "2"], "0", None),
        (["1", "2"], "true", None),
        (["cat", "dog"], "1", None),
        (["cat", "dog"], "DOG", 1),
        (["accept", "reject"], "true", 0),
        (["1", "0"], "TRUE", 0),
        (["false", "true"], "1.0", 1),
        (["\u00e9", "x"], "e\u0301", 0),
    ],
)
def test_a_label_selects_a_class_by_name(classes, label, expected):
    task = LabelledStrings(["a", "b"], classes, names=classes)
    if expected is None:
        with pytest.raises(ValueError, match=f"label of string 0 is '{label}', not one of"):
            task.encode(["ab"], labels=[label])
    else:
        batch = task.encode(["ab"], labels=[label])
        assert batch.targets[batch.mask].tolist() == [expected]


def test_a_prompt_has_different_rows_of_one_group_evenly():
    rows = np.arange(14.0)
    table = Table(rows, rows, groups=rows % 2, points=5, standardise=False, test_fraction=0)
    ip.check_task(table, 64)
    ys = table.prompts(4000).ys.long()
    assert (ys.sort().values.diff() > 0).all() and (ys % 2 == ys[:, :1] % 2).all()
    for place in ys.T:
        assert (place.bincount() - 4000 / 14).abs().max() < 70
    with pytest.raises(ValueError, match=r"takes 8 different rows.*has 7"):
        table.replace(points=8).sample(1)
    with pytest.raises(ValueError, match="not in the table"):
        table.prompts(1, shift="orthogonal_train_test")
    with pytest.raises(ValueError, match=r"xs has NaN or infinity at \[1, 0\]"):
        Table([[1], [np.nan]], [1, 2])


def test_compare_on_a_table_finds_descent_only_where_it_is():
    table = Table(*linear(d=3))
    for learner, verdict in {
        ip.learners.GD(1, lr=0.5): "gradient descent",
        ip.learners.OLS(): "not gradient descent",
    }.items():
        assert ip.icl.compare(learner, table, max_steps=1, n=64).verdict == verdict


def test_a_trained_model_reads_a_table_in_other_units(tmp_path):
    model, (xs, ys) = ip.load("regression").model, linear(d=4)
    run = ip.load(ip.Run(model, Table(1000 * xs + 7, ys - 50, d=5)).save(tmp_path))
    assert run.evaluate(run.task.sample(256)).metrics["error"] < 0.15
    noise = ip.Run(model, Table(xs, ys[::-1], d=5))
    assert noise.evaluate(noise.task.sample(256)).metrics["error"] > 0.9
