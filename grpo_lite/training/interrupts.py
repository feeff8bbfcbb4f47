"""Turning Ctrl-C, SIGTERM and a closed terminal into an exception, raised only where the run can be saved."""

import signal
import threading
from typing import Any

from grpo_lite.base.errors import Explained


class Interrupted(KeyboardInterrupt, Explained):
    def __init__(self, number: int, message: str = "Stopped.") -> None:
        super().__init__(message)
        self.signal = number


class Signals:
    """Between `hold` and `release` a signal waits. Only one is ever raised, so the save after it is not cut short."""

    def __init__(self) -> None:
        self.holding = self.raised = False
        self.pending: int | None = None
        self.previous: dict[int, Any] = {}

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` means go on
                numbers.append(signal.SIGHUP)
            self.previous = {number: signal.signal(number, self._handle) for number in numbers}

    def __exit__(self, *_: object) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: object) -> None:
        self.pending = number
        if not self.holding:
            self.release()

    def hold(self) -> None:
        self.holding = True

    def release(self) -> None:
        self.holding = False
        if self.pending and not self.raised:
            self.raised = True
            raise Interrupted(self.pending)
