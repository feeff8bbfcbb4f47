"""`grpo_lite.plan`."""

from collections.abc import Sequence
from typing import Any

from grpo_lite.api.calls import RecipeLike, as_recipe, public, unload_model
from grpo_lite.base.hardware import Hardware
from grpo_lite.model.source import load_config
from grpo_lite.planner.advice import advice, warn_of_caveats
from grpo_lite.planner.for_recipe import hardware_to_plan_for, plan_recipe
from grpo_lite.planner.plan import Plan
from grpo_lite.recipe import Recipe


@public
def plan(recipe: RecipeLike, *, overrides: Sequence[str] | None = None) -> dict[str, Any]:
    """Predicts memory from the model's `config.json`. Returns what `grpo-lite plan --json` prints, fit or no fit."""
    return as_json(predict(as_recipe(recipe, overrides))[0])


def predict(recipe: Recipe) -> tuple[Plan, Hardware]:
    unload_model()  # as training would
    hardware = hardware_to_plan_for(recipe)
    made = plan_recipe(recipe, load_config(recipe.model.name, recipe.model.revision), hardware)
    warn_of_caveats(made)
    return made, hardware


def as_json(made: Plan) -> dict[str, Any]:
    return made.as_json() | {"advice": [] if made.fits else advice(made)}
