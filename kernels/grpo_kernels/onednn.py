"""fp32 products through oneDNN, on AMD's processors.

torch multiplies with MKL, which takes slower kernels there: on Zen 5 it runs at half of oneDNN's rate.
oneDNN is part of torch too, and `torch.backends.mkldnn.enabled = False` switches it off. Not differentiable.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

MIN_SIDE = 128  # a narrower product gains nothing
ROWS, LINES = 512, 2048  # of the inputs and of a weight as it lies in memory, that one call takes
ROW_STEP = 32  # oneDNN compiles and keeps about 0.7 MB of code for each shape, so more rows are padded to a multiple


@functools.cache
def _is_faster() -> bool:
    if not torch.backends.mkldnn.is_available() or not hasattr(torch.cpu, "get_capabilities"):
        return False
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def suits(x: Tensor, weight: Tensor) -> bool:
    """Whether `x[N,K] @ weight[K,M]` should go through this module."""
    is_cpu_fp32 = x.is_cpu and x.dtype == weight.dtype == torch.float32
    is_large = weight.ndim == 2 and min(weight.shape) >= MIN_SIDE
    return is_cpu_fp32 and is_large and bool(torch.backends.mkldnn.enabled) and _is_faster()


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in one call, for shapes that recur."""
    if not b.is_contiguous() and not b.t().is_contiguous():
        b = b.contiguous()  # with gaps in it, oneDNN takes a reference kernel that is a thousand times slower
    return torch.ops.mkldnn._linear_pointwise.default(a, b.t(), None, "none", [], "")


def product_into(out: Tensor, x: Tensor, weight: Tensor, add: bool = False) -> Tensor:
    """Writes `x @ weight` to `out`, or adds it. It goes in tiles, so that temporaries are small and shapes are few."""
    for start in range(0, len(x), ROWS):
        inputs, target = x[start : start + ROWS], out[start : start + ROWS]
        if len(inputs) > ROW_STEP and len(inputs) % ROW_STEP:
            inputs = pad(inputs, (0, 0, 0, -len(inputs) % ROW_STEP))
        if weight.stride(1) == 1:
            for at, (part, lines) in enumerate(zip(inputs.split(LINES, dim=1), weight.split(LINES))):
                _store(target, product(part, lines), add or at > 0)
        else:
            for columns, lines in zip(target.split(LINES, dim=1), weight.split(LINES, dim=1)):
                _store(columns, product(inputs, lines), add)
    return out


def _store(target: Tensor, padded: Tensor, add: bool) -> None:
    if add:
        target.add_(padded[: len(target)])
    else:
        target.copy_(padded[: len(target)])
