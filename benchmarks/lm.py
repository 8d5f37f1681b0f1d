"""The language-model analyses, on a random 4x128 GPT-2 with a word for each token."""

from functools import partial

import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import interp as ip
from benchmarks.baselines import Models
from benchmarks.cases import DEVICE, Case, measure

SHOTS = 8


def word_tokenizer(data):
    core = Tokenizer(models.WordLevel(unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"\w+|[^ ]"), "removed", invert=True)
    trainer = trainers.WordLevelTrainer(special_tokens=["<s>", "?"], show_progress=False)
    core.train_from_iterator([data.prompt("a", range(len(data)))], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", pad_token="<s>")


@torch.no_grad()
def whole_prompts(gpt2, tokenizer, data, texts):
    """The labels' probabilities from batches of left-padded prompts."""
    labels, found = tokenizer.convert_tokens_to_ids(list(data.classes)), []
    for start in range(0, len(texts), 16):
        prompts = ["<s>" + data.prompt(text, range(SHOTS)) for text in texts[start : start + 16]]
        batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
        ids, real = batch.input_ids.to(DEVICE), batch.attention_mask.to(DEVICE)
        places = (real.cumsum(1) - 1).clamp(min=0)
        logits = gpt2(ids, attention_mask=real, position_ids=places, logits_to_keep=1).logits
        found.append(logits[:, -1, labels].softmax(1))
    return torch.cat(found)


def cases():
    data, both = ip.lm.example_texts(), Models(4, 128, 4, 256, vocabulary=2048)
    model, texts = ip.import_model(both.gpt2).to(DEVICE), data.table["text"].tolist()
    model.tokenizer = word_tokenizer(data)
    yield Case("example_texts", "texts", (25, 250), partial(ip.lm.example_texts, "sentiment"))
    yield Case(
        "FewShot",
        "texts",
        (1000, 10_000),
        lambda n: ip.lm.FewShot(map(str, range(n)), [i % 2 for i in range(n)]),
    )
    yield Case(
        f"classify, {SHOTS} shots",
        "queries",
        (1, 10, 100),
        lambda asked: torch.tensor(ip.lm.classify(model, data, asked, range(SHOTS)).to_numpy()),
        lambda n: texts[-n:],
        "Hugging Face, batched",
        partial(whole_prompts, both.gpt2, model.tokenizer, data),
        lambda ours, theirs: torch.testing.assert_close(ours.to(theirs), theirs, atol=1e-3, rtol=0),
    )
    tuning = {"shots": SHOTS, "learning_rate": 1e-3}
    analyses = {
        "accuracy": partial(ip.lm.accuracy, shots=(0, 2, SHOTS), draws=2),
        "dual_form": partial(ip.lm.dual_form, shots=SHOTS),
        "compare": partial(ip.lm.compare, draws=1, **tuning),
        "order_sensitivity": partial(ip.lm.order_sensitivity, orders=3, **tuning),
    }
    for work, ours in analyses.items():
        yield Case(work, "queries", (8, 80), lambda n, ours=ours: ours(model, data, queries=n))
    yield Case("induction_heads", "sequences", (2, 20), lambda n: ip.lm.induction_heads(model, n=n))


def run():
    return measure(cases())
