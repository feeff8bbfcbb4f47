"""What the planner chooses. None of it changes the samples or the gradient, beyond rounding."""

from dataclasses import dataclass

GB = 2**30  # as GPUs are sold


@dataclass(frozen=True)
class RolloutPlan:
    width: int  # most completions that decode at once
    prompts: int  # most prompts that they continue
    prefill_tokens: int
    cache_bytes: int  # for the cache's pages; dequantised weights borrow what no token needs
    keep: bool = False  # hold the KV cache's memory through the update, so that its CUDA graphs serve the next rollout
    split_products: bool = False  # multiply by a large NF4 weight in parts, in case bitsandbytes dequantises it


@dataclass(frozen=True)
class UpdatePlan:
    micro_batch_tokens: int
    head_chunk: int  # tokens whose logits exist at once
    checkpointed_layers: int
    host_activations: bool = False
    mlp_chunk: int = 0  # tokens that go through an MLP at once; 0 is all. It implies that every layer is checkpointed.


@dataclass(frozen=True)
class Choices:
    rollout: RolloutPlan
    evaluation: RolloutPlan
    update: UpdatePlan
    host_embeddings: bool = False
    host_optimizer: bool = False
