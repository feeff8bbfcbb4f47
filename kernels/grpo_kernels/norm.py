"""The residual sum together with the RMS norm that follows it, and its PyTorch backend. Not differentiable."""

from torch import Tensor
from torch.nn.functional import rms_norm

from grpo_kernels.backend import Backend, on_device_of, triton_module, use_triton


def rms_normed(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Applies RMSNorm over the last dimension. `weight` may be in fp32 where `x` is not."""
    if weight.dtype == x.dtype:
        return rms_norm(x, weight.shape, weight, epsilon)
    return rms_norm(x.float(), weight.shape, weight, epsilon).to(x.dtype)


def add_and_norm(
    hidden: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, backend: Backend = "auto"
) -> Tensor:
    """Adds `update` to the contiguous `hidden`[N,H] in place, and returns the norm of the sum."""
    if not hidden.is_contiguous():
        raise ValueError("hidden is changed in place, so it must be contiguous")
    if use_triton(backend, hidden.device):
        with on_device_of(hidden):
            return triton_module("norm").forward(hidden, update, weight, epsilon)
    return rms_normed(hidden if update is None else hidden.add_(update), weight, epsilon)
