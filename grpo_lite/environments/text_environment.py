"""The base class of games and dialogues."""

from abc import ABC, abstractmethod
from typing import Any


class TextEnvironment(ABC):
    """Answers each of the model's replies with text. Every episode gets an instance of its own.

    It needs no tool template: an observation reaches the model as the user's next message.
    """

    def reset(self, **row: Any) -> str | None:  # noqa: B027
        """Gets the row's columns. May return text to add to the prompt."""

    @abstractmethod
    def step(self, text: str) -> tuple[str, float, bool]:
        """Gets the reply without its thinking. Returns the observation, a reward, and whether the episode is done."""

    def close(self) -> None:  # noqa: B027
        """Cleans up. It is called once, however the episode ended."""
