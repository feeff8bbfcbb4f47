"""Attention of one block of `packing.py`, with its log-sum-exp, forward and backward.

Tensors are token-major: q[n,H,D], k and v[m,Hkv,D], out[n,H,D], lse[n,H]. The backward pass takes the
output and log-sum-exp merged over all blocks, as ring attention does, and returns this block's share.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from grpo_lite.model.packing import Block
from grpo_lite.model.spec import Attention

aten = torch.ops.aten

TILE_ELEMENTS = 2**22  # scores that the tiled backend holds at once
WORKSPACE_ELEMENTS = 2**24  # see `FusedOnGpu.backward`


class Segments:
    """A block's queries or keys, counted from the first. The tensors are made once, for all layers."""

    def __init__(self, bounds: Sequence[int], positions: Tensor) -> None:
        self.positions = positions[bounds[0] : bounds[-1]]
        self.bounds = [bound - bounds[0] for bound in bounds]
        self.slices = [slice(start, stop) for start, stop in itertools.pairwise(self.bounds)]
        self.longest = max(part.stop - part.start for part in self.slices)

    def _tensor(self, values: list[int], dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(values, dtype=dtype).to(self.positions.device)

    @functools.cached_property
    def offsets(self) -> Tensor:
        return self._tensor(self.bounds, torch.int32)

    @functools.cached_property
    def segment(self) -> Tensor:
        """The segment that each token is in."""
        return self._tensor([at for at, part in enumerate(self.slices) for _ in range(part.start, part.stop)])

    @functools.cached_property
    def place(self) -> Tensor:
        """Each token's place within its segment."""
        return self._tensor([place for part in self.slices for place in range(part.stop - part.start)])


@dataclass(frozen=True)
class Call:
    """A block on the device."""

    block: Block
    queries: Segments
    keys: Segments
    _runs: dict[int, list["Call"]] = field(default_factory=dict)

    def runs(self, limit: int) -> list["Call"]:
        """Splits into runs that take at most `limit` queries when padded to their longest segment, or hold only one."""
        if limit not in self._runs:
            starts, longest = [0], 0
            for at, part in enumerate(self.queries.slices):
                longest = max(longest, part.stop - part.start)
                if at > starts[-1] and (at + 1 - starts[-1]) * longest > limit:
                    starts.append(at)
                    longest = part.stop - part.start
            spans = itertools.pairwise([*starts, len(self.queries.slices)])
            self._runs[limit] = [self._part(start, stop) for start, stop in spans]
        return self._runs[limit]

    def _part(self, start: int, stop: int) -> "Call":
        block = Block(self.queries.bounds[start : stop + 1], self.keys.bounds[start : stop + 1], self.block.causal)
        return Call.of(block, self.queries.positions, self.keys.positions)

    @classmethod
    def of(cls, block: Block, query_positions: Tensor, key_positions: Tensor) -> "Call":
        return cls(block, Segments(block.query_bounds, query_positions), Segments(block.key_bounds, key_positions))


@dataclass(frozen=True)
class FusedOnGpu:
    """torch's memory-efficient kernel, since flash needs sm_80, over all segments in one launch.

    Only the ATen operators return the log-sum-exp. They take no softcap or window, and want a key head per query head.
    """

    call: Call
    attention: Attention

    def _lengths(self) -> tuple[Tensor, Tensor, int, int]:
        queries, keys = self.call.queries, self.call.keys
        return queries.offsets, keys.offsets, queries.longest, keys.longest

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        queries, mask = self.call.queries, int(self.call.block.causal)
        out, lse, *_ = aten._efficient_attention_forward(
            q[None], k[None], v[None], None, *self._lengths(), 0.0, mask, True, scale=self.attention.scale
        )
        return out[0], lse[queries.segment, :, queries.place]

    def backward(self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        """The kernel's fp32 workspace is padded to the longest segment, so a very uneven block goes in parts."""
        parts: list[tuple[Tensor, ...]] = [(), (), ()]  # of the gradients of q, k and v
        for run in self.call.runs(max(len(q), WORKSPACE_ELEMENTS // (q.shape[1] * q.shape[2]))):
            rows, keys = run.block.queries, run.block.keys
            inputs = d_out[rows], q[rows], k[keys], v[keys], out[rows], lse[rows]
            parts = [(*so_far, grad) for so_far, grad in zip(parts, FusedOnGpu(run, self.attention)._backward(*inputs))]
        if len(parts[0]) == 1:
            return [whole for (whole,) in parts]
        return [torch.cat(parts.pop(0)) for _ in range(3)]  # each is freed as soon as it is joined

    def _backward(self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        queries, mask = self.call.queries, int(self.call.block.causal)
        # As its forward pass writes them: a line for each segment and head, filled with inf to a multiple of 32.
        padded = lse.new_full((len(queries.slices), lse.shape[1], -(-queries.longest // 32) * 32), torch.inf)
        padded[queries.segment, :, queries.place] = lse
        seed = torch.empty((), dtype=torch.long)  # for dropout, which is off
        inputs = d_out[None], q[None], k[None], v[None], None, out[None], *self._lengths(), padded
        grads = aten._efficient_attention_backward(*inputs, 0.0, seed, seed, mask, False, scale=self.attention.scale)
        return [grad[0] for grad in grads[:3]]


@dataclass(frozen=True)
class FusedOnCpu:
    """The CPU's flash kernel takes one length at a time; a CPU has no launches to save. No softcap, no window."""

    call: Call
    attention: Attention

    def _segments(self) -> Iterator[tuple[slice, slice]]:
        return zip(self.call.queries.slices, self.call.keys.slices)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = q.new_empty((*q.shape[:2], v.shape[2])), q.new_empty(q.shape[:2], dtype=torch.float32)
        for rows, keys in self._segments():
            part, part_lse = aten._scaled_dot_product_flash_attention_for_cpu(
                *map(_head_major, (q[rows], k[keys], v[keys])), 0.0, self.call.block.causal, scale=self.attention.scale
            )
            out[rows], lse[rows] = part[0].transpose(0, 1), part_lse[0].t()
        return out, lse

    def backward(self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        d_q, d_k, d_v = map(torch.empty_like, (q, k, v))
        for rows, keys in self._segments():
            inputs = map(_head_major, (d_out[rows], q[rows], k[keys], v[keys], out[rows], lse[rows]))
            grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *inputs, 0.0, self.call.block.causal, scale=self.attention.scale
            )
            d_q[rows], d_k[keys], d_v[keys] = (grad[0].transpose(0, 1) for grad in grads)
        return [d_q, d_k, d_v]


def _head_major(x: Tensor) -> Tensor:
    return x[None].transpose(1, 2)


@dataclass(frozen=True)
class Tiled:
    """Plain fp32 products over some queries at a time. Serves softcap and windows, and checks the fused kernels."""

    call: Call
    attention: Attention

    def _spans(self, heads: int) -> Iterator[tuple[slice, slice]]:
        """Runs of queries, which may cross segments, each with the run of keys that it can see."""
        queries, keys = self.call.queries.bounds, self.call.keys.bounds
        start = 0
        while start < queries[-1]:
            first_key, count = keys[bisect.bisect_right(queries, start) - 1], queries[-1] - start
            while True:
                stop = start + count
                last_key = stop if self.call.block.causal else keys[bisect.bisect_left(queries, stop)]
                if count == 1 or count * (last_key - first_key) * heads <= TILE_ELEMENTS:
                    break
                count = count * 3 // 4
            yield slice(start, stop), slice(first_key, last_key)
            start = stop

    def _tiles(self, q: Tensor, k: Tensor) -> Iterator[tuple[slice, slice, Tensor, Tensor | None]]:
        """Queries, keys, their masked scores [Hkv, H/Hkv, queries, keys], and the slope of the softcap."""
        softcap, window = self.attention.softcap, self.attention.window
        all_queries, all_keys = self.call.queries, self.call.keys
        for rows, keys in self._spans(q.shape[1]):
            scores = torch.einsum("nhrd,mhd->hrnm", _by_key_head(q[rows], k), k[keys]).mul_(self.attention.scale)
            slope = None
            if softcap:
                slope = 1 - scores.div_(softcap).tanh_().square()
                scores.mul_(softcap)
            distance = all_queries.positions[rows, None] - all_keys.positions[keys]
            hidden = (distance < 0) | (all_queries.segment[rows, None] != all_keys.segment[keys])
            if window:
                hidden |= distance >= window
            # Finite, because a window can hide a whole block from a query.
            yield rows, keys, scores.masked_fill_(hidden, -1e30), slope

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        k, v = k.float(), v.float()
        out, lse = q.new_empty((*q.shape[:2], v.shape[2])), v.new_empty(q.shape[:2])
        for rows, keys, scores, _ in self._tiles(q, k):
            lse[rows] = scores.logsumexp(-1).flatten(0, 1).t()
            out[rows] = torch.einsum("hrnm,mhd->nhrd", scores.softmax(-1), v[keys]).flatten(1, 2)
        return out, lse

    def backward(self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        k, v = k.float(), v.float()
        d_q, d_k, d_v = k.new_empty(q.shape), torch.zeros_like(k), torch.zeros_like(v)
        for rows, keys, scores, slope in self._tiles(q, k):
            upstream = _by_key_head(d_out[rows], k)
            p = scores.sub_(_by_key_head(lse[rows], k).permute(1, 2, 0)[..., None]).exp_()
            d_v[keys] += torch.einsum("hrnm,nhrd->mhd", p, upstream)
            expected = (upstream * _by_key_head(out[rows], k)).sum(-1).permute(1, 2, 0)[..., None]
            d_scores = (
                torch.einsum("nhrd,mhd->hrnm", upstream, v[keys]).sub_(expected).mul_(p).mul_(self.attention.scale)
            )
            if slope is not None:
                d_scores *= slope
            d_q[rows] = torch.einsum("hrnm,mhd->nhrd", d_scores, k[keys]).flatten(1, 2)
            d_k[keys] += torch.einsum("hrnm,nhrd->mhd", d_scores, _by_key_head(q[rows], k))
        return [d_q, d_k, d_v]


def _by_key_head(x: Tensor, k: Tensor) -> Tensor:
    return x.float().unflatten(1, (k.shape[1], -1))


Kernel = FusedOnGpu | FusedOnCpu | Tiled


def fused_kernel(device: torch.device) -> type[Kernel]:
    return FusedOnCpu if device.type == "cpu" else FusedOnGpu
