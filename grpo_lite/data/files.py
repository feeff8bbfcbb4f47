"""Which files a path stands for, and their bytes, whether or not they are compressed."""

import contextlib
import glob
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from fsspec.implementations.local import LocalFileSystem

from grpo_lite.base.errors import InputError, brief, suggest

JSON, DELIMITED, SHEETS = (
    (".jsonl", ".ndjson", ".json"),
    (".csv", ".tsv", ".tab", ".txt"),
    (".xlsx", ".xlsm", ".xls", ".ods"),
)
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")
_NOT_DATA = re.compile(r"dataset_(infos?|dict)\.json|state\.json|metadata\.json|.*\.txt")


def format_of(name: str) -> str:
    """Returns the suffix, under that of any compression."""
    path = Path(name.lower())
    return Path(path.stem).suffix if path.suffix in COMPRESSED else path.suffix


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def files_of(path: Path, split: str | None, refuses_to_guess: bool) -> list[Path]:
    """Returns the files in a fixed order. If a folder's files are named after splits, only one split's are taken."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        if found := sorted(file for name in glob.glob(str(path), recursive=True) if (file := Path(name)).is_file()):
            return found
        problem = "matches no file" if re.search(r"[*?]", str(path)) else "does not exist"
        raise InputError(f"The data file {path} {problem}. In a recipe, paths are relative to the recipe's folder.")

    names = {file: file.relative_to(path).as_posix().lower() for file in sorted(path.rglob("*")) if file.is_file()}
    known = (*JSON, *DELIMITED, *SHEETS, ".parquet")
    hidden = re.compile(r"(^|/)(\.|~\$|__)")
    names = {
        file: name
        for file, name in names.items()
        if format_of(name) in known and not hidden.search(name) and not _NOT_DATA.fullmatch(file.name)
    }
    if not names:
        raise InputError(f"{path} is a folder with no data files in it. Name a file, or a folder of shards.")
    splits = {file: _SPLIT.findall(name)[-1:] for file, name in names.items()}
    unnamed = [names[file] for file, found in splits.items() if not found]
    if refuses_to_guess and not split and 0 < len(unnamed) < len(splits):
        named = next(names[file] for file, found in splits.items() if found)
        raise InputError(
            f"In {path}, {named} is named after a split and {unnamed[0]} is not. To read all the files, name them as "
            f"{path / '*'}{format_of(named)}. To read one split, set the source's `split`."
        )
    if split or any(splits.values()):
        names = {file: name for file, name in names.items() if splits[file] == [split or "train"]}
        if not names:
            hint = suggest(split or "train", sorted({name for found in splits.values() for name in found}))
            raise InputError(f"{path} has no files of the split '{split or 'train'}'. {hint}")
    if len(kinds := sorted(set(map(format_of, names.values())))) > 1:  # they may be copies of one another
        raise InputError(
            f"{path} holds {' and '.join(kinds)} files. Name the ones to use, as in {path / '*'}{kinds[0]}."
        )
    return list(names)


def read_bytes(path: Path, limit: int) -> tuple[bytes, str]:
    """Returns the file's bytes, decompressed, and the suffix of their format."""
    try:
        with _opened(path) as (file, kind):
            raw = bytearray()
            while len(raw) <= limit and (block := file.read(2**24)):
                raw += block
    except InputError:
        raise
    except Exception as error:  # each kind of compression has its own errors
        fix = (
            "It may be cut short, or not be what its name says."
            if path.suffix.lower() in COMPRESSED
            else "Check the path."
        )
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or brief(error, 150)}. {fix}"
        ) from error
    if len(raw) > limit:
        raise InputError(f"{path} is over the limit of {limit / 2**20:g} MB. Use a part of it.")
    return bytes(raw), kind


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[bytes], str]]:
    if path.suffix.lower() == ".zip":  # fsspec would take the first of several files in silence
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX|(^|/)\.", name)]
            if len(names) != 1:
                raise InputError(f"{path} holds {len(names)} files. Unpack it, and name a file or the folder.")
            with archive.open(names[0]) as file:
                yield file, format_of(names[0])
        return
    with LocalFileSystem().open(str(path), "rb", compression="infer") as file:
        yield file, format_of(path.name)
