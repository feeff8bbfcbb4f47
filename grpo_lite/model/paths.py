"""Which fast paths a policy takes. The start-up checks and timings decide, and nothing changes it afterwards."""

from dataclasses import dataclass

from grpo_kernels import Backend
from grpo_kernels.delta_rule import DeltaBackend


@dataclass(frozen=True)
class Paths:
    shared_prompts: (
        bool  # each prompt once, and the paged cache; otherwise the unbatched fallback, through the model's forward
    )
    fused_decoder: bool  # `fused_decoder.py` stands in for transformers' modules; needs `shared_prompts`
    loss_kernels: Backend = "torch"  # log-probs, k3 and the loss
    decode_kernels: Backend = "torch"  # attention, RoPE, norms and the activation while sampling
    chunked_head: bool = True  # otherwise the model's full logits, on the unbatched fallback
    fused_attention: bool = True
    dequantised_weights: bool = True  # for sampling, with the adapter merged in
    graphs: bool = False
    fused_optimizer: bool = True
    delta_kernels: DeltaBackend = "torch"  # the gated delta rule in prefill and in the update
