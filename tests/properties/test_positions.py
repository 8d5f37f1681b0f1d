"""A position names the same token in every tool, alone or in a batch padded on either side."""

import copy
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import interp as ip
from interp.training.train import fresh_run
from tests.analysis import test_lm_toys as toys

TASKS = {
    "padding token": ip.tasks.Dyck(k=2, depth=3, length=16),
    "no padding token": ip.tasks.Automaton("parity", length=16),
}
MODELS = {
    "causal": {},
    "rotary": {"positions": "rotary"},
    "bidirectional": {"attention_dir": "bidirectional"},
    "lstm": {"architecture": "lstm"},
}
RESIDUAL = "blocks.0.hook_resid_post"
quick = settings(max_examples=8, deadline=None, derandomize=True, database=None)
sequence_lists = st.lists(
    st.lists(st.integers(0, 1), min_size=3, max_size=6), min_size=1, max_size=3
)
position_choices = st.sampled_from([0, 2, -1, -3, [0, -1], [2, 1], slice(1, 3)])
every_task = pytest.mark.parametrize("task_name", TASKS)
every_model = pytest.mark.parametrize("model_name", MODELS)
assert_near = functools.partial(assert_close, atol=1e-4, rtol=1e-4)


@functools.cache
def get_run(task_name, model_name="causal"):
    return fresh_run(TASKS[task_name], {"d_model": 8, "n_heads": 2, **MODELS[model_name]})


def pad_sequences(run, sequences, data):
    """Return the sequences as one tensor, at drawn offsets, and each one's columns."""
    padding_id = -1 if run.task.pad_id is None else run.task.pad_id
    tokens, spans = torch.full((len(sequences), 8), padding_id), []
    for row, sequence in zip(tokens, sequences, strict=True):
        offset = data.draw(st.integers(0, 8 - len(sequence)))
        spans.append(slice(offset, offset + len(sequence)))
        row[spans[-1]] = torch.tensor(sequence)
    return tokens, spans


@every_task
@every_model
@quick
@given(sequences=sequence_lists, positions=position_choices, data=st.data())
def test_record_intervene_and_pos_slice_agree(task_name, model_name, sequences, positions, data):
    run, site = get_run(task_name, model_name), ip.Site(RESIDUAL, positions=positions)
    tokens, spans = pad_sequences(run, sequences, data)
    recorded = ip.record(run, tokens, site)[str(site)]
    assert_near(run.model.run_with_cache(tokens, pos_slice=positions)[1][RESIDUAL], recorded)
    with ip.intervene(run, site, 1.0):
        edited = [run.outputs(tokens), run.model(tokens)]
    index = [positions] if isinstance(positions, int) else positions

    def set_positions(activation, hook):
        activation[:, index] = 1.0

    for row, (sequence, span) in enumerate(zip(sequences, spans, strict=True)):
        alone = torch.tensor([sequence])
        assert_near(recorded[row], run.model.run_with_cache(alone)[1][RESIDUAL][0, index])
        expected = run.model.run_with_hooks(alone, fwd_hooks=[(RESIDUAL, set_positions)])[0]
        for outputs in edited:
            assert_near(outputs[row, span], expected)


@every_task
@quick
@given(sequences=sequence_lists, data=st.data())
def test_pos_slice_selects_positions_at_every_hook_and_in_helpers(task_name, sequences, data):
    model = get_run(task_name, "rotary").model
    tokens, _ = pad_sequences(get_run(task_name), sequences, data)
    last = model.run_with_cache(tokens, names_filter=model.hook_dict, pos_slice=-1)[1]
    cache = model.run_with_cache(tokens)[1]
    for row, sequence in enumerate(sequences):
        alone = model.run_with_cache(torch.tensor([sequence]), names_filter=model.hook_dict)[1]
        for name in model.hook_dict:
            if name.endswith(("hook_pattern", "hook_attn_scores")):
                assert last[name].shape == (len(tokens), 2, 1, 8)
            else:
                assert_near(last[name][row], alone[name][0, -1:])
        for helper in ("decompose_resid", "accumulated_resid", "get_full_resid_decomposition"):
            stacks = [
                getattr(source, helper)(apply_ln=True, pos_slice=-1)
                for source in (cache, alone, cache.apply_slice_to_batch_dim([row]))
            ]
            assert_near(stacks[0][:, row], stacks[1][:, 0])
            assert_near(stacks[2], stacks[1])


