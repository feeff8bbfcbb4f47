"""A model as a list of layer descriptions. The decoder, the cache, the planner and the self-checks read this alone."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from grpo_kernels.delta_rule import CHUNK
from grpo_lite.base.errors import InputError
from grpo_lite.model.families import FUSED_FAMILIES, has_fused_decoder
from grpo_lite.model.source import find_layers, find_linears, left_unquantised, linear_shape, per_layer_embeddings


@dataclass(frozen=True)
class Attention:
    """A mixer that keeps a key and a value for every token."""

    heads: int
    key_heads: int
    head_size: int
    value_size: int
    scale: float
    softcap: float | None = None
    window: int | None = None
    shares: int | None = None  # the earlier layer whose keys and values it reads, having none of its own

    @property
    def state_per_token(self) -> int:
        return self.key_heads * (self.head_size + self.value_size) if self.shares is None else 0


@dataclass(frozen=True)
class Recurrence:
    """A mixer that keeps a state of fixed size for every sequence: a convolution, then perhaps a delta rule."""

    channels: int
    width: int
    heads: int = 0  # of the gated delta rule
    key_heads: int = 0
    key_size: int = 0
    value_size: int = 0

    @property
    def matrix_elements(self) -> int:
        return self.heads * self.key_size * self.value_size

    def state_bytes(self, itemsize: int) -> int:
        """Returns the convolution's last inputs, and the delta rule's matrices, which are in fp32."""
        return (self.width - 1) * self.channels * itemsize + 4 * self.matrix_elements


@dataclass(frozen=True)
class Layer:
    """Sizes are counts of elements, not bytes."""

    mixer: Attention | Recurrence
    mlp: int  # the widest activation of one token
    mlp_saved: int  # tensors of that width that the stock layer keeps for its backward pass
    normed: int  # elements of one token that pass through the layer's norms


@dataclass(frozen=True)
class ModelSpec:
    family: str
    layers: tuple[Layer, ...]
    hidden: int
    vocabulary: int
    linears: dict[str, tuple[int, int]]  # outputs and inputs, by name; the head is not among them
    unquantised: frozenset[str]  # those that a checkpoint in 4 bits keeps in 16
    other: int  # elements in embeddings, head, norms and biases
    untied_embeddings: int  # the part of `other` that can stay in host memory
    per_layer_embeddings: int  # the part of `other` that always does
    per_layer_inputs: int  # elements that they give for one token
    fused_decoder: bool  # `fused_decoder.py` can stand in for its layers
    not_shared: str | None  # what rules out the shared-prompt path at any length
    rope_changes_at: int | None  # the length past which every position is encoded differently

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def state_per_token(self) -> int:
        return sum(attention.state_per_token for attention in self.attentions)

    @property
    def recurrences(self) -> list[Recurrence]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Recurrence)]

    @property
    def gated_attention(self) -> bool:
        return self.fused_decoder and FUSED_FAMILIES[self.family].gated_attention

    @property
    def has_delta_rule(self) -> bool:
        return any(mixer.heads for mixer in self.recurrences)

    @property
    def padding(self) -> int:
        """In an update, a sequence takes the memory of a whole multiple of this many tokens."""
        return CHUNK if self.has_delta_rule else 1

    def sequence_bytes(self, itemsize: int) -> int:
        """Returns the size of one sequence's recurrent state."""
        return sum(mixer.state_bytes(itemsize) for mixer in self.recurrences)

    @property
    def linear_sizes(self) -> list[int]:
        return [outputs * inputs for outputs, inputs in self.linears.values()]

    def attention(self, layer: int) -> Attention:
        mixer = self.layers[layer].mixer
        assert isinstance(mixer, Attention)
        return mixer

    def why_not_shared(self, longest: int) -> str | None:
        """Returns what rules out the shared-prompt path for sequences of up to `longest` tokens."""
        if self.rope_changes_at and longest > self.rope_changes_at:
            return "its position encoding changes with the length of the batch"
        return self.not_shared


