"""Rotary position encoding together with the write to a paged KV cache, and its PyTorch backend. Not differentiable."""

from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_kernels.backend import Backend, on_device_of, triton_module, use_triton
from grpo_kernels.norm import rms_normed


@dataclass(frozen=True)
class Slots:
    """Where N tokens go in the cache. Both are int64 [N]."""

    page: Tensor
    offset: Tensor


@dataclass(frozen=True)
class HeadNorms:
    """An RMS norm over each query and key head before the rotation, as in Qwen3. The weights are [D]."""

    query: Tensor
    key: Tensor
    epsilon: float


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The first R channels of heads[N,H,D], by cos and sin[N,1,R].

    The first half of `sin` is negated, so swapping the halves is a roll.
    """
    if (width := cos.shape[-1]) < heads.shape[-1]:
        return torch.cat((rotate(heads[..., :width], cos, sin), heads[..., width:]), dim=-1)
    return heads.roll(heads.shape[-1] // 2, -1).mul_(sin).addcmul_(heads, cos)


def store(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Slots) -> None:
    """Writes k and v[N,Hkv,D] into `keys` and `values`[pages, Hkv, page size, D]."""
    keys[slots.page, :, slots.offset] = k
    values[slots.page, :, slots.offset] = v


def rope_and_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Slots,
    norms: HeadNorms | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Stores the rotated `k`, and `v`, and returns the rotated `q`. See `rotate` and `store` for the shapes."""
    if use_triton(backend, q.device):
        with on_device_of(q):
            return triton_module("rope").forward(q, k, v, cos, sin, keys, values, slots, norms)
    if norms:
        q, k = rms_normed(q, norms.query, norms.epsilon), rms_normed(k, norms.key, norms.epsilon)
    store(rotate(k, cos, sin), v, keys, values, slots)
    return rotate(q, cos, sin)
