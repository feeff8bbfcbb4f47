"""Running a 16-bit model in fp32 for a while, to learn how much its own rounding changes its results."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from grpo_lite.model.linear import CHUNK_ELEMENTS, AdaptedLinear
from grpo_lite.model.policy import Policy
from grpo_lite.model.source import per_layer_embeddings


@contextlib.contextmanager
def in_float32(policy: Policy) -> Iterator[Policy]:
    """Yields the policy with fp32 activations, in hardly more memory.

    Linear layers widen a few rows of their weights at a time. The embeddings, the head and any other large weight,
    such as a set of experts, still compute in 16 bits.
    """
    model, dtype = policy.model, policy.hardware.dtype
    tables = model.get_input_embeddings(), model.get_output_embeddings(), per_layer_embeddings(model)

    def widen(module: nn.Module, undo: contextlib.ExitStack) -> None:
        parameters = [x for x in module.parameters(recurse=False) if x.dtype == dtype]
        if isinstance(module, AdaptedLinear):
            undo.enter_context(module.in_float32())
        elif module in tables or any(x.numel() > CHUNK_ELEMENTS for x in parameters):
            undo.enter_context(module.register_forward_pre_hook(lambda _, args: _cast(args, dtype)))
            undo.enter_context(module.register_forward_hook(lambda _, __, output: _cast(output, torch.float32)))
        else:
            for parameter in parameters:
                undo.callback(setattr, parameter, "data", parameter.data)
                parameter.data = parameter.data.float()
            for child in module.children():
                widen(child, undo)

    with contextlib.ExitStack() as stack:
        widen(model, stack)
        yield dataclasses.replace(policy, hardware=dataclasses.replace(policy.hardware, dtype=torch.float32))


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values)
