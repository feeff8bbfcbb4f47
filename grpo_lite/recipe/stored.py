"""A run's own `recipe.yaml`. It was written with every key, so one that lacks any is damaged and gets no defaults."""

import copy
import json
import logging
from pathlib import Path
from typing import Any

from grpo_lite.base.errors import InputError
from grpo_lite.base.wording import option
from grpo_lite.recipe.keys import SAME, Section, rules_of, sections_in
from grpo_lite.recipe.schema import Recipe

log = logging.getLogger(__name__)

# Later formats keep a second copy of the recipe in `run.json`, which tells what keys there were. This never changes.
KEYS_OF_FORMAT_1 = {
    "model": "name revision quantization adapter",
    "lora": "rank alpha targets",
    "data": "train eval prompt answer system template chat max_prompt_tokens bad_rows encoding delimiter decimal",
    "rewards": "",
    "rollout": "group_size max_new_tokens temperature top_p top_k dynamic_sampling max_resamples",
    "loss": "type beta epsilon epsilon_high scale_rewards ratio kl_correction mask_truncated skip_flat_groups",
    "train": "steps prompts_per_step updates_per_rollout learning_rate warmup_steps schedule weight_decay "
    "max_grad_norm seed save_every keep_checkpoints log_to",
    "eval": "limit every samples",
    "runtime": "device dtype kernels memory cuda_graphs",
}


def is_stored(path: Path) -> bool:
    return path.name == "recipe.yaml" and path.with_name("run.json").is_file()


def whole(path: Path, raw: Any) -> dict[str, Any]:
    """Returns `raw`, as read from `path`, if it is whole, and otherwise the copy in `run.json`."""
    try:
        recorded = json.loads(path.with_name("run.json").read_bytes())["recipe"]
    except (OSError, ValueError, KeyError, TypeError):  # format 1; or damaged, which whoever opens the run reports
        recorded = None
    if isinstance(recorded, dict):
        keys = {name: list(x) if isinstance(x, dict) else [] for name, x in recorded.items() if x is not None}
    else:
        keys, recorded = {name: text.split() for name, text in KEYS_OF_FORMAT_1.items()}, None
    if not (problem := _problem(raw, keys)):
        return with_older_values(raw)
    if not recorded:
        raise InputError(
            f"{path} is damaged: {problem}. Restore it from a copy, or train on the recipe that the run began with, "
            f"with {option('out', str(path.parent))} and {option('resume', True)}."
        )
    log.warning("%s is damaged (%s): using the copy in run.json.", path, problem)
    return with_older_values(recorded)


def with_older_values(settings: dict[str, Any]) -> dict[str, Any]:
    """Gives each key that did not exist when `settings` were stored the value that the run then behaved by."""
    settings = copy.deepcopy(settings)
    for _, section, values in sections_in(Recipe, settings):
        for name, field in section.model_fields.items():
            if isinstance(field.default, Section):  # a whole section may be new
                values.setdefault(name, {})
            if (older := rules_of(field).older) is not SAME:
                values.setdefault(name, older)
    return settings


def _problem(raw: Any, keys: dict[str, list[str]]) -> str | None:
    if not isinstance(raw, dict):
        return "it cannot be read"
    for section, names in keys.items():
        if raw.get(section) is None:
            return f"it lacks {section}"
        for name in names:
            if not isinstance(raw[section], dict) or name not in raw[section]:
                return f"it lacks {section}.{name}"
    return None if isinstance(raw["runtime"]["cuda_graphs"], bool) else "its last line is cut short"
