"""Naming an option in a message the way its reader gave it: as a flag to the command, or as an argument in Python."""

import contextlib
import shlex
from collections.abc import Iterator

_on_command_line = False


@contextlib.contextmanager
def on_command_line() -> Iterator[None]:
    global _on_command_line
    _on_command_line = True
    try:
        yield
    finally:
        _on_command_line = False


def option(name: str, value: object = None) -> str:
    """Returns `--out`, `--format gguf` or `--force`; or in Python `out`, `format='gguf'` or `force=True`."""
    if not _on_command_line:
        return f"`{name}`" if value is None else f"{name}={value!r}"
    flag = "--set" if name == "overrides" else f"--{name}"
    return flag if value is None or value is True else f"{flag} {value}"


def override(*settings: str) -> str:
    """Returns `--set a=1 --set b=2`, or `overrides=['a=1', 'b=2']`."""
    if not _on_command_line:
        return option("overrides", list(settings))
    return " ".join(f"--set {shlex.quote(setting)}" for setting in settings)
