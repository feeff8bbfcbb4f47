"""From a file or a built-in name, plus overrides, to a validated recipe."""

import copy
import os
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

import grpo_recipes
from grpo_lite.base.errors import InputError, brief, suggest
from grpo_lite.base.text import read_text
from grpo_lite.recipe import stored, strict_yaml
from grpo_lite.recipe.environment import PLACEHOLDER
from grpo_lite.recipe.schema import FROM_A_FILE, ONE, SEVERAL, Recipe, Section
from grpo_lite.recipe.tables import Table
from grpo_lite.recipe.values import flatten

MAX_BYTES = 2**20


def builtin_recipes() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in Path(grpo_recipes.__file__).parent.glob("*.yaml")))


def load_recipe(path_or_name: str | os.PathLike[str], overrides: Sequence[str] | None = None) -> Recipe:
    """Reads a recipe file or a built-in recipe. Each override is `key=value`, as for `--set`.

    Paths in the file are relative to it; paths in overrides are relative to the working directory.
    """
    path = _find(path_or_name)
    try:
        raw = strict_yaml.parse(read_text(path, MAX_BYTES), str(path))
    except InputError:
        if not stored.is_stored(path):
            raise
        raw = None
    if stored.is_stored(path):
        raw = stored.whole(path, raw)
    if not isinstance(raw, dict):
        raise InputError(f"{path} is not a recipe. `grpo-lite recipes quickstart` prints one to start from.")
    return recipe_from(raw, path.absolute().parent, overrides)


def recipe_from(settings: dict[str, Any], folder: Path, overrides: Sequence[str] | None = None) -> Recipe:
    """Internal. Paths in `settings` are relative to `folder`."""
    raw = copy.deepcopy(settings)
    _anchor_paths(raw, folder)
    for override in overrides or ():
        _apply(raw, override)
        if override.partition("=")[0].strip() == "train.steps":  # the later way to give the length holds
            raw["train"].pop("epochs", None)
    _anchor_paths(raw, Path.cwd())
    for key, value in flatten(raw):
        if isinstance(value, str) and PLACEHOLDER.search(value) and not re.match(r"rewards\.\d+\.args\.", key):
            raise InputError(f"{key}: only a reward's args can come from the environment. Use --set {key}=VALUE.")
    try:
        return Recipe.model_validate(raw, context=FROM_A_FILE)
    except ValidationError as error:
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError("\n".join(dict.fromkeys(map(_explain, problems[:10])))) from None


def dump_recipe(recipe: Recipe) -> str:
    return strict_yaml.dump(recipe.model_dump(mode="json"))


def _find(path_or_name: str | os.PathLike[str]) -> Path:
    path, builtins = Path(path_or_name).expanduser(), builtin_recipes()
    if (path.exists() and not path.is_dir()) or stored.is_stored(path):
        return path
    if str(path_or_name) in builtins:
        return builtins[str(path_or_name)]
    if (path / "recipe.yaml").is_file() or (path / "run.json").is_file():
        return path / "recipe.yaml"
    if path.is_dir():
        run = next((folder for folder in path.parents if (folder / "run.json").is_file()), "the --out of `train`")
        raise InputError(f"{path} is a folder, but not a run's. Give a recipe file, or the run folder: {run}.")
    raise InputError(
        f"'{path_or_name}' is no recipe file, run folder or built-in recipe. {suggest(path.stem, builtins)}"
    )


def _anchor_paths(raw: dict[str, Any], folder: Path) -> None:
    """Makes every path absolute. Malformed values are left for the schema to report."""

    def anchor(holder: Any, name: str, may_be_on_hub: bool = False) -> None:
        if isinstance(holder, dict) and isinstance(value := holder.get(name), str) and value:
            path = folder / os.path.expanduser(value)
            if "\\" in value and not os.path.exists(path):  # written on Windows
                path = folder / value.replace("\\", "/")
            if not may_be_on_hub or os.path.isdir(path) or value.startswith((".", "~")):
                holder[name] = os.path.abspath(path)

    anchor(raw.get("model"), "name", may_be_on_hub=True)
    anchor(raw.get("model"), "adapter")
    anchor(raw.get("model"), "chat_template")
    for section, name in (("data", "train"), ("data", "eval"), ("sft", "data")):
        if isinstance(holder := raw.get(section), dict):
            if isinstance(holder.get(name), list):
                holder[name] = [{"path": item} if isinstance(item, str) else item for item in holder[name]]
            anchor(holder, name)
            for source in holder[name] if isinstance(holder.get(name), list) else [holder.get(name)]:
                anchor(source, "path")
                if isinstance(source, dict) and type(place := source.get("rows")) is str:
                    source["rows"] = Table(f"data/{Path(place).name}", folder / place)
    if isinstance(data := raw.get("data"), dict) and ".py:" in str(data.get("map")):
        anchor(data, "map")
    if isinstance(rollout := raw.get("rollout"), dict):

        def anchored(target: Any) -> Any:
            return (
                os.path.abspath(folder / os.path.expanduser(target))
                if isinstance(target, str) and ".py:" in target
                else target
            )

        for name in rollout.keys() & {"tools", "environment"}:
            rollout[name] = (
                list(map(anchored, rollout[name])) if isinstance(rollout[name], list) else anchored(rollout[name])
            )
    if isinstance(evaluation := raw.get("eval"), dict) and ".py:" in str(evaluation.get("metric")):
        anchor(evaluation, "metric")
    if isinstance(raw.get("rewards"), list):
        raw["rewards"] = [{"name": item} if isinstance(item, str) else item for item in raw["rewards"]]
        for reward in raw["rewards"]:
            if isinstance(reward, dict):
                if ".py:" in str(reward.get("name")):
                    anchor(reward, "name")
                elif reward.get("name") == "reward_model":
                    anchor(reward.get("args"), "model", may_be_on_hub=True)


