"""Results go to stdout, everything else to stderr, and no text is ever read as markup."""

import contextlib
import io
import logging
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from grpo_lite.base.streams import open_closed_streams


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


# A notebook paints stderr red, so there everything goes to stdout.
out = Console(markup=False, emoji=False, highlight=False, force_jupyter=False)
err = Console(markup=False, emoji=False, highlight=False, force_jupyter=False, stderr=not in_notebook())


def literal(text: object, style: str = "") -> Text:
    """Spells out control characters, so that model or data text cannot steer the terminal."""
    return Text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", str(text)), style)


def say(text: object, style: str = "", console: Console = err) -> None:
    console.print(literal(text, style), soft_wrap=True)


def fail(message: str) -> None:
    say(f"Error: {message}", "red")


def table(header: list[str], rows: list[list[Any]], numbers: bool = True) -> Table:
    made = Table(box=None, pad_edge=False)
    for at, title in enumerate(header):
        made.add_column(literal(title), justify="right" if at and numbers else "left", overflow="fold")
    for row in rows:
        made.add_row(*map(literal, row))
    return made


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        say("Warning: " * warning + record.getMessage(), "yellow" * warning)


@contextlib.contextmanager
def showing_log() -> Iterator[None]:
    """Shows our log messages, unless the program has set up logging itself."""
    logger = logging.getLogger("grpo_lite")
    if logger.hasHandlers():
        yield
        return
    handler, level = _Handler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(level or _level())
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _level() -> int:
    return logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR


def set_up_output() -> None:
    open_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a Windows code page lacks most of Unicode
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    logger = logging.getLogger("grpo_lite")
    logger.handlers = [_Handler()]
    logger.setLevel(_level())
    logger.propagate = False
