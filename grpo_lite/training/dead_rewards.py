"""A reward that gives no score in a whole step. The others alone, such as a length penalty, would teach harm."""

import dataclasses
import logging
import math
from collections import Counter

from grpo_lite.base.errors import RunError
from grpo_lite.rewards.rubric import Rubric
from grpo_lite.task.scoring import ScoredGroup

log = logging.getLogger(__name__)

MAX_STEPS = 3  # in a row


class DeadRewards:
    def __init__(self, rubric: Rubric) -> None:
        self.functions = [function for function in rubric.functions if function.reward.weight]
        self.steps: Counter[str] = Counter()  # for how many steps in a row each has been dead

    def find(self, groups: list[ScoredGroup]) -> bool:
        """Whether a reward has failed throughout this step's groups."""
        failed = {label for group in groups for label in group.failed}
        silent = [x for x in self.functions if all(score is None for group in groups for score in group.parts[x.label])]
        dead = [x.label for x in silent if x.label in failed or not x.abstains]
        self.steps = Counter({label: self.steps[label] + 1 for label in dead})
        for label in dead:
            log.warning("Reward %s scored no completion in this step, so the step makes no update.", label)
        return bool(dead)

    def stop_if_lasting(self) -> None:
        for label, steps in self.steps.items():
            if steps >= MAX_STEPS:
                raise RunError(
                    f"Reward {label} has scored no completion for {steps} steps in a row. Fix it or what it calls, "
                    "and try it with `grpo-lite check --sample 8`."
                )


def unscored(groups: list[ScoredGroup]) -> list[ScoredGroup]:
    return [dataclasses.replace(group, rewards=[math.nan] * len(group.rewards)) for group in groups]
