"""GRPO's per-token loss in one pass, and its PyTorch backend."""

from typing import Any

import torch
from torch import Tensor

from grpo_kernels import k3
from grpo_kernels.backend import Backend, on_device_of, triton_module, use_triton


def forward(
    logp: Tensor, old: Tensor, ref: Tensor, advantage: Tensor, mask: Tensor, low: float, high: float, beta: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns loss, KL, clipped and d loss / d logp."""
    # Masked inputs are neutralised before any exp: 0 * inf would be NaN.
    log_ratio, gap, advantage = (torch.where(mask, x, 0.0) for x in (logp - old, ref - logp, advantage))
    ratio = log_ratio.clamp(max=k3.EXPONENT_CAP).exp()
    clipped = ((ratio > high) & (advantage > 0)) | ((ratio < low) & (advantage < 0))
    kl = k3.forward(gap)
    loss = -torch.where(clipped, ratio.clamp(low, high), ratio) * advantage + beta * kl
    slope = torch.where(clipped, 0.0, -ratio * advantage) - beta * gap.clamp(max=k3.EXPONENT_CAP).expm1()
    return loss, kl, clipped.to(loss.dtype), slope


class _TokenLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, triton: bool, logp: Tensor, *constants: Any) -> tuple[Tensor, Tensor, Tensor]:
        with on_device_of(logp):
            loss, kl, clipped, slope = (triton_module("loss").forward if triton else forward)(logp, *constants)
        ctx.save_for_backward(slope)
        ctx.mark_non_differentiable(kl, clipped)
        ctx.triton, ctx.constants = triton, len(constants)
        return loss, kl, clipped

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (slope,) = ctx.saved_tensors
        with on_device_of(slope):
            grad = triton_module("loss").backward(slope, upstream) if ctx.triton else slope * upstream
        return None, grad, *[None] * ctx.constants


def grpo_token_loss(
    logp: Tensor,
    logp_old: Tensor,
    logp_ref: Tensor | None,
    advantages: Tensor,
    mask: Tensor,
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
    beta: float = 0.04,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns per-token `(loss, kl, clipped)`, each 0 where `mask` is 0. Only `loss` carries a gradient, and only to
    `logp`.

    loss = -min(r A, clip(r, 1 - epsilon, 1 + epsilon_high) A) + beta k3, with r = exp(logp - logp_old).
    The other tensors broadcast to the shape of `logp`. Without `logp_ref` there is no KL term.
    """
    logp = k3.widen(logp)
    constants = (logp_old, logp if logp_ref is None else logp_ref, advantages)
    return _TokenLoss.apply(
        use_triton(backend, logp.device),
        logp,
        *(x.detach().to(logp.dtype).expand_as(logp) for x in constants),
        mask.bool().expand_as(logp),
        1.0 - epsilon,
        1.0 + (epsilon if epsilon_high is None else epsilon_high),
        float(beta),
    )