def read_spec(model: Any) -> ModelSpec:
    """Reads the spec off transformers' model, which needs no weights: see `source.skeleton`."""
    config, linears, blocks = model.config.get_text_config(), find_linears(model), find_layers(model)
    if not linears or not blocks:
        raise InputError(f"model.name: a {config.model_type} model has no linear layers to put an adapter on.")
    kinds = getattr(config, "layer_types", None) or [None] * len(blocks)
    # Gemma 4's head size is not the same in all layers, and its last layers share earlier ones' keys and values.
    configs = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config] * len(blocks)
    owners = len(blocks) - (getattr(config, "num_kv_shared_layers", None) or 0)
    last_owner = {kind: at for at, kind in enumerate(kinds[:owners])}
    layers = tuple(
        _read_layer(configs[at], block, kind, last_owner.get(kind) if at >= owners else None)
        for at, (block, kind) in enumerate(zip(blocks, kinds))
    )

    fused_decoder, not_shared = has_fused_decoder(model.config), None
    other_kinds = set(kinds) - {None, "full_attention", "sliding_attention"}
    if other_kinds and not (
        fused_decoder and FUSED_FAMILIES[config.model_type].recurrent and other_kinds != set(kinds)
    ):
        not_shared = f"it has {', '.join(sorted(other_kinds))} layers"
    if not (fused_decoder or model.is_backend_compatible()):
        not_shared = "its attention cannot be replaced"
    rope = getattr(config, "rope_parameters", None) or {}
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    linear_weights = {module.weight for module in linears.values()}
    per_layer = per_layer_embeddings(model)
    return ModelSpec(
        family=config.model_type,
        layers=layers,
        hidden=config.hidden_size,
        vocabulary=len(head),
        linears={name: linear_shape(module) for name, module in linears.items()},
        unquantised=left_unquantised(model, linears),
        other=sum(parameter.numel() for parameter in model.parameters() if parameter not in linear_weights),
        untied_embeddings=0 if embeddings is head else embeddings.numel(),
        per_layer_embeddings=per_layer.weight.numel() if per_layer else 0,
        per_layer_inputs=per_layer.embedding_dim if per_layer else 0,
        fused_decoder=fused_decoder,
        not_shared=not_shared,
        rope_changes_at=rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None,
    )


def _read_layer(config: Any, block: nn.Module, kind: str | None, shares: int | None) -> Layer:
    mixer = _read_recurrence(config, kind) or _read_attention(config, block, kind, shares)
    inputs = [linear_shape(module)[1] for module in block.modules() if isinstance(module, nn.Linear | Conv1D)]
    expert_size = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None) or 0
    experts = (getattr(config, "num_experts_per_tok", None) or 0) * expert_size

    # A norm that is narrower than the hidden state is applied to each head.
    all_heads = mixer.heads * (mixer.head_size if isinstance(mixer, Attention) else mixer.value_size)
    norms = [module for module in block.modules() if "Norm" in type(module).__name__]
    widths = [weight.numel() for module in norms for weight in list(module.parameters())[:1]]
    normed = sum(width if width == config.hidden_size else all_heads for width in widths)
    return Layer(
        mixer,
        mlp=max(inputs, default=config.hidden_size) + experts,
        mlp_saved=5 if getattr(config, "activation_function", None) == "gelu_new" else 4,
        normed=normed or 2 * config.hidden_size,
    )


def _read_recurrence(config: Any, kind: str | None) -> Recurrence | None:
    if kind == "conv":
        return Recurrence(config.hidden_size, getattr(config, "conv_L_cache", 4))
    if kind == "linear_attention" and hasattr(config, "linear_num_value_heads"):
        heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
        key_size, value_size = config.linear_key_head_dim, config.linear_value_head_dim
        channels = 2 * key_heads * key_size + heads * value_size
        return Recurrence(channels, config.linear_conv_kernel_dim, heads, key_heads, key_size, value_size)
    return None


def _read_attention(config: Any, block: nn.Module, kind: str | None, shares: int | None) -> Attention:
    """The attention module knows best, where it says: it has applied its family's defaults to the config."""
    module = next((inner for inner in block.modules() if "Attention" in type(inner).__name__), None)

    def setting(*names: str) -> Any:
        found = (getattr(source, name, None) for name in names for source in (module, config))
        return next((value for value in found if value), None)

    heads = setting("num_attention_heads") or 1
    head_size = setting("qk_head_dim", "head_dim") or config.hidden_size // heads
    # Llama ignores a window in its config. Elsewhere, one without layer types covers every layer.
    slides = kind == "sliding_attention" or (kind is None and config.model_type != "llama")
    return Attention(
        heads=heads,
        key_heads=setting("num_key_value_heads") or heads,
        head_size=head_size,
        value_size=setting("v_head_dim") or head_size,
        scale=getattr(module, "scaling", None) or head_size**-0.5,
        softcap=setting("attn_logit_softcapping"),
        window=setting("sliding_window") if slides else None,
        shares=shares,
    )
