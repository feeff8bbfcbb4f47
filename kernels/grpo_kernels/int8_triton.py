"""Triton backend of `int8.py`: a program takes a few rows of the input and a block of the weight's rows."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from grpo_kernels.backend import has_tensor_cores

WARPS = 4


@triton.jit(do_not_specialize=["rows"])
def forward_kernel(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    TENSOR_CORES: tl.constexpr,
) -> None:
    # Programs with the same codes run side by side, so the later ones find them in the cache.
    row = (tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    output = (tl.program_id(1).to(tl.int64) * BLOCK_OUT + tl.arange(0, BLOCK_OUT))[:, None]
    scales = tl.load(scales_ptr + output, mask=output < OUTPUTS, other=0.0)
    total = tl.zeros((BLOCK_ROWS, BLOCK_OUT), tl.float32)
    for start in range(0, INPUTS, BLOCK_IN):
        column = (start + tl.arange(0, BLOCK_IN))[None, :]
        x = tl.load(x_ptr + row * INPUTS + column, mask=(row < rows) & (column < INPUTS), other=0.0)
        codes = tl.load(codes_ptr + output * INPUTS + column, mask=(output < OUTPUTS) & (column < INPUTS), other=0)
        weight = tl.trans((codes.to(tl.float32) * scales).to(x.dtype))
        if TENSOR_CORES:
            total += tl.dot(x, weight)
        else:
            total = tl.dot(x.to(tl.float32), weight.to(tl.float32), total, input_precision="ieee")
    output = tl.trans(output)
    tl.store(out_ptr + row * OUTPUTS + output, total, mask=(row < rows) & (output < OUTPUTS))


def blocks(rows: int, tensor_cores: bool) -> dict[str, Any]:
    """Returns tile sizes that stay in registers.

    Without tensor cores every row of a tile costs, so few rows get a low tile.
    """
    if tensor_cores:
        return {"BLOCK_ROWS": 32, "BLOCK_OUT": 64, "BLOCK_IN": 64, "TENSOR_CORES": True}
    tile_rows = min(max(triton.next_power_of_2(rows), 4), 32)
    return {"BLOCK_ROWS": tile_rows, "BLOCK_OUT": 64, "BLOCK_IN": 32, "TENSOR_CORES": False}


def forward(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    out, (outputs, inputs) = scales.new_empty((len(x), len(codes))), codes.shape
    tiles = blocks(len(x), has_tensor_cores(x))
    grid = triton.cdiv(len(x), tiles["BLOCK_ROWS"]), triton.cdiv(outputs, tiles["BLOCK_OUT"])
    forward_kernel[grid](
        x.contiguous(), codes.contiguous(), scales, out, len(x), outputs, inputs, **tiles, num_warps=WARPS
    )
    return out
