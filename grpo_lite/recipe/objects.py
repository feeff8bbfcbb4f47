"""The Python objects in a recipe: finding them, and giving a stored recipe its functions back."""

from collections.abc import Mapping
from typing import Any

from grpo_lite.base.functions import IN_MEMORY, Function
from grpo_lite.recipe.schema import Recipe
from grpo_lite.recipe.tables import Table
from grpo_lite.recipe.values import flatten


def tables_in(recipe: Recipe) -> list[Table]:
    return [value for _, value in flatten(recipe.model_dump()) if isinstance(value, Table)]


def functions_in(recipe: Recipe) -> dict[str, Function]:
    return {key: value for key, value in flatten(recipe.model_dump()) if isinstance(value, Function)}


def with_functions(recipe: Recipe, functions: Mapping[str, Function]) -> Recipe:
    """Fills in those that it has only by name: by key, or where that has changed, by a name that only one has."""

    def filled(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: filled(inner, f"{key}{name}.") for name, inner in value.items()}
        if isinstance(value, list):
            return [filled(inner, f"{key}{at}.") for at, inner in enumerate(value)]
        if type(value) is not str or not value.startswith(IN_MEMORY):
            return value
        if functions.get(key[:-1]) == value:
            return functions[key[:-1]]
        alike = {id(function.value): function for function in functions.values() if function == value}
        return alike.popitem()[1] if len(alike) == 1 else value

    return Recipe.model_validate(filled(recipe.model_dump(exclude_unset=True), ""))
