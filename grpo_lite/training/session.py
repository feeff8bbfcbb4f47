"""One run's bookkeeping around the algorithm: recording steps, evaluating and saving."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from grpo_lite.engine.engine import Engine
from grpo_lite.inference.evaluator import Evaluator
from grpo_lite.recipe.schema import Recipe
from grpo_lite.report.endings import Ending
from grpo_lite.run import thumbnails, trained_rows
from grpo_lite.run.folder import RunFolder
from grpo_lite.run.results import Evaluation
from grpo_lite.task.scoring import ScoredGroup
from grpo_lite.task.task import Task
from grpo_lite.teacher.record import TeacherRecord
from grpo_lite.training.checkpointing import snapshot
from grpo_lite.training.clock import Clock
from grpo_lite.training.dead_rewards import DeadRewards
from grpo_lite.training.group_sampler import GroupSampler
from grpo_lite.training.interrupts import Signals
from grpo_lite.training.metrics import completion_lines
from grpo_lite.training.recorder import Recorder
from grpo_lite.training.tuning import Tuning
from grpo_lite.training.watcher import Watcher


@dataclass(eq=False)
class Session:
    task: Task
    engine: Engine
    sampler: GroupSampler
    tuning: Tuning
    clock: Clock
    folder: RunFolder
    recorder: Recorder | None  # only on the one process that writes
    watcher: Watcher
    step: int  # the last one that is on record
    signals: Signals = field(default_factory=Signals)

    def __post_init__(self) -> None:
        self.saved_step, self.saved_sft_step = self.step, 0
        self._put_on_record()
        self.evaluator = Evaluator(self.engine, self.task, self.task.held_out)
        self.dead_rewards = DeadRewards(self.task.rubric, self.task.trials)
        earlier = self.recorder.evaluations if self.recorder else []
        self.evaluated = self.engine.world.on_main(lambda: {x["step"] for x in earlier if self.evaluator.is_current(x)})
        self.start_is_fresh = False  # whether this process has measured the starting model
        taught = [demonstration.teaches for demonstration in self.task.demonstrations]
        if self.recipe.teacher:  # its demonstrations may have been edited since, and it saw more rows than those
            taught += [TeacherRecord(self.folder).questions, trained_rows.read(self.folder.path) or frozenset()]
        if self.recorder:
            thumbnails.keep(self.folder.path, (x for example in self.task.held_out for x in example.row.images))
        self.rows_trained_before = trained_rows.inherited(self.recipe.model.adapter).union(*taught)

    @property
    def recipe(self) -> Recipe:
        return self.task.recipe

    def record(self, sampled: list[ScoredGroup], metrics: dict[str, Any]) -> None:
        """Ends a step: logs it, and lets a waiting Ctrl-C through."""
        metrics = metrics | self._keep_time(self.sampler.batches_in(sampled), metrics)
        if self.recorder:
            thumbnails.keep(
                self.folder.path, (x for group in sampled for item in group.inputs[:1] for x in item.row.images)
            )
            lines = completion_lines(self.step + 1, sampled, self.sampler.first_look_size)
            self.recorder.add_step(self.step + 1, lines, metrics)
        self.step += 1
        self._put_on_record()
        self.signals.release()

    def _keep_time(self, batches: float, metrics: dict[str, Any]) -> dict[str, float]:
        """Tells the clock of a step, and returns what the step's metrics say of the budget."""
        train, room = self.recipe.train, self.task.eval_cap - self.recipe.rollout.max_new_tokens
        length = metrics["completions/mean_length"] + room * metrics["completions/clipped_ratio"]
        self.clock.note_step(metrics["step_time"], max(batches, 1), length)
        if not train.seconds:
            return {}
        expected = round((self.step + 1) / self.clock.share_of_steps())
        self.task.rubric.steps = min(expected, train.most_steps)  # for rewards that follow a schedule
        return {"time/left": max(0.0, train.seconds - self.clock.spent)}

    def _put_on_record(self) -> None:
        """Copies the algorithm's state for the next checkpoint, so that a step that fails leaves no trace in it."""
        self.updates_on_record = self.engine.optimizer.steps
        self.state = {"prompt_sampler": self.sampler.state_dict(), "tuning": dataclasses.asdict(self.tuning)}

    def evaluate_start(self) -> None:
        """A resumed run has no such evaluation if it has changed what a score depends on, such as the cap."""
        is_untimed = self.recipe.train.time and not self.clock.evaluation  # the budget must allow for the last one
        if self.task.held_out and (0 not in self.evaluated or is_untimed):
            self.save()  # first, since an evaluation can take long
            self.evaluate(0)

    @property
    def start_needs_evaluating_again(self) -> bool:
        return not self.start_is_fresh and self.evaluator.has_unseen_conditions

    def save_and_evaluate(self) -> None:
        """Does whichever is not yet done for this step."""
        self.save()
        if self.task.held_out and self.step not in self.evaluated:
            if self.start_needs_evaluating_again:
                self.evaluate(0)
            self.evaluate(self.step)

    def finish(self, ending: Ending) -> None:
        if self.recorder:
            self.recorder.prune(keep=ending.best_step)
            self._write_trained_rows(self.recorder)
            self.recorder.note_clock(self.clock.state_dict())
            self.recorder.finish(self.engine.policy, self.step, ending)

    def evaluate(self, step: int, what: str | None = None) -> Evaluation:
        what = what or ("the starting model again, to compare like with like," if step < self.step else f"step {step}")
        self.watcher.busy(f"Evaluating {what} on {len(self.task.held_out)} held-out rows")
        with self.clock.timing_evaluation():
            result = self.evaluator.evaluate(step) if step == self.step else self.evaluator.evaluate_start()
        self.evaluated.add(step)
        self.start_is_fresh |= step == 0
        if self.recorder:
            self.recorder.add_evaluation(result)
        return result

    def save(self) -> None:
        """Writes a checkpoint, except in the middle of a step, when the weights are ahead of the record."""
        if self.recorder and self.step > self.saved_step and self.updates_on_record == self.engine.optimizer.steps:
            self.signals.hold()
            self._write_trained_rows(self.recorder)
            self.recorder.save(self.engine.policy, snapshot(self.engine, self.state, self.recipe, self.step))
            self.saved_step = self.step
            self.signals.release()
        if self.recorder:
            self.recorder.note_clock(self.clock.state_dict())

    def stop_early(self) -> None:
        """Saves the run as unfinished, so that it can be resumed, as after Ctrl-C."""
        self.save()
        if self.recorder:
            self.recorder.stop(self.step)

    def _write_trained_rows(self, recorder: Recorder) -> None:
        recorder.note_trained_rows(self.step, self.rows_trained_before.union(self.state["prompt_sampler"]["drawn"]))
