"""The layout of a run folder. Nothing in it names the folder itself, so it can be moved."""

import contextlib
import itertools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from grpo_lite.base.errors import InputError, brief
from grpo_lite.base.redaction import secret_remover
from grpo_lite.base.wording import option
from grpo_lite.recipe import Recipe, load_recipe
from grpo_lite.recipe.load import recipe_from
from grpo_lite.recipe.stored import with_older_values
from grpo_lite.recipe.values import map_text
from grpo_lite.run.files import PARTIAL, to_json, whole_file, write_whole
from grpo_lite.run.results import best_step

log = logging.getLogger(__name__)

FORMAT = 4
SET_ASIDE = "set-aside"
LOCK = ".lock"
MANIFEST = "grpo_lite.json"  # in an export
METRICS, COMPLETIONS, EVALUATIONS = "metrics.jsonl", "completions.jsonl", "evaluations.jsonl"
# With the keys that make a line worth reading.
LOGS = {METRICS: {"reward", "step_time"}, COMPLETIONS: {"prompt", "completion"}, EVALUATIONS: {"rows", "judged_by"}}


def default_folder(name: str, resume: bool) -> Path:
    """Returns `runs/NAME`, `runs/NAME-2` and so on: the first free one, or to resume the last one taken."""
    paths = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    taken = None
    while not RunFolder(path := next(paths)).is_empty:
        taken = path
    if not resume:
        return path
    if not taken:  # starting afresh here could waste hours beside the run that was meant
        others = ", ".join(str(info.parent) for info in sorted(Path("runs").glob("*/run.json")))
        raise InputError(
            f"There is no run in {path} to resume. "
            f"Name its folder with {option('out')}, or leave out {option('resume', True)}."
            + f" Runs here: {brief(others)}."
            * bool(others)
        )
    return taken


def pinned(recipe: Recipe, info: dict[str, Any] | None) -> Recipe:
    """Returns the recipe with the base model held at the commit that the run began with."""
    if not info or not info["base_revision"] or Path(recipe.model.name).is_dir():
        return recipe
    return recipe.with_model(revision=info["base_revision"])


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def is_run(self) -> bool:
        return (self.path / "run.json").is_file()

    @property
    def is_empty(self) -> bool:
        if not self.path.is_dir():
            return not self.path.exists()
        return all(child.name == LOCK or child.match(f".*{PARTIAL}") for child in self.path.iterdir())

    @property
    def cold_start(self) -> "RunFolder":
        """Logs and checkpoints of the supervised steps, laid out as the run's own."""
        return RunFolder(self.path / "sft")

    def info(self) -> dict[str, Any]:
        if not self.is_run:
            raise InputError(
                f"{self.path} is not a run folder: it has no run.json. Give the folder that `train` wrote."
            )
        try:
            info = json.loads((self.path / "run.json").read_bytes())
            newer = info["format"] > FORMAT
            if not newer and not {"data", "base_revision", "finished"} <= info.keys():
                raise KeyError
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.path / 'run.json'} is damaged. Restore it from a copy; the adapters in "
                "the run still load in PEFT."
            ) from error
        if newer:
            raise InputError(
                f"{self.path} has format {info['format']}, and this version reads {FORMAT}. Upgrade grpo-lite."
            )
        return info

    def recipe(self, overrides: Sequence[str] = ()) -> Recipe:
        info = self.info()
        return pinned(load_recipe(self.path / "recipe.yaml", overrides), info)

    def recorded_recipe(self) -> Recipe:
        """Returns what the run was last trained by, whatever has been done to `recipe.yaml` since.

        Format 1 has only that.
        """
        info = self.info()
        if "recipe" not in info:
            return self.recipe()
        return pinned(recipe_from(with_older_values(info["recipe"]), self.path.absolute()), info)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds an operating-system lock, which ends with its process however that ends."""
        lock = filelock.FileLock(self.path / LOCK, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another trainer is using {self.path}. Stop it, or choose another {option('out')}."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path} ({error.strerror}). Choose another {option('out')}."
            ) from error
        try:
            yield
        finally:
            lock.release()

    def append(self, name: str, lines: Sequence[dict[str, Any]]) -> None:
        """Leaves out secrets now, since a report may be written later, where the environment no longer tells them."""
        with (self.path / name).open("ab") as file:
            file.write("".join(map(to_json, map_text(list(lines), secret_remover()))).encode())

    def read(self, name: str) -> list[dict[str, Any]]:
        return list(self.entries(name))

    def entries(self, name: str) -> Iterator[dict[str, Any]]:
        """Yields the entries of a log, leaving out the lines that cannot be read."""
        return (entry for entry, _ in self._lines(name) if entry)

    def _lines(self, name: str) -> Iterator[tuple[dict[str, Any] | None, bytes]]:
        with contextlib.suppress(FileNotFoundError), (self.path / name).open("rb") as file:
            for line in file:
                try:
                    entry = json.loads(line)
                    readable = isinstance(entry["step"], int) and LOGS[name] <= entry.keys()
                except (ValueError, KeyError, TypeError):
                    readable = False
                yield entry if readable else None, line

    def rewind(self, step: int) -> None:
        """Sets aside what was logged after `step`, which a resumed run will do again, and what cannot be read."""

        def stays(entry: dict[str, Any] | None) -> bool:
            return entry is not None and entry["step"] <= step

        for name in LOGS:
            (self.path / name).touch()
            if all(stays(entry) and line.endswith(b"\n") for entry, line in self._lines(name)):
                continue
            if leaving := [line for entry, line in self._lines(name) if line.strip() and not stays(entry)]:
                with whole_file(self._place_aside(name)) as file:
                    file.writelines(leaving)
            with whole_file(self.path / name) as file:
                file.writelines(line.rstrip() + b"\n" for entry, line in self._lines(name) if stays(entry))

    def set_aside(self, path: Path) -> None:
        """Moves something into `set-aside`, instead of deleting what someone might want back."""
        target = path.rename(self._place_aside(path.name))
        log.warning("Moved %s to %s.", path, target)

    def _place_aside(self, name: str) -> Path:
        (self.path / SET_ASIDE).mkdir(exist_ok=True)
        places = (self.path / SET_ASIDE / f"{number}-{name}" for number in itertools.count(1))
        return next(place for place in places if not place.exists())

    def write_info(self, info: dict[str, Any]) -> None:
        write_whole(self.path / "run.json", to_json(info | {"format": FORMAT}, indent=2))

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06d}"

    def checkpoints(self) -> dict[int, Path]:
        """Returns the checkpoints by step, oldest first."""
        found = (re.fullmatch(r"step-(\d{6}|[1-9]\d{6,})", path.name) for path in self.path.glob("checkpoints/step-*"))
        return {step: self.checkpoint_path(step) for step in sorted(int(match[1]) for match in found if match)}

    def best_step(self) -> int | None:
        """Returns the step with the best held-out score. It is 0 if training has only made the model worse."""
        return best_step(self.read(EVALUATIONS), {0, *self.checkpoints()})
