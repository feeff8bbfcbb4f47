"""Recipes: the typed schema, and reading one from a file or a built-in name."""

from grpo_lite.recipe.load import builtin_recipes, dump_recipe, load_recipe
from grpo_lite.recipe.schema import Recipe

__all__ = ["Recipe", "builtin_recipes", "dump_recipe", "load_recipe"]
