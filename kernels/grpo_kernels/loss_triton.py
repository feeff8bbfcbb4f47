"""Triton backend of `loss.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpo_kernels.k3_triton import BLOCK, CAP, k3_and_slope


@triton.jit
def forward_kernel(
    logp_ptr: tl.tensor,
    old_ptr: tl.tensor,
    ref_ptr: tl.tensor,
    advantage_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    kl_ptr: tl.tensor,
    clipped_ptr: tl.tensor,
    slope_ptr: tl.tensor,
    n: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    beta: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n
    # Masked tokens are never read, so junk there cannot reach an exp.
    live = tl.load(mask_ptr + at, mask=inside, other=0) != 0
    logp = tl.load(logp_ptr + at, mask=live, other=0.0).to(tl.float32)
    log_ratio = logp - tl.load(old_ptr + at, mask=live, other=0.0).to(tl.float32)
    kl, kl_slope = k3_and_slope(tl.load(ref_ptr + at, mask=live, other=0.0).to(tl.float32) - logp)
    advantage = tl.load(advantage_ptr + at, mask=live, other=0.0).to(tl.float32)

    ratio = tl.exp(tl.where(log_ratio > CAP, CAP, log_ratio))
    above = (ratio > high) & (advantage > 0)
    below = (ratio < low) & (advantage < 0)
    bounded = tl.where(above, high, tl.where(below, low, ratio))
    tl.store(loss_ptr + at, beta * kl - bounded * advantage, mask=inside)
    tl.store(kl_ptr + at, kl, mask=inside)
    tl.store(clipped_ptr + at, tl.where(above | below, 1.0, 0.0), mask=inside)
    tl.store(slope_ptr + at, tl.where(above | below, 0.0, -ratio * advantage) - beta * kl_slope, mask=inside)


@triton.jit
def backward_kernel(
    slope_ptr: tl.tensor, upstream_ptr: tl.tensor, out_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    upstream = tl.load(upstream_ptr + at, mask=at < n).to(tl.float32)
    tl.store(out_ptr + at, upstream * tl.load(slope_ptr + at, mask=at < n), mask=at < n)


def forward(
    logp: Tensor, old: Tensor, ref: Tensor, advantage: Tensor, mask: Tensor, low: float, high: float, beta: float
) -> list[Tensor]:
    inputs = [x.contiguous() for x in (logp, old, ref, advantage, mask.to(torch.int8))]
    outputs, n = [logp.new_empty(logp.shape, dtype=torch.float32) for _ in range(4)], logp.numel()
    forward_kernel[(triton.cdiv(n, BLOCK),)](*inputs, *outputs, n, low, high, beta, BLOCK)
    return outputs


def backward(slope: Tensor, upstream: Tensor) -> Tensor:
    out, n = torch.empty_like(slope), slope.numel()
    backward_kernel[(triton.cdiv(n, BLOCK),)](slope, upstream.contiguous(), out, n, BLOCK)
    return out
