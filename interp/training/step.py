"""One step of training, replayed as a CUDA graph where that is possible."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.core.devices import has_bf16
from interp.nn import HookedModel, Transformer
from interp.nn.hooked import Inputs
from interp.tasks import Batch, Score, Task
from interp.tasks.task import Outputs
from interp.training.compilation import compile_blocks, compile_first_shape
from interp.training.graph import Replayer
from interp.training.optimizer import Optimizer, Stacked
from interp.training.recipe import Recipe

Losses = Float[Tensor, " member"]


def padding_mask(model: HookedModel, batch: Batch) -> Tensor | None:
    """The attention mask for a batch. Padding comes last, so a causal model needs none."""
    return None if model.config.causal else batch.real


class Stepper:
    """Computes the loss on a batch and updates the model, or several models of one shape.

    Several run as one batched model, each on its own equal part of the batch.
    `committing` is True from the moment the weights start to change, until the caller resets it.
    """

    def __init__(
        self, models: Sequence[HookedModel], task: Task, recipe: Recipe, compile: bool = False
    ) -> None:
        self.model, self.members, self.task = models[0], len(models), task
        device = self.model.device
        self.model.to(device)  # cuDNN moves an RNN's weights now, and not from under the optimiser
        self.optimizer = Optimizer(_stacked(models), recipe)
        self.committing = False
        self.starts = None  # each sequence's first position, if the recipe shifts them
        if recipe.position_shift:
            rows = self.members * recipe.batch_size
            self.starts = torch.zeros(rows, 1, dtype=torch.long, device=device)
        self._leaves: list[Tensor] = [p for p in self.model.parameters() if p.requires_grad]
        self._forward: Callable[..., Outputs] = self.model
        if self.members > 1:
            self._leaves = [each.requires_grad_() for each in self.optimizer.parameters.values()]
            self._forward = self._batched
        if compile and self.members == 1 and isinstance(self.model, Transformer):
            self._forward = compile_blocks(self.model, dynamic_length=recipe.curriculum is not None)
        elif compile:
            self._forward = compile_first_shape(self._forward)
        self._mixed = recipe.precision == "bf16" or (
            recipe.precision == "auto" and has_bf16(device)
        )
        self._replayer = Replayer(device) if device.type == "cuda" else None

    def __call__(self, batch: Batch, lr: float) -> Losses:
        self.optimizer.lr.fill_(lr)
        replayer = self._replayer
        if replayer and replayer.due(batch):
            self.committing = True  # an interrupt must not land inside a capture
            watched = self.model.hooked or self.model.list_hooks()  # a replay would skip them
            if watched or not replayer.capture(batch, self._step, self._gradients):
                self.drop_graph()
        if not (replayer and replayer.fits):
            return self._step(batch)
        self.committing = True
        return replayer.replay(batch)

    def warm_up(self, batch: Batch) -> None:
        """Run forward and backward passes on `batch` without updating the weights."""
        self._gradients(batch)

    def drop_graph(self) -> None:
        """Go on without one. Left to the garbage collector, it could go during another capture."""
        self._replayer = None

    def _losses(self, batch: Batch) -> Losses:
        mask = padding_mask(self.model, batch)
        with (
            self.model.training_step(),
            torch.autocast(
                self.model.device.type, torch.bfloat16, self._mixed, cache_enabled=False
            ),
        ):
            if self.members > 1:
                outputs = self._forward(batch.inputs, mask, self.starts)
            else:
                shifted = self._shifted(batch.inputs, mask, self.starts)
                outputs = self._forward(batch.inputs, mask, **shifted)
        score = self.task.loss(outputs, batch)
        totals, counts = Score(*(each.reshape(self.members, -1) for each in score)).per_sequence()
        return totals / counts.clamp(min=1)

    def _shifted(
        self,
        inputs: Inputs,
        mask: Bool[Tensor, "batch pos"] | None,
        starts: Int[Tensor, "batch 1"] | None,
    ) -> dict[str, object]:
        if starts is None or not isinstance(self.model, Transformer):
            return {}
        usual = self.model.layout(inputs, mask)
        return {"layout": dataclasses.replace(usual, positions=usual.positions + starts)}

    def _batched(self, *rows: Tensor | None) -> Outputs:
        def one(weights: dict[str, Tensor], inputs: Any, mask: Any, starts: Any) -> Outputs:
            options = self._shifted(inputs, mask, starts)
            return torch.func.functional_call(self.model, weights, (inputs, mask), options)

        parts = [None if each is None else each.unflatten(0, (self.members, -1)) for each in rows]
        axes = 0, *(None if each is None else 0 for each in rows)
        return torch.func.vmap(one, axes)(self.optimizer.parameters, *parts).flatten(0, 1)

    def _gradients(self, batch: Batch) -> tuple[Losses, Sequence[Tensor]]:
        losses = self._losses(batch)
        gradients = torch.autograd.grad(losses.sum(), self._leaves, materialize_grads=True)
        return losses.detach(), gradients

    def _step(self, batch: Batch) -> Losses:
        losses, gradients = self._gradients(batch)
        self.committing = True
        self.optimizer.step(gradients if self.members > 1 else [g[None] for g in gradients])
        return losses


def _stacked(models: Sequence[HookedModel]) -> dict[str, Stacked]:
    """The learned weights along a new first axis. They share their memory with the models'."""
    stacked = {}
    for name, first in models[0].named_parameters():
        if first.requires_grad and len(models) == 1:
            stacked[name] = first.detach()[None]
        elif first.requires_grad:
            parameters: list[Tensor] = [model.get_parameter(name) for model in models]
            stacked[name] = torch.stack(parameters).detach()
            for parameter, view in zip(parameters, stacked[name], strict=True):
                parameter.data = view
    return stacked
