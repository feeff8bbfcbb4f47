"""The trainable LoRA weights, as one flat fp32 tensor with a view for each layer."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_lite.base.errors import InputError
from grpo_lite.model.linear import AdaptedLinear, Pair
from grpo_lite.model.wrappers import renamed


@dataclass(frozen=True)
class LoraSpec:
    rank: int = 16
    alpha: float = 32
    targets: str | tuple[str, ...] = "all-linear"


class Adapter:
    """All LoRA weights in one flat tensor, so that clipping, AdamW and the all-reduce are one operation each."""

    def __init__(self, linears: dict[str, AdaptedLinear], targets: list[str], spec: LoraSpec, seed: int) -> None:
        self.linears, self.targets, self.spec = linears, targets, spec
        self.shapes: dict[str, tuple[int, int]] = {}
        for name in targets:
            self.shapes[f"{name}.lora_A.weight"] = spec.rank, linears[name].in_features
            self.shapes[f"{name}.lora_B.weight"] = linears[name].out_features, spec.rank
            linears[name].scale = spec.alpha / spec.rank
        device = linears[targets[0]].stored.device
        self.weights = torch.zeros(sum(map(math.prod, self.shapes.values())), device=device)
        self._grad: Tensor | None = None
        self.reference: Tensor | None = None  # a frozen starting adapter; None means the bare base

        generator = torch.Generator().manual_seed(seed)
        self.trained: dict[str, Tensor] = {}
        for key, view in self.named(self.weights).items():
            if ".lora_A." in key:  # PEFT's initialisation; B starts at zero
                view.copy_((2 * torch.rand(view.shape, generator=generator) - 1) / math.sqrt(view.shape[1]))
            self.trained[key] = view.detach().requires_grad_()
        for layer, pair in self.pairs(self.trained).items():
            layer.pair = pair

    @property
    def grad(self) -> Tensor:
        assert self._grad is not None, "call zero_grad first"
        return self._grad

    def zero_grad(self) -> None:
        if self._grad is None:
            self._grad = torch.empty_like(self.weights)
            for key, view in self.named(self._grad).items():
                self.trained[key].grad = view
        self._grad.zero_()

    def drop_grad(self) -> None:
        """Frees the gradient, so that the KV cache can have its memory."""
        self._grad = None
        for tensor in self.trained.values():
            tensor.grad = None

    def named(self, flat: Tensor) -> dict[str, Tensor]:
        """Views into any tensor laid out like `weights`."""
        pieces = flat.split([math.prod(shape) for shape in self.shapes.values()])
        return {key: piece.view(shape) for (key, shape), piece in zip(self.shapes.items(), pieces)}

    def fill(self, flat: Tensor, tensors: Mapping[str, Tensor]) -> None:
        tensors = renamed(tensors, self.shapes)
        found = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
        if found != self.shapes:
            key = next(key for key in {**found, **self.shapes} if found.get(key) != self.shapes.get(key))
            raise InputError(
                f"The adapter does not fit this model: {key} is {found.get(key, 'missing')}, expected "
                f"{self.shapes.get(key, 'no such layer')}. Use the base model that it was trained on."
            )
        for key, view in self.named(flat).items():
            view.copy_(tensors[key])

    def pairs(self, tensors: Mapping[str, Tensor]) -> dict[AdaptedLinear, Pair]:
        """Returns A and B of each adapted layer, out of tensors that are named as by `named`."""
        return {
            self.linears[name]: (tensors[f"{name}.lora_A.weight"], tensors[f"{name}.lora_B.weight"])
            for name in self.targets
        }

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        """Makes the model the reference policy for a while: with the adapter off, or as it started."""
        reference = {} if self.reference is None else self.pairs(self.named(self.reference))
        attached = {layer: (layer.pair, layer.cast_pair) for layer in self.linears.values()}
        try:
            for layer in attached:
                layer.pair, layer.cast_pair = reference.get(layer), None
            with torch.no_grad():
                yield
        finally:
            for layer, pairs in attached.items():
                layer.pair, layer.cast_pair = pairs

    @contextlib.contextmanager
    def cast_once(self, dtype: torch.dtype) -> Iterator[None]:
        """Casts the adapter to the compute dtype once, for all passes while the weights do not change."""
        pairs = self.pairs(self.named(self.weights.to(dtype)))
        try:
            for layer, pair in pairs.items():
                layer.cast_pair = pair
            yield
        finally:
            for layer in pairs:
                layer.cast_pair = None

    @contextlib.contextmanager
    def as_at_the_start(self, base: bool = False) -> Iterator[None]:
        """Puts the starting weights in place for a while, or for the `base` model zeros.

        Unlike with `as_reference`, the sampler follows.
        """
        trained = self.weights.to("cpu", copy=True)
        try:
            self.weights[:] = 0 if base or self.reference is None else self.reference
            yield
        finally:
            self.weights.copy_(trained)
