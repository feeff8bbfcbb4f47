"""How long a run takes, from what a group and an evaluation take. `plan` estimates those, and `check` measures them."""

import bisect
import random
from dataclasses import dataclass
from typing import Any

from grpo_lite.planner import speed
from grpo_lite.planner.plan import Plan
from grpo_lite.recipe.schema import Recipe

USUAL_LENGTH = 1 / 3  # of its limit, for a prompt and for a completion, where they have not been measured
USUAL_YIELD = 0.3  # the share of groups that teach, likewise
LONGEST = 2.3  # the longest completion of a batch, over their mean
CHOSEN_YIELD = 0.6  # of the way from the data's own yield to 1, that adaptive selection gets where prompts teach again
EARLY_STEPS = 80  # that are estimated one by one, since adaptive steps grow at first
GENERAL_TOKENS = 40 * 60  # of the built-in check for forgetting


@dataclass(frozen=True)
class Pace:
    """Seconds for each part of a run."""

    sampled_group: float  # to sample and score
    trained_group: float
    evaluation: float
    start: float  # until the first evaluation
    teaching: float  # the share of the data's groups that teach


def estimated_pace(recipe: Recipe, plan: Plan, rates: speed.Rates) -> Pace:
    work, size = plan.work, recipe.rollout.group_size
    prompt, length = USUAL_LENGTH * work.prompt_tokens, USUAL_LENGTH * recipe.rollout.max_new_tokens

    def sampling(prompts: float, each: int, width: int, waits: bool) -> float:
        rows = max(1, min(width, prompts * each))
        steps = prompts * each * length / rows + ((LONGEST - 1) * length if waits else 0)
        return steps * speed.decode_seconds(work, rates, rows) + speed.pass_seconds(work, rates, prompts * prompt)

    held = int(work.cache_tokens(plan.choices.rollout) / length) if work.paths.shared_prompts else size
    batch = sampling(work.prompts, size, min(plan.choices.rollout.width, held), not recipe.streams)
    evaluation = sampling(work.eval_rows + GENERAL_TOKENS / length, 1, plan.choices.evaluation.width, True)
    trained = speed.update_seconds(plan, rates, prompt + size * length)
    return Pace(batch / work.prompts, trained, evaluation if work.eval_rows else 0.0, 60.0, USUAL_YIELD)


def step_seconds(recipe: Recipe, pace: Pace, step: int) -> float:
    """Returns the mean time of the step after `step`, over a few drawn ones: it samples until enough groups teach."""
    settings, batch, rng, draws = recipe.rollout, recipe.train.prompts_per_step, random.Random(step), 50
    chance, needed, sampled, trained = pace.teaching, 0, 0, 0
    if settings.selection == "adaptive":
        chance, needed = chance + (1 - chance) * CHOSEN_YIELD * min(1, 2 * chance), recipe.train.useful_groups(step)
    elif settings.dynamic_sampling:
        needed = batch
    for _ in range(draws):
        groups = useful = 0
        while not groups or (useful < needed and groups < (1 + settings.max_resamples) * batch):
            groups, useful = groups + batch, useful + sum(rng.random() < chance for _ in range(batch))
        sampled, trained = sampled + groups, trained + (useful if recipe.loss.skip_flat_groups else groups)
    return (sampled * pace.sampled_group + trained * recipe.train.updates_per_rollout * pace.trained_group) / draws


def duration(recipe: Recipe, pace: Pace) -> dict[str, Any]:
    """Returns the steps, the mean seconds of each, and the hours in all, without a cold start.

    The first and the last are None where the length is in epochs, and the data has not been read.
    """
    train, every = recipe.train, recipe.eval.every
    *early, later = (step_seconds(recipe, pace, step) for step in range(EARLY_STEPS + 1))
    if train.epochs and train.steps is None:
        return {"steps": None, "seconds_per_step": later, "hours": None}

    def in_steps(steps: int) -> float:
        return sum(early[:steps]) + later * max(0, steps - EARLY_STEPS)

    def in_all(steps: int) -> float:
        evaluations = 2 + (max(steps - 1, 0) // every if every else 0)
        return pace.start + in_steps(steps) + evaluations * pace.evaluation

    steps = train.most_steps
    if train.seconds:
        steps = bisect.bisect_right(range(1, min(steps, 10**9) + 1), train.seconds, key=in_all)
    return {
        "steps": steps,
        "seconds_per_step": in_steps(steps) / steps if steps else later,
        "hours": in_all(steps) / 3600,
    }
