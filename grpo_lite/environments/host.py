"""What runs in a tool process: the user's tools, and the environments of some episodes."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from grpo_lite.base.worker import Finish, Snapshot, load
from grpo_lite.environments.text import TextEnvironment

NOT_TOOLS = ("reset", "get_reward", "close")


@dataclass
class _Live:
    environment: Any
    tools: dict[str, Callable[..., Any]]


class Host:
    """`Worker` calls `serve` with the name of one of these methods."""

    def __init__(self, tools: list[str], environment: str | None, finish: Finish) -> None:
        self.finish, self.target = finish, environment
        self.tools = [load(target) for target in tools]
        self.factory = load(environment) if environment else None
        self.live: dict[int, _Live] = {}

    def _tools_with(self, environment: Any) -> dict[str, Callable[..., Any]]:
        names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
        if environment is None or isinstance(environment, TextEnvironment):
            names = []
        tools = [
            *self.tools,
            *(getattr(environment, name) for name in names if name not in NOT_TOOLS and name[0] != "_"),
        ]
        if len(named := {tool.__name__: tool for tool in tools}) < len(tools):
            raise ValueError("two tools have the same name")
        return named

    def describe(self) -> dict[str, Any]:
        environment = self.factory() if self.factory else None
        try:
            if self.factory and not callable(getattr(environment, "reset", None)):
                raise TypeError("an environment needs a method reset(self, **row)")
            tools, is_text = self._tools_with(environment), isinstance(environment, TextEnvironment)
            return {
                "schemas": [_schema(tool) for tool in tools.values()],
                "steps": is_text,
                "gives_reward": is_text or callable(getattr(environment, "get_reward", None)),
            }
        finally:
            self._close(environment)

    def reset(self, episode: int, row: dict[str, Any]) -> str:
        environment = self.factory() if self.factory else None
        self.live[episode] = _Live(environment, self._tools_with(environment))
        parameters = inspect.signature(environment.reset).parameters  # type: ignore[union-attr]
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            row = {name: value for name, value in row.items() if name in parameters}
        text = self.finish(environment.reset(**row))  # type: ignore[union-attr]
        if not isinstance(text, str | None):
            raise TypeError(f"reset should return text or None, not a {type(text).__name__}")
        return text or ""

    def call(self, episode: int, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """The result as text, and whether the call failed."""
        tools = self.live[episode].tools if self.factory else self._tools_with(None)
        try:
            if name not in tools:
                raise ValueError(f"Tool {name} not found.")
            result = self.finish(tools[name](**arguments))
        except (Exception, SystemExit) as error:
            return str({"error": str(error)}), True
        if isinstance(result, list) and result and all(isinstance(x, dict) and x.get("type") == "text" for x in result):
            return "".join(part["text"] for part in result), False
        return str(result), False

    def step(self, episode: int, text: str) -> tuple[str, float, bool]:
        result = self.finish(self.live[episode].environment.step(text))
        if not isinstance(result, tuple | list) or len(result) != 3 or not isinstance(result[0], str | None):
            raise TypeError(f"step should return (observation, reward, done), not {result!r:.60}")
        return result[0] or "", _number(result[1], "step"), bool(result[2])

    def end(self, episode: int, scored: bool, snapshot: bool) -> tuple[float | None, Snapshot | None]:
        """What `get_reward` says, and the environment as the user's rewards will see it."""
        if episode not in self.live:
            return None, None
        environment, reward = self.live.pop(episode).environment, None
        try:
            if scored and not isinstance(environment, TextEnvironment) and hasattr(environment, "get_reward"):
                reward = self.finish(environment.get_reward())
            kept = Snapshot.of(environment, str(self.target)) if scored and snapshot else None
            return None if reward is None else _number(reward, "get_reward"), kept
        finally:
            self._close(environment)

    def _close(self, environment: Any) -> None:
        if callable(getattr(environment, "close", None)):
            self.finish(environment.close())


def _number(value: Any, method: str) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
        raise TypeError(f"the reward of {method} should be a finite number, not {value!r:.60}")
    return float(value)


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:
        raise TypeError(
            f"{error} A tool needs a type hint for each argument, and a docstring that describes each under 'Args:'"
        ) from None


_hosts: list[Host] = []


def serve(finish: Finish, tools: list[str], environment: str | None, method: str, arguments: dict[str, Any]) -> Any:
    if not _hosts:
        _hosts.append(Host(tools, environment, finish))
    return getattr(_hosts[0], method)(**arguments)
