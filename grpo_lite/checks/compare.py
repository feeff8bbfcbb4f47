"""What the self-checks share. A check returns what is wrong in words, or None."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from grpo_lite.base.errors import brief
from grpo_lite.base.hardware import Hardware, is_out_of_memory
from grpo_lite.model.adapter import Adapter

Problem = str | None

ADAPTER_STRENGTH = 0.15  # of a trial adapter's change to the weights, relative to them


def attempt(check: Callable[..., Problem], *args: object) -> Problem:
    """Returns the check's own finding, or the exception that it raised."""
    try:
        return check(*args)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"it failed ({brief(error, 200)})"


def random_tensor(hardware: Hardware, *shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(hardware.device, hardware.dtype)


def relative_error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Returns the worst relative error among the pairs, or NaN if any is NaN."""
    norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
    return torch.stack([norm(a - b) / norm(b) for a, b in zip(got, expected, strict=True)]).max().item()


def disagreement(got: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> Problem:
    """Describes how the results of one operation differ, if that is more than rounding."""
    error = relative_error(got, expected)
    return None if error <= (1e-3 if dtype == torch.float32 else 0.03) else f"its result is off by {error:.2%}"


@contextlib.contextmanager
def trial_adapter(adapter: Adapter) -> Iterator[None]:
    """Makes the adapter random for a while.

    A new adapter is zero, so a path that dropped it would pass. This one is random, and is undone afterwards.
    """
    saved, generator = adapter.weights.to("cpu", copy=True), torch.Generator().manual_seed(0)
    try:
        for layer, (a, b) in adapter.pairs(adapter.named(adapter.weights)).items():
            _, weights = next(layer.unrounded_chunks())
            a.copy_(torch.randn(a.shape, generator=generator) / math.sqrt(a.shape[1]))
            b.copy_(torch.randn(b.shape, generator=generator) * math.sqrt(a.shape[1] / a.shape[0]))
            b *= weights.std() * ADAPTER_STRENGTH / layer.scale
        yield
    finally:
        adapter.weights.copy_(saved)
        adapter.drop_grad()