def _apply(raw: dict[str, Any], override: str) -> None:
    dotted, equals, text = override.partition("=")
    parts = dotted.strip().split(".")
    if not equals or not all(parts):
        raise InputError(f"--set {override}: expected key=value, such as train.steps=100.")
    section = _section_at(parts[:-1])
    field = section.model_fields.get(parts[-1]) if section else None
    # Free text stays as typed: a system prompt may hold colons, brackets and #.
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    is_text = field is not None and field.annotation in (str, str | None) and text != "null" and not quoted
    value = text if is_text else strict_yaml.parse(text, f"--set {dotted}")
    holder: Any = raw
    for depth, part in enumerate(parts):
        at: Any = part
        if isinstance(holder, list):
            if not part.isdecimal() or int(part) >= len(holder):
                raise InputError(f"--set {dotted}: '{part}' should be a position from 0 to {len(holder) - 1}.")
            at = int(part)
        if depth == len(parts) - 1:
            holder[at] = value
            return
        inner = holder[at] if isinstance(holder, list) else holder.get(at)
        if isinstance(inner, str) and parts[0] in ("data", "sft", "rewards"):  # the short forms
            inner = {"name" if parts[0] == "rewards" else "path": inner}
        holder[at] = copy.copy(inner) if isinstance(inner, dict | list) else {}  # an alias may share it
        holder = holder[at]


def section_of(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(section_of, typing.get_args(annotation))), None)


def _section_at(parts: Sequence[str | int]) -> type[Section] | None:
    section: type[Section] | None = Recipe
    for part in map(str, parts):
        if section and not part.isdecimal():
            section = section_of(section.model_fields[part].annotation) if part in section.model_fields else None
    return section


def _all_keys(section: type[Section] = Recipe, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        if inner := section_of(field.annotation):
            yield from _all_keys(inner, f"{prefix}{name}.")


def _explain(problem: Mapping[str, Any]) -> str:
    *parents, last = [part for part in problem["loc"] if part not in (ONE, SEVERAL)] or ("recipe",)
    dotted = ".".join(map(str, (*parents, last)))
    if problem["type"] == "extra_forbidden":
        prefix = dotted.removesuffix(str(last))
        hint = suggest(str(last), (_section_at(parents) or Recipe).model_fields).replace("mean '", f"mean '{prefix}")
        if elsewhere := [name for name in _all_keys() if name.rpartition(".")[2] == last]:
            hint = f"Did you mean '{elsewhere[0]}'?"
        return f"Unknown recipe key '{dotted}'. {hint}"
    if problem["type"] == "missing":
        return f"The recipe needs '{dotted}'."
    if dotted.startswith("lora.targets"):
        return "lora.targets: should be all-linear, or a list of layer names such as [q_proj, v_proj]."
    if dotted.startswith("data.choices"):
        return "data.choices: should be a column's name, or a list of such names."
    if problem["type"] == "string_pattern_mismatch":
        built_in = ", or the built-in python" if dotted.startswith("rollout.tools") else ""
        return f"{dotted}: should be file.py:name{built_in} (got {brief(repr(problem['input']), 80)})."
    if dotted == "recipe" and problem["type"] == "value_error":
        return problem["msg"].removeprefix("Value error, ") + "."
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "float_parsing":
        message = "should be a number, such as 0.0003 or 3e-4"
    if problem["type"] == "model_type":
        message = "should be a mapping of keys to values"
    return f"{dotted}: {message} (got {brief(repr(problem['input']), 80)})."
