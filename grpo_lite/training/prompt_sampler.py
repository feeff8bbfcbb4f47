"""Which prompts each step trains on. This is all the state that the algorithm has, beside the weights and Adam's."""

from collections.abc import Sequence
from typing import Any

from grpo_lite.data.dataset import Dataset, Example
from grpo_lite.task.scoring import ScoredGroup

TRAINING = 0  # names training's stream of random numbers; evaluation and SFT have others


class PromptSampler:
    """Takes each prompt in turn, and records the rows that it hands out, so that none ever counts as held out."""

    def __init__(self, dataset: Dataset, seed: int) -> None:
        self.order, self.seed = dataset.order(seed), seed
        self.position = 0  # prompts drawn in whole steps
        self.drawn: set[str] = set()  # their `Row.question`s
        self.pending: list[Example] = []  # drawn in the step under way

    def next(self, count: int) -> tuple[list[Example], tuple[int, ...]]:
        """Returns the next examples, and the seed for their rollout."""
        position = self.position + len(self.pending)
        examples = self.order.take(position, count)
        self.pending += examples
        return examples, (self.seed, TRAINING, position)

    def observe(self, groups: Sequence[ScoredGroup]) -> None:
        """Ends a step, given a scored group for each example drawn in it. A step that fails leaves no trace."""
        assert len(groups) == len(self.pending)
        self.drawn.update(example.question for example in self.pending)
        self.position += len(self.pending)
        self.pending = []

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "drawn": sorted(self.drawn)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position, self.drawn, self.pending = state["position"], set(state["drawn"]), []
