"""Walking a recipe's nested values."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any


def flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf under its dotted key, as `--set` names it."""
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
    """Of a path, or of `file.py:function`."""
    file = value.rpartition(":")[0]
    return file if file.endswith(".py") else value


def local_paths(settings: dict[str, Any]) -> dict[str, str]:
    """The keys of a dumped recipe that name something on this machine, with their values."""
    keys = ["model.name", "model.adapter", "data.map", "eval.metric"]
    keys += [
        key
        for key, _ in flatten(settings)
        if re.fullmatch(r"(data\.(train|eval)|sft\.data)(\.\d+)?\.path|rollout\.(tools\.\d+|environment)", key)
    ]
    for at, reward in enumerate(settings["rewards"]):
        keys.append(f"rewards.{at}.args.model" if reward["name"] == "reward_model" else f"rewards.{at}.name")
    values = dict(flatten(settings))
    return {key: value for key in keys if isinstance(value := values.get(key), str) and os.path.isabs(value)}
