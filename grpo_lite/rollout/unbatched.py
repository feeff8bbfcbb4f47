"""Decoding through the model's own cache, for architectures that the shared-prompt path cannot serve."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from transformers import Cache

from grpo_lite.base.choices import RolloutPlan
from grpo_lite.base.progress import Progress
from grpo_lite.model.packing import Tokens
from grpo_lite.model.policy import Policy
from grpo_lite.rollout.sampling import choose
from grpo_lite.rollout.trajectory import Group, Request, Rollout, SamplingParams, Trajectory
from grpo_lite.rollout.weights import DecodingWeights


@torch.no_grad()
def sample_plain(
    policy: Policy, requests: Sequence[Request], params: SamplingParams, plan: RolloutPlan, progress: Progress
) -> Rollout:
    """One prompt at a time, so that rows need no padding. The slab holds only dense copies."""
    groups, steps, members = [], 0, range(params.group_size)
    with decoding_weights(policy, plan):
        for request in requests:
            groups.append(Group(request.prompt, []))
            for at in members[:: plan.width]:
                uniforms = [request.uniforms(member, params.max_new_tokens) for member in members[at : at + plan.width]]
                completions = decode(policy, request.prompt, np.stack(uniforms), params, progress)
                progress.done += len(completions)
                groups[-1].completions.extend(completions)
                steps += max(completion.length for completion in completions)
    return Rollout(groups, steps)


def decoding_weights(policy: Policy, plan: RolloutPlan) -> AbstractContextManager[None]:
    dtype = policy.hardware.dtype
    slab = torch.empty(plan.slab_bytes // dtype.itemsize, dtype=dtype, device=policy.hardware.device)
    weights = DecodingWeights(policy, slab, plan.split_products)
    weights.refresh(0)
    return weights.in_stock_layers()


def decode(
    policy: Policy, prompt: Tokens, draws: np.ndarray, params: SamplingParams, progress: Progress, so_far: Tokens = ()
) -> list[Trajectory]:
    """A completion for each row of `draws`, and no longer than it. It continues the prompt and then `so_far`."""
    model, members = policy.stock_model(), range(len(draws))
    accepted = inspect.signature(model.forward).parameters
    cache_name = next((name for name in ("cache", "past_key_values", "cache_params") if name in accepted), None)
    options: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
    uniforms, ids = torch.from_numpy(draws).to(policy.hardware.device), policy.tensor([[*prompt, *so_far]] * len(draws))
    tokens: list[list[int]] = [[] for _ in members]
    logprobs: list[list[float]] = [[] for _ in members]
    rows = list(range(len(members)))
    for step in range(draws.shape[1]):
        output = model(input_ids=ids, use_cache=True, **options)
        chosen, logp = choose(output.logits[:, -1].float(), uniforms[rows, step : step + 1], params)
        for row, token, value in zip(rows, chosen[:, 0].tolist(), logp[:, 0].tolist()):
            tokens[row].append(token)
            logprobs[row].append(value)
        progress.tokens += len(rows)
        if progress.on_tokens:
            progress.on_tokens([*so_far, *tokens[0]])
        running = [at for at, row in enumerate(rows) if not params.stops(tokens[row])]
        if not running:
            break
        cache = next((value for value in output.values() if isinstance(value, Cache)), None)
        if cache is None or cache_name is None:  # nothing to carry over: run the whole sequence again
            ids = torch.cat((ids, chosen), dim=1)[running]
        else:
            if len(running) < len(rows):
                cache.reorder_cache(policy.tensor(running))
            ids, options[cache_name] = chosen[running], cache
        rows = [rows[at] for at in running]
    return [Trajectory.single_turn(row, values, not params.stops(row)) for row, values in zip(tokens, logprobs)]
