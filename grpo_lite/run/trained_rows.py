"""Which rows a run has trained on, so that none is ever counted as held out, whatever becomes of the data."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from grpo_lite.run.files import to_json, write_whole

FILE = "trained_rows.json"


def _checksum(step: int, ids: list[str]) -> str:
    return hashlib.sha256(json.dumps([step, ids]).encode()).hexdigest()


def write(run: Path, step: int, ids: Iterable[str]) -> None:
    ordered = sorted(ids)
    write_whole(run / FILE, to_json({"step": step, "sha256": _checksum(step, ordered), "ids": ordered}))


def read(run: Path, step: int = 0) -> frozenset[str] | None:
    """Returns the hashes of all rows trained on up to `step` at least; None if the run has no sound record of that."""
    try:
        record = json.loads((run / FILE).read_bytes())
        sound = record["step"] >= step and record["sha256"] == _checksum(record["step"], record["ids"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return frozenset(record["ids"]) if sound else None


def inherited(adapter: str | None) -> frozenset[str]:
    """Returns those that a starting adapter was trained on, if it lies in a run's folder."""
    records = (read(folder) for folder in Path(adapter).parents[:2]) if adapter else ()
    return next((ids for ids in records if ids is not None), frozenset())
