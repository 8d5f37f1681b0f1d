"""`torch.compile` for training, with few compilations however many shapes the batches have."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from interp.nn import Transformer
from interp.tasks.task import Outputs

# Dynamo counts compilations for each function over the whole process, and beyond its default of 8
# runs the function uncompiled. Each architecture in a sweep or a notebook needs at least one.
RECOMPILE_LIMIT = 256


def _compile(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    compiled = torch.compile(function, **options)
    return torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT)(compiled)


def compile_first_shape(function: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """Compile `function` for the shapes of its first call, and run it uncompiled on other shapes.

    This is for `vmap` and recurrent models, which would need a compilation for each length.
    """
    compiled, is_compiled = _compile(function, dynamic=False), False

    def forward(*args: Any, **kwargs: Any) -> Outputs:
        nonlocal is_compiled
        with torch.compiler.set_stance("eager_on_recompile" if is_compiled else "default"):
            outputs = compiled(*args, **kwargs)
        is_compiled = True
        return outputs

    return forward


def compile_blocks(model: Transformer, dynamic_length: bool) -> Callable[..., Outputs]:
    """Return a forward pass of `model` whose blocks share one compiled function.

    The compilation time is that of one layer, and between calls `model` is unmodified. With
    `dynamic_length`, the first compilation already accepts every sequence length; without, a
    second length causes a second compilation that does.
    """
    compiled_forward = _compile(type(model.blocks[0]).forward)

    def run_block(block: torch.nn.Module, residual: torch.Tensor, layout: Any) -> torch.Tensor:
        if dynamic_length:
            torch._dynamo.maybe_mark_dynamic(residual, 1)
            torch._dynamo.maybe_mark_dynamic(layout.positions, 1)
            if layout.visible is not None:
                torch._dynamo.maybe_mark_dynamic(layout.visible, [1, 2])
        return compiled_forward(block, residual, layout)

    def forward(*args: Any, **kwargs: Any) -> Outputs:
        try:
            for block in model.blocks:
                block.forward = functools.partial(run_block, block)
            return model(*args, **kwargs)
        finally:
            for block in model.blocks:
                vars(block).pop("forward", None)

    return forward
