"""Rollouts: prompts in, groups of completions out."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence

import torch

from grpo_lite.base.choices import RolloutPlan
from grpo_lite.base.errors import RunError
from grpo_lite.base.progress import Progress
from grpo_lite.model.policy import Policy
from grpo_lite.rollout.cache import slab_bytes_for
from grpo_lite.rollout.decoder import Decoder
from grpo_lite.rollout.graphs import GraphChecks
from grpo_lite.rollout.scheduler import Completion, Scheduler
from grpo_lite.rollout.trajectory import Group, Request, Rollout, SamplingParams
from grpo_lite.rollout.turns import PlainTurns, Turns
from grpo_lite.rollout.unbatched import decoding_weights, sample_plain


class Sampler:
    """Nothing that a rollout allocates outlives it, unless its plan says to keep the decoder for the next one."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.graph_checks, self.progress = GraphChecks(), Progress()
        self.kept: Decoder | None = None

    def sample(self, requests: Sequence[Request], params: SamplingParams, plan: RolloutPlan) -> Rollout:
        if not requests:
            return Rollout([], 0)
        if not self.policy.paths.shared_prompts:
            rollout = sample_plain(self.policy, requests, params, plan, self.progress)
            _require_finite(completion.logprobs for group in rollout.groups for completion in group.completions)
            return rollout
        scheduler = self._schedule(requests, params, plan, lambda x: _single_turns(x, requests, params.group_size))
        size, trajectories = params.group_size, [completion.trajectory() for completion in scheduler.completions]
        groups = [
            Group(request.prompt, trajectories[at * size : (at + 1) * size]) for at, request in enumerate(requests)
        ]
        return Rollout(groups, scheduler.decode_steps, scheduler.recomputed_tokens)

    def play(
        self, requests: Sequence[Request], params: SamplingParams, plan: RolloutPlan, drive: Callable[[Turns], None]
    ) -> Rollout:
        """`drive` takes the completions through their turns, and keeps them: the result has no groups."""
        if not requests:
            return Rollout([], 0)
        turns: Turns
        if self.policy.paths.shared_prompts:
            turns = self._schedule(requests, params, plan, drive)
        else:
            with torch.no_grad(), decoding_weights(self.policy, plan):
                drive(turns := PlainTurns(self.policy, requests, params, self.progress))
            _require_finite(completion.logprobs for completion in turns.completions)
        return Rollout([], turns.decode_steps, turns.recomputed_tokens)

    @torch.inference_mode()
    def _schedule(
        self, requests: Sequence[Request], params: SamplingParams, plan: RolloutPlan, drive: Callable[[Scheduler], None]
    ) -> Scheduler:
        longest, itemsize = max(len(request.prompt) for request in requests), self.policy.hardware.dtype.itemsize
        one_completion = slab_bytes_for(self.policy.spec, itemsize, [longest - 1], [params.max_new_tokens])
        plan = dataclasses.replace(plan, slab_bytes=max(plan.slab_bytes, one_completion))
        decoder, self.kept = self.kept, None
        if not decoder or (decoder.params, decoder.plan) != (params, plan):
            if decoder:  # its memory must be back before the next one asks
                decoder = None
                self.policy.hardware.release()
            decoder = Decoder(self.policy, params, plan, self.graph_checks)

        drive(scheduler := Scheduler(decoder, requests, self.progress))
        if plan.keep and decoder.uses_graphs:
            self.kept = decoder
        _require_finite(completion.logprobs for completion in scheduler.completions)
        return scheduler


def _single_turns(scheduler: Scheduler, requests: Sequence[Request], size: int) -> None:
    group_of = {completion: at // size for at, completion in enumerate(scheduler.completions)}
    unfinished = [size] * len(requests)

    def finished(completion: Completion) -> None:
        at = group_of[completion]
        unfinished[at] -= 1
        if not unfinished[at] and (on_done := requests[at].on_done):
            members = scheduler.completions[at * size : (at + 1) * size]
            on_done(Group(requests[at].prompt, [member.trajectory() for member in members]))

    scheduler.run_single_turns(finished)


def _require_finite(logprobs: Iterable[list[float]]) -> None:
    if any(math.isnan(sum(row)) for row in logprobs):
        raise RunError(
            "The model's logits are not finite. Some models overflow in float16: set runtime.dtype=float32. "
            "Otherwise lower train.learning_rate."
        )
