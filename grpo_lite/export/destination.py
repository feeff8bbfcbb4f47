"""Where an export goes: whole or not at all, and over nothing but the untouched files of an earlier export."""

import contextlib
import json
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from grpo_lite.base.errors import InputError, RunError, explain
from grpo_lite.base.wording import option
from grpo_lite.run.files import PARTIAL, digest, scratch_folder, seal, sync
from grpo_lite.run.folder import MANIFEST, SET_ASIDE

# An export would overwrite these, or a loader would take them for part of it.
MODEL_FILES = (
    *("README.md", "Modelfile", MANIFEST, "*.gguf", "*.safetensors", "*.index.json", "*model*.bin"),
    *("config.json", "adapter_config.json", "generation_config.json", "tokenizer*", "chat_template.*"),
)


def require_free(out: Path, force: bool, sources: Sequence[Path]) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. {option('out')} names a folder.")
    place = out.resolve()
    managed = [
        x for x in (place, *place.parents) if x.name in ("adapter", "checkpoints", "tokenizer", "sft", SET_ASIDE)
    ]
    runs = [place, *(folder.parent for folder in managed)]
    if any(place == source.resolve() for source in sources) or any((run / "run.json").exists() for run in runs):
        raise InputError(
            f"{out} is part of a run, or holds a model that the run needs. Choose another {option('out')}."
        )
    if out.exists() and any(map(_is_content, out.iterdir())):
        if not force:
            raise InputError(
                f"{out} is not empty. Choose another {option('out')}, "
                f"or add {option('force', True)} to replace an earlier export."
            )
        _replaceable(out, ())


def _is_content(path: Path) -> bool:
    return not path.match(f".export-*{PARTIAL}")


def _replaceable(out: Path, new_names: Sequence[str]) -> list[Path]:
    """Returns the files of an earlier export, as it wrote them. Raises if any other file is in the way."""
    try:
        manifest = json.loads((out / MANIFEST).read_bytes())
        hashes, names = manifest.get("sha256"), {*manifest["files"], MANIFEST}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        hashes, names = None, set()
    ours, foreign = [], []
    for path in sorted(out.iterdir()):
        listed = path.name in names and path.is_file() and not path.is_symlink()
        # The first release wrote no hashes.
        if listed and (path.name == MANIFEST or not isinstance(hashes, dict) or digest(path) == hashes.get(path.name)):
            ours.append(path)
        elif path.name in new_names or any(map(path.match, MODEL_FILES)):
            foreign.append(path.name)
    if foreign:
        raise InputError(
            f"{out} holds files that no export wrote, or that were changed since: {', '.join(foreign[:5])}. "
            f"{option('force', True)} replaces only an export's own. Move them, or choose another {option('out')}."
        )
    return ours


@contextlib.contextmanager
def staging(out: Path, needed: int, force: bool) -> Iterator[Path]:
    """Yields a scratch folder whose files arrive in `out` on success."""
    existing = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise RunError(f"The export needs {needed / 2**30:.2f} GB of disk space, and {free / 2**30:.2f} GB is free.")
    try:
        with scratch_folder(
            (out if out.exists() else out.parent) / f".export-{secrets.token_hex(4)}{PARTIAL}"
        ) as scratch:
            yield scratch
            seal(scratch)
            if out.exists():  # looked at again, since an export takes minutes
                require_free(out, force, ())
                _move_into(scratch, out)
            else:
                scratch.rename(out)
            sync(out.absolute().parent)
    except OSError as error:
        raise RunError(f"Cannot write {out}. {explain(error)}") from error


def _move_into(scratch: Path, out: Path) -> None:
    """Replaces an earlier export's files.

    A manifest is the last to go and the first to come, so that being killed leaves no file unaccounted for.
    """
    files = sorted(scratch.iterdir(), key=lambda file: file.name != MANIFEST)
    for old in sorted(_replaceable(out, [file.name for file in files]), key=lambda file: file.name == MANIFEST):
        old.unlink()
    for file in files:
        file.rename(out / file.name)
