"""The weights as the sampler multiplies by them. The frozen base is never written.

Where the KV cache leaves room, a layer gets a disposable dequantised copy of its weight, with the adapter merged in.
The others use the stored weights, with the adapter apart. Neither way rounds a small adapter away in 16 bits.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from grpo_kernels import Backend
from grpo_kernels.dither import add_dithered, dither_noise
from grpo_lite.model.linear import PART_ELEMENTS, AdaptedLinear, Pair, scaled_product
from grpo_lite.model.policy import Policy

FUSED_ROWS = 256  # bitsandbytes multiplies by NF4 directly up to about here, and dequantises above
ALIGNMENT = 256  # elements, for the copies' addresses


def merges_exactly(quantised: bool, itemsize: int) -> bool:
    """Whether the adapter can be merged into the weights with a single rounding.

    NF4 dequantises to fp32, where the adapter can join it before any rounding. A 16-bit base is rounded already.
    """
    return quantised or itemsize == 4


class Projection:
    """Linear layers with one input. With a dequantised copy, they are one product."""

    def __init__(
        self,
        layers: Sequence[AdaptedLinear],
        pairs: Mapping[AdaptedLinear, Pair],
        noise: Tensor,
        backend: Backend,
        split: bool,
    ) -> None:
        self.layers, self.pairs, self.noise, self.backend = layers, pairs, noise, backend
        self.split = split
        self.prefilling = False
        self.widths = [layer.out_features for layer in layers]
        self.elements = layers[0].in_features * sum(self.widths)
        self.mergeable = all(merges_exactly(bool(layer.quant_state), layer.dtype.itemsize) for layer in layers)
        biases = [layer.bias for layer in layers if layer.bias is not None]
        self.bias = torch.cat(biases) if biases else None
        self.copy: Tensor | None = None  # [sum of out, in]

    def merge_into(self, memory: Tensor) -> None:
        """Dequantises to fp32, adds the adapter, and rounds once."""
        self.copy = memory.view(sum(self.widths), self.layers[0].in_features)
        for layer, target in zip(self.layers, self.copy.split(self.widths)):
            for rows, weight in layer.unrounded_chunks():
                if layer.pair:
                    weight.addmm_(layer.pair[1][rows], layer.pair[0], alpha=layer.scale)
                target[rows] = weight

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        """x[N, in] -> [N, out] for each layer."""
        if self.copy is None:
            return [self._apart(layer, x) for layer in self.layers]
        out = linear(x, self.copy, self.bias)
        return out.split_with_sizes(self.widths, dim=1) if len(self.widths) > 1 else [out]

    def single(self, x: Tensor) -> Tensor:
        return self(x)[0]

    def _apart(self, layer: AdaptedLinear, x: Tensor) -> Tensor:
        pair = self.pairs.get(layer)
        if layer.quant_state is None or self.prefilling or len(x) > FUSED_ROWS:
            return layer.product(x, pair)[0]
        out = self._nf4_product(layer, x.contiguous())
        if pair is None:
            return out
        low = scaled_product(x, pair[0].t(), layer.scale)
        if out.dtype == torch.float32:
            return out.addmm_(low, pair[1].t())
        return add_dithered(out, low @ pair[1].t(), self.noise, self.backend)

    def _nf4_product(self, layer: AdaptedLinear, x: Tensor) -> Tensor:
        if not self.split:
            return layer.bnb.matmul_4bit(x, layer.stored, quant_state=layer.quant_state, bias=layer.bias)
        parts = [
            layer.bnb.matmul_4bit(x, codes, quant_state=state, bias=None if layer.bias is None else layer.bias[rows])
            for rows, codes, state in layer.nf4_parts(PART_ELEMENTS, layer.quant_state.dtype)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class DecodingWeights:
    """Every tensor here keeps its address from one `refresh` to the next, so that CUDA graphs stay valid."""

    def __init__(self, policy: Policy, memory: Tensor, split_products: bool = False) -> None:
        self.adapter, self.memory, self.dequantised_weights = policy.adapter, memory, policy.paths.dequantised_weights
        self.cast_adapter = self.adapter.weights.to(policy.hardware.dtype)
        pairs = self.adapter.pairs(self.adapter.named(self.cast_adapter))
        noise = dither_noise(max(outputs for outputs, _ in policy.spec.linears.values()), memory.device)
        siblings: list[Sequence[AdaptedLinear]] = [[layer] for layer in self.adapter.linears.values()]
        if policy.fused:
            siblings = [
                part for x in policy.fused.layers for part in (x.mixer.inputs, [x.mixer.out], x.gate_up, [x.down])
            ]
        # By its first layer.
        self.projections = {
            part[0]: Projection(part, pairs, noise, policy.paths.decode_kernels, split_products) for part in siblings
        }
        self.copied: list[tuple[int, Projection]] = []  # with where each begins, from the end of the memory downwards

    def refresh(self, reserved: int) -> None:
        """Takes up the adapter's present weights, and dequantises into the memory above element `reserved`."""
        self.drop_copies(len(self.memory))
        self.cast_adapter.copy_(self.adapter.weights)
        end = len(self.memory)
        # The smallest first: byte for byte, they save the most kernel launches.
        for projection in sorted(self.projections.values(), key=lambda projection: projection.elements):
            start = (end - projection.elements) // ALIGNMENT * ALIGNMENT
            if self.dequantised_weights and projection.mergeable and start >= reserved:
                projection.merge_into(self.memory[start : start + projection.elements])
                self.copied.append((start, projection))
                end = start

    def drop_copies(self, reserved: int) -> None:
        """Drops the copies that lie below element `reserved`."""
        while self.copied and self.copied[-1][0] < reserved:
            self.copied.pop()[1].copy = None

    @contextlib.contextmanager
    def for_prefill(self) -> Iterator[None]:
        """Makes even a short pass dequantise in parts, so that no whole weight lies beside a graph's."""
        try:
            for projection in self.projections.values():
                projection.prefilling = True
            yield
        finally:
            for projection in self.projections.values():
                projection.prefilling = False

    @contextlib.contextmanager
    def in_transformers_modules(self) -> Iterator[None]:
        try:
            for layer, projection in self.projections.items():
                layer.stand_in = projection.single
            yield
        finally:
            for layer in self.projections:
                layer.stand_in = None
