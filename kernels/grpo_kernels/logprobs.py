"""Log-probs and entropy over a chunked head, and the PyTorch backend of its two row-wise passes.

A chunk of rows is projected by torch's matmul, then reduced row by row. The product stays out of
Triton because `tl.dot` gets no tensor cores on sm_75 and spills there.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpo_kernels.backend import Backend, on_device_of, triton_module, use_triton
from grpo_kernels.int8 import int8_product, int8_product_back
from grpo_kernels.matmul import matmul_fp32

FLOOR = -1e30  # stands in for a logit of -inf, since 0 * inf is NaN


@dataclass(frozen=True)
class Transform:
    """From the raw product x to a logit: softcap((x + bias) * scale) / temperature."""

    bias: Tensor | None
    scale: float
    softcap: float | None
    temperature: float
    weight_scales: Tensor | None = None  # of a weight in int8; it then takes no gradient


def _blocks(raw: Tensor, transform: Transform) -> Iterator[tuple[slice, Tensor]]:
    """Turns `raw` into logits in place, a few rows at a time so that temporaries stay a fraction of the chunk."""
    step = max(1, len(raw) // 16)
    for at in range(0, len(raw), step):
        z = raw[at : at + step]
        if transform.bias is not None:
            z += transform.bias
        if transform.softcap:
            z.mul_(transform.scale / transform.softcap).tanh_().mul_(transform.softcap / transform.temperature)
        elif transform.scale != transform.temperature:
            z.mul_(transform.scale / transform.temperature)
        yield slice(at, at + step), z.clamp_(min=FLOOR) if transform.bias is not None else z


def forward(raw: Tensor, targets: Tensor, transform: Transform, logp: Tensor, entropy: Tensor, lse: Tensor) -> None:
    """Fills `logp`, `entropy` and the log-sum-exp, and leaves logits in `raw` for `backward`."""
    for rows, z in _blocks(raw, transform):
        top = z.amax(-1, keepdim=True)
        shifted = z - top
        picked = shifted.gather(-1, targets[rows, None])[:, 0]
        weights = shifted.exp()
        total = weights.sum(-1)
        logp[rows] = picked - total.log()
        entropy[rows] = total.log() - weights.mul_(shifted).sum(-1) / total
        lse[rows] = top[:, 0] + total.log()


def backward(
    z: Tensor,
    targets: Tensor,
    transform: Transform,
    entropy: Tensor,
    lse: Tensor,
    d_logp: Tensor,
    d_entropy: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Returns the gradient at the raw product, from the buffer that `forward` left. Overwrites that buffer."""
    step = max(1, len(z) // 16)
    for at in range(0, len(z), step):
        rows = slice(at, at + step)
        block, upstream = z[rows], d_logp[rows, None]
        cap_slope = 1 - (block * (transform.temperature / transform.softcap)).square_() if transform.softcap else None
        block -= lse[rows, None]
        factor = upstream
        if d_entropy is not None:
            factor = (block + entropy[rows, None]).mul_(d_entropy[rows, None]).add_(upstream)
        gain = transform.scale / transform.temperature
        block.exp_().mul_(factor * -gain).scatter_add_(-1, targets[rows, None], upstream * gain)
        if cap_slope is not None:
            block *= cap_slope
    return z.to(dtype)


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: Transform,
        *options: Any,
    ) -> tuple[Tensor, Tensor]:
        chunk, triton, training = options
        # A row's log-prob depends on that row alone, so its gradient is the upstream scalar times a
        # vector that is known now. Keeping the vector spares the backward pass a second projection.
        shortcut = training and ctx.needs_input_grad[0] and not any(ctx.needs_input_grad[1:3])
        ones = hidden.new_ones(len(hidden), dtype=_wide(hidden)) if shortcut else None
        logp, entropy, direction = _sweep(hidden, weight, targets, transform, chunk, triton, ones)
        ctx.save_for_backward(hidden, weight, targets, direction)
        ctx.set_materialize_grads(False)
        ctx.settings = transform, chunk, triton
        return logp, entropy

    @staticmethod
    def backward(ctx: Any, d_logp: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, direction = ctx.saved_tensors
        if d_logp is None:
            d_logp = hidden.new_zeros(len(hidden), dtype=_wide(hidden))
        if direction is not None and d_entropy is None:
            return (direction * d_logp[:, None]).to(hidden.dtype), *[None] * 7
        d_weight = weight.new_zeros(weight.shape, dtype=_wide(weight)) if ctx.needs_input_grad[1] else None
        d_bias = weight.new_zeros(len(weight), dtype=_wide(weight)) if ctx.needs_input_grad[2] else None
        d_entropy = None if d_entropy is None else d_entropy.contiguous()
        transform, chunk, triton = ctx.settings
        *_, d_hidden = _sweep(
            hidden, weight, targets, transform, chunk, triton, d_logp.contiguous(), d_entropy, d_weight, d_bias
        )
        return d_hidden, d_weight, d_bias, *[None] * 5


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    transform: Transform,
    chunk: int,
    triton: bool,
    d_logp: Tensor | None,
    d_entropy: Tensor | None = None,
    d_weight: Tensor | None = None,
    d_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Passes over the chunks once, for the log-prob, the entropy and, given `d_logp`, the gradient at `hidden`."""
    reduce, pull_back, scales = forward, backward, transform.weight_scales
    if triton:
        reduce, pull_back = triton_module("logprobs").forward, triton_module("logprobs").backward
    logp, entropy, lse = (hidden.new_empty(len(hidden), dtype=_wide(hidden)) for _ in range(3))
    d_hidden = None if d_logp is None else hidden.new_empty(hidden.shape)
    with on_device_of(hidden), torch.autocast("cuda" if hidden.is_cuda else "cpu", enabled=False):
        for at in range(0, len(hidden), chunk):
            rows = slice(at, at + chunk)
            buffer = (
                matmul_fp32(hidden[rows], weight.t())
                if scales is None
                else int8_product(hidden[rows], weight, scales, "torch")
            )
            reduce(buffer, targets[rows], transform, logp[rows], entropy[rows], lse[rows])
            if d_logp is not None and d_hidden is not None:
                upstream = d_logp[rows], None if d_entropy is None else d_entropy[rows]
                buffer = pull_back(buffer, targets[rows], transform, entropy[rows], lse[rows], *upstream, hidden.dtype)
                d_hidden[rows] = (
                    matmul_fp32(buffer, weight) if scales is None else int8_product_back(buffer, weight, scales)
                )
                if d_weight is not None:
                    d_weight += matmul_fp32(buffer.t(), hidden[rows])
                if d_bias is not None:
                    d_bias += buffer.sum(0, dtype=d_bias.dtype)
            del buffer  # or two chunks would be alive while the next is projected
    return logp, entropy, d_hidden


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    temperature: float = 1.0,
    backend: Backend = "auto",
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    chunk_size: int = 128,
    weight_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `(logp[N], entropy[N])` in fp32 for `hidden[N,H]`, `weight[V,H]` and `targets[N]`, both differentiable.

    Logits are softcap((hidden @ weight.T + bias) * logit_scale) / temperature, and exist for
    `chunk_size` rows at a time. With fp32 `weight_scales[V]`, `weight` is int8 and stands for weight * scales[:, None].
    """
    if hidden.ndim != 2 or weight.ndim != 2 or hidden.shape[1] != weight.shape[1] or targets.shape != hidden.shape[:1]:
        shapes = ", ".join(str(tuple(x.shape)) for x in (hidden, weight, targets))
        raise ValueError(f"expected hidden[N,H], weight[V,H] and targets[N], got {shapes}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"expected bias[{len(weight)}], got {tuple(bias.shape)}")
    if (weight.dtype == torch.int8) != (weight_scales is not None and weight_scales.shape == weight.shape[:1]):
        raise ValueError(f"an int8 weight, and no other, needs weight_scales[{len(weight)}]")
    if not temperature > 0 or chunk_size < 1:
        raise ValueError(f"temperature and chunk_size must be positive, got {temperature} and {chunk_size}")
    wide_bias = None if bias is None else bias.detach().to(_wide(weight)).contiguous()
    transform = Transform(wide_bias, float(logit_scale), softcap, float(temperature), weight_scales)
    options = chunk_size, use_triton(backend, hidden.device), torch.is_grad_enabled()
    hidden = hidden.to(weight.dtype) if weight_scales is None else hidden
    return _TokenLogprobs.apply(hidden, weight, bias, targets.long().contiguous(), transform, *options)
