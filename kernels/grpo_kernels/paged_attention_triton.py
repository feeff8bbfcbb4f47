"""Triton backend of `paged_attention.py`.

A program takes one row, the query heads that share one key head, and one part of the row's keys; a second kernel
merges the parts by log-sum-exp. The parts are cut from the row's real length, so one launch serves every length.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpo_kernels.backend import has_tensor_cores
from grpo_kernels.paged_attention import PageTables

PROGRAMS = 512  # enough to fill any GPU
MAX_PARTS = 32
WARPS = 4
REGISTERS = 255  # left to itself, ptxas may spill a few to fit one more program
LOWEST = tl.constexpr(-1e30)  # finite, so that a part with no keys merges as weight 0 and not as NaN


@triton.jit(do_not_specialize=["prompt_columns", "own_columns"])
def parts_kernel(
    q_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    prompt_pages_ptr: tl.tensor,
    own_pages_ptr: tl.tensor,
    prompt_ptr: tl.tensor,
    prompt_length_ptr: tl.tensor,
    own_length_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    page_stride: tl.tensor,
    prompt_columns: tl.tensor,
    own_columns: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    HAS_CAP: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TENSOR_CORES: tl.constexpr,
) -> None:
    row, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    blocks_per_group: tl.constexpr = (GROUP + BLOCK_HEADS - 1) // BLOCK_HEADS
    key_head = tl.program_id(1) // blocks_per_group
    in_group = (tl.program_id(1) % blocks_per_group) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    heads, is_head = row * HEADS + key_head * GROUP + in_group, in_group < GROUP
    dims = tl.arange(0, BLOCK_SIZE)[None, :]
    q = tl.load(q_ptr + heads[:, None] * SIZE + dims, mask=is_head[:, None] & (dims < SIZE), other=0.0)

    prompt_length = tl.load(prompt_length_ptr + row).to(tl.int32)
    end = prompt_length + tl.load(own_length_ptr + row).to(tl.int32)
    first = tl.maximum(end - WINDOW, 0) if WINDOW > 0 else 0
    share = tl.cdiv(tl.cdiv(end - first, parts), BLOCK_KEYS) * BLOCK_KEYS
    start = first + part * share
    stop = tl.minimum(start + share, end)
    prompt_pages_ptr += tl.load(prompt_ptr + row) * prompt_columns
    own_pages_ptr += row * own_columns

    top = tl.full((BLOCK_HEADS,), LOWEST, tl.float32)
    total = tl.zeros((BLOCK_HEADS,), tl.float32)
    out = tl.zeros((BLOCK_HEADS, BLOCK_SIZE), tl.float32)
    while start < stop:  # not `range`, whose bounds older interpreters need at compile time
        position = start + tl.arange(0, BLOCK_KEYS)
        seen, in_prompt = position < stop, position < prompt_length
        index = tl.where(in_prompt, position, position - prompt_length)
        page = tl.load(prompt_pages_ptr + index // PAGE, mask=seen & in_prompt, other=0)
        page += tl.load(own_pages_ptr + index // PAGE, mask=seen & ~in_prompt, other=0)
        page_start, line = (page * page_stride)[:, None], (key_head * PAGE + index % PAGE)[:, None]  # int64, int32

        k = tl.load(keys_ptr + page_start + line * SIZE + dims, mask=seen[:, None] & (dims < SIZE), other=0.0)
        if TENSOR_CORES:
            scores = tl.dot(q, tl.trans(k))
        else:
            scores = tl.sum(q.to(tl.float32)[:, None, :] * k.to(tl.float32)[None, :, :], axis=2)
        scores *= scale
        if HAS_CAP:  # tanh, written so that the exponential cannot overflow
            decay = tl.exp(-2 * tl.abs(scores) / softcap)
            scores = tl.where(scores < 0, -softcap, softcap) * (1 - decay) / (1 + decay)
        scores = tl.where(seen[None, :], scores, LOWEST)

        new_top = tl.maximum(top, tl.max(scores, axis=1))
        rescale, weights = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
        v = tl.load(
            values_ptr + page_start + line * VALUE_SIZE + dims, mask=seen[:, None] & (dims < VALUE_SIZE), other=0.0
        )
        if TENSOR_CORES:
            out = out * rescale[:, None] + tl.dot(weights.to(v.dtype), v)
        else:
            out = out * rescale[:, None] + tl.sum(weights[:, :, None] * v.to(tl.float32)[None, :, :], axis=1)
        total = total * rescale + tl.sum(weights, axis=1)
        top = new_top
        start += BLOCK_KEYS

    total = tl.where(total == 0, 1.0, total)
    at = heads * parts + part
    tl.store(lse_ptr + at, top + tl.log(total), mask=is_head)
    tl.store(
        out_ptr + at[:, None] * VALUE_SIZE + dims, out / total[:, None], mask=is_head[:, None] & (dims < VALUE_SIZE)
    )


@triton.jit
def merge_kernel(
    parts_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    at, dims = head * PARTS + tl.arange(0, PARTS), tl.arange(0, BLOCK_SIZE)
    lse = tl.load(lse_ptr + at)
    weights = tl.exp(lse - tl.max(lse, axis=0))
    parts = tl.load(parts_ptr + at[:, None] * VALUE_SIZE + dims[None, :], mask=dims[None, :] < VALUE_SIZE, other=0.0)
    out = tl.sum(parts * weights[:, None], axis=0) / tl.sum(weights, axis=0)
    tl.store(out_ptr + head * VALUE_SIZE + dims, out.to(out_ptr.dtype.element_ty), mask=dims < VALUE_SIZE)


def blocks(group: int, size: int, tensor_cores: bool) -> dict[str, Any]:
    """Returns tile sizes that stay in registers."""
    block_size = max(16, triton.next_power_of_2(size))
    if tensor_cores:
        heads, keys = 16, max(16, min(64, 8192 // block_size))
    else:
        heads = min(triton.next_power_of_2(group), max(1, 1024 // block_size), 8)
        keys = max(4, min(32, 8192 // (heads * block_size)))
    return {"BLOCK_HEADS": heads, "BLOCK_KEYS": keys, "BLOCK_SIZE": block_size, "TENSOR_CORES": tensor_cores}


def warps_for(block_size: int) -> int:
    """Gemma 4's heads of 512 need the registers of twice as many."""
    return WARPS if block_size <= 256 else 2 * WARPS


