"""A run's recipe has absolute paths. After a project has moved, this says what to set."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from grpo_lite.base.errors import InputError
from grpo_lite.base.wording import override
from grpo_lite.recipe import Recipe
from grpo_lite.recipe.paths import local_paths
from grpo_lite.recipe.values import file_of


def require_paths(recipe: Recipe, run: Path, needed: Sequence[str] = ("",)) -> None:
    """Raises if a path is gone, under any key that begins with one of `needed`."""
    paths = local_paths(recipe)
    gone = {
        key: value
        for key, value in paths.items()
        if key.startswith(tuple(needed)) and not os.path.exists(file_of(value)) and not glob.glob(value, recursive=True)
    }
    if gone:
        listing = ", ".join(f"{file_of(value)} ({key})" for key, value in gone.items())
        options = override(*(f"{key}={_guess(value, run)}" for key, value in gone.items()))
        what = "The run's base model is missing" if "model.name" in gone else "Files that this run needs are missing"
        raise InputError(f"{what}: {listing}. If the project has moved, add: {options}")


def _guess(value: str, run: Path) -> str:
    """Returns the same file near the run's new place, if it is there."""
    file = file_of(value)
    parts, function = Path(file).parts, value.removeprefix(file)
    for start in range(1, len(parts)):
        for folder in (*run.absolute().parents[:3], Path.cwd()):
            if (found := folder.joinpath(*parts[start:])).exists():
                return f"{found}{function}"
    return f"NEW/PLACE/{Path(file).name}{function}"
