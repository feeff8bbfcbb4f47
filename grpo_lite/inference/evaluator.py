"""Held-out scores: greedy, with room to finish, and on request by pass@k and majority vote.

None stands for not scored, never 0.
"""

import functools
import logging
import math
from collections.abc import Sequence
from typing import Any

from grpo_lite.data.dataset import Example
from grpo_lite.engine.engine import Engine
from grpo_lite.inference.conditions import code_of, short_hash
from grpo_lite.inference.other_sets import OtherSetEvaluator
from grpo_lite.rewards.catalogue import options
from grpo_lite.rewards.reward_function import RewardFunction, Score
from grpo_lite.rewards.trial import is_full
from grpo_lite.rewards.voting import majority
from grpo_lite.run.results import Evaluation
from grpo_lite.task.scoring import ScoredGroup
from grpo_lite.task.task import Task

log = logging.getLogger(__name__)

EVALUATION = 1  # its stream of random numbers; training has another

Measures = dict[str, list[Score]]  # by name, with a value for each row


def _text(row: int, group: ScoredGroup) -> dict[str, Any]:
    (item,) = group.inputs
    text = {"row": row, "prompt": item.row.prompt_text, "answer": item.row.answer, "completion": item.text}
    return text | item.logged


class Evaluator:
    def __init__(self, engine: Engine, task: Task, examples: Sequence[Example]) -> None:
        self.engine, self.task, self.examples = engine, task, examples
        self.recipe, self.rubric = task.recipe, task.rubric
        self.metric = task.rubric.metric if task.full_marks is not None else None  # if it says what is right
        self.before_sft = "starting adapter" if self.recipe.model.adapter else "base"
        self.conditions = self._conditions()
        self.others = {name: OtherSetEvaluator(engine, other) for name, other in task.also.items()}
        if self.recipe.eval.samples and examples and not self.metric:
            key = "eval.full_marks" if self.rubric.metric else "eval.metric"
            log.warning("eval.samples has nothing to count: no reward says which replies are right. Set %s.", key)

    def _conditions(self) -> str:
        """Returns a hash of all that decides a score besides the adapter.

        Evaluations compare only where it is the same.
        """
        recipe = self.recipe
        rewards = [[x.label, x.reward.weight, x.reward.args, code_of(x)] for x in self.rubric.all_functions]
        metric = self.rubric.metric and self.rubric.metric.label, self.task.full_marks if self.rubric.metric else 1.0
        sampled = recipe.eval.samples and (recipe.eval.samples, recipe.rollout.first_temperature)
        decoding = recipe.rollout.max_new_tokens, sampled, str(self.engine.policy.hardware.dtype)
        stops = self.task.prompter.stop_ids, recipe.rollout.stop, recipe.rollout.max_turns
        everything = [example.id for example in self.examples], rewards, metric, decoding, stops
        has_room = self.task.eval_cap > recipe.rollout.max_new_tokens
        extras = (self.task.eval_cap, self.task.samples_held_out and recipe.rollout.first_temperature)
        return short_hash((*everything, extras) if has_room or self.task.samples_held_out else everything)

    def is_current(self, evaluation: Evaluation) -> bool:
        """Whether a stored evaluation can be compared with one made now, on the other sets too."""
        others = {name: x["conditions"] for name, x in evaluation.get("also", {}).items()}
        same_others = all(others.get(name) == other.conditions for name, other in self.others.items())
        return evaluation.get("conditions") == self.conditions and same_others

    def _definition(self, function: RewardFunction) -> list[Any]:
        """Returns what makes its part in a row's score the same in two runs."""
        scale = self.task.full_marks if self.rubric.metric else function.reward.weight
        return [function.label, scale, function.reward.args, code_of(function)]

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

    def evaluate_before_sft(self) -> Evaluation:
        """Evaluates the model that the recipe names, while the adapter's starting weights are still that model's."""
        if self.before_sft == "base":
            return self._base
        with self.engine.policy.adapter.as_at_the_start():
            return self._with_base(self.measure(0, self.before_sft))

    def evaluate(self, step: int) -> Evaluation:
        """Evaluates the present weights, as those of GRPO's `step`."""
        if step:
            return self.measure(step, "GRPO")
        return self._with_base(self.measure(0, "SFT" if self.recipe.sft else self.before_sft))

    def _with_base(self, evaluation: Evaluation) -> Evaluation:
        if evaluation["model"] == "base":
            return evaluation
        return evaluation | {"base": {key: self._base[key] for key in ("step", "rows", "also")}}

    @functools.cached_property
    def _base(self) -> Evaluation:
        with self.engine.policy.adapter.as_at_the_start(base=True):
            return self.measure(0, "base")

    def measure(self, step: int, model: str) -> Evaluation:
        """Returns one line of `evaluations.jsonl`: each measure as a list with one value per row, and the replies."""
        metric, world = self.rubric.metric, self.engine.world
        groups = self._answer(self.examples, step, self.task.eval_cap)
        rows, measures = self._main_measures(groups)
        deciding = measures[0]
        more = self._within_training_cap(groups, step, deciding, rows[deciding]) | self._by_sampling(step)
        labels = [example.row.source for example in self.examples]
        for label in filter(None, dict.fromkeys(labels)):
            more[f"{deciding} on {label}"] = [
                x if source == label else None for x, source in zip(rows[deciding], labels)
            ]
        graders = [metric] if metric else self.rubric.functions
        return {
            "step": step,
            "model": model,
            "judged_by": "reward"
            if not self.metric
            else "reward()"
            if self.metric.label == "reward"
            else self.metric.label,
            "metric": metric.label if metric else None,
            "conditions": self.conditions,
            "max_new_tokens": self.task.eval_cap,
            "training_cap": self.recipe.rollout.max_new_tokens,
            "seeded_episodes": any(example.row.episode for example in self.examples),
            "sampled": self.task.samples_held_out,
            "measures": measures + [name for name in more if self.metric or "@" not in name or " on " in name],
            "rows": rows | more,
            "rewards": {x.label: [group.parts[x.label][0] for group in groups] for x in self.rubric.functions},
            "scheduled": [x.label for x in graders if x.reads_step],
            "grading": short_hash([self._definition(x) for x in graders]),
            "ids": [example.id for example in self.examples],
            "texts": world.gather([_text(at, groups[at]) for at in world.share_of(range(len(groups)))]),
            "also": {name: other.evaluate(step) for name, other in self.others.items()},
        }

    def _main_measures(self, groups: list[ScoredGroup]) -> tuple[Measures, list[str]]:
        """Returns the measures, and the names of those that mean what they say. The first of these decides."""
        accuracy, world = [self.correct(group)[0] for group in groups], self.engine.world
        rows: Measures = {
            "accuracy": accuracy,
            "strict_accuracy": accuracy,
            "reward": [None if math.isnan(group.rewards[0]) else group.rewards[0] for group in groups],
            "truncated": [float(group.truncated[0]) for group in groups],
        }
        if self.metric and self.metric.knows_gold and "strict" in options(self.metric.reward.name):
            rows["strict_accuracy"] = world.gather([self._strict(self.metric, x) for x in world.share_of(groups)])
            return rows, list(rows)
        if self.metric:
            return rows, ["accuracy", "reward", "truncated"]
        if metric := self.rubric.metric:  # its full marks are not known
            rows["score"] = [group.parts[metric.label][0] for group in groups]
            return rows, ["score", "reward", "truncated"]
        return rows, ["reward", "truncated"]

    def _within_training_cap(self, groups: list[ScoredGroup], step: int, name: str, scores: list[Score]) -> Measures:
        """Returns the deciding measure as it is when replies are cut off where training cuts them."""
        cap, world = self.recipe.rollout.max_new_tokens, self.engine.world
        if self.task.eval_cap <= cap:
            return {}
        lengths = world.gather([len(group.inputs[0].tokens) for group in world.share_of(groups)])
        again = [at for at, length in enumerate(lengths) if length > cap or groups[at].truncated[0]]
        if again and self.task.samples_held_out:  # a reply's random numbers come from its place
            again = list(range(len(groups)))
        capped = self._answer([self.examples[at] for at in again], step, cap) if again else []
        changed = dict(zip(again, self._main_measures(capped)[0][name]))
        return {f"{name}_within_cap": [changed.get(at, score) for at, score in enumerate(scores)]}

    def _by_sampling(self, step: int) -> Measures:
        if not (k := self.recipe.eval.samples):
            return {}
        sampled, world = self._answer(self.examples, step, self.task.eval_cap, samples=k), self.engine.world
        marks = [[mark for mark in self.correct(group) if mark is not None] for group in sampled]
        rows: Measures = {
            "pass@1": [sum(row) / len(row) if row else None for row in marks],
            f"pass@{k}": [max(row) if any(row) or len(row) == k else None for row in marks],
        }
        if self.metric and self.metric.knows_gold:
            votes = [majority(self.metric, group.inputs, self.correct(group)) for group in world.share_of(sampled)]
            rows[f"majority@{k}"] = world.gather(votes)
        return rows

    def _answer(self, examples: Sequence[Example], step: int, cap: int, samples: int = 0) -> list[ScoredGroup]:
        """Gives each example one reply, or so many `samples`, and scores them."""
        rollout = self.task.rollout(
            self.engine,
            examples,
            samples or 1,
            (self.recipe.train.seed, EVALUATION, 0),
            temperature=None if samples or self.task.samples_held_out else 0.0,
            max_new_tokens=cap,
            phase="rollout" if samples else "evaluation",
            held_out=True,
        )
        groups = self.task.score(self.engine, examples, rollout.groups, step, with_metric=True)
        if metric := self.metric:
            best = max((x for group in groups for x in group.parts[metric.label] if x is not None), default=None)
            if best is not None and self._mark(best) is None:
                log.warning(
                    "%s gave %g, more than eval.full_marks, so such rows are not scored. Set that to its top score.",
                    *(metric.label, best),
                )
        return groups

    def _mark(self, score: Score) -> Score:
        if score is None or (full_marks := self.task.full_marks) is None:
            return None
        return 1.0 if is_full(score, full_marks) else 0.0 if score < full_marks else None

    def correct(self, group: ScoredGroup) -> list[Score]:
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
