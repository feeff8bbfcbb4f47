"""Held-out scores: greedy, and on request by pass@k and majority vote. None stands for not scored, never 0."""

import hashlib
import json
import logging
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grpo_lite.base.functions import Function
from grpo_lite.data.dataset import Example
from grpo_lite.engine.engine import Engine, Phase
from grpo_lite.recipe.values import file_of
from grpo_lite.rewards.catalogue import options
from grpo_lite.rewards.reward_function import RewardFunction, Score
from grpo_lite.rewards.trial import is_full
from grpo_lite.run.files import digest
from grpo_lite.run.results import Evaluation
from grpo_lite.task.scoring import ScoredGroup
from grpo_lite.task.task import Task

log = logging.getLogger(__name__)

EVALUATION = 1  # its stream of random numbers; training has another


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]


def _code(function: RewardFunction) -> str | None:
    """Identifies the code of a user's reward, as far as it can be seen."""
    name = function.reward.name
    if isinstance(name, Function):
        return name.source
    return digest(Path(file_of(name))) if function.worker else None


def _text(row: int, group: ScoredGroup) -> dict[str, Any]:
    (item,) = group.inputs
    text = {"row": row, "prompt": item.row.prompt_text, "answer": item.row.answer, "completion": item.text}
    return text | ({"messages": item.messages} if item.messages else {})


