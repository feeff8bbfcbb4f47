"""Products of a few rows with a dense weight, which is nearly all of a decode step.

A card gets the usual [out, in] memory order and one GEMM. A CPU's BLAS is up to a third slower when it is not given
the order that it prefers, which depends on the instruction set. Where oneDNN is faster than that BLAS, it takes over.
Our C kernel is faster than either, and takes the usual order.
"""

import torch
from torch import Tensor

from grpo_kernels import Backend, onednn
from grpo_kernels.cpu import kernels as c_kernels

FEW_ROWS = 32


def dense_view(memory: Tensor, inputs: int, outputs: int, backend: Backend = "torch") -> Tensor:
    """Flat `memory` as a weight [in, out]."""
    if memory.is_cpu and backend != "c" and torch.backends.cpu.get_cpu_capability() == "AVX512":
        return memory.view(inputs, outputs)
    return memory.view(outputs, inputs).t()


def dense_product(x: Tensor, weight: Tensor, bias: Tensor | None = None, backend: Backend = "torch") -> Tensor:
    """`x[N, in] @ weight[in, out] + bias`, which may come out column-major."""
    is_few, by_onednn = len(x) <= FEW_ROWS, onednn.suits(x, weight)
    if is_few and backend == "c" and c_kernels.suits_product(x, weight):
        product = c_kernels.product(x, weight)
    elif is_few and x.is_cpu and x.dtype == torch.float32 and weight.stride(0) == 1:
        product = (onednn.product if by_onednn else torch.mm)(weight.t(), x.t()).t()
    elif by_onednn:
        product = onednn.product(x, weight)
    else:
        return x @ weight if bias is None else torch.addmm(bias, x, weight)
    return product if bias is None else product.add_(bias)
