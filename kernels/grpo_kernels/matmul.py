"""Matrix products that are summed in fp32."""

import torch
from torch import Tensor

SLICE = 2048


def matmul_fp32(a: Tensor, b: Tensor) -> Tensor:
    """Returns `a @ b` for two matrices, or two batches of them, not rounded to 16 bits. Not differentiable.

    Logits and attention scores reach the tens or thousands, where bf16 steps are 0.1 and more.
    """
    product = torch.mm if a.ndim == 2 else torch.bmm
    if a.dtype in (torch.float32, torch.float64):
        return product(a, b)
    if a.device.type != "cpu":
        return product(a, b, out_dtype=torch.float32)
    # The CPU has no mixed-precision product. Widen a slice at a time, so that no fp32 copy of `b` exists.
    inner, outer = b.shape[-2:]
    out = a.new_zeros((*a.shape[:-1], outer), dtype=torch.float32)
    if outer >= inner:
        wide = a.float()
        for at in range(0, outer, SLICE):
            out[..., at : at + SLICE] = product(wide, b[..., at : at + SLICE].float())
    else:
        for at in range(0, inner, SLICE):
            out += product(a[..., at : at + SLICE].float(), b[..., at : at + SLICE, :].float())
    return out
