"""Gradient checkpointing of decoder layers. Non-reentrant: the reentrant kind cuts the gradient to LoRA."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.checkpoint import checkpoint

from grpo_lite.model.offload import offloading


def _checkpointed(forward: Callable[..., Any], on_host: bool, *args: Any, **kwargs: Any) -> Any:
    with offloading(on_host):
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


@contextlib.contextmanager
def recomputing(layers: Sequence[Any], on_host: bool) -> Iterator[None]:
    """A forward pass in this context keeps only the input of each of `layers`, on the device or in host memory."""
    try:
        for layer in layers:
            vars(layer)["forward"] = functools.partial(_checkpointed, layer.forward, on_host)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
