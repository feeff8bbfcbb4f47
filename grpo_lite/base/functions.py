"""Functions and classes that a recipe got as Python objects, and their way to a worker process."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import cloudpickle

from grpo_lite.base.errors import InputError, brief
from grpo_lite.base.wording import option

IN_MEMORY = "<python>:"


class Function(str):
    """It stands in a recipe as the text `<python>:name`. Only that text is ever stored: a closure may hold secrets."""

    value: Callable[..., Any]

    def __new__(cls, value: Callable[..., Any]) -> Self:
        named = value.func if isinstance(value, functools.partial) else value
        name = getattr(named, "__name__", type(named).__name__).strip("<>")
        made = super().__new__(cls, IN_MEMORY + (name if name.isidentifier() else "function"))
        made.value = value
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return Function, (self.value,)

    def __deepcopy__(self, _: object) -> Self:
        return self

    @property
    def source(self) -> str | None:
        with contextlib.suppress(OSError, TypeError):
            return inspect.getsource(self.value)
        return None


def is_users(target: str) -> bool:
    """Whether it names the user's code, and not something built in."""
    return ".py:" in target or target.startswith(IN_MEMORY)


@dataclass(frozen=True)
class Pickled:
    pickled: bytes
    search_path: tuple[str, ...]  # for the modules that it refers to


def pack(target: str) -> str | Pickled:
    """Returns the target in a form that a worker can load. A `Function` is pickled with all that it refers to."""
    name = target.removeprefix(IN_MEMORY)
    if isinstance(target, Function):
        try:
            return Pickled(cloudpickle.dumps(target.value), tuple(sys.path))
        except Exception as error:
            raise InputError(
                f"{name} runs in a process of its own, and cannot be copied there ({brief(error, 150)}). "
                "Open clients, files and locks inside it, not outside."
            ) from error
    if target.startswith(IN_MEMORY):
        raise InputError(
            f"This needs {name} again, which was a Python object: a run keeps only its name. In Python, give the "
            "recipe that holds it, to train(recipe, out=RUN, resume=True) or to load(RUN, functions_from=recipe). "
            f"Or put it into a file, and replace {target} with file.py:{name}, in the run's recipe.yaml "
            f"or by {option('overrides')}."
        )
    return target
