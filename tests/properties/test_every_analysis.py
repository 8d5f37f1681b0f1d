"""Properties that hold for every public analysis: padding, NaN, unlabelled targets and autograd."""

import copy
import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

import interp as ip
from interp.core.padding import gather_columns
from interp.tasks.pairs import subset
from tests.analysis import test_lm_toys as toys
from tests.properties.analyses import (
    ANALYSES,
    BATCH_ANALYSES,
    PAIR_ANALYSES,
    REQUIRED_TASKS,
    assert_same_table,
    call_analysis,
    get_case,
    get_parameters,
)

PADDING_CASES = [("padding token", "causal"), ("no padding token", "bidirectional")]


def truncate_batch(batch):
    """Return a batch of mixed lengths, with the original tokens still under its padding."""
    column_count = batch.real.shape[1]
    lengths = column_count - torch.arange(len(batch))[:, None] % 4
    real = batch.real & (torch.arange(column_count) < lengths)
    return dataclasses.replace(batch, real=real, mask=batch.mask & real)


def rotate_padding_to_start(values, attention_mask):
    column_count = attention_mask.shape[1]
    columns = torch.arange(column_count) + attention_mask.sum(1, keepdim=True)
    return gather_columns(values, columns % column_count)


@pytest.mark.parametrize("name", ANALYSES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_weights_raise(name, value):
    case = get_case(name)
    case = dataclasses.replace(case, run=copy.deepcopy(case.run))
    model = toys.random_model(n_layers=1) if name.startswith("lm.") else case.run.model
    model.blocks[0].attn.W_K.data[0, 0, 0] = value
    overrides = {"model": model} if name.startswith("lm.") else {}
    with pytest.raises(ValueError, match=r"'blocks.0.attn.W_K' has 1 NaN or infinite"):
        call_analysis(name, case, **overrides)


@pytest.mark.parametrize("name", BATCH_ANALYSES + PAIR_ANALYSES)
def test_non_finite_inputs_raise(name):
    case = copy.deepcopy(get_case("", "vectors"))
    case.batch.inputs[3, 2, 0] = case.pairs.corrupt[3, 2, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN or infinity in sequence 3 at position 2"):
        call_analysis(name, case)


def test_scoring_and_raw_tools_reject_non_finite_inputs():
    case = copy.deepcopy(get_case("", "vectors"))
    run, batch = case.run, case.batch[:1]
    batch.inputs[0, 2, 0] = torch.inf
    for call in (
        lambda: run.evaluate(batch),
        lambda: run.outputs(batch.inputs),
        lambda: ip.record(run, batch, "hook_embed"),
        lambda: ip.attention(run, batch),
        lambda: ip.colored_tokens(run, batch),
    ):
        with pytest.raises(ValueError, match="NaN or infinity in sequence 0 at position 2"):
            call()


@pytest.mark.parametrize("name", [name for name in BATCH_ANALYSES if name not in REQUIRED_TASKS])
def test_nan_under_the_padding_changes_nothing(name):
    case = get_case(name, "vectors", "bidirectional")
    batch = truncate_batch(case.batch)
    with_nan = dataclasses.replace(
        batch, inputs=batch.inputs.where(batch.real[..., None], torch.nan)
    )
    assert_same_table(
        *(call_analysis(name, dataclasses.replace(case, batch=data)) for data in (with_nan, batch))
    )


@pytest.mark.parametrize("name", BATCH_ANALYSES)
@pytest.mark.parametrize(("task_name", "attention_dir"), PADDING_CASES)
def test_the_side_and_the_content_of_the_padding_change_nothing(name, task_name, attention_dir):
    case = get_case(name, task_name, attention_dir)
    batch = case.batch if not case.batch.real.all() else truncate_batch(case.batch)
    invalid_padding = dataclasses.replace(batch, inputs=batch.inputs.where(batch.real, 10**6))
    left_padded = invalid_padding.map(lambda tensor: rotate_padding_to_start(tensor, batch.real))
    assert_same_table(
        *(
            call_analysis(name, dataclasses.replace(case, batch=data))
            for data in (left_padded, batch)
        )
    )


@pytest.mark.parametrize("name", [name for name in BATCH_ANALYSES if name not in REQUIRED_TASKS])
def test_the_default_sample_may_have_the_padding_id(name):
    case = get_case(name, "mixed lengths")
    assert (case.batch.inputs == -1).any()
    assert len(call_analysis(name, dataclasses.replace(case, batch=None)).table)


def pad_pairs(pairs, pad_id, left_counts):
    """Add three columns of padding to each pair, of which `left_counts` come first."""
    column_count = pairs.clean.shape[1] + 3
    columns = (torch.arange(column_count) - left_counts[:, None]) % column_count
    clean, corrupt = (
        gather_columns(F.pad(side, (0, 3), value=-1 if pad_id is None else pad_id), columns)
        for side in (pairs.clean, pairs.corrupt)
    )
    return ip.Pairs(clean, corrupt, pairs.answers, pairs.counterfactuals, pairs.at)


@pytest.mark.parametrize("name", [*PAIR_ANALYSES, "attribute"])
@pytest.mark.parametrize(("task_name", "attention_dir"), PADDING_CASES)
def test_padding_around_pairs_changes_nothing(name, task_name, attention_dir):
    case = get_case(name, task_name, attention_dir)
    pairs = dataclasses.replace(case.pairs, redraw=None)
    padded = pad_pairs(pairs, case.run.task.pad_id, torch.arange(len(pairs)) % 4)
    parameter = "data" if name == "attribute" else "pairs"
    options = {"over": "heads"} if name == "patch" else {}
    assert_same_table(
        *(call_analysis(name, case, **{parameter: data}, **options) for data in (padded, pairs))
    )


@pytest.mark.parametrize("name", [name for name in BATCH_ANALYSES if name not in REQUIRED_TASKS])
def test_a_target_of_minus_100_equals_a_masked_position(name):
    case = get_case(name, "no padding token")
    is_labelled = (
        torch.rand(case.batch.mask.shape, generator=torch.Generator().manual_seed(0)) < 0.7
    )
    masked = dataclasses.replace(case.batch, mask=is_labelled)
    unlabelled = dataclasses.replace(
        case.batch, targets=case.batch.targets.where(is_labelled, -100)
    )
    assert_same_table(
        *(
            call_analysis(name, dataclasses.replace(case, batch=data))
            for data in (unlabelled, masked)
        )
    )


@pytest.mark.parametrize(
    "name",
    [name for name in BATCH_ANALYSES if get_parameters(name).keys() & {"target", "variable"}],
)
def test_a_variable_of_minus_100_equals_a_removed_position(name):
    case = get_case(name, "no padding token")
    is_labelled = torch.arange(10).expand(len(case.batch), -1) < 7
    batch = dataclasses.replace(case.batch, inputs=case.batch.inputs * is_labelled)
    latents = {key: value.where(is_labelled, -100) for key, value in batch.latents.items()}
    unlabelled = dataclasses.replace(batch, latents=latents, mask=is_labelled)
    truncated = dataclasses.replace(batch, real=is_labelled, mask=is_labelled)
    results = [
        call_analysis(name, dataclasses.replace(case, batch=data))
        for data in (unlabelled, truncated)
    ]
    assert_same_table(*results)


@pytest.mark.parametrize("name", [*PAIR_ANALYSES, "attribute"])
def test_an_answer_of_minus_100_equals_a_removed_pair(name):
    case = get_case(name, "no padding token")
    is_labelled = torch.arange(len(case.pairs)) % 8 > 0
    unlabelled = dataclasses.replace(
        case.pairs, answers=case.pairs.answers.where(is_labelled, -100)
    )
    parameter = "data" if name == "attribute" else "pairs"
    variants = unlabelled, subset(case.pairs, is_labelled)
    assert_same_table(*(call_analysis(name, case, **{parameter: pairs}) for pairs in variants))


@pytest.mark.parametrize(
    "name", [name for name in ANALYSES if name not in ("report", "lm.classify")]
)
def test_inference_mode_changes_nothing(name):
    case = get_case(name)
    expected = call_analysis(name, case)
    with torch.inference_mode():
        run = ip.Run(ip.nn.build(case.run.model.config), case.run.task)
        run.checkpoints = case.run.checkpoints
        pairs = case.pairs and case.run.task.pairs(case.variable, n=len(case.pairs))
        case = dataclasses.replace(case, run=run, batch=case.batch.map(torch.clone), pairs=pairs)
        assert_same_table(call_analysis(name, case), expected)


def test_training_works_in_inference_mode(tmp_path):
    task = ip.tasks.Automaton("flipflop", length=8)
    options = {"model": {"n_layers": 1, "d_model": 8}, "steps": 3, "progress": False}
    expected = ip.train(task, **options).losses
    with torch.inference_mode():
        ip.check_task(task, n=32)
        assert ip.train(task, **options).losses.equal(expected)
        sweep = ip.sweep(task, {"seed": [0]}, out=tmp_path, workers=0, **options)
        assert sweep.run(seed=0).losses.equal(expected)


def test_nan_outputs_give_nan_metrics():
    case = get_case("", "no padding token")
    with ip.intervene(case.run, "hook_embed", torch.nan):
        assert math.isnan(case.run.evaluate(case.batch).metrics["accuracy"])
        with pytest.raises(ValueError, match="outputs have NaN"):
            call_analysis("find_failures", case)
