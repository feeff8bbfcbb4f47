"""The next plan to try after running out of memory; None at the floor."""

import dataclasses
import math

from grpo_lite.base.choices import GB, RolloutPlan, UpdatePlan


def smaller_rollout(plan: RolloutPlan) -> RolloutPlan | None:
    """Returns the next smaller plan, or None if there is none.

    A KV cache of 0 bytes means the least that works: one completion at the cap.
    """
    if plan.cache_bytes:  # by parts, since the overrun is usually small
        memory = max(0, plan.cache_bytes - max(GB // 16, plan.cache_bytes // 4))
        return dataclasses.replace(plan, cache_bytes=memory, keep=False)
    if not plan.split_products:
        return dataclasses.replace(plan, split_products=True)
    if plan.width == 1:
        return None
    width = plan.width // 2
    return RolloutPlan(
        width, min(width, math.ceil(plan.prompts / 2)), max(16, plan.prefill_tokens // 2), 0, split_products=True
    )


def smaller_update(plan: UpdatePlan, layers: int, gpu: bool) -> UpdatePlan | None:
    if plan.checkpointed_layers < layers:
        return dataclasses.replace(plan, checkpointed_layers=layers, head_chunk=min(plan.head_chunk, 128))
    if plan.micro_batch_tokens:  # 0 is one completion at a time
        tokens = plan.micro_batch_tokens // 2 if plan.micro_batch_tokens >= 512 else 0
        return dataclasses.replace(plan, micro_batch_tokens=tokens, head_chunk=max(16, plan.head_chunk // 2))
    if gpu and not plan.host_activations:
        return dataclasses.replace(plan, host_activations=True)
    return dataclasses.replace(plan, mlp_chunk=256) if plan.mlp_chunk != 256 else None
