"""Which groups teach: those whose rewards differ by more than a small bonus would make them."""

from collections.abc import Sequence

from grpo_lite.recipe.schema import Recipe
from grpo_lite.rewards.rubric import Rubric
from grpo_lite.task.scoring import ScoredGroup, known

SMALL = 0.25  # a difference under this share of the large ones is a bonus, such as one for the format
WINDOW = 200  # groups with unequal rewards, among which the large differences are looked for


def spread(scores: Sequence[float | None]) -> float:
    """Returns the highest score less the lowest, leaving out what was not scored."""
    return max(known(scores), default=0.0) - min(known(scores), default=0.0)


class Usefulness:
    """Rewards come on any scale, so a group is measured against the recent groups of its own source."""

    def __init__(self, recipe: Recipe, rubric: Rubric) -> None:
        self.mask_truncated = recipe.loss.mask_truncated
        weights = {function.label: abs(function.reward.weight) for function in rubric.functions}
        self.heaviest_weight = max(weights.values(), default=0.0)
        self.heaviest = [label for label, weight in weights.items() if weight == self.heaviest_weight]
        self.recent: dict[str, list[float]] = {}  # by source, the spreads that were not 0

    def note(self, source: str, group: ScoredGroup) -> None:
        if not group.flat:
            self.recent[source] = [*self.recent.get(source, ()), spread(group.rewards)][-WINDOW:]

    def teaches(self, source: str, group: ScoredGroup) -> bool:
        # The second largest, so that one outlier does not make all others look small.
        large = min(sorted(self.recent.get(source, ()))[-2:], default=0.0)
        if not any(spread(group.parts[label]) for label in self.heaviest):  # also before that reward has ever differed
            large = max(large, self.heaviest_weight)
        return group.teaches(self.mask_truncated) and spread(group.rewards) >= SMALL * large
