"""Sampling a whole group for some training rows, and timing that, without changing the model."""

import dataclasses
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from grpo_lite.data.dataset import Example
from grpo_lite.engine.engine import Engine, Phase
from grpo_lite.inference.evaluator import Evaluator
from grpo_lite.objective import Objective
from grpo_lite.planner.duration import Pace
from grpo_lite.run import results
from grpo_lite.task.scoring import ScoredGroup
from grpo_lite.task.task import Task
from grpo_lite.training.trainer import with_advantages
from grpo_lite.training.usefulness import Usefulness

LONGER_PROBES = 8  # prompts with cut-off replies that are sampled again, with evaluation's cap


@dataclass(frozen=True)
class SampledRow:
    example: Example
    group: ScoredGroup
    pass_rate: float | None  # None where no reward says which replies are right
    teaches: bool

    @property
    def kind(self) -> str:
        """A row that is learnable only through a bonus, such as one for its format, is solved or unsolved."""
        if self.teaches or (self.pass_rate is not None and 0 < self.pass_rate < 1):
            return "learnable"
        return "equal rewards" if self.pass_rate is None else "solved" if self.pass_rate else "unsolved"


@dataclass(frozen=True)
class Survey:
    rows: list[SampledRow]
    greedy_accuracy: float | None  # on some held-out rows
    longer: list[SampledRow]  # replies with more room, to prompts whose replies were often cut off
    pace: Pace | None  # None if the update does not fit the memory budget


def _rows(task: Task, evaluator: Evaluator, examples: Sequence[Example], groups: list[ScoredGroup]) -> list[SampledRow]:
    usefulness, rows = Usefulness(task.recipe, task.rubric), []
    for example, group in zip(examples, groups):
        usefulness.note(example.row.source, group)
    for example, group in zip(examples, groups):
        pass_rate = results.mean_of(evaluator.correct(group)) if evaluator.metric else None
        rows.append(SampledRow(example, group, pass_rate, usefulness.teaches(example.row.source, group)))
    return rows


def take_survey(task: Task, engine: Engine, count: int, can_update: bool, start_seconds: float) -> Survey:
    recipe, size, seed = task.recipe, task.recipe.rollout.group_size, task.recipe.train.seed
    takes_all = count >= len(task.train) and not recipe.rollout.environment  # whose rows give new episodes each time
    examples = task.train if takes_all else task.dataset.order(seed).take(0, count)
    # An evaluation is timed on half as many replies as are sampled, and its time is scaled up.
    evaluator = Evaluator(engine, dataclasses.replace(task, also={}), task.held_out[: len(examples) * size // 2])

    def sample(chosen: Sequence[Example], at: int, n: int, cap: int | None = None) -> list[ScoredGroup]:
        phase: Phase = "evaluation" if cap else "rollout"
        groups = task.rollout(engine, chosen, n, (seed, at), max_new_tokens=cap, phase=phase).groups
        return task.score(engine, chosen, groups, 0, with_metric=True)

    # Where a step waits for its longest completion, so does each batch here.
    batch, began = len(examples) if recipe.streams else recipe.train.prompts_per_step, time.monotonic()
    groups = [group for at in range(0, len(examples), batch) for group in sample(examples[at : at + batch], at, size)]
    sampled_group, rows = (time.monotonic() - began) / len(groups), _rows(task, evaluator, examples, groups)

    cut = [row.example for row in rows if any(row.group.truncated)][:LONGER_PROBES]
    is_cramped = statistics.fmean(x for group in groups for x in group.truncated) > 0.1
    again = (
        cut * (2 * LONGER_PROBES // len(cut)) if is_cramped and task.eval_cap > recipe.rollout.max_new_tokens else []
    )
    longer = _rows(task, evaluator, again, sample(again, len(examples), 1, task.eval_cap)) if again else []

    accuracy, evaluation = _time_evaluation(task, evaluator)
    teaching = statistics.fmean(row.teaches for row in rows)
    pace = (
        Pace(sampled_group, _time_update(task, engine, rows), evaluation, start_seconds, teaching)
        if can_update
        else None
    )
    return Survey(rows, accuracy, longer, pace)


def _time_evaluation(task: Task, evaluator: Evaluator) -> tuple[float | None, float]:
    """Returns the greedy accuracy on the evaluator's rows, and the seconds for a whole evaluation."""
    if not evaluator.examples:
        return None, 0.0
    began = time.monotonic()
    evaluation = evaluator.measure(0, evaluator.before_sft)
    seconds, began = (time.monotonic() - began) * len(task.held_out) / len(evaluator.examples), time.monotonic()
    for other in Evaluator(evaluator.engine, task, ()).others.values():
        other.evaluate(0)
    return results.headline(evaluation) if evaluator.metric else None, seconds + time.monotonic() - began


def _time_update(task: Task, engine: Engine, rows: Sequence[SampledRow]) -> float:
    """Returns the seconds that a group takes in the update. Groups that teach are the likeliest to be there."""
    recipe, temperature = task.recipe, task.recipe.rollout.first_temperature
    chosen = sorted(rows, key=lambda row: not row.teaches)[: recipe.train.prompts_per_step]
    unequal = [float(at) for at in range(recipe.rollout.group_size)]
    groups = [dataclasses.replace(row.group, rewards=unequal, truncated=[False] * len(unequal)) for row in chosen]
    samples, began = with_advantages(groups, recipe), time.monotonic()
    if recipe.loss.beta:
        samples = engine.with_reference(samples, temperature)
    gradient = engine.forward_backward(samples, Objective(beta=recipe.loss.beta), temperature)
    if not recipe.loss.beta:
        engine.drift(samples, gradient.logprobs, temperature)
    return (time.monotonic() - began) / len(groups)
