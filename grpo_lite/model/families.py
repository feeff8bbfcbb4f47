"""What is particular to a family of models. Any other trains too, through its transformers' modules."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Parts:
    """Where a family's transformers' modules keep what `fused_decoder.py` needs. The defaults are Llama's."""

    mixer_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    attention_out: str = "o_proj"
    head_norms: tuple[str, str] | None = None
    gated_attention: bool = False  # each query head comes with a gate for its output
    recurrent: str | None = None  # the mixer of the layers that have no attention
    mlp_norm: str = "post_attention_layernorm"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    final_norm: str = "norm"
    zero_centred_norms: bool = False  # a norm multiplies by 1 + its weight


# By the `model_type` of the text model.
FUSED_FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "ministral3", "qwen2", "smollm3"), Parts()),
    "qwen3": Parts(head_norms=("q_norm", "k_norm")),
    "phi3": Parts(qkv=("qkv_proj",), gate_up=("mlp.gate_up_proj",)),
    "qwen3_5_text": Parts(
        head_norms=("q_norm", "k_norm"), gated_attention=True, recurrent="linear_attn", zero_centred_norms=True
    ),
    "lfm2": Parts(
        mixer_norm="operator_norm",
        attention_out="out_proj",
        head_norms=("q_layernorm", "k_layernorm"),
        recurrent="conv",
        mlp_norm="ffn_norm",
        gate_up=("feed_forward.w1", "feed_forward.w3"),
        down="feed_forward.w2",
        final_norm="embedding_norm",
    ),
}

# As Unsloth's guides to these families report; we have not measured either.
OVERFLOWS_IN_FLOAT16 = ("gemma3", "gemma4", "qwen3_5")
SUFFERS_IN_4_BITS = ("qwen3_5",)

_OTHERS_KERNELS = (
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "causal_conv1d_fn",
    "causal_conv1d_update",
)


def has_fused_decoder(config: Any) -> bool:
    return config.model_type in FUSED_FAMILIES and getattr(config, "hidden_act", "silu") == "silu"


def caveats(family: str, float16: bool, nf4: bool) -> list[str]:
    """Returns what a user should know before the run."""
    found = []
    if float16 and family.startswith(OVERFLOWS_IN_FLOAT16):
        found.append(
            f"{family} models are reported to overflow in float16. A run stops if that happens, before the weights "
            "are harmed. Set runtime.dtype=bfloat16 on a GPU that has it (RTX 30 or newer), otherwise float32."
        )
    if nf4 and family.startswith(SUFFERS_IN_4_BITS):
        found.append(
            f"{family} models are reported to lose more accuracy in 4 bits than others. If `grpo-lite plan` says "
            "that it fits, set model.quantization=none."
        )
    return found


def stock_layers_in_pytorch(model: Any) -> Callable[[], None]:
    """Returns what undoes it. Stock layers call other packages' kernels if those import, and are then no reference."""
    code = vars(sys.modules[type(model).__module__])
    kernels = {name: code[name] for name in _OTHERS_KERNELS if name in code}
    code.update({name: inspect.unwrap(function) for name, function in kernels.items()})
    return lambda: code.update(kernels)
