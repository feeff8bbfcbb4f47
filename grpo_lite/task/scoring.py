"""Scoring a rollout. Each process scores the groups that it sampled, and learns the others' numbers."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_lite.base.distributed import World
from grpo_lite.base.progress import Progress
from grpo_lite.data.dataset import Example
from grpo_lite.data.prompts import Prompter
from grpo_lite.environments.episode_runner import Player, with_text_added
from grpo_lite.objective import flat_groups, group_advantages
from grpo_lite.rewards.reward_function import Attempt, Score
from grpo_lite.rewards.rubric import Rubric
from grpo_lite.rollout.trajectory import Group


@dataclass(frozen=True)
class ScoredGroup:
    """The numbers are known to every process; `group` and `attempts` only to the one that sampled them."""

    rewards: list[float]  # NaN where nothing scored the completion
    parts: dict[str, list[Score]]
    lengths: list[int]
    truncated: list[bool]
    logged: dict[str, float]
    group: Group | None = None
    attempts: Sequence[Attempt] = ()
    counts: Sequence[Mapping[str, int]] = ()  # of what happened in each episode

    def teaches(self, mask_truncated: bool) -> bool:
        """Whether any completion with an advantage is left in the loss."""
        advantages = group_advantages(reward_matrix([self]))[0].tolist()
        return any(advantage and not (mask_truncated and cut) for advantage, cut in zip(advantages, self.truncated))

    @property
    def flat(self) -> bool:
        return bool(flat_groups(reward_matrix([self])))


def reward_matrix(groups: Sequence[ScoredGroup]) -> Tensor:
    return torch.tensor([group.rewards for group in groups], dtype=torch.float64)


@dataclass(frozen=True)
class Scorer:
    prompter: Prompter
    rubric: Rubric
    world: World
    player: Player | None = None
    progress: Progress = dataclasses.field(default_factory=Progress)

    def _attempts(self, example: Example, group: Group) -> list[Attempt]:
        if not group.episodes:
            return [
                Attempt(example.row, example.opening + self.prompter.decode(x.tokens), x.tokens)
                for x in group.completions
            ]
        return [
            Attempt(
                with_text_added(example.row, x.added_to_prompt),
                x.reply,
                x.trajectory.tokens[x.head :],
                x.messages,
                x.snapshot,
                x.reward,
                bool(x.failure),
            )
            for x in group.episodes
        ]

    def begin(self, examples: Sequence[Example], step: int, at: int, group: Group) -> None:
        """Lets slow rewards start on one group."""
        if self.rubric.ahead:
            self.rubric.begin(self._attempts(examples[at], group), step)

    def score(
        self, examples: Sequence[Example], groups: Sequence[Group], step: int, with_metric: bool = False
    ) -> list[ScoredGroup]:
        """One for each of `examples`, given the `groups` of this process's share of them."""
        attempts = [
            attempt
            for example, group in zip(self.world.share_of(examples), groups, strict=True)
            for attempt in self._attempts(example, group)
        ]
        size = len(groups[0].completions) if groups else 1
        self.progress.begin("scoring", len(attempts))
        scores, mine = self.rubric.score(attempts, size, step, with_metric), []
        self.progress.end()
        for at, group in enumerate(groups):
            span = slice(at * size, (at + 1) * size)
            mine.append(
                ScoredGroup(
                    rewards=scores.totals[span],
                    parts={label: part[span] for label, part in scores.parts.items()},
                    lengths=[completion.length for completion in group.completions],
                    truncated=[completion.truncated for completion in group.completions],
                    logged=scores.metrics,
                    group=group,
                    attempts=attempts[span],
                    counts=[episode.counts for episode in group.episodes],
                )
            )
        everyone = self.world.gather([dataclasses.replace(scored, group=None, attempts=()) for scored in mine])
        for at, scored in zip(self.world.share_of(range(len(examples))), mine):
            everyone[at] = scored
        return everyone
