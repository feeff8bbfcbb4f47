"""A private server on the loopback address, for as long as a check needs it."""

import contextlib
import http.client
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
    key: str = ""

    def post(self, route: str, **body: Any) -> Any:
        return self.request("POST", route, json.dumps(body))

    def request(self, method: str, route: str, body: str | None = None) -> Any:
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=600)) as connection:
            headers = {"Content-Type": "application/json"} | (
                {"Authorization": f"Bearer {self.key}"} if self.key else {}
            )
            connection.request(method, route, body, headers)
            response = connection.getresponse()
            if response.status != 200:
                raise RunError(
                    f"{self.name} answered {response.status}: {brief(response.read().decode(errors='replace'))}"
                )
            return json.loads(response.read())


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
