"""fp32 products through oneDNN, on AMD's processors.

torch multiplies with MKL, which takes slower kernels there: on Zen 5 it runs at half of oneDNN's rate.
oneDNN is part of torch too, and `torch.backends.mkldnn.enabled = False` switches it off. Not differentiable.
"""

import functools
import os

import torch
from torch import Tensor

MIN_ELEMENTS = 2**13  # a smaller weight gains nothing
ROWS = 512  # of the inputs, that `product_into` takes at once
SHAPES = 128  # oneDNN compiles about 0.7 MB of code for each shape, and would keep 1,024 of them


@functools.cache
def _is_faster() -> bool:
    if not torch.backends.mkldnn.is_available() or not hasattr(torch.cpu, "get_capabilities"):
        return False
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


@functools.cache
def _keep_few_shapes() -> None:
    """oneDNN has one cache and torch another. Each reads its size at its first use."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(SHAPES))


def suits(x: Tensor, weight: Tensor) -> bool:
    """Whether `x[N,K] @ weight[K,M]` should go through this module."""
    is_cpu_fp32 = x.is_cpu and x.dtype == weight.dtype == torch.float32
    is_large = weight.ndim == 2 and weight.numel() >= MIN_ELEMENTS and len(x) > 0
    return is_cpu_fp32 and is_large and bool(torch.backends.mkldnn.enabled) and _is_faster()


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`."""
    _keep_few_shapes()
    if not b.is_contiguous() and not b.t().is_contiguous():
        b = b.contiguous()  # with gaps in it, oneDNN takes a reference kernel that is a thousand times slower
    return torch.ops.mkldnn._linear_pointwise.default(a, b.t(), None, "none", [], "")


def product_into(out: Tensor, x: Tensor, weight: Tensor, add: bool) -> None:
    """Writes `x @ weight` to `out`, or adds it. Some rows at a time, since oneDNN makes its own output."""
    for inputs, target in zip(x.split(ROWS), out.split(ROWS)):
        if add:
            target.add_(product(inputs, weight))
        else:
            target.copy_(product(inputs, weight))
