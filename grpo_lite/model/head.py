"""The model's output head, described well enough to run it in chunks."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from grpo_kernels import Backend, matmul_fp32, token_logprobs
from grpo_kernels.int8 import int8_product
from grpo_lite.model.int8 import Int8Head


@dataclass(frozen=True)
class Head:
    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    weight_scales: Tensor | None = None  # with these, `weight` is int8

    @classmethod
    def of(cls, layer: Any, scale: float = 1.0, softcap: float | None = None) -> "Head":
        if isinstance(layer, Int8Head):
            return cls(layer.codes, layer.bias, scale, softcap, layer.scales)
        return cls(layer.weight, getattr(layer, "bias", None), scale, softcap)

    def finish(self, product: Tensor) -> Tensor:
        """Scales and then caps the logits, in place."""
        if self.scale != 1.0:
            product.mul_(self.scale)
        return product.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else product

    def logits(self, hidden: Tensor, backend: Backend = "torch") -> Tensor:
        """[N,H] -> [N,V] in fp32; for sampling, where N is the number of running completions."""
        if self.weight_scales is not None:
            product = int8_product(hidden, self.weight, self.weight_scales, backend)
        else:
            product = matmul_fp32(hidden.to(self.weight.dtype), self.weight.t())
        return self.finish(product if self.bias is None else product.add_(self.bias))

    def logprobs(
        self, hidden: Tensor, targets: Tensor, temperature: float, backend: Backend, chunk: int
    ) -> tuple[Tensor, Tensor]:
        shape: dict[str, Any] = {"bias": self.bias, "logit_scale": self.scale, "softcap": self.softcap}
        return token_logprobs(
            hidden,
            self.weight,
            targets,
            temperature,
            backend,
            chunk_size=chunk,
            weight_scales=self.weight_scales,
            **shape,
        )


@torch.no_grad()
def find_head(model: Any, ids: Tensor) -> Head | None:
    """Returns the head that reproduces the model's own logits, or None if it does more than scale and cap them.

    The config only offers candidates: `logits_scaling` divides in Granite and multiplies elsewhere.
    To tell them apart, the projection's output is swapped for a ramp that reaches past any cap.
    """
    layer, config = model.get_output_embeddings(), model.config.get_text_config()
    if type(layer) not in (nn.Linear, Int8Head):
        return None
    ramp = torch.linspace(-60, 60, layer.out_features, device=ids.device).to(layer.weight.dtype)
    inputs: list[Tensor] = []

    def swap(_: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
        inputs.append(args[0])
        return ramp.expand_as(output).clone()

    with layer.register_forward_hook(swap):
        logits = model(input_ids=ids, use_cache=False).logits[0, -1].float()
    hidden = model.base_model(input_ids=ids, use_cache=False)[0].to(ramp.dtype)
    if len(inputs) != 1 or inputs[0].shape != hidden.shape or logits.shape != ramp.shape:
        return None
    if not torch.allclose(inputs[0].to(ramp.dtype), hidden, rtol=0.02, atol=1e-3, equal_nan=True):
        return None
    names = "logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier"
    factors = [float(value) for name in names if (value := getattr(config, name, None))]
    for scale in (*factors, *(1 / factor for factor in factors), 1.0):
        for softcap in (getattr(config, "final_logit_softcapping", None), None):
            head = Head.of(layer, scale, softcap)
            tolerance = 4 * torch.finfo(ramp.dtype).eps
            if torch.allclose(head.finish(ramp.float().clone()), logits, rtol=tolerance, atol=1e-4):
                return head
    return None
