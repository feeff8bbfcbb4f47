"""Triton backend of `rope.py`: one program per token and head. A key head's program also copies its values."""

import triton
import triton.language as tl
from torch import Tensor

from grpo_kernels.backend import dense_rows
from grpo_kernels.rope import HeadNorms, Slots

WARPS = 1


@triton.jit
def rotated(
    head_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    dims: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    HAS_NORM: tl.constexpr,
) -> tl.tensor:
    inside, partners = dims < SIZE, (dims + ROTATED // 2) % ROTATED
    x = tl.load(head_ptr + dims, mask=inside, other=0.0).to(tl.float32)
    partner = tl.load(head_ptr + partners, mask=inside, other=0.0).to(tl.float32)
    if HAS_NORM:
        gain = 1 / tl.sqrt(tl.sum(x * x, axis=0) / SIZE + epsilon)
        x *= gain * tl.load(norm_ptr + dims, mask=inside, other=0.0).to(tl.float32)
        partner *= gain * tl.load(norm_ptr + partners, mask=inside, other=0.0).to(tl.float32)
    return x * cos + partner * sin


@triton.jit
def forward_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    out_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    page_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    page_stride: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    PAGE: tl.constexpr,
    HAS_NORM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    inside = dims < SIZE
    cos = tl.load(cos_ptr + row * ROTATED + dims, mask=dims < ROTATED, other=1.0).to(tl.float32)
    sin = tl.load(sin_ptr + row * ROTATED + dims, mask=dims < ROTATED, other=0.0).to(tl.float32)
    if head < HEADS:
        q = rotated(q_ptr + row * q_stride + head * SIZE, q_norm_ptr, cos, sin, dims, epsilon, SIZE, ROTATED, HAS_NORM)
        tl.store(out_ptr + (row * HEADS + head) * SIZE + dims, q.to(out_ptr.dtype.element_ty), mask=inside)
    else:
        key_head = head - HEADS
        k = rotated(
            k_ptr + row * k_stride + key_head * SIZE, k_norm_ptr, cos, sin, dims, epsilon, SIZE, ROTATED, HAS_NORM
        )
        v = tl.load(v_ptr + row * v_stride + key_head * SIZE + dims, mask=inside)
        at = tl.load(page_ptr + row) * page_stride + (key_head * PAGE + tl.load(offset_ptr + row)) * SIZE + dims
        tl.store(keys_ptr + at, k.to(keys_ptr.dtype.element_ty), mask=inside)
        tl.store(values_ptr + at, v, mask=inside)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Slots,
    norms: HeadNorms | None,
) -> Tensor:
    (rows, heads, size), key_heads = q.shape, k.shape[1]
    out, inputs = q.new_empty(q.shape), [dense_rows(x.flatten(1)) for x in (q, k, v)]
    weights = (norms.query.contiguous(), norms.key.contiguous()) if norms else (out, out)  # never read without HAS_NORM
    forward_kernel[(rows, heads + key_heads)](
        *inputs,
        cos.contiguous(),
        sin.contiguous(),
        *weights,
        out,
        keys,
        values,
        slots.page.contiguous(),
        slots.offset.contiguous(),
        *(x.stride(0) for x in inputs),
        keys.stride(0),
        float(norms.epsilon) if norms else 0.0,
        HEADS=heads,
        SIZE=size,
        ROTATED=cos.shape[-1],
        PAGE=keys.shape[2],
        HAS_NORM=norms is not None,
        BLOCK=triton.next_power_of_2(size),
        num_warps=WARPS,
    )
    return out
