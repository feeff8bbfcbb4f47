"""`${env:NAME}` in a reward's `args`. A recipe keeps the placeholder, so no run folder or export holds the value."""

import os
import re
from typing import Any

from grpo_lite.base.errors import InputError
from grpo_lite.recipe.values import map_text

PLACEHOLDER = re.compile(r"\$\{env:(\w+)\}")


def filled_in(args: dict[str, Any], reward: str) -> dict[str, Any]:
    def value_of(match: re.Match[str]) -> str:
        if not (value := os.environ.get(match[1])):
            raise InputError(f"Reward {reward} takes {match[0]} from the environment. Set the variable {match[1]}.")
        return value

    return map_text(args, lambda text: PLACEHOLDER.sub(value_of, text))


def without_values(message: str, args: dict[str, Any]) -> str:
    """Returns `message` with the placeholders back in place: errors get pasted into bug reports."""
    for match in PLACEHOLDER.finditer(repr(args)):
        if len(value := os.environ.get(match[1], "")) >= 4:
            message = message.replace(value, match[0])
    return message
