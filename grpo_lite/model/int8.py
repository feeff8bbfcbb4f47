"""The head in 8 bits, and the input embeddings where they are the same weight."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from grpo_kernels.int8 import int8_product, int8_product_back
from grpo_lite.model.files import placeholder

ROWS = 4096  # that exist in fp32 at once


def quantize_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[V,H] -> int8 codes, and an fp32 scale for each row. An export's model card repeats this arithmetic."""
    codes, scales = torch.empty_like(weight, dtype=torch.int8), weight.new_empty(len(weight), dtype=torch.float32)
    for rows, row_codes, row_scales in zip(weight.split(ROWS), codes.split(ROWS), scales.split(ROWS)):
        row_scales.copy_(rows.float().abs().amax(1).clamp(min=1e-30) / 127)
        row_codes.copy_((rows.float() / row_scales[:, None]).round())
    return codes, scales


def as_in_int8(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the values that `weight` has once it is stored in 8 bits."""
    out = torch.empty_like(weight, dtype=dtype)
    for rows, target in zip(weight.split(ROWS), out.split(ROWS)):
        codes, scales = quantize_rows(rows)
        target.copy_(codes * scales[:, None])
    return out


class Int8Head(nn.Module):
    def __init__(self, codes: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.codes, self.scales, self.bias, self.out_features = codes, scales, bias, len(codes)
        self.weight = placeholder(codes.shape, dtype, codes.device)  # for models that ask for its dtype

    def forward(self, hidden: Tensor) -> Tensor:
        logits = _Int8Product.apply(hidden.flatten(0, -2), self).unflatten(0, hidden.shape[:-1])
        return logits if self.bias is None else logits + self.bias


class _Int8Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Int8Head) -> Tensor:
        ctx.head = head
        return int8_product(hidden, head.codes, head.scales, "torch").to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return int8_product_back(upstream, ctx.head.codes, ctx.head.scales).to(upstream.dtype), None


class Int8Embedding(nn.Module):
    """Hands the rows that are needed to the stock module, which may do more than look them up: Gemma's scales them."""

    def __init__(self, stock: Any, head: Int8Head) -> None:
        super().__init__()
        self.stock, self.codes, self.scales, self.weight = stock, head.codes, head.scales, head.weight
        stock.weight, stock.padding_idx = nn.Parameter(head.weight[:0], requires_grad=False), None

    def forward(self, ids: Tensor) -> Tensor:
        flat = ids.flatten()
        rows = (self.codes[flat] * self.scales[flat, None]).to(self.weight.dtype)
        return functional_call(self.stock, {"weight": rows}, torch.arange(len(flat), device=ids.device).view(ids.shape))
