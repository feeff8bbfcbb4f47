"""Attention over a packed row, plugged into stock transformers models.

Each block of `packing.py` is attended on its own and the results are merged by log-sum-exp. So a
prompt's keys exist once however many completions read them, and no mask over the row is built.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from grpo_lite.model.block_attention import Call, FusedOnGpu, Kernel, Tiled, fused_kernel
from grpo_lite.model.packing import Block
from grpo_lite.model.spec import Attention, ModelSpec

NAME = "grpo_lite"


class Attender(Protocol):
    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        """Token-major: q[N,H,D] and k, v[N,Hkv,D] -> [N,H,D]."""


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    attender: Attender,
    model_spec: ModelSpec,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attends when transformers calls us, on one row [1,H,N,D].

    It passes no mask, so causality and windows are ours.
    """
    if options.get("s_aux") is not None or mask is not None:
        raise NotImplementedError("attention sinks or biases")
    described = model_spec.attention(module.layer_idx)
    attention = dataclasses.replace(
        described,
        scale=options.get("scaling") or query.shape[-1] ** -0.5,
        softcap=options.get("softcap"),
        window=options.get("sliding_window", described.window),  # some models put theirs only in the mask
    )
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    return attender.attend(module.layer_idx, q, k, v, attention)[None], None


AttentionInterface.register(NAME, _attention)


class PackedAttention:
    def __init__(self, blocks: Sequence[Block], positions: Sequence[int], device: torch.device, fused: bool) -> None:
        """`positions` are the keys'. The queries are the last of those tokens, and the first block covers them."""
        self.positions, self.longest, self.fused = torch.tensor(positions).to(device), max(positions) + 1, fused
        self.query_positions = self.positions[len(positions) - blocks[0].queries.stop :]
        self.calls = [Call.of(block, self.query_positions, self.positions) for block in blocks]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
        windowed = attention.window is not None and attention.window < self.longest
        kind = Tiled if not self.fused or attention.softcap or windowed else fused_kernel(q.device)
        kernels = [kind(call, attention) for call in self.calls]
        return _MergedBlocks.apply(q.contiguous(), k.contiguous(), v.contiguous(), kernels)


def _for_kernel(x: Tensor, heads: int, kernel: Kernel) -> Tensor:
    """Returns keys or values, repeated for each of the query `heads` if the kernel needs that."""
    if not isinstance(kernel, FusedOnGpu):
        return x
    return x[:, :, None].expand(-1, -1, heads // x.shape[1], -1).contiguous().flatten(1, 2)


class _MergedBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, kernels: list[Kernel]) -> Tensor:
        own, *others = kernels
        all_k, all_v = (_for_kernel(x, q.shape[1], own) for x in (k, v))
        out, lse = own.forward(q, all_k[own.call.block.keys], all_v[own.call.block.keys])
        for kernel in others:
            rows, keys = kernel.call.block.queries, kernel.call.block.keys
            part, part_lse = kernel.forward(q[rows], all_k[keys], all_v[keys])
            share = (part_lse - lse[rows]).sigmoid_()[..., None]  # in fp32, and so is the sum until it is stored
            torch.addcmul(part * share, out[rows], 1 - share, out=out[rows])
            torch.logaddexp(lse[rows], part_lse, out=lse[rows])
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.kernels = kernels
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        (own, *others), d_out = ctx.kernels, d_out.contiguous()

        def gradients(kernel: Kernel) -> Sequence[Tensor]:
            """Returns one block's gradients.

            Keys that were repeated for each head are freed before the next: they can be large.
            """
            rows, keys = kernel.call.block.queries, kernel.call.block.keys
            all_k, all_v = (_for_kernel(x[keys], q.shape[1], kernel) for x in (k, v))
            d_q, *d_kv = kernel.backward(d_out[rows], q[rows], all_k, all_v, out[rows], lse[rows])
            if d_kv[0].shape[1] != k.shape[1]:
                d_kv = [grad.unflatten(1, (k.shape[1], -1)).sum(2) for grad in d_kv]
            return d_q, *d_kv

        d_q, d_k, d_v = gradients(own)
        for kernel in others:
            rows, keys = kernel.call.block.queries, kernel.call.block.keys
            for total, part in zip((d_q[rows], d_k[keys], d_v[keys]), gradients(kernel)):
                total += part
        return d_q.to(q.dtype), d_k.to(k.dtype), d_v.to(v.dtype), None
