"""What the two ways to sample a step's groups share. `rollout.selection` chooses between them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from grpo_lite.data.dataset import Example
from grpo_lite.engine.engine import Engine
from grpo_lite.rollout.trajectory import Group
from grpo_lite.task.scoring import ScoredGroup
from grpo_lite.task.task import Task
from grpo_lite.training.clock import Clock
from grpo_lite.training.metrics import Meter

TRAINING = 0  # names training's stream of random numbers; evaluation and SFT have others


@dataclass(frozen=True)
class StepGroups:
    sampled: list[ScoredGroup]  # every group that was scored in the step
    chosen: list[ScoredGroup]  # those to learn from
    metrics: dict[str, float] = field(default_factory=dict)  # in place of what a plain count over `sampled` gives
    # Means are taken over these, since a prompt that fails gets more completions. If there are none, over `sampled`.
    first_looks: list[ScoredGroup] = field(default_factory=list)


class GroupSampler(ABC):
    """It records the rows that it has had scored, so that none ever counts as held out."""

    def __init__(self, task: Task, engine: Engine, clock: Clock) -> None:
        self.task, self.engine, self.seed = task, engine, task.recipe.train.seed
        self.order, self.clock = task.dataset.order(self.seed), clock
        self.drawn: set[str] = set()  # `Row.question`s
        self.first_look_size = task.recipe.rollout.group_size  # the completions that every prompt gets

    @abstractmethod
    def sample(self, step: int, temperature: float, meter: Meter) -> StepGroups:
        """Samples and scores the groups for the update after `step`."""

    def batches_in(self, groups: Sequence[ScoredGroup]) -> float:
        """Returns how many batches of whole groups their completions would fill. The clock counts in those."""
        recipe = self.task.recipe
        return sum(len(group.lengths) for group in groups) / (recipe.train.prompts_per_step * recipe.rollout.group_size)

    def has_time_for_more(self, sampled: Sequence[ScoredGroup], meter: Meter) -> bool:
        """Whether another batch fits `train.time`, beside the update on the groups that were `sampled` already."""
        batches = self.batches_in(sampled)
        return self.clock.fits_batches(1 + 0.5 * batches, (meter.hardware.clock() - meter.began) / max(batches, 1))

    def roll_out(
        self, examples: Sequence[Example], seed: tuple[int, ...], step: int, temperature: float, meter: Meter
    ) -> list[Group]:
        """Samples a group to its end for each example of this process's share."""
        size = self.task.recipe.rollout.group_size
        rollout = self.task.rollout(self.engine, examples, size, seed, temperature=temperature, step=step)
        meter.count(rollout)
        return rollout.groups

    def score(self, examples: Sequence[Example], mine: Sequence[Group], step: int, meter: Meter) -> list[ScoredGroup]:
        self.drawn.update(example.question for example in examples)
        with meter.waiting_for_rewards():
            return self.task.score(self.engine, examples, mine, step)

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of the state, fit for JSON."""
        return {"drawn": sorted(self.drawn)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.drawn = set(state["drawn"])
