"""Scoring a finished group in the background, while the GPU decodes the others."""

from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

from grpo_lite.rewards.reward_function import RewardFunction, RewardInput, Score

Result = tuple[list[Score], dict[str, float]]


def _key(inputs: Sequence[RewardInput]) -> Hashable:
    """Identifies a group by its tokens too, since a rollout that ran out of memory is sampled again."""
    return tuple((id(item.row), tuple(item.tokens)) for item in inputs)


class BackgroundScorer:
    """Runs one reward whose score of a group does not depend on the other groups."""

    def __init__(self, function: RewardFunction) -> None:
        self.function, self.thread = function, ThreadPoolExecutor(1)
        self.begun: dict[Hashable, Future[Result]] = {}

    def begin(self, group: Sequence[RewardInput], state: SimpleNamespace) -> None:
        if _key(group) not in self.begun:
            self.begun[_key(group)] = self.thread.submit(self._score, group, state)

    def _score(self, group: Sequence[RewardInput], state: SimpleNamespace) -> Result:
        for earlier in list(self.begun.values()):  # a failure has been retried already, and stops the run
            if earlier.done() and (error := earlier.exception()):
                raise error
        return self.function.score_patiently(group, state)

    def collect(self, groups: Sequence[Sequence[RewardInput]], state: SimpleNamespace) -> list[Result]:
        for group in groups:
            self.begin(group, state)
        results = [self.begun[_key(group)].result() for group in groups]
        self.begun = {}
        return results

    def close(self) -> None:
        self.thread.shutdown(wait=False, cancel_futures=True)
        self.function.closed = True
