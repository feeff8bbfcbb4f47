"""Choosing one of a run's adapters. The reader gets a copy, since a trainer may prune the original at any moment."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from grpo_lite.base.errors import InputError, suggest
from grpo_lite.base.wording import option
from grpo_lite.model.adapter_files import CONFIG, WEIGHTS
from grpo_lite.run.checkpoints import SUMS
from grpo_lite.run.files import digest
from grpo_lite.run.folder import RunFolder

ATTEMPTS = 5


@contextlib.contextmanager
def copy_of_adapter(folder: RunFolder, choice: str | None) -> Iterator[tuple[Path, int]]:
    """Yields a copy of the finished adapter, or of the checkpoint that `last`, `best` or a step picks, and its step."""
    with tempfile.TemporaryDirectory(prefix="grpo-lite-") as scratch:
        for _ in range(ATTEMPTS):
            source, step = _pick(folder, choice)
            if not (problem := _copy(folder, source, Path(scratch))):
                break
        else:
            other = (
                f"{option('checkpoint', 'last')}"
                if source.name == "adapter"
                else f"another with {option('checkpoint')}"
            )
            raise InputError(f"{source} is damaged ({problem}). Choose {other}.")
        yield Path(scratch), step


def _pick(folder: RunFolder, choice: str | None) -> tuple[Path, int]:
    info, found = folder.info(), folder.checkpoints()
    resuming = f"`train` and {option('resume', True)}"
    if info["finished"]:
        step = info["adapter"]["step"] if info.get("adapter") else folder.recipe().train.steps
        if choice is None or (step not in found and choice in ("last", str(step))):
            return folder.path / "adapter", step
    if not found:
        state = (
            f"has no checkpoint left. Leave out {option('checkpoint')}"
            if info["finished"]
            else f"is unfinished and has no checkpoint yet. Continue it with {resuming}"
        )
        raise InputError(f"{folder.path} {state}.")
    if choice is None:
        raise InputError(
            f"{folder.path} is unfinished. Continue it with {resuming}, "
            f"or use what there is with {option('checkpoint', 'last')} (step {max(found)})."
        )
    names = {"last": max(found), "best": folder.best_step()} | {path.name: step for step, path in found.items()}
    chosen = int(choice) if choice.isdecimal() else names.get(Path(choice).name, -1)
    if chosen is None:
        raise InputError(
            f"No checkpoint of this run was evaluated, so none is best. Use {option('checkpoint', 'last')}."
        )
    if chosen not in found:
        raise InputError(f"{folder.path} has no checkpoint '{choice}'. {suggest('', names)}")
    return found[chosen], chosen


def _copy(folder: RunFolder, source: Path, target: Path) -> str | None:
    """Returns what is wrong with the copy, if anything. The finished adapter of format 1 has no checksums."""
    try:
        if source.name == "adapter":
            sums = folder.info().get("adapter", {}).get("sha256")
        else:
            sums = dict(json.loads((source / SUMS).read_bytes()))
        for name in (CONFIG, WEIGHTS):
            shutil.copyfile(source / name, target / name)
            if sums is not None and digest(target / name) != sums.get(name):
                return f"{name} has changed"
    except (FileNotFoundError, NotADirectoryError) as error:
        return f"{Path(error.filename).name} is missing"
    except (ValueError, TypeError):
        return f"{SUMS} cannot be read"
    return None
