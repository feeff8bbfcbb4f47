"""The learning rate and the temperature, where a recipe leaves them at `auto`. docs/algorithms.md has the evidence."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from grpo_lite.engine.optimizer import learning_rate
from grpo_lite.recipe.schema import Recipe
from grpo_lite.task.scoring import ScoredGroup, known

MOVE = 3.0  # nats by which a step is to move a completion's log-prob: see `Gradient.sensitivity`
HIGHEST_RATE = 1e-3
SETTLING_STEPS = 20  # after about so many, the move shrinks with the square root of the step
# The temperature rises after a step whose completions are alike in both of these ways.
LOWEST_SURPRISAL = 0.3  # nats a sampled token
MOST_WITH_ONE_REWARD = 0.75  # the share of completions that have the commonest reward
TEMPERATURE_STEP, HIGHEST_TEMPERATURE = 0.1, 1.0


@dataclass
class Tuning:
    """What a run has measured of itself. It is saved with each checkpoint."""

    sensitivity: float = 0.0  # a running mean of `Gradient.sensitivity`
    warmings: int = 0  # steps whose samples were too alike to teach

    def temperature(self, recipe: Recipe) -> float:
        if recipe.rollout.temperature != "auto":
            return recipe.rollout.temperature
        return min(round(recipe.rollout.first_temperature + self.warmings * TEMPERATURE_STEP, 6), HIGHEST_TEMPERATURE)

    def note_samples(self, groups: Sequence[ScoredGroup]) -> None:
        """The temperature never falls, since that alone would raise the reward and look like learning."""
        tokens = sum(sum(group.lengths) for group in groups)
        read_alike = sum(group.surprisal for group in groups) < LOWEST_SURPRISAL * tokens
        rewards = Counter(reward for group in groups for reward in known(group.rewards))
        score_alike = max(rewards.values(), default=0) > MOST_WITH_ONE_REWARD * rewards.total()
        self.warmings += read_alike and score_alike

    def learning_rate(self, recipe: Recipe, step: int, sensitivity: float, time_gone: float = 0.0) -> float:
        """Returns the rate for `step`, counted from 1, whose gradient has this `sensitivity`."""
        settings = recipe.train
        if 0 < sensitivity < math.inf:
            self.sensitivity += (sensitivity - self.sensitivity) * (0.25 if self.sensitivity else 1)
        if settings.learning_rate != "auto":
            peak = settings.learning_rate
        elif self.sensitivity:
            # One lucky completion gives a sharp gradient, and so a small step.
            peak = min(MOVE / max(self.sensitivity, sensitivity), HIGHEST_RATE) / math.sqrt(1 + step / SETTLING_STEPS)
        else:
            peak = 0.0  # nothing has taught yet
        return learning_rate(step, peak, settings.warmup, settings.most_steps, settings.schedule, time_gone)
