"""Triton backend of `delta_step.py`. A program takes some columns of one head's state, read once and written once."""

import triton
import triton.language as tl
from torch import Tensor

from grpo_kernels.backend import dense_rows
from grpo_kernels.delta_rule import EPSILON

WARPS = 4
COLUMNS = 32


@triton.jit
def forward_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    g_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    states_ptr: tl.tensor,
    live_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims, columns = tl.arange(0, BLOCK_KEYS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_dim, is_column, at = dims < KEY_SIZE, columns < VALUE_SIZE, row * HEADS + head
    q = tl.load(q_ptr + row * q_stride + head // GROUP * KEY_SIZE + dims, mask=is_dim, other=0.0).to(tl.float32)
    k = tl.load(k_ptr + row * k_stride + head // GROUP * KEY_SIZE + dims, mask=is_dim, other=0.0).to(tl.float32)
    v = tl.load(v_ptr + row * v_stride + head * VALUE_SIZE + columns, mask=is_column, other=0.0).to(tl.float32)
    q *= scale / tl.sqrt(tl.sum(q * q, axis=0) + epsilon)
    k *= 1 / tl.sqrt(tl.sum(k * k, axis=0) + epsilon)

    state_ptrs = states_ptr + at * KEY_SIZE * VALUE_SIZE + dims[:, None] * VALUE_SIZE + columns[None, :]
    inside = is_dim[:, None] & is_column[None, :]
    state = tl.load(state_ptrs, mask=inside, other=0.0) * tl.exp(tl.load(g_ptr + at))
    written = (v - tl.sum(state * k[:, None], axis=0)) * tl.load(beta_ptr + at)
    state += k[:, None] * written[None, :]
    out = tl.sum(state * q[:, None], axis=0)
    tl.store(out_ptr + at * VALUE_SIZE + columns, out.to(out_ptr.dtype.element_ty), mask=is_column)
    if tl.load(live_ptr + row) != 0:
        tl.store(state_ptrs, state, mask=inside)


def forward(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, live: Tensor) -> Tensor:
    (rows, heads, value_size), (_, key_heads, key_size) = v.shape, q.shape
    out, inputs = v.new_empty(v.shape), [dense_rows(x.flatten(1)) for x in (q, k, v)]
    forward_kernel[(rows, heads, triton.cdiv(value_size, COLUMNS))](
        *inputs,
        g.contiguous(),
        beta.contiguous(),
        states,
        live.contiguous(),
        out,
        *(x.stride(0) for x in inputs),
        key_size**-0.5,
        EPSILON,
        HEADS=heads,
        GROUP=heads // key_heads,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        BLOCK_KEYS=triton.next_power_of_2(key_size),
        COLUMNS=COLUMNS,
        num_warps=WARPS,
    )
    return out
