"""What a resume may change in a recipe, and the record of what it did change."""

import os
import re
from collections.abc import Sequence
from typing import Any

from grpo_lite.base.functions import IN_MEMORY
from grpo_lite.base.redaction import HIDDEN
from grpo_lite.recipe import Recipe
from grpo_lite.recipe.keys import rules_at
from grpo_lite.recipe.sharing import shareable
from grpo_lite.recipe.values import flatten

Change = dict[str, Any]  # `key` went from `old` to `new` after `step`. Its values are fit to be shared.


def _on_resume(key: str) -> str | None:
    return rules_at(Recipe, key).resume


def _differences(old: Recipe, new: Recipe) -> dict[str, tuple[Any, Any]]:
    before, after = (dict(flatten(recipe.model_dump())) for recipe in (old, new))
    pairs = {key: (before.get(key), after.get(key)) for key in before | after if _on_resume(key) != "free"}
    # To a chat template, a variable that is false is not the same as one that is missing.
    changed = {
        key for key, (was, now) in pairs.items() if (was or 0) != (now or 0) or ("kwargs." in key and was != now)
    }
    # A recipe that leaves a key unset goes on as the run did, if that began before the key could be unset.
    changed -= {key for key, (was, now) in pairs.items() if now is None and was == rules_at(Recipe, key).older}
    return {key: pair for key, pair in pairs.items() if key in changed and not _moved(key, *pair)}


def _moved(key: str, old: Any, new: Any) -> bool:
    """Whether a path names the same thing in another place."""
    rules = rules_at(Recipe, key)
    if not (rules.path and isinstance(old, str) and isinstance(new, str)):
        return False
    if rules.resume == "fixed" and (old.startswith(IN_MEMORY) or new.startswith(IN_MEMORY)):
        return old.rpartition(":")[2] == new.rpartition(":")[2]  # between a notebook and a file
    return os.path.isabs(old) and os.path.isabs(new) and os.path.basename(old) == os.path.basename(new)


def forbidden(old: Recipe, new: Recipe, hashed: Sequence[str]) -> list[str]:
    """Describes each change that a resume may not make.

    The keys in `hashed` name folders whose contents are checked, so those may be anywhere.
    """
    found = {key: pair for key, pair in _differences(old, new).items() if _on_resume(key) == "fixed"}
    for key in ("model.name", "model.adapter"):
        was, now = (getattr(recipe.model, key.removeprefix("model.")) for recipe in (old, new))
        if key in hashed and now and os.path.isabs(now):
            found.pop(key, None)
        elif was != now and was and os.path.exists(was):  # with no hash to go by, it has moved only if it is gone
            found[key] = was, now
    if not re.fullmatch("[0-9a-f]{40}", new.model.revision or ""):  # a branch stays pinned to the run's commit
        found.pop("model.revision", None)
    return [f"{key} was {was!r}, now {now!r}" for key, (was, now) in found.items()]


def made(old: Recipe, new: Recipe, step: int) -> list[Change]:
    shown = [dict(flatten(shareable(recipe))) for recipe in (old, new)]
    changes = []
    for key, values in _differences(old, new).items():
        if _on_resume(key) == "recorded":
            was, now = (None if value is None else side.get(key, HIDDEN) for side, value in zip(shown, values))
            changes.append(
                {"step": step, "key": key if key in shown[0] | shown[1] else "rewards", "old": was, "new": now}
            )
    return changes


def merged(earlier: Sequence[Change], later: Sequence[Change], step: int) -> list[Change]:
    """Returns the record of a run that goes on after `step`.

    Changes made later were undone, and now apply from there.
    """
    record = [change for change in earlier if change["step"] < step]
    pending: dict[str, Change] = {}
    for change in (*(change for change in earlier if change["step"] >= step), *later):
        pending[change["key"]] = change | {"step": step, "old": pending.get(change["key"], change)["old"]}
    return record + [
        change for change in pending.values() if step and (change["old"] != change["new"] or change["new"] == HIDDEN)
    ]


def in_words(change: Change) -> str:
    if change["new"] == change["old"]:
        return f"After step {change['step']}, {change['key']} changed."
    old, new = ("none" if value is None else value for value in (change["old"], change["new"]))
    return f"After step {change['step']}, {change['key']} changed from {old} to {new}."
