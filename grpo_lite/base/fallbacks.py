"""Announcing that a run leaves a fast path or its plan. Every such step goes through here, so none is quiet."""

import logging
import os

from grpo_lite.base.errors import RunError

log = logging.getLogger(__name__)

NO_FALLBACK = "GRPO_LITE_NO_FALLBACK"


def fall_back(message: str) -> None:
    """Warns. The tests and benchmarks set `NO_FALLBACK` to get an error, or they would pass on the slow path."""
    if os.environ.get(NO_FALLBACK):
        raise RunError(f"{NO_FALLBACK} is set, and the run would have fallen back. {message}")
    log.warning("%s", message)
