"""`rollout.first_look`: a prompt gets half of its group first, and the rest only if none of those is right.

One right reply among wrong ones is enough to learn from, and a prompt with four right ones has little to teach.
So the other half is better spent on another prompt, unless successes are rare.
"""

import math

from grpo_lite.recipe.schema import Recipe
from grpo_lite.rewards.catalogue import BUILTINS

SMALLEST = 4  # completions in a first look


def first_look_size(recipe: Recipe) -> int:
    """Returns how many completions a prompt gets at first. That is the whole group where no first look is taken.

    A user's function may count on whole groups, and decoding waits while a first look is scored.
    """
    whole = recipe.rollout.group_size
    are_quick = all(reward.name in BUILTINS and not BUILTINS[reward.name].slow for reward in recipe.rewards)
    if recipe.rollout.first_look and recipe.streams and are_quick and deciding_reward(recipe) is not None:
        return min(whole, max(SMALLEST, math.ceil(whole / 2)))
    return whole


def deciding_reward(recipe: Recipe) -> int | None:
    """Returns the place in `rewards` of the heaviest one, if it tells right from wrong. A bonus never ends a group."""
    heaviest = max((abs(reward.weight) for reward in recipe.rewards), default=0.0)
    for at, reward in enumerate(recipe.rewards):
        if reward.weight == heaviest and reward.name in BUILTINS and BUILTINS[reward.name].gold:
            return at
    return None
