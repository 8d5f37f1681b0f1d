"""One set of weights as our model, as TransformerLens's, and as a GPT-2 under nnsight."""

import copy
from dataclasses import dataclass
from functools import cached_property

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import interp as ip
from benchmarks.cases import DEVICE
from benchmarks.timing import row, timed


@dataclass
class Models:
    layers: int = 4
    width: int = 64
    heads: int = 4
    length: int = 48
    vocabulary: int = 19

    def __str__(self):
        heads = ", one head" * (self.heads == 1)
        return f"{self.layers}x{self.width}{heads}, length {self.length:,}"

    @cached_property
    def gpt2(self):
        shape = {"n_layer": self.layers, "n_embd": self.width, "n_head": self.heads}
        shape |= {"n_positions": self.length, "vocab_size": self.vocabulary}
        ends = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
        # Weights of the usual small size would leave patching next to nothing to agree on.
        settings = {"activation_function": "gelu", "initializer_range": 0.1, "use_cache": False}
        torch.manual_seed(0)
        return GPT2LMHeadModel(GPT2Config(**shape, **ends, **settings)).eval().to(DEVICE)

    @cached_property
    def run(self):
        return ip.Run(ip.import_model(self.gpt2), ip.tasks.Dyck(length=self.length)).to(DEVICE)

    @cached_property
    def native(self):
        return self.run.model.to_bridge()

    def traced(self, patterns=False):
        """The GPT-2 under nnsight, with fused attention unless its `patterns` are wanted."""
        from nnsight import NNsight

        model = copy.deepcopy(self.gpt2)
        model.set_attn_implementation("eager" if patterns else "sdpa")
        return NNsight(model)


UNTUNED = {"layers": 2, "width": 30, "heads": 1, "length": 1000}


def contest(ours, theirs, agree, target=None, **effort):
    """A row for each of our ways, by its name, against each baseline, by its name.

    The target is for the first baseline.
    """
    times, answers = timed(*ours.values(), *theirs.values(), **effort)
    sides = list(zip([*ours, *theirs], times, answers, strict=True))
    for work, own, answer in sides[: len(ours)]:
        for index, (baseline, other, expected) in enumerate(sides[len(ours) :]):
            agree(answer, expected)
            yield row(work, baseline, other, own, None if index else target)