class Evaluator:
    def __init__(self, engine: Engine, task: Task, examples: Sequence[Example]) -> None:
        self.engine, self.task, self.examples = engine, task, examples
        self.recipe, self.rubric = task.recipe, task.rubric
        self.conditions = self._conditions()
        if self.recipe.eval.samples and examples and not self.rubric.metric:
            log.warning("eval.samples has nothing to count: no reward says which replies are right. Set eval.metric.")

    def _conditions(self) -> str:
        """Returns a hash of all that decides a score besides the adapter.

        Evaluations compare only where it is the same.
        """
        recipe = self.recipe
        rewards = [[x.label, x.reward.weight, x.reward.args, _code(x)] for x in self.rubric.all_functions]
        metric = self.rubric.metric and self.rubric.metric.label, recipe.eval.full_marks
        sampled = recipe.eval.samples and (recipe.eval.samples, recipe.rollout.temperature)
        decoding = recipe.rollout.max_new_tokens, sampled, str(self.engine.policy.hardware.dtype)
        stops = self.task.prompter.stop_ids, recipe.rollout.stop, recipe.rollout.max_turns
        everything = [example.id for example in self.examples], rewards, metric, decoding, stops
        return _hash(everything)

    def _definition(self, function: RewardFunction) -> list[Any]:
        """Returns what makes its part in a row's score the same in two runs."""
        scale = self.recipe.eval.full_marks if self.rubric.metric else function.reward.weight
        return [function.label, scale, function.reward.args, _code(function)]

    @property
    def has_unseen_conditions(self) -> bool:
        """Whether a score may depend on what no hash covers: imported files, the environment, another model."""
        return self.task.episode_runner is not None or any(
            x.worker or x.reward.name in ("reward_model", "judge") for x in self.rubric.all_functions
        )

    def evaluate_start(self) -> Evaluation:
        """Evaluates the policy that training began with, whatever the adapter has become."""
        with self.engine.policy.adapter.as_at_the_start():
            return self.evaluate(0)

    def evaluate(self, step: int) -> Evaluation:
        """Returns one line of `evaluations.jsonl`: each measure as a list with one value per row, and the replies."""
        metric, world = self.rubric.metric, self.engine.world
        grader = metric if metric and metric.knows_gold else None
        strict = grader if grader and "strict" in options(grader.reward.name) else None
        greedy = self._answer(step, "evaluation", 1, temperature=0.0)
        accuracy = [self._correct(group)[0] for group in greedy]
        rows: dict[str, list[Score]] = {
            "accuracy": accuracy,
            "strict_accuracy": world.gather([self._strict(strict, x) for x in world.share_of(greedy)])
            if strict
            else accuracy,
            "reward": [None if math.isnan(group.rewards[0]) else group.rewards[0] for group in greedy],
            "truncated": [float(group.truncated[0]) for group in greedy],
        }
        if k := self.recipe.eval.samples:
            sampled = self._answer(step, "rollout", k)
            marks = [[mark for mark in self._correct(group) if mark is not None] for group in sampled]
            rows["pass@1"] = [sum(row) / len(row) if row else None for row in marks]
            rows[f"pass@{k}"] = [max(row) if any(row) or len(row) == k else None for row in marks]
            if grader:
                rows[f"majority@{k}"] = world.gather([self._majority(grader, x) for x in world.share_of(sampled)])
        measures = list(rows) if metric else ["reward", "truncated"]
        labels, deciding = [example.row.source for example in self.examples], "accuracy" if metric else "reward"
        for label in filter(None, dict.fromkeys(labels)):
            rows[f"{deciding} on {label}"] = [
                x if source == label else None for x, source in zip(rows[deciding], labels)
            ]
            measures.append(f"{deciding} on {label}")
        texts = world.gather([_text(at, greedy[at]) for at in world.share_of(range(len(greedy)))])
        return {
            "step": step,
            "judged_by": "reward" if not metric else "reward()" if metric.label == "reward" else metric.label,
            "conditions": self.conditions,
            "measures": [name for name in measures if strict or name != "strict_accuracy"],
            "rows": rows,
            "rewards": {x.label: [group.parts[x.label][0] for group in greedy] for x in self.rubric.functions},
            "scheduled": [x.label for x in ([metric] if metric else self.rubric.functions) if x.reads_step],
            "grading": _hash([self._definition(x) for x in ([metric] if metric else self.rubric.functions)]),
            "ids": [example.id for example in self.examples],
            "texts": texts,
        }

    def _answer(self, step: int, phase: Phase, n: int, temperature: float | None = None) -> list[ScoredGroup]:
        seed = self.recipe.train.seed, EVALUATION, 0
        rollout = self.task.rollout(self.engine, self.examples, n, seed, temperature=temperature, phase=phase)
        groups = self.task.score(self.engine, self.examples, rollout.groups, step, with_metric=True)
        if metric := self.rubric.metric:
            best = max(
                (score for group in groups for score in group.parts[metric.label] if score is not None), default=None
            )
            if best is not None and self._mark(best) is None:
                log.warning(
                    "%s gave %g, more than eval.full_marks, so such rows are not scored. Set "
                    "that to its highest score.",
                    *(metric.label, best),
                )
        return groups

    def _mark(self, score: Score) -> Score:
        full_marks = self.recipe.eval.full_marks
        if score is not None and is_full(score, full_marks):
            return 1.0
        return 0.0 if score is not None and score < full_marks else None

    def _correct(self, group: ScoredGroup) -> list[Score]:
        """Marks each completion right or wrong.

        Without a metric, right means that no reward is under 1, and is not shown.
        """
        if metric := self.rubric.metric:
            return [self._mark(score) for score in group.parts[metric.label]]
        labels = [x.label for x in self.rubric.functions if x.reward.weight > 0 and x.label != "overlong_penalty"]
        scored = [
            [x for label in labels if (x := group.parts[label][at]) is not None] for at in range(len(group.rewards))
        ]
        return [float(min(scores) >= 1) if scores else None for scores in scored]

    def _strict(self, grader: RewardFunction, group: ScoredGroup) -> Score:
        return grader.score(group.inputs, self.rubric.state(0), strict=True)[0][0]

    def _majority(self, grader: RewardFunction, group: ScoredGroup) -> float:
        """Whether the commonest answer is right; a tie earns its share. Replies without an answer do not vote."""
        assert grader.builtin
        votes = [grader.builtin.vote(item.text) for item in group.inputs]
        # All correct replies are one answer, however they are written.
        counts = Counter(
            ("correct",) if correct else vote
            for vote, correct in zip(votes, self._correct(group))
            if correct or vote is not None
        )
        winners = [vote for vote, count in counts.items() if count == max(counts.values())]
        return (("correct",) in winners) / max(1, len(winners))
