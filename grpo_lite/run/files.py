"""Writing files and folders so that they appear whole or not at all."""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

PARTIAL = ".partial"


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinities become null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent) + "\n"


def sync(path: Path) -> None:
    if path.is_file() or os.name == "posix":  # Windows cannot open a folder
        descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        partial.write_bytes(text.encode(errors="replace"))
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def discard(folder: Path) -> None:
    """Renamed first, so that a half-deleted folder never goes by its old name."""
    if folder.exists():
        doomed = folder.with_name(f".{folder.name}.old{PARTIAL}")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed))


@contextlib.contextmanager
def whole_folder(target: Path) -> Iterator[Path]:
    """Yields a scratch folder that takes the place of `target` if all goes well."""
    partial = target.with_name(f".{target.name}{PARTIAL}")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in (*partial.iterdir(), partial):
            sync(path)
        discard(target)
        partial.rename(target)
        sync(target.parent)
    except SafetensorError as error:  # how safetensors reports a full disk
        raise OSError(str(error)) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
