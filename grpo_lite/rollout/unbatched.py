"""The fallback for architectures that the paged KV cache cannot serve: transformers' own cache, a prompt at a time."""

import inspect
import itertools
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
from grpo_lite.rollout.sampling import sample_tokens
from grpo_lite.rollout.scheduler import Completion, completions_of
from grpo_lite.rollout.trajectory import Request, SamplingParams, Trajectory
from grpo_lite.rollout.weights import DecodingWeights


class UnbatchedScheduler:
    """A prompt's completions decode together, so rows need no padding. Episodes go one at a time.

    No cache is kept between turns: an episode's earlier turns are computed again for each new one.
    """

    def __init__(
        self, policy: Policy, requests: Sequence[Request], params: SamplingParams, width: int, progress: Progress
    ) -> None:
        self.policy, self.params, self.progress = policy, params, progress
        self.width = 1 if params.episodic else width
        self.completions = completions_of(requests, params)
        self.waiting = list(self.completions)
        self.decode_steps = self.recomputed_tokens = self.rows = 0

    @property
    def idle(self) -> bool:
        return not self.waiting

    def advance(self) -> list[Completion]:
        """Decodes a whole turn for the next few completions that are alike so far."""
        first = self.waiting[0]
        alike = (x for x in self.waiting if (x.prompt, x.inputs, x.cap) == (first.prompt, first.inputs, first.cap))
        batch = list(itertools.islice(alike, self.width))
        self.waiting = [completion for completion in self.waiting if completion not in batch]
        draws = np.stack([x.uniforms[len(x.logprobs) :][: x.cap - x.length] for x in batch])
        prompt, so_far = [*first.prompt.tokens, first.inputs[0]], first.inputs[1:]
        turns = decode(self.policy, prompt, draws, self.params, self.progress, so_far)
        self.decode_steps += max(turn.length for turn in turns)
        for completion, turn in zip(batch, turns):
            self.recomputed_tokens += completion.length
            completion.inputs += turn.tokens
            completion.logprobs += turn.logprobs
            completion.mask += turn.mask
            completion.truncated = turn.truncated
        return batch

    def finish(self, completion: Completion) -> None:
        self.progress.done += 1

    def extend(self, completion: Completion, observation: Tokens) -> None:
        completion.inputs += observation
        completion.mask += [False] * len(observation)
        self.waiting.append(completion)


def decoding_weights(policy: Policy, plan: RolloutPlan) -> AbstractContextManager[None]:
    dtype = policy.hardware.dtype
    memory = torch.empty(plan.cache_bytes // dtype.itemsize, dtype=dtype, device=policy.hardware.device)
    weights = DecodingWeights(policy, memory, plan.split_products)
    weights.refresh(0)
    return weights.in_transformers_modules()


def decode(
    policy: Policy, prompt: Tokens, draws: np.ndarray, params: SamplingParams, progress: Progress, so_far: Tokens = ()
) -> list[Trajectory]:
    """Continues the prompt and then `so_far`, once for each row of random numbers in `draws`."""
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
        chosen, logp = sample_tokens(output.logits[:, -1].float(), uniforms[rows, step : step + 1], params)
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
