"""Which sandbox runs here."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from grpo_lite.base.errors import InputError, brief
from grpo_lite.sandbox.box import Box, Limits
from grpo_lite.sandbox.bubblewrap import Bubblewrap
from grpo_lite.sandbox.webassembly import WebAssembly

SANDBOXES: dict[str, Any] = {"bubblewrap": Bubblewrap, "WebAssembly": WebAssembly}


@functools.cache
def sandbox_name() -> str:
    """Returns the first sandbox that runs a line of code. If none does, it refuses: code never runs outside one."""
    problems = []
    for name, kind in SANDBOXES.items():
        try:
            if not (problem := kind.missing()):
                with contextlib.closing(kind(Limits(30))) as box:
                    if (reply := box.ask({"do": "run", "code": "print(6 * 7)"})) == {"printed": "42\n"}:
                        return name
                problem = str(reply)
        except Exception as error:
            problem = brief(error, 150)
        problems.append(f"{name}: {problem}")
    raise InputError(
        f"A model's code runs only in a sandbox, and none works here ({'; '.join(problems)}). On Python 3.12 or later, "
        "run `pip install pyeryx`. Or on Linux, install bubblewrap, which Docker and Ubuntu 24.04 block by default."
    )


@contextlib.contextmanager
def fresh_box(limits: Limits) -> Iterator[Box]:
    with contextlib.closing(SANDBOXES[sandbox_name()](limits)) as box:
        yield box
