"""What the two sandboxes have in common."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

Message = dict[str, Any]

MAX_MESSAGE = 2**23  # bytes
MAX_FILES = 2**24  # bytes that code may write to its temporary folder


class Ended(Exception):
    """The code in a sandbox crashed or broke a limit. Its text says which."""


@dataclass(frozen=True)
class Limits:
    seconds: float = 5.0
    memory_mb: int = 512


class Box(Protocol):
    """One fresh sandbox with `guest.py` in it. Its time runs only while it works on a message."""

    def ask(self, message: Message) -> Message: ...

    def close(self) -> None: ...


@functools.cache
def guest_source() -> str:
    return Path(__file__).with_name("guest.py").read_text(encoding="utf-8")


def read_message(line: str | bytes) -> Message:
    """Parses a message with care, since the code under test may have written it."""
    try:
        if len(line) <= MAX_MESSAGE and isinstance(message := json.loads(line), dict):
            return message
    except (ValueError, RecursionError, TypeError):
        pass
    raise Ended("its result is too large, or unreadable")
