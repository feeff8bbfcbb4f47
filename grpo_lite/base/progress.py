"""A line now and then during work that may take long. Quick work says nothing."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

SECONDS = 3  # between lines


def with_progress(items: Iterable[T], activity: str, total: int, each: int = 1) -> Iterator[T]:
    """An item stands for `each` of the `total` rows."""
    due = time.monotonic() + SECONDS
    for done, item in enumerate(items):
        if time.monotonic() >= due:
            log.info("%s: %s of %s rows", activity, f"{done * each:,}", f"{total:,}")
            due = time.monotonic() + SECONDS
        yield item
