"""Scores on one of the sets of `eval.also`."""

from typing import Any

from grpo_lite.engine.engine import Engine
from grpo_lite.inference.conditions import code_of, short_hash
from grpo_lite.rewards.trial import is_full
from grpo_lite.task.task import Task


class OtherSetEvaluator:
    def __init__(self, engine: Engine, task: Task) -> None:
        self.engine, self.task = engine, task
        (self.function,) = task.rubric.functions
        rows = [(list(example.tokens), example.row.answer) for example in task.held_out]
        grading = self.function.label, self.function.reward.args, code_of(self.function)
        self.conditions = short_hash([rows, grading, task.eval_cap])

    def evaluate(self, step: int) -> dict[str, Any]:
        """Returns the set's entry under `also` in a line of `evaluations.jsonl`."""
        engine, task, examples = self.engine, self.task, self.task.held_out
        rollout = task.rollout(
            engine, examples, 1, (0,), temperature=0.0, max_new_tokens=task.eval_cap, phase="evaluation"
        )
        groups = task.score(engine, examples, rollout.groups, step)
        scores = [group.parts[self.function.label][0] for group in groups]
        if task.full_marks is not None:
            scores = [None if score is None else float(is_full(score, task.full_marks)) for score in scores]
        replies = engine.world.gather([group.inputs[0].text for group in engine.world.share_of(groups)])
        return {
            "conditions": self.conditions,
            "measure": "reward" if task.full_marks is None else "accuracy",
            "scores": scores,
            "texts": [{"prompt": x.row.prompt_text, "completion": reply} for x, reply in zip(examples, replies)],
        }
