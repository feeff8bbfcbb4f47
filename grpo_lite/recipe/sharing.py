"""A recipe as reports, model cards and trackers may show it: with no secret, and no path of this machine."""

import re
from pathlib import PureWindowsPath
from typing import Any

from grpo_lite.base.functions import is_users
from grpo_lite.recipe.environment import PLACEHOLDER
from grpo_lite.recipe.schema import Recipe
from grpo_lite.recipe.values import map_text

HIDDEN = "(hidden)"
_LOGIN = re.compile(r"(?<=://)[^/\s]{1,500}@")
_QUERY = re.compile(r"(://[^\s?#]{1,500})[?#]\S+")
_SECRET_NAME = re.compile(r"key|token|secret|pass|pin|auth|credential", re.IGNORECASE)


def without_logins(text: str) -> str:
    """URLs lose their user name and password."""
    return _LOGIN.sub("", text)


def last_name(value: str) -> str:
    """Of an absolute path, written on any system. Other text, such as a Hub name, stays."""
    path = PureWindowsPath(value)
    return path.name if path.root else value


def _hidden(value: Any, name: str = "") -> Any:
    """Nothing tells which text in a user's arguments is a secret, so none is shown."""
    if isinstance(value, dict):
        return {last_name(without_logins(str(key))): _hidden(inner, f"{name}.{key}") for key, inner in value.items()}
    if isinstance(value, list):
        return [_hidden(inner, name) for inner in value]
    if isinstance(value, str):
        return value if PLACEHOLDER.fullmatch(value) else HIDDEN
    return HIDDEN if _SECRET_NAME.search(name) and not isinstance(value, bool) else value


def shareable(recipe: Recipe) -> dict[str, Any]:
    settings = recipe.model_dump(mode="json", exclude_none=True)
    data = settings["data"]
    paths = [*((settings["model"], key) for key in ("name", "adapter", "chat_template")), (settings["eval"], "metric")]
    for sources in (data["train"], data.get("eval", []), settings.get("sft", {}).get("data", [])):
        paths += [
            (source, key) for source in (sources if isinstance(sources, list) else [sources]) for key in ("path", "hub")
        ]
    paths += [(data, "map"), (settings["rollout"], "environment")]
    settings["rollout"]["tools"] = [last_name(tool) for tool in settings["rollout"]["tools"]]
    for reward in settings["rewards"]:
        paths += [(reward, "name"), (reward["args"], "model")]
        if is_users(reward["name"]):
            reward["args"] = _hidden(reward["args"])
    for holder, key in paths:
        if isinstance(holder.get(key), str):
            holder[key] = last_name(holder[key])
    return map_text(settings, lambda text: _QUERY.sub(r"\1", without_logins(text)))
