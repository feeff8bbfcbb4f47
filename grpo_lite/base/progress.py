"""Progress of work that may take long. Quick work says nothing."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

SECONDS = 3  # between lines


def with_progress(items: Iterable[T], activity: str, total: int, each: int = 1) -> Iterator[T]:
    """Yields the items, and logs how far it is every few seconds. An item stands for `each` of the `total` rows."""
    due = time.monotonic() + SECONDS
    for done, item in enumerate(items):
        if time.monotonic() >= due:
            log.info("%s: %s of %s rows", activity, f"{done * each:,}", f"{total:,}")
            due = time.monotonic() + SECONDS
        yield item


@dataclass
class Progress:
    """How far the model is with a phase. The work only counts; a display reads this from a thread of its own."""

    phase: str = ""
    total: int = 0  # completions
    done: int = 0
    tokens: int = 0
    began: float = 0.0
    on_tokens: Callable[[Sequence[int]], None] | None = None  # gets a completion so far, to stream it

    def begin(self, phase: str, total: int) -> None:
        self.phase, self.total, self.done, self.tokens, self.began = phase, total, 0, 0, time.monotonic()

    def end(self) -> None:
        self.phase = ""

    def in_words(self) -> str:
        seconds = time.monotonic() - self.began
        if self.phase == "scoring":
            return f"scoring {self.total} completions, {seconds:.0f} s so far"
        pace = f"{self.tokens / max(seconds, 1e-3):,.0f} tokens a second" if self.tokens else f"{seconds:.0f} s so far"
        return f"{self.phase}: {self.done} of {self.total} completions, {pace}"
