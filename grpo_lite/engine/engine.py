"""Sampling and updating within a plan: running out of memory and overflow are handled here, not in the trainer."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from grpo_lite.base.choices import Choices
from grpo_lite.base.distributed import World
from grpo_lite.base.errors import RunError
from grpo_lite.base.fallbacks import fall_back
from grpo_lite.base.hardware import is_out_of_memory
from grpo_lite.checks.timings import Timings
from grpo_lite.engine.forward_backward import SUMS, Sample, accumulate
from grpo_lite.engine.optimizer import LossScale, Optimizer
from grpo_lite.model.packing import Tokens
from grpo_lite.model.policy import Policy
from grpo_lite.objective import Objective
from grpo_lite.planner.shrinking import smaller_rollout, smaller_update
from grpo_lite.rollout.sampler import Sampler
from grpo_lite.rollout.trajectory import Group, Request, Rollout, SamplingParams, Trajectory
from grpo_lite.rollout.turns import Turns

log = logging.getLogger(__name__)

T = TypeVar("T")
Phase = Literal["rollout", "evaluation", "update"]

MAX_SKIPPED = 5


@dataclass(frozen=True)
class Gradient:
    """What one pass over a step's samples found. The gradient itself is in `policy.adapter.grad`."""

    sums: dict[str, float]
    norm: float


@dataclass(eq=False)
class Engine:
    policy: Policy
    choices: Choices
    optimizer: Optimizer
    timings: Timings = field(default_factory=dict)  # that chose the policy's paths
    world: World = field(default_factory=World)
    skipped: int = 0

    def __post_init__(self) -> None:
        self.loss_scale = LossScale.for_dtype(self.policy.hardware.dtype)
        self.sampler = Sampler(self.policy)
        self.progress = self.sampler.progress

    def rollout(
        self,
        prompts: Sequence[Tokens],
        params: SamplingParams,
        seed: tuple[int, ...],
        phase: Phase = "rollout",
        on_done: Callable[[int, Group], None] | None = None,
    ) -> Rollout:
        """A group for each prompt of this process's share. `on_done` may get one early, with its prompt's number."""
        requests = [
            Request(prompt, (*seed, at), on_done=functools.partial(on_done, at) if on_done else None)
            for at, prompt in enumerate(prompts)
        ]
        return self.sample(self.world.share_of(requests), params, phase)

    def sample(self, requests: Sequence[Request], params: SamplingParams, phase: Phase = "rollout") -> Rollout:
        self.policy.adapter.drop_grad()
        self.policy.hardware.release()
        count = len(requests) * params.group_size
        return self._within_memory(phase, count, lambda plan: self.sampler.sample(requests, params, plan))

    def play(
        self,
        requests: Callable[[], Sequence[Request]],
        drive: Callable[[Turns], None],
        params: SamplingParams,
        phase: Phase,
    ) -> Rollout:
        """Episodes. `requests` is asked again after running out of memory, for what is left to do."""
        self.policy.adapter.drop_grad()
        self.policy.hardware.release()
        count = sum(len(request.starts or ()) for request in requests())
        return self._within_memory(phase, count, lambda plan: self.sampler.play(requests(), params, plan, drive))

    def gradient(self, samples: Sequence[Sample], objective: Objective, temperature: float) -> Gradient:
        """Summed over all processes. A float16 overflow is redone at a lower scale: rollouts cost too much to drop."""
        while True:
            sums = self._within_memory(
                "update",
                len(samples),
                lambda plan: accumulate(
                    self.policy, samples, objective, temperature, plan, self.loss_scale.value, self.progress
                ),
            )
            self.world.sum_(self.policy.adapter.grad)
            totals = dict(zip(SUMS, self.world.sum_(sums).tolist()))
            norm = self.optimizer.grad_norm(self.loss_scale.value)
            if math.isfinite(norm) or not self.loss_scale.back_off():
                return Gradient(totals, norm)

    def apply(self, gradient: Gradient, rate: float) -> None:
        """One optimizer step. A non-finite gradient is dropped, and a zero one does not move the weights either."""
        if not math.isfinite(gradient.norm):
            self.skipped += 1
            if self.skipped >= MAX_SKIPPED:
                raise RunError(
                    f"The gradient was not finite {MAX_SKIPPED} times in a row; none reached the weights. "
                    "Set runtime.dtype=float32, or lower train.learning_rate."
                )
            log.warning("The gradient is not finite: skipping this update.")
        elif gradient.norm > 0:
            self.optimizer.step(rate, gradient.norm, self.loss_scale.value)
            self.loss_scale.note_success()
            self.skipped = 0

    def rehearse(self, prompt_tokens: int, new_tokens: int) -> None:
        """Runs the largest micro-batch now, so that a card that is too small shows it at once and not hours in."""
        count = max(1, (self.choices.update.micro_batch_tokens - prompt_tokens) // new_tokens)
        completion = Trajectory.single_turn([0] * new_tokens)
        samples = [Sample([0] * prompt_tokens, completion, 0.0, 1.0) for _ in range(count)]
        self._within_memory(
            "update", count, lambda plan: accumulate(self.policy, samples, Objective(beta=0), 1.0, plan)
        )

    def _within_memory(self, phase: Phase, completions: int, work: Callable[[Any], T]) -> T:
        """Runs `work` with the phase's plan, and again with a smaller one while it runs out of memory."""
        hardware = self.policy.hardware
        while True:
            self.progress.begin(phase, completions)
            try:
                result = work(getattr(self.choices, phase))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            else:
                hardware.release()
                return result
            finally:
                self.progress.end()
            self._shrink(phase)
            hardware.release(collect=True)  # only out here: the exception held the failed attempt's tensors

    def _shrink(self, phase: Phase) -> None:
        if self.sampler.kept:
            fall_back(f"Out of memory in the {phase}: no longer keeping the cache between rollouts.")
            self.sampler.kept = None
            self.choices = dataclasses.replace(
                self.choices, rollout=dataclasses.replace(self.choices.rollout, keep=False)
            )
            return
        plan, layers = getattr(self.choices, phase), len(self.policy.spec.layers)
        smaller = (
            smaller_update(plan, layers, self.policy.hardware.cuda) if phase == "update" else smaller_rollout(plan)
        )
        if smaller is None:
            raise RunError(
                f"Out of memory in the {phase}, even with the smallest plan. Close other programs on the card, "
                "raise runtime.memory, or lower rollout.max_new_tokens."
            )
        fall_back(f"Out of memory in the {phase}: redoing it with {smaller}.")
        self.choices = dataclasses.replace(self.choices, **{phase: smaller})  # type: ignore[arg-type]
