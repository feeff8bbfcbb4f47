"""Adding a small term to a 16-bit result without rounding it away, and the PyTorch backend. Not differentiable.

A fused 4-bit product has been rounded by the time the adapter's term is added. Rounding the sum again would
drop every term under half a unit in the last place, and for a young adapter that is nearly all of them. So noise
of up to half a unit stands in for the digits that were lost: a term of a tenth of a unit then moves one value in ten.
"""

import torch
from torch import Tensor

from grpo_kernels.backend import Backend, on_device_of, triton_module, use_triton

EXPONENT_BITS = 0x7F800000  # of an fp32 number


def dither_noise(width: int, device: torch.device) -> Tensor:
    """Returns one number in (-0.5, 0.5) per column, evenly spread by the golden ratio.

    No row depends on its neighbours.
    """
    return (torch.arange(width, device=device) * 40503 % 2**16 + 0.5).float() / 2**16 - 0.5


def add_dithered(total: Tensor, term: Tensor, noise: Tensor, backend: Backend = "auto") -> Tensor:
    """Does `total += term` for contiguous 16-bit [N,M], right on average. `noise` is `dither_noise` of M or more."""
    if not total.is_contiguous():
        raise ValueError("total is changed in place, so it must be contiguous")
    unit = torch.finfo(total.dtype).eps  # in the last place, between 1 and 2
    if use_triton(backend, total.device):
        with on_device_of(total):
            return triton_module("dither").forward(total, term, noise, unit)
    exact = total.float().add_(term)
    power_of_two = (exact.view(torch.int32) & EXPONENT_BITS).view(torch.float32)
    return torch.addcmul(exact, power_of_two, noise[: total.shape[1]], value=unit, out=total)
