"""Triton backend of `k3.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpo_kernels.k3 import EXPONENT_CAP, SERIES_BELOW

BLOCK = 512
CAP = tl.constexpr(EXPONENT_CAP)
SMALL = tl.constexpr(SERIES_BELOW)


@triton.jit
def k3_and_slope(gap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    d = tl.where(gap > CAP, CAP, gap)  # not tl.minimum, which would turn NaN into the cap
    series = d * d * (1 / 2 + d * (1 / 6 + d * (1 / 24 + d * (1 / 120 + d * (1 / 720 + d / 5040)))))
    small = tl.abs(d) < SMALL
    slope = tl.where(small, series + d, tl.exp(d) - 1)
    return tl.where(small, series, slope - d + slope * (gap - d)), slope


@triton.jit
def forward_kernel(gap_ptr: tl.tensor, out_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value, _ = k3_and_slope(tl.load(gap_ptr + at, mask=at < n, other=0.0).to(tl.float32))
    tl.store(out_ptr + at, value, mask=at < n)


@triton.jit
def backward_kernel(
    gap_ptr: tl.tensor, upstream_ptr: tl.tensor, out_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    _, slope = k3_and_slope(tl.load(gap_ptr + at, mask=at < n, other=0.0).to(tl.float32))
    upstream = tl.load(upstream_ptr + at, mask=at < n, other=0.0).to(tl.float32)
    tl.store(out_ptr + at, upstream * slope, mask=at < n)


def forward(gap: Tensor) -> Tensor:
    out, n = gap.new_empty(gap.shape, dtype=torch.float32), gap.numel()
    forward_kernel[(triton.cdiv(n, BLOCK),)](gap.contiguous(), out, n, BLOCK)
    return out


def backward(gap: Tensor, upstream: Tensor) -> Tensor:
    out, n = gap.new_empty(gap.shape, dtype=torch.float32), gap.numel()
    backward_kernel[(triton.cdiv(n, BLOCK),)](gap.contiguous(), upstream.contiguous(), out, n, BLOCK)
    return out
