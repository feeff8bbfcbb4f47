"""The independent reference for a gradient: transformers, bitsandbytes and PEFT, with the loss written out."""

from collections.abc import Mapping, Sequence

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import Tensor

from grpo_lite import Recipe
from grpo_lite.base.hardware import Hardware
from grpo_lite.engine.training_sample import Sample


def stock_gradient(
    recipe: Recipe, hardware: Hardware, adapter: Mapping[str, Tensor], samples: Sequence[Sample], loss_scale: float
) -> Tensor:
    """Returns the gradient of an on-policy GRPO step, flattened in the order of `adapter`."""
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=hardware.dtype,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        recipe.model.name, quantization_config=nf4, dtype=hardware.dtype, device_map={"": hardware.device}
    )
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # the repacked weights give wrong gradients
    if recipe.model.head == "int8":
        for rows in model.get_output_embeddings().weight.data.split(4096):
            step = rows.float().abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
            rows.copy_((rows / step).round() * step)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    lora = LoraConfig(r=recipe.lora.rank, lora_alpha=recipe.lora.alpha, target_modules="all-linear")
    model = get_peft_model(model, lora).train()  # checkpointing needs this mode, and these models have no dropout
    parameters = [
        model.get_parameter(f"base_model.model.{key.removesuffix('weight')}default.weight") for key in adapter
    ]
    for parameter, values in zip(parameters, adapter.values()):
        parameter.data.copy_(values)

    def logprobs(sample: Sample) -> Tensor:
        ids = torch.tensor([[*sample.prompt, *sample.tokens]], device=hardware.device)
        logits = model(input_ids=ids, use_cache=False).logits[0, len(sample.prompt) - 1 : -1].float()
        return logits.log_softmax(-1).gather(-1, ids[0, len(sample.prompt) :, None])[:, 0]

    for sample in samples:
        with torch.no_grad(), model.disable_adapter():
            reference = logprobs(sample)
        logp = logprobs(sample)
        gap = reference - logp
        losses = -(logp - logp.detach()).exp() * sample.advantages[0] + recipe.loss.beta * (gap.exp() - gap - 1)
        (losses.sum() * sample.weights[0] * loss_scale).backward()
    return torch.cat([parameter.grad.flatten().cpu() for parameter in parameters]) / loss_scale
