"""Products with a weight that is stored as int8 codes [V,H] and one fp32 scale per row, and the PyTorch backend.

The weight is `codes * scales[:, None]`, rounded to the dtype of the other operand.
Results are fp32, and not differentiable.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from grpo_kernels.backend import Backend, has_tensor_cores, on_device_of, triton_module, use_triton
from grpo_kernels.matmul import matmul_fp32

SLICE_ELEMENTS = 2**23  # of the weight, that exist dequantised at once
# Where `tl.dot` gets no tensor cores, its arithmetic for more rows takes longer than dequantising for cuBLAS does.
MAX_ROWS_WITHOUT_TENSOR_CORES = 32


def _slices(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    step = max(8, SLICE_ELEMENTS // codes.shape[1] // 8 * 8)
    buffer = codes.new_empty((min(step, len(codes)), codes.shape[1]), dtype=dtype)
    for at in range(0, len(codes), step):
        part = codes[at : at + step]
        yield slice(at, at + step), torch.mul(part, scales[at : at + step, None], out=buffer[: len(part)])


def int8_product(x: Tensor, codes: Tensor, scales: Tensor, backend: Backend = "auto") -> Tensor:
    """x[N,H] @ weight.T -> [N,V]. Triton reads the codes directly, and so moves a fifth of the bytes."""
    if use_triton(backend, x.device) and (has_tensor_cores(x) or len(x) <= MAX_ROWS_WITHOUT_TENSOR_CORES):
        with on_device_of(x):
            return triton_module("int8").forward(x, codes, scales)
    out = x.new_empty((len(x), len(codes)), dtype=torch.float32)
    for rows, weight in _slices(codes, scales, x.dtype):
        out[:, rows] = matmul_fp32(x, weight.t())
    return out


def int8_product_back(upstream: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """upstream[N,V] @ weight -> [N,H]."""
    out = upstream.new_zeros((len(upstream), codes.shape[1]), dtype=torch.float32)
    for rows, weight in _slices(codes, scales, upstream.dtype):
        out += matmul_fp32(upstream[:, rows], weight)
    return out
