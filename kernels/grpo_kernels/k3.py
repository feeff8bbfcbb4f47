"""The k3 estimate of KL(policy || reference), and its PyTorch backend."""

from typing import Any

import torch
from torch import Tensor

from grpo_kernels.backend import Backend, on_device_of, triton_module, use_triton

# Past this exponent, exp continues along its tangent. The value stays finite and, unlike
# under a clamp, the gradient still pulls the policy back towards the reference.
EXPONENT_CAP = 20.0
# Below this, e^d - d - 1 cancels in fp32 and a Taylor series is exact to the last bit.
SERIES_BELOW = 0.25


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def forward(gap: Tensor) -> Tensor:
    d = gap.clamp(max=EXPONENT_CAP)
    direct = d.expm1() - d + d.expm1() * (gap - d)
    if gap.dtype == torch.float64:
        return direct
    series = d * d * (1 / 2 + d * (1 / 6 + d * (1 / 24 + d * (1 / 120 + d * (1 / 720 + d / 5040)))))
    return torch.where(d.abs() < SERIES_BELOW, series, direct)


def backward(gap: Tensor, upstream: Tensor) -> Tensor:
    return upstream * gap.clamp(max=EXPONENT_CAP).expm1()


class _K3(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gap: Tensor, triton: bool) -> Tensor:
        ctx.save_for_backward(gap)
        ctx.triton = triton
        with on_device_of(gap):
            return triton_module("k3").forward(gap) if triton else forward(gap)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (gap,) = ctx.saved_tensors
        with on_device_of(gap):
            return (triton_module("k3").backward if ctx.triton else backward)(gap, upstream), None


def k3_kl(logp: Tensor, logp_ref: Tensor, backend: Backend = "auto") -> Tensor:
    """Returns per-token e^d - d - 1 with d = logp_ref - logp, in at least fp32, differentiable in both arguments."""
    if logp.shape != logp_ref.shape:
        raise ValueError(f"logp {tuple(logp.shape)} and logp_ref {tuple(logp_ref.shape)} must have one shape")
    return _K3.apply(widen(logp_ref) - widen(logp), use_triton(backend, logp.device))
