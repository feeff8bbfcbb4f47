"""The sizes of some well-known models, for trials on random weights that need no download."""

import os
from typing import Any

import transformers

from grpo_lite.base.errors import InputError, suggest
from grpo_lite.model.source import load_config

SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
SHAPES = {
    "small": (256, 1024, 4, 4, 2, 8192),
    "SmolLM2-135M": (576, 1536, 30, 9, 3, 49152),
    "Qwen2.5-0.5B": (896, 4864, 24, 14, 2, 151936),
    "Qwen2.5-1.5B": (1536, 8960, 28, 12, 2, 151936),
    "Qwen2.5-3B": (2048, 11008, 36, 16, 2, 151936),
    "Qwen2.5-7B": (3584, 18944, 28, 28, 4, 152064),
    "Qwen3-1.7B": (2048, 6144, 28, 16, 8, 151936),
    "Qwen3-4B": (2560, 9728, 36, 32, 8, 151936),
    "Qwen3-8B": (4096, 12288, 36, 32, 8, 151936),
    "Qwen3.5-2B": (2048, 6144, 24, 8, 2, 248320),
    "Qwen3.5-4B": (2560, 9216, 32, 16, 4, 248320),
    "gemma-3-1b": (1152, 6912, 26, 4, 1, 262144),
    "gemma-4-E2B": (1536, 6144, 35, 8, 1, 262144),
    "LFM2.5-1.2B": (2048, 8192, 16, 32, 8, 65536),
}
# By how a name begins: the family, and what else differs from its config's defaults.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3.5-2B": ("qwen3_5_text", {"linear_num_value_heads": 16}),
    "Qwen3.5": ("qwen3_5_text", {}),
    "Qwen3": ("qwen3", {}),
    "SmolLM2": ("llama", {}),
    "gemma-3": ("gemma3_text", {"sliding_window": 512}),
    "gemma-4": (
        "gemma4_text",
        {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7, "num_kv_shared_layers": 20}
        | {"use_double_wide_mlp": True, "final_logit_softcapping": 30.0},
    ),
    "LFM2": ("lfm2", {"block_auto_adjust_ff_dim": False, "full_attn_idxs": [2, 5, 8, 10, 12, 14]}),
    "": ("qwen2", {}),
}


def config_like(model: str, **changes: int) -> Any:
    """Returns the shape of a model that a built-in recipe names, such as Qwen/Qwen2.5-7B-Instruct."""
    return shape_config(next(name for name in SHAPES if model.partition("/")[2].startswith(name)), **changes)


def shape_config(name: str, **changes: int) -> Any:
    """Returns the config named in `SHAPES`, or that of a model's folder. A bare size such as 1.5B is Qwen2.5's."""
    if os.path.isdir(name):
        return load_config(os.path.abspath(name))
    name = f"Qwen2.5-{name}" if f"Qwen2.5-{name}" in SHAPES else name
    if name not in SHAPES:
        raise InputError(f"'{name}' is neither a known shape nor a model's folder. {suggest(name, SHAPES)}")
    family, settings = next(entry for start, entry in FAMILIES.items() if name.startswith(start))
    sizes = dict(zip(SIZES.split(), SHAPES[name])) | settings | changes
    return transformers.AutoConfig.for_model(
        family, **sizes, tie_word_embeddings=name not in ("Qwen2.5-7B", "Qwen3-8B")
    )
