"""Sampling one turn at a time, so that a caller can put observations in between."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from grpo_lite.base.progress import Progress
from grpo_lite.model.packing import Tokens
from grpo_lite.model.policy import Policy
from grpo_lite.rollout.scheduler import Completion, completions_of
from grpo_lite.rollout.trajectory import Request, SamplingParams
from grpo_lite.rollout.unbatched import decode


class Turns(Protocol):
    """See `Scheduler`."""

    completions: list[Completion]
    decode_steps: int
    recomputed_tokens: int

    @property
    def idle(self) -> bool: ...

    @property
    def rows(self) -> int: ...

    def advance(self) -> list[Completion]: ...

    def finish(self, completion: Completion) -> None: ...

    def extend(self, completion: Completion, observation: Tokens) -> None: ...


class PlainTurns:
    """On the plain path: one episode at a time, whose earlier turns are computed again for each new one."""

    def __init__(self, policy: Policy, requests: Sequence[Request], params: SamplingParams, progress: Progress) -> None:
        self.policy, self.params, self.progress = policy, params, progress
        self.completions = completions_of(requests, params)
        self.waiting = list(self.completions)
        self.decode_steps = self.recomputed_tokens = self.rows = 0

    @property
    def idle(self) -> bool:
        return not self.waiting

    def advance(self) -> list[Completion]:
        completion = self.waiting.pop(0)
        uniforms = completion.uniforms[len(completion.logprobs) :][: completion.cap - completion.length]
        prompt, so_far = [*completion.prompt.tokens, completion.inputs[0]], completion.inputs[1:]
        (turn,) = decode(self.policy, prompt, np.stack([uniforms]), self.params, self.progress, so_far)
        self.decode_steps += turn.length
        self.recomputed_tokens += completion.length
        completion.inputs += turn.tokens
        completion.logprobs += turn.logprobs
        completion.mask += turn.mask
        completion.truncated = turn.truncated
        return [completion]

    def finish(self, completion: Completion) -> None:
        self.progress.done += 1

    def extend(self, completion: Completion, observation: Tokens) -> None:
        completion.inputs += observation
        completion.mask += [False] * len(observation)
        self.waiting.append(completion)
