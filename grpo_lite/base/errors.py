"""The two kinds of failure a user sees, and help with wording them."""

import difflib
import errno
import os
from collections.abc import Iterable

DEBUG_HINT = "Set GRPO_LITE_DEBUG=1 for the traceback; add `grpo-lite doctor` to a bug report."


class Explained(BaseException):
    """Its message says all, so a notebook shows it without a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self), *getattr(self, "__notes__", ())]


class InputError(ValueError, Explained):
    """Bad input. The message names the cause and the fix; the command exits with status 2."""


class RunError(RuntimeError, Explained):
    """A failure while running. The command exits with status 1."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns the nearest known name, or else all of them."""
    names = list(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names[:40])}."


def brief(value: object, limit: int = 300) -> str:
    """Returns someone else's text or exception, on one line."""
    text = f"{type(value).__name__}: {value}" if isinstance(value, BaseException) else str(value)
    text = " ".join(text[: 20 * limit].split())
    return text if len(text) <= limit else text[: limit - 3] + "..."


def explain(error: BaseException) -> str:
    """Words any failure for the user: ours as it is, a file's with its fix, and the rest as the bug that it is."""
    if isinstance(error, InputError | RunError):
        return str(error)
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return f"{where}{error.strerror}. Free some disk space."
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            return f"{where}{error.strerror}. Check its permissions, and that no other program holds it."
    return f"{brief(error, 600)}\n{DEBUG_HINT}"


def hub_hint(otherwise: str) -> str:
    """Returns what to try when something cannot be loaded from the Hub."""
    for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_DATASETS_OFFLINE"):
        if os.environ.get(name, "").upper() in ("1", "ON", "YES", "TRUE"):
            return (
                f"{name} is set, and it is not in the local cache: unset {name} to download it, or give a local path."
            )
    return otherwise