def generate_without_cache(run, sequence, token_count, positions):
    def set_positions(activation, hook):
        indices = torch.arange(activation.shape[1])
        if isinstance(positions, slice):
            activation[:, positions] = 3.0
        else:
            selected = torch.tensor(positions, dtype=torch.long).view(-1)
            activation[:, selected[selected < len(indices)]] = 3.0

    tokens = torch.tensor([sequence])
    for _ in range(token_count):
        hooks = [("blocks.0.hook_resid_pre", set_positions)]
        logits = run.model.run_with_hooks(tokens, fwd_hooks=hooks)
        tokens = torch.cat([tokens, logits[:, -1:].argmax(2)], 1)
    return tokens[0]


@pytest.mark.parametrize("model_name", ["causal", "lstm"])
@quick
@given(
    sequences=sequence_lists,
    positions=st.sampled_from([[], 0, 4, -1, [0, 5, -2], slice(2, 5)]),
    data=st.data(),
)
def test_generation_equals_a_loop_of_full_passes(model_name, sequences, positions, data):
    run = get_run("no padding token", model_name)
    tokens, spans = pad_sequences(run, sequences, data)
    site = ip.Site("blocks.0.hook_resid_pre", positions=positions)
    with ip.intervene(run, site, 3.0):
        generated = run.model.generate(tokens, 4, temperature=0)
    for row, sequence, span in zip(generated, sequences, spans, strict=True):
        expected = generate_without_cache(run, sequence, 4, positions)
        assert row[span.start : span.stop + 4].equal(expected)
        assert (row[: span.start] == -1).all() and (row[span.stop + 4 :] == -1).all()


def test_generation_keeps_left_padding_and_a_cache_survives_the_intervention():
    run = ip.load("dyck", device="cpu")
    pad_id, prompt = run.task.pad_id, run.task.encode("([{").inputs
    padded = torch.cat([torch.full((1, 2), pad_id), prompt], 1)
    expected = run.model.generate(prompt, 20, temperature=0, stop_id=run.task.k)
    generated = run.model.generate(padded, 20, temperature=0, stop_id=run.task.k)
    assert generated[0].tolist() == [pad_id, pad_id, *expected[0].tolist()]
    memory = {}
    with ip.intervene(run, ip.Site(RESIDUAL, positions=1), 0):
        expected_logits = run.model(prompt)
        run.model(prompt[:, :1], memory=memory)
        run.model(prompt[:, 1:3], memory=memory)
    assert_near(run.model(prompt[:, 3:], memory=memory), expected_logits[:, 3:])


def test_a_position_that_generation_never_reaches_raises():
    run = get_run("no padding token")
    with (
        pytest.raises(ValueError, match="position 9 is out of range"),
        ip.intervene(run, ip.Site(RESIDUAL, positions=9), 0),
    ):
        run.model.generate(torch.tensor([[0, 1]]), 3)


@pytest.mark.parametrize("over", ["heads", "resid"])
def test_pairs_of_mixed_lengths_are_scored_at_their_own_last_tokens(over):
    run = ip.load("gridworld", device="cpu")
    clean, corrupt = ["1111", "1111111"], ["1011", "1101111"]

    def patch_texts(clean_texts, corrupt_texts):
        sides = (run.task.encode(texts).inputs for texts in (clean_texts, corrupt_texts))
        return ip.patch(run, ip.Pairs(*sides), over).per_pair

    together = patch_texts(clean, corrupt)
    for index in range(2):
        alone = patch_texts(clean[index : index + 1], corrupt[index : index + 1])[..., 0]
        assert_close(together[:, : alone.shape[1], index], alone, atol=2e-3, rtol=1e-4)
    with pytest.raises(ValueError, match="in pair 0 they have 4 and 7 tokens"):
        patch_texts(clean, corrupt[::-1])


def test_a_custom_metric_sees_left_padded_pairs_in_their_own_columns():
    run = ip.load("gridworld", device="cpu")
    clean = torch.tensor([[-1, -1, 1, 1, 1], [1, 1, 1, 1, 1]])
    corrupt = torch.tensor([[-1, -1, 1, 0, 1], [1, 1, 1, 0, 1]])

    def get_last_logit(outputs):
        return outputs[:, -1, 3]

    together = ip.patch(run, ip.Pairs(clean, corrupt), "heads", get_last_logit)
    alone = ip.patch(run, ip.Pairs(clean[:1, 2:], corrupt[:1, 2:]), "heads", get_last_logit)
    assert_close(together.per_pair[..., :1], alone.per_pair, atol=2e-3, rtol=1e-4)
    assert together.settings["metric"] == "get_last_logit"


