"""Products of a few rows with a dense weight, which is nearly all of a decode step.

A card gets the usual [out, in] memory order and one GEMM. A CPU's BLAS is up to a third slower when it is not given
the order that it prefers, which depends on the instruction set. Where oneDNN is faster than that BLAS, it takes over.
"""

import torch
from torch import Tensor

from grpo_kernels import onednn

FEW_ROWS = 32


def dense_view(memory: Tensor, inputs: int, outputs: int) -> Tensor:
    """Flat `memory` as a weight [in, out]."""
    if memory.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512":
        return memory.view(inputs, outputs)
    return memory.view(outputs, inputs).t()


def dense_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x[N, in] @ weight[in, out] + bias`, which may come out column-major."""
    is_few, by_onednn = len(x) <= FEW_ROWS, onednn.suits(x, weight)
    if is_few and x.is_cpu and x.dtype == torch.float32 and weight.stride(0) == 1:
        product = (onednn.product if by_onednn else torch.mm)(weight.t(), x.t()).t()
    elif is_few and by_onednn:
        product = onednn.product(x, weight)
    elif by_onednn:
        product = onednn.product_into(x.new_empty((len(x), weight.shape[1])), x, weight)
    else:
        return x @ weight if bias is None else torch.addmm(bias, x, weight)
    return product if bias is None else product.add_(bias)
