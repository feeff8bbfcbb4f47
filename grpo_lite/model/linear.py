"""A frozen linear layer, dense or NF4, with an optional LoRA pair.

PEFT's layer keeps an fp32 copy of every input for the backward pass; this one keeps the 16-bit input
alone. It calls bitsandbytes' functions, not its `Linear4bit` module, which on CPUs with AVX512-bf16
repacks the weights at the first inference and then gives wrong gradients.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from grpo_kernels import matmul_fp32

# On some CPUs its import warns that it could not fetch an inference kernel, which is never used here.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)

CHUNK_ELEMENTS = 2**21  # of a weight, that exist in fp32 at once
PART_ELEMENTS = 2**24  # of a weight, that are dequantised for one product

Pair = tuple[Tensor, Tensor]  # A[rank, in] and B[out, rank]


def quantize(weight: Tensor) -> tuple[Tensor, Any]:
    """Quantises to NF4 with double quantisation: the same bytes that transformers' `BitsAndBytesConfig` produces."""
    from bitsandbytes.functional import quantize_4bit

    return quantize_4bit(weight.contiguous(), blocksize=64, compress_statistics=True, quant_type="nf4")


class AdaptedLinear(nn.Module):
    def __init__(self, stored: Tensor, quant_state: Any, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.stored, self.quant_state, self.bias, self.dtype = stored, quant_state, bias, dtype
        shape: torch.Size = quant_state.shape if quant_state else stored.shape
        self.out_features, self.in_features = shape[0], shape[1]
        self.scale = 1.0
        self.pair: Pair | None = None  # in fp32
        self.cast_pair: Pair | None = None  # the same in `dtype`, during `Adapter.cast_once`
        self.stand_in: Callable[[Tensor], Tensor] | None = None  # how transformers' modules reach the sampler's weights
        self.widened = False  # see `in_float32`
        if quant_state:
            import bitsandbytes

            self.bnb = bitsandbytes

    def base_weight(self) -> Tensor:
        """Returns the weight [out, in]. Do not write to it: without quantisation it is the frozen weight itself."""
        if self.quant_state is None:
            return self.stored.to(self.dtype)
        return self.bnb.functional.dequantize_4bit(self.stored, self.quant_state).to(self.dtype)

    def nf4_parts(self, elements: int, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor, Any]]:
        """Runs of rows of about so many `elements`, each with its codes and a state that dequantises to `dtype`."""
        state, width, functional = self.quant_state, self.in_features, self.bnb.functional
        if self.out_features * width <= elements and dtype == state.dtype:
            yield slice(0, self.out_features), self.stored, state
            return
        scales, block = state.absmax, state.blocksize
        if state.nested:
            scales = functional.dequantize_blockwise(scales, state.state2).float().add_(state.offset)
        codes = self.stored.view(torch.uint8).view(-1, 1)  # two weights each
        for rows in self._runs_of_rows(elements, block):
            start, stop = rows.start * width, rows.stop * width
            part = functional.QuantState(
                absmax=scales[start // block : -(-stop // block)],
                shape=torch.Size((rows.stop - rows.start, width)),
                blocksize=block,
                quant_type=state.quant_type,
                dtype=dtype,
            )
            yield rows, codes[start // 2 : -(-stop // 2)], part

    def _runs_of_rows(self, elements: int, multiple: int) -> list[slice]:
        """Splits the rows into runs of even size.

        A `multiple` of the quantisation's block makes each begin with a block.
        """
        count = -(-self.out_features * self.in_features // elements)
        step = -(-self.out_features // (count * multiple)) * multiple
        return [slice(at, min(at + step, self.out_features)) for at in range(0, self.out_features, step)]

    def base_parts(self) -> Iterator[tuple[slice, Tensor]]:
        """Yields `base_weight`, some rows at a time if it is large: dequantised whole, one layer of a 7B model is 130
        MB.
        """
        if self.widened:
            yield from self.unrounded_chunks()
        elif self.quant_state is None:
            yield slice(0, self.out_features), self.stored
        else:
            for rows, codes, state in self.nf4_parts(PART_ELEMENTS, self.quant_state.dtype):
                yield rows, self.bnb.functional.dequantize_4bit(codes, state).to(self.dtype)

    @contextlib.contextmanager
    def in_float32(self) -> Iterator[None]:
        """Computes in fp32 from the unrounded weight, as a reference for the 16-bit result."""
        dtype = self.dtype
        try:
            self.dtype, self.widened = torch.float32, True
            yield
        finally:
            self.dtype, self.widened = dtype, False

    def unrounded_chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yields the base weight in new fp32 memory, some rows at a time. From NF4, these have never been rounded."""
        if self.quant_state is None:
            for rows in self._runs_of_rows(CHUNK_ELEMENTS, 1):
                yield rows, self.stored[rows].to(torch.float32, copy=True)
            return
        for rows, codes, state in self.nf4_parts(CHUNK_ELEMENTS, torch.float32):
            yield rows, self.bnb.functional.dequantize_4bit(codes, state)

    @property
    def weight(self) -> Tensor:
        """Base plus adapter, for the few architectures that use a layer's weight instead of calling it."""
        if self.pair is None:
            return self.base_weight()
        a, b = self.pair
        return torch.addmm(self.base_weight(), b.to(self.dtype), a.to(self.dtype), alpha=self.scale)

    def product(self, x: Tensor, pair: Pair | None) -> tuple[Tensor, Tensor | None]:
        """Returns the output for x[N, in], and the scaled low-rank activation. `pair` is given in `dtype`.

        The adapter's term comes first, so that the base product joins it in fp32 and the sum is rounded once.
        Added to a product that is rounded to 16 bits already, a young adapter's term would be lost.
        """
        if pair is None:
            low, out = None, x.new_empty((len(x), self.out_features))
        else:
            low = scaled_product(x, pair[0].t(), self.scale)
            out = low @ pair[1].t()
        for rows, weight in self.base_parts():
            out[:, rows].addmm_(x, weight.t(), beta=int(pair is not None))
            del weight  # or it would lie beside the next part
        return out if self.bias is None else out.add_(self.bias), low

    def product_back(self, d_out: Tensor, pair: Pair | None = None, d_low: Tensor | None = None) -> Tensor:
        """Returns the gradient at the input. With a `pair`, `d_low` is the one at its low-rank activation."""
        d_x = d_out.new_empty((len(d_out), self.in_features))
        for rows, weight in self.base_parts():
            d_x.addmm_(d_out[:, rows], weight, beta=int(rows.start > 0))
            del weight
        return d_x if pair is None or d_low is None else d_x.addmm_(d_low, pair[0])

    def pair_in_dtype(self) -> Pair:
        assert self.pair
        return self.cast_pair or (self.pair[0].detach().to(self.dtype), self.pair[1].detach().to(self.dtype))

    def rows(self, x: Tensor) -> Tensor:
        """[N, in] -> [N, out], differentiable."""
        return _Lora.apply(x, *(self.pair or (None, None)), self)

    def forward(self, x: Tensor) -> Tensor:
        out = (self.stand_in or self.rows)(x.reshape(-1, self.in_features).to(self.dtype))
        return out.contiguous().view(*x.shape[:-1], self.out_features)


def scaled_product(x: Tensor, y: Tensor, scale: float) -> Tensor:
    """Computes `scale * x @ y` in one kernel."""
    return x.new_empty((len(x), y.shape[1])).addmm_(x, y, beta=0, alpha=scale)


def adapter_gradients(
    d_out: Tensor, x: Tensor, low: Tensor, layer: AdaptedLinear, for_input: bool = True
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Returns the gradients at the input, at A and at B. The last two are summed in fp32."""
    a, b = layer.pair_in_dtype()
    d_low = scaled_product(d_out, b, layer.scale)
    d_x = layer.product_back(d_out, (a, b), d_low) if for_input else None
    return d_x, matmul_fp32(d_low.t(), x), matmul_fp32(d_out.t(), low)


class _Lora(torch.autograd.Function):
    """Dequantises again in the backward pass, where autograd would keep the dense weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor | None, b: Tensor | None, layer: AdaptedLinear) -> Tensor:
        out, low = layer.product(x, None if a is None else layer.pair_in_dtype())
        ctx.layer = layer
        if low is not None:
            ctx.save_for_backward(x, low)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        if not (saved := ctx.saved_tensors):
            return ctx.layer.product_back(d_out), None, None, None
        x, low = saved
        return *adapter_gradients(d_out, x, low, ctx.layer, for_input=ctx.needs_input_grad[0]), None
