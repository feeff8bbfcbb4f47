"""CPython compiled to WebAssembly, through pyeryx. It has no processes, and is given no files and no network."""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import logging
import os
import platform
import time
from pathlib import Path
from typing import Any

from filelock import FileLock

from grpo_lite.sandbox.box import MAX_FILES, Ended, Limits, Message, guest_source, read_message

log = logging.getLogger(__name__)

IMPORTED = "ast bisect collections copy decimal fractions functools heapq itertools json math random re string typing"


@functools.cache
def _factory() -> Any:
    """An image with the usual modules imported, which is slow to make and so is kept."""
    import eryx

    setup = f"_guest = {{'__name__': 'guest'}}\nexec({guest_source()!r}, _guest)"
    made_of = setup + IMPORTED + importlib.metadata.version("pyeryx") + platform.node()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "grpo-lite")
    path = folder / f"sandbox-{hashlib.sha256(made_of.encode()).hexdigest()[:16]}.bin"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "sandbox.lock"):
        with contextlib.suppress(eryx.EryxError, OSError):
            return eryx.SandboxFactory.load(path)
        log.info("Preparing the sandbox, once: up to a minute.")
        (factory := eryx.SandboxFactory(imports=IMPORTED.split(), setup_code=setup)).save(path)
        return factory


class WebAssembly:
    def __init__(self, limits: Limits) -> None:
        import eryx

        self.limits, self.seconds_left = limits, limits.seconds
        sizes = eryx.ResourceLimits(max_memory_bytes=limits.memory_mb * 2**20, max_vfs_bytes=MAX_FILES)
        self.session = _factory().create_session(resource_limits=sizes)
        self.session.execute("_side = _guest['Stepwise']()")

    @staticmethod
    def missing() -> str | None:
        return None if importlib.util.find_spec("eryx") else "pyeryx is not installed"

    def ask(self, message: Message) -> Message:
        import eryx

        started = time.monotonic()
        try:
            self.session.execution_timeout_ms = max(1, int(1000 * self.seconds_left))
            return read_message(self.session.execute(f"result = _side.answer({json.dumps(message)!r})").result or "")
        except TimeoutError:
            raise Ended(f"it took over {self.limits.seconds:g} s") from None
        except eryx.EryxError:
            raise Ended("its process ended") from None
        finally:
            self.seconds_left -= time.monotonic() - started

    def close(self) -> None:
        del self.session
