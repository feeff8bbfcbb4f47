"""A private server on the loopback address, for as long as a check needs it."""

import contextlib
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests

from grpo_lite.base.errors import RunError, brief
from grpo_lite.base.guard import start_guarded, stop_guarded

HOST = "127.0.0.1"
START_SECONDS = 600


class DidNotStart(RunError):
    def __init__(self, what: str, output: str) -> None:
        super().__init__(f"{what}: {output[-600:]}")
        self.output = output


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


@dataclass(frozen=True)
class Client:
    name: str
    port: int
    key: str = "none"

    def post(self, route: str, **body: Any) -> Any:
        with requests.Session() as session:
            session.trust_env = False  # a proxy cannot reach this machine's own servers
            headers = {"Authorization": f"Bearer {self.key}"}
            response = session.post(f"http://{HOST}:{self.port}{route}", json=body, headers=headers, timeout=600)
        if not response.ok:
            raise RunError(f"{self.name} answered {response.status_code}: {brief(response.text)}")
        return response.json()


@contextlib.contextmanager
def running(
    command: Sequence[str], folder: Path, environment: Mapping[str, str], ask: Callable[[], object], failure: str
) -> Iterator[None]:
    """Enters once `ask` gets an answer."""
    with tempfile.TemporaryFile() as log:
        process = start_guarded(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _answers(ask):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise DidNotStart(failure, log.read().decode(errors="replace"))
                time.sleep(0.05)
            yield
        finally:
            stop_guarded(process)


def _answers(ask: Callable[[], object]) -> bool:
    try:
        ask()
    except (OSError, RunError):
        return False
    return True
