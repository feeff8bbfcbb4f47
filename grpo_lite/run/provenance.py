"""Noticing that a local base model or starting adapter is no longer the one that a run began with."""

import os
from pathlib import Path
from typing import Any

from grpo_lite.base.wording import override
from grpo_lite.recipe import Recipe
from grpo_lite.run.checkpoints import began_with_another
from grpo_lite.run.files import digest
from grpo_lite.run.folder import RunFolder

Files = dict[str, dict[str, Any]]  # by name: the hash, and the file system's marks of the file that was hashed

_TOKENIZER = ("tokenizer*", "vocab.*", "merges.txt", "*tokens*.json", "chat_template.*")
PATTERNS = {
    "model.name": (
        "*.safetensors",
        "*model*.bin",
        "*.index.json",
        "config.json",
        "generation_config.json",
        *_TOKENIZER,
    ),
    "model.adapter": ("adapter_config.json", "adapter_model.safetensors"),
}


def _folder(recipe: Recipe, key: str) -> str | None:
    value = recipe.model.name if key == "model.name" else recipe.model.adapter
    return value if value and os.path.isdir(value) else None


def _read(folder: str, key: str, known: Files) -> Files:
    """Hashes a model's files.

    Hashing a large model takes a while, so a file that has not been touched is not read again.
    """
    files = {}
    for path in sorted({path for pattern in PATTERNS[key] for path in Path(folder).glob(pattern) if path.is_file()}):
        stat, earlier = path.stat(), known.get(path.name, {})
        marks = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]
        files[path.name] = earlier if earlier.get("stat") == marks else {"sha256": digest(path), "stat": marks}
    return files


def describe(recipe: Recipe, info: dict[str, Any] | None) -> dict[str, Files]:
    """Returns the hashes of local model folders, for `run.json`. A Hub model is held by its commit instead."""
    known = (info or {}).get("model_files", {})
    return {key: _read(folder, key, known.get(key, {})) for key in PATTERNS if (folder := _folder(recipe, key))}


def difference(recipe: Recipe, run: RunFolder, key: str) -> str | None:
    """Returns how the folder under `key` differs from what the run began with.

    Of its base model, format 1 kept no record.
    """
    known, folder = run.info().get("model_files", {}).get(key), _folder(recipe, key)
    if known is None:
        replaced = key == "model.adapter" and folder and began_with_another(run, Path(folder))
        return f"{folder} is not the starting adapter that this run began with" if replaced else None
    what = "base model" if key == "model.name" else "starting adapter"
    if folder is None:
        return f"The run's {what} was a local folder, and {key} no longer names one"
    found = _read(folder, key, known)
    if changed := [
        name for name in known | found if known.get(name, {}).get("sha256") != found.get(name, {}).get("sha256")
    ]:
        return f"{folder} is not the {what} that this run began with: {', '.join(changed[:3])} changed"
    return None


def remedy(key: str) -> str:
    return f"Restore it, or point to the original with {override(f'{key}=FOLDER')}."
