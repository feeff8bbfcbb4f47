"""From sampled groups to their rewards."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo_lite.data.dataset import Example
from grpo_lite.environments.episode_runner import with_text_added
from grpo_lite.objective import flat_groups, group_advantages, group_levels
from grpo_lite.replies.chat_format import ChatFormat
from grpo_lite.rewards.reward_function import RewardInput, Score
from grpo_lite.rewards.rubric import Rubric
from grpo_lite.rollout.trajectory import Group


@dataclass(frozen=True)
class ScoredGroup:
    """The numbers are known to every process; `group` and `inputs` only to the one that sampled them."""

    rewards: list[float]  # NaN where nothing scored the completion
    parts: dict[str, list[Score]]  # by reward function
    lengths: list[int]
    truncated: list[bool]
    logged: dict[str, float]  # metrics that the reward functions reported
    group: Group | None = None
    inputs: Sequence[RewardInput] = ()
    counts: Sequence[Mapping[str, int]] = ()  # of what happened in each episode
    failed: Sequence[str] = ()  # the rewards that failed on the whole group, which is then not scored
    surprisal: float = 0.0  # the sum of -logp over its sampled tokens

    def teaches(self, mask_truncated: bool) -> bool:
        """Whether any completion with an advantage is left in the loss."""
        advantages = group_advantages(reward_matrix([self]))[0].tolist()
        return any(advantage and not (mask_truncated and cut) for advantage, cut in zip(advantages, self.truncated))

    @property
    def flat(self) -> bool:
        """Whether its rewards are all equal, so that every advantage is 0."""
        return bool(flat_groups(reward_matrix([self])))

    @property
    def level(self) -> float:
        """Where its mean reward lies, from its worst at 0 to its best at 1."""
        return group_levels(reward_matrix([self])).item()


def known(scores: Sequence[Score]) -> list[float]:
    """Leaves out the completions that were not scored."""
    return [score for score in scores if score is not None and not math.isnan(score)]


def reward_matrix(groups: Sequence[ScoredGroup]) -> Tensor:
    """Returns a row for each group. That of a smaller group ends in NaN, like completions that were not scored."""
    rows = [torch.tensor(group.rewards, dtype=torch.float64) for group in groups]
    return pad_sequence(rows, batch_first=True, padding_value=math.nan)


def reward_inputs(chat_format: ChatFormat, example: Example, group: Group) -> list[RewardInput]:
    """Reads each completion of a group, and returns what the reward functions are told about it."""
    row, prompter = example.row, chat_format.prompter
    if not group.episodes:
        opening, seen = chat_format.opening_of(example.tokens, row.prompt), prompter.messages(row.prompt, row.templated)
        return [
            RewardInput(row, chat_format.read(x.tokens, opening, row.variables, x.truncated), x.tokens, seen)
            for x in group.completions
        ]
    inputs = []
    for episode in group.episodes:
        row = with_text_added(example.row, episode.added_to_prompt)
        inputs.append(
            RewardInput(
                row,
                episode.reply,
                tokens=episode.trajectory.tokens[episode.head :],
                seen=prompter.messages(row.prompt, row.templated) + episode.messages[:-1],
                messages=episode.messages,
                environment=episode.snapshot,
                environment_reward=episode.reward,
                failed=bool(episode.failure),
            )
        )
    return inputs


def score_groups(
    rubric: Rubric, groups: Sequence[Group], inputs: Sequence[Sequence[RewardInput]], step: int, with_metric: bool
) -> list[ScoredGroup]:
    """The rewards get all groups in one call if those are of one size, and otherwise a call for each."""
    sizes = {len(group.completions) for group in groups} or {1}
    if len(sizes) > 1:
        return [score_groups(rubric, [group], [x], step, with_metric)[0] for group, x in zip(groups, inputs)]
    (size,) = sizes
    scores = rubric.score([x for of_group in inputs for x in of_group], size, step, with_metric)
    scored = []
    for at, group in enumerate(groups):
        span = slice(at * size, (at + 1) * size)
        scored.append(
            ScoredGroup(
                rewards=scores.totals[span],
                parts={label: part[span] for label, part in scores.parts.items()},
                lengths=[completion.length for completion in group.completions],
                truncated=[completion.truncated for completion in group.completions],
                surprisal=-sum(sum(completion.logprobs) for completion in group.completions),
                logged=scores.metrics,
                failed=scores.failed[at],
                group=group,
                inputs=inputs[at],
                counts=[episode.counts for episode in group.episodes],
            )
        )
    return scored
