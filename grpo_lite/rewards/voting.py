"""The majority vote among the replies to one question.

Which replies agree is decided without the gold answer. If the right ones were pooled because they are right, while
the wrong ones were split by their wording, the vote would score more than anyone could get from the model.
"""

from collections.abc import Hashable, Sequence
from statistics import fmean
from types import SimpleNamespace

from grpo_lite.rewards.reward_function import RewardFunction, RewardInput, Score


def majority(grader: RewardFunction, inputs: Sequence[RewardInput], marks: Sequence[Score]) -> float:
    """Returns whether the commonest answer is right, by the replies' `marks`. A tie earns its share."""
    if not any(marks):
        return 0.0
    groups = _agreeing(grader, inputs)
    winners = [group for group in groups if len(group) == max(map(len, groups))]
    return fmean(marks[at] or 0.0 for group in winners for at in group) if winners else 0.0


def _agreeing(grader: RewardFunction, inputs: Sequence[RewardInput]) -> list[list[int]]:
    """Returns the places of the replies, grouped by their answer. Those without an answer are left out."""
    assert grader.builtin
    compares_with_gold = "answer" in grader.builtin.columns

    def earns(item: RewardInput, gold: Hashable) -> bool:
        return grader.score([item], SimpleNamespace(), answer=[gold])[0] == [1.0]

    by_text: dict[Hashable, list[int]] = {}
    for at, item in enumerate(inputs):
        answer = grader.builtin.vote(item.reply, item.row, grader.args)
        # A reply that would not earn even its own answer, such as a hedge or a query that fails, has none.
        if answer and (not compares_with_gold or earns(item, answer)):
            by_text.setdefault(answer, []).append(at)
    if not compares_with_gold:
        return list(by_text.values())

    def are_one(first: Hashable, second: Hashable) -> bool:
        """Both ways, since a grader may accept 7 for 3 + 4, and not 3 + 4 for 7."""
        return earns(inputs[by_text[first][0]], second) and earns(inputs[by_text[second][0]], first)

    # A spelling must agree with every spelling of the answer that it joins: 5 may join 5 m or 5 cm, but not both.
    # The commonest come first, so that the order of the replies does not matter.
    answers: list[list[Hashable]] = []
    for text in sorted(by_text, key=lambda text: (-len(by_text[text]), str(text))):
        if same := next((texts for texts in answers if all(are_one(text, other) for other in texts)), None):
            same.append(text)
        else:
            answers.append([text])
    return [[at for text in texts for at in by_text[text]] for texts in answers]