def test_a_fitted_probe_predicts_in_the_columns_of_its_inputs():
    run = get_run("no padding token")
    batch = run.task.sample(64)
    probe = ip.probe(run, "state", batch, RESIDUAL, offsets=(-1, 0), controls=False).fitted()
    padded = probe.predict(run, torch.tensor([[-1, -1, 1, 0, 1]]))
    assert padded[:, 2:].equal(probe.predict(run, torch.tensor([[1, 0, 1]])))


def test_tensors_aligned_with_a_left_padded_batch_raise():
    run = get_run("no padding token")
    batch = run.task.encode(["0110", "011"] * 8).map(lambda tensor: tensor.flip(1))
    with pytest.raises(ValueError, match="columns of `where` are not positions"):
        ip.probe(run, "state", batch, where=batch.real)


def test_a_positional_intervention_on_packed_queries_raises():
    model = toys.random_model(n_layers=1)
    with (
        pytest.raises(ValueError, match="packs several sequences"),
        ip.intervene(model, ip.Site(RESIDUAL, positions=-1), 0),
    ):
        ip.lm.accuracy(model, toys.data(), shots=2, queries=8)


def test_left_padding_is_found_in_training_mode():
    model = copy.deepcopy(get_run("no padding token").model).train()
    assert_near(model(torch.tensor([[-1, 1, 0]]))[:, 1:], model(torch.tensor([[1, 0]])))


def test_the_padding_id_between_tokens_raises():
    with pytest.raises(ValueError, match="-1 is outside the vocabulary"):
        get_run("no padding token").model(torch.tensor([[0, -1, 1]]))


class Echo(ip.Task):
    """Has no padding token, sequences of mixed lengths, and methods that index by their inputs."""

    vocabulary = ("a", "b", "c")

    def draw(self, n, rng):
        real = torch.arange(6) < torch.randint(2, 7, (n, 1), generator=rng)
        return self.annotate(torch.randint(3, (n, 6), generator=rng), real)

    def annotate(self, inputs, real):
        return ip.Batch(inputs, torch.nn.functional.one_hot(inputs, 3).argmax(2), real=real)

    def oracle(self, batch):
        return torch.nn.functional.one_hot(batch.inputs, 3).float().log()


class StartsWithPadding(Echo):
    pad_id = 0

    def draw(self, n, rng):
        inputs = torch.randint(1, 3, (n, 6), generator=rng)
        inputs[:, 0] = 0
        return ip.Batch(inputs, inputs)


@pytest.mark.parametrize("ids", [None, ["c", "a", "b"]])
def test_inputs_show_their_padding_but_the_task_does_not_see_it(ids):
    run = ip.Run(fresh_run(Echo(), {"d_model": 8}).model, Echo(), ids=ids)
    encoded = run.task.encode(["ab", "abca"])
    for batch in (encoded, run.task.sample(8), run.evaluate(["ab", "abca"]).batch):
        assert (batch.inputs == -1).equal(~batch.real) and not batch.real.all()
        assert run.task.oracle(batch).argmax(2)[batch.real].equal(batch.targets[batch.real])
    assert run.task.labels(encoded.inputs[0]) == ["a", "b", "<pad>", "<pad>"]
    ip.check_task(Echo())


def test_a_start_token_with_the_padding_id_is_not_masked():
    run = fresh_run(StartsWithPadding(), {"d_model": 8, "positions": "rotary"})
    batch = run.task.sample(4)
    assert_near(run.model(batch.inputs), run.outputs(batch))
    padded = torch.nn.functional.pad(batch.inputs, (2, 1))
    assert_near(run.model(padded)[:, 2:-1], run.outputs(batch))


def test_generation_with_a_stop_id_keeps_the_left_padding():
    model = get_run("no padding token").model
    prompts = torch.tensor([[-1, -1, 1], [0, 1, 0]])
    first_id = int(model.generate(prompts, 1, temperature=0)[0, -1])
    generated = model.generate(prompts, 3, temperature=0, stop_id=first_id)[0].tolist()
    assert generated[:3] == [-1, -1, 1] and set(generated[3:]) == {first_id}


def test_a_metric_that_runs_the_model_does_not_disturb_the_cache():
    model, tokens = get_run("no padding token").model, torch.tensor([[1, 0, -1], [0, 1, 1]])
    expected = model.run_with_cache(tokens)[1].accumulated_resid(pos_slice=-1)

    def compare_with_reference(outputs):
        return outputs[:, 0] - model(torch.tensor([[1]]))[:, 0]

    cache = model.run_with_cache(tokens, incl_bwd=True, metric=compare_with_reference)[1]
    assert_near(cache.accumulated_resid(pos_slice=-1), expected)
    assert cache["hook_embed_grad"].shape == (2, 3, 8)
