"""A run's own `recipe.yaml`. It has every key, so one that lacks any was damaged, and must not get defaults."""

import json
import logging
from pathlib import Path
from typing import Any

from grpo_lite.base.errors import InputError
from grpo_lite.recipe.schema import Recipe, Section

log = logging.getLogger(__name__)

ADDED_IN_FORMAT = {
    **dict.fromkeys(("model.head", "eval.metric", "eval.full_marks"), 2),
    **dict.fromkeys(("model.chat_template", "data.chat_template_kwargs", "rollout.min_p", "rollout.stop"), 3),
    **dict.fromkeys(("data.choices", "data.columns", "data.map", "data.list_answers", "data.last_reply"), 3),
    **dict.fromkeys(("data.system_column", "train.epochs", "rollout.tools", "rollout.environment"), 3),
    **dict.fromkeys(("rollout.max_turns", "rollout.tool_timeout", "rollout.tool_processes", "data.choice_answers"), 3),
}


def is_stored(path: Path) -> bool:
    return path.name == "recipe.yaml" and path.with_name("run.json").is_file()


def whole(path: Path, raw: Any) -> dict[str, Any]:
    """`raw`, as read from `path`, if it is whole; otherwise the copy in `run.json`."""
    try:
        info = json.loads(path.with_name("run.json").read_bytes())
        version, copy = int(info["format"]), info.get("recipe")
    except (OSError, ValueError, KeyError, TypeError):  # whoever opens the run says so
        version, copy = 1, None
    if not (problem := _problem(raw, version)):
        return raw
    if not isinstance(copy, dict):
        raise InputError(
            f"{path} is damaged: {problem}. Restore it from a copy, or resume with the recipe that the run began with: "
            f"grpo-lite train RECIPE --out {path.parent} --resume"
        )
    log.warning("%s is damaged (%s): using the copy in run.json.", path, problem)
    return copy


def _problem(raw: Any, version: int) -> str | None:
    if not isinstance(raw, dict):
        return "it cannot be read"
    for name, field in Recipe.model_fields.items():
        section = field.annotation
        if name == "sft":  # it may be null, and a file that is cut short there lacks what follows
            continue
        if not raw.get(name) and not (name == "rewards" and raw.get(name) == [] and version >= 3):
            return f"it lacks {name}"
        for key in section.model_fields if isinstance(section, type) and issubclass(section, Section) else ():
            if ADDED_IN_FORMAT.get(f"{name}.{key}", 1) <= version and not (
                isinstance(raw[name], dict) and key in raw[name]
            ):
                return f"it lacks {name}.{key}"
    return None if isinstance(raw["runtime"]["cuda_graphs"], bool) else "its last line is cut short"
