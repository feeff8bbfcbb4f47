"""Walking a recipe's nested values."""

from collections.abc import Callable, Iterator
from typing import Any


def flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each leaf under its dotted key, as `--set` names it."""
    if isinstance(value, dict | list) and value:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten(inner, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), value


def map_text(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {key: map_text(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [map_text(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def file_of(value: str) -> str:
    """Returns the file of `file.py:function`, and any other path as it is."""
    file = value.rpartition(":")[0]
    return file if file.endswith(".py") else value