def forward(
    q: Tensor, keys: Tensor, values: Tensor, tables: PageTables, scale: float, softcap: float | None, window: int | None
) -> Tensor:
    (rows, heads, size), (_, key_heads, page_size, value_size) = q.shape, values.shape
    group, columns = heads // key_heads, (tables.prompt_pages.shape[1], tables.own_pages.shape[1])
    tiles = blocks(group, max(size, value_size), has_tensor_cores(q))
    head_blocks = key_heads * triton.cdiv(group, tiles["BLOCK_HEADS"])
    useful_parts = triton.cdiv(min(window or 2**30, sum(columns) * page_size), 128)
    parts = triton.next_power_of_2(min(triton.cdiv(PROGRAMS, rows * head_blocks), useful_parts, MAX_PARTS))

    partial = q.new_empty((rows, heads, parts, value_size), dtype=torch.float32)
    lse, out = q.new_empty((rows, heads, parts), dtype=torch.float32), q.new_empty((rows, heads, value_size))
    where = tables.prompt_pages, tables.own_pages, tables.prompt, tables.prompt_length, tables.own_length
    parts_kernel[(rows, head_blocks, parts)](
        q.contiguous(),
        keys,
        values,
        *where,
        partial,
        lse,
        keys.stride(0),
        *columns,
        float(scale),
        float(softcap or 1.0),
        HEADS=heads,
        GROUP=group,
        SIZE=size,
        VALUE_SIZE=value_size,
        PAGE=page_size,
        WINDOW=window or 0,
        HAS_CAP=bool(softcap),
        **tiles,
        num_warps=warps_for(tiles["BLOCK_SIZE"]),
        maxnreg=REGISTERS,
    )
    merge_kernel[(rows * heads,)](partial, lse, out, value_size, parts, tiles["BLOCK_SIZE"], num_warps=WARPS)
    return out
