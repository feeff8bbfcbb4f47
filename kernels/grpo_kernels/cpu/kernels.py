"""The C kernels on tensors. Ask the `suits_` function above each one first. None is differentiable."""

import torch
from torch import Tensor

from grpo_kernels.cpu.library import Argument, call

LANES = 16  # in the widest vector
MAX_HEAD_SIZE = 512  # as in segment_attention.c


def _are_fp32_on_cpu(*tensors: Tensor) -> bool:
    return all(x.is_cpu and x.dtype == torch.float32 for x in tensors)


def suits_product(x: Tensor, weight: Tensor) -> bool:
    return _are_fp32_on_cpu(x, weight) and weight.stride() == (1, x.shape[1]) and len(weight) == x.shape[1]


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x[N, in] @ weight[in, out]`, for a weight that lies in memory as [out, in]."""
    (rows, inputs), outputs = x.shape, weight.shape[1]
    out, scratch = x.new_empty((rows, outputs)), x.new_empty((rows + LANES) * inputs)
    call("product", out, x.contiguous(), weight, scratch, rows, inputs, outputs)
    return out


def suits_norm(hidden: Tensor, update: Tensor | None, weight: Tensor) -> bool:
    update = hidden if update is None else update
    return _are_fp32_on_cpu(hidden, update, weight) and update.shape == hidden.shape == (len(hidden), len(weight))


def add_and_norm(hidden: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
    """See `grpo_kernels.norm`."""
    out, update = torch.empty_like(hidden), None if update is None else update.contiguous()
    call("add_and_norm", out, hidden, update, weight.contiguous(), *hidden.shape, float(epsilon))
    return out


def suits_rope(q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> bool:
    are_dense = q.stride(2) == k.stride(2) == v.stride(2) == 1
    return _are_fp32_on_cpu(q, k, v, *others) and are_dense and k.shape == v.shape


def rope_and_store(
    heads: tuple[Tensor, Tensor, Tensor],
    angles: tuple[Tensor, Tensor],
    cache: tuple[Tensor, Tensor],
    slots: tuple[Tensor, Tensor],
    norms: tuple[Tensor, Tensor, float] | None,
) -> Tensor:
    """See `grpo_kernels.rope`, which names the parts of each argument."""
    q, keys, (*weights, epsilon) = heads[0], cache[0], norms or (None, None, 0.0)
    out = q.new_empty(q.shape)
    tensors = *heads, *(x.contiguous() for x in angles), *cache, *(x.contiguous() for x in slots), *weights
    strides = (stride for x in heads for stride in x.stride()[:2])
    sizes = *q.shape, *keys.shape[1:3], keys.stride(0), angles[0].shape[-1]
    call("rope_and_store", out, *tensors, *strides, *sizes, float(epsilon))
    return out


def suits_attention(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Heads are the second dimension, and their size is the last."""
    size = q.shape[-1]
    sizes_fit = size == k.shape[-1] and size % LANES == 0 and size <= MAX_HEAD_SIZE
    return _are_fp32_on_cpu(q, k, v) and sizes_fit and k.shape == v.shape and q.shape[1] % k.shape[1] == 0


def paged_attention(
    q: Tensor, keys: Tensor, values: Tensor, tables: tuple[Tensor, ...], scale: float, window: int | None
) -> Tensor:
    """See `grpo_kernels.paged_attention`. `tables` are the first five fields of its `PageTables`."""
    out, (prompt_pages, own_pages, *_) = q.new_zeros(q.shape), tables
    sizes = *q.shape, *keys.shape[1:3], keys.stride(0), prompt_pages.shape[1], own_pages.shape[1]
    call("paged_attention", out, q.contiguous(), keys, values, *tables, *sizes, window or 0, float(scale))
    return out


class SegmentAttention:
    """See segment_attention.c. The bounds are int32: where each segment begins, and where the last one ends."""

    def __init__(self, query_bounds: Tensor, key_bounds: Tensor, causal: bool, scale: float) -> None:
        self.bounds, self.causal, self.scale = (query_bounds, key_bounds), causal, float(scale)

    def _inputs(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Argument, ...]:
        sizes = len(self.bounds[0]) - 1, q.shape[1], *k.shape[1:]
        return q.contiguous(), k.contiguous(), v.contiguous(), *self.bounds, *sizes, self.causal, self.scale

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The output and its log-sum-exp."""
        out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2])
        call("segment_attention", out, lse, *self._inputs(q, k, v))
        return out, lse

    def backward(self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        """The gradients at q, k and v."""
        d_q, d_kv = q.new_empty(q.shape), q.new_zeros((2, q.shape[1], len(k), q.shape[2]))
        saved = (x.contiguous() for x in (d_out, out, lse))
        call("segment_attention_backward", d_q, *d_kv, *saved, *self._inputs(q, k, v))
        return [d_q, *d_kv.unflatten(1, (k.shape[1], -1)).sum(2).transpose(1, 2)]


def suits_delta_step(states: Tensor, *inputs: Tensor) -> bool:
    return _are_fp32_on_cpu(states, *inputs) and states.shape[-1] % LANES == 0


def delta_step(states: Tensor, inputs: tuple[Tensor, ...], live: Tensor, epsilon: float) -> Tensor:
    """See `grpo_kernels.delta_step`. The `inputs` are q, k, v, g and beta."""
    q, _, v, *_ = inputs
    out, dense = v.new_empty(v.shape), (x.contiguous() for x in (*inputs, live.long()))
    call("delta_step", out, states, *dense, len(v), *states.shape[1:], q.shape[1], epsilon)
    return out
