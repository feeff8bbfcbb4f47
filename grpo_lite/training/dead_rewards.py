"""A reward that gives no score in a whole step or group. The others alone, such as a length penalty, teach harm."""

import dataclasses
import logging
import math
from collections import Counter
from collections.abc import Sequence

from grpo_lite.base.errors import RunError
from grpo_lite.rewards.rubric import Rubric
from grpo_lite.rewards.trial import Trial
from grpo_lite.task.scoring import ScoredGroup

log = logging.getLogger(__name__)

MAX_STEPS = 3  # in a row


class DeadRewards:
    def __init__(self, rubric: Rubric, trials: Sequence[Trial]) -> None:
        self.functions = [function for function in rubric.functions if function.reward.weight]
        self.steps: Counter[str] = Counter()  # for how many steps in a row each has been dead
        scored_all = {trial.label for trial in trials if None not in trial.blank}
        self.expected = [x.label for x in self.functions if x.worker and x.label in scored_all and not x.abstains]
        self.reported: set[str] = set()

    def find(self, groups: list[ScoredGroup]) -> bool:
        """Whether a reward has failed throughout this step's groups."""
        failed = {label for group in groups for label in group.failed}
        silent = [x for x in self.functions if all(score is None for group in groups for score in group.parts[x.label])]
        dead = [x.label for x in silent if x.label in failed or not x.abstains]
        self.steps = Counter({label: self.steps[label] + 1 for label in dead})
        for label in dead:
            log.warning("Reward %s scored no completion in this step, so the step makes no update.", label)
        return bool(dead)

    def without_failed(self, groups: list[ScoredGroup]) -> list[ScoredGroup]:
        """Takes the rewards off each group on which a function that scored everything in the trial gave no score."""
        return [unscored([group])[0] if self._has_failed(group) else group for group in groups]

    def _has_failed(self, group: ScoredGroup) -> bool:
        silent = {label for label, scores in group.parts.items() if all(score is None for score in scores)}
        if any(x.abstains and x.label not in silent for x in self.functions):
            return False  # the row belongs to another task of a mix
        failed = [label for label in self.expected if label in silent]
        for label in failed:
            if label not in self.reported:
                self.reported.add(label)
                log.warning(
                    "Reward %s scored no completion of a group, so nothing is learned from such groups. "
                    "If it is not meant for every row, let it return 0 for the others.",
                    label,
                )
        return bool(failed)

    def stop_if_lasting(self) -> None:
        for label, steps in self.steps.items():
            if steps >= MAX_STEPS:
                raise RunError(
                    f"Reward {label} has scored no completion for {steps} steps in a row. Fix it or what it calls, "
                    "and try it with `grpo-lite check RECIPE --sample 8`."
                )


def unscored(groups: list[ScoredGroup]) -> list[ScoredGroup]:
    return [dataclasses.replace(group, rewards=[math.nan] * len(group.rewards)) for group in groups]
