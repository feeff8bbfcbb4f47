"""One run's bookkeeping around the algorithm: setting up, resuming, evaluating, saving and stopping."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from grpo_lite.base.distributed import World, join_world
from grpo_lite.base.errors import RunError, explain
from grpo_lite.base.hardware import pick_hardware
from grpo_lite.data.dataset import Dataset, Example
from grpo_lite.engine import load
from grpo_lite.engine.engine import Engine
from grpo_lite.inference.evaluator import Evaluator
from grpo_lite.model.packing import packed_prefix
from grpo_lite.model.source import resolved_revision
from grpo_lite.planner.advice import require_fit, warn_of_caveats
from grpo_lite.planner.for_recipe import plan_recipe
from grpo_lite.recipe.idle_settings import idle_settings
from grpo_lite.recipe.schema import Recipe
from grpo_lite.rollout.trajectory import SamplingParams
from grpo_lite.run import provenance, trained_rows
from grpo_lite.run import resume as resuming
from grpo_lite.run.folder import RunFolder, default_folder, pinned
from grpo_lite.run.results import Evaluation
from grpo_lite.run.watcher import Watcher
from grpo_lite.task import sft_data, tokenizer
from grpo_lite.task.load import open_rubric, preflight
from grpo_lite.task.scoring import ScoredGroup, Scorer
from grpo_lite.task.sft_data import Demonstration
from grpo_lite.training.checkpointing import restore, saved_timings, snapshot
from grpo_lite.training.interrupts import Interrupted, Signals
from grpo_lite.training.metrics import completion_lines
from grpo_lite.training.recorder import Recorder
from grpo_lite.training.trackers import require_trackers

log = logging.getLogger(__name__)

READING = 2  # of rows; runs of formats 1 and 2 have no such key, and go on as they first read theirs
TRAINING = 0  # its stream of random numbers; evaluation has another


@dataclass(eq=False)
class Session:
    recipe: Recipe
    dataset: Dataset
    engine: Engine
    scorer: Scorer
    params: SamplingParams
    folder: RunFolder
    recorder: Recorder | None  # on the one process that writes
    step: int = 0
    position: int = 0  # prompts drawn so far. With the seed, it is all the random state there is.
    saved: int = 0
    watcher: Watcher = field(default_factory=Watcher)
    demonstrations: Sequence[Demonstration] = ()
    saved_sft: int = 0
    signals: Signals = field(default_factory=Signals)

    def __post_init__(self) -> None:
        self.updates_on_record = self.engine.optimizer.steps
        self.evaluator = Evaluator(self.engine, self.scorer, self.dataset.eval, self.recipe)
        recorder, conditions = self.recorder, self.evaluator.conditions
        self.evaluated = self.engine.world.on_main(lambda: recorder.evaluated_steps(conditions) if recorder else set())
        self.start_is_fresh = False  # whether this process has measured the starting model
        self.inherited_rows = trained_rows.inherited(self.recipe.model.adapter).union(
            *(x.teaches for x in self.demonstrations)
        )

    def next_examples(self, count: int, skip: int) -> tuple[list[Example], tuple[int, ...]]:
        """With the seed for their rollout. The position moves only when the step is recorded."""
        position, seed = self.position + skip, self.recipe.train.seed
        return self.dataset.batch(position, count, seed), (seed, TRAINING, position)

    def record(self, sampled: list[ScoredGroup], metrics: dict[str, Any]) -> None:
        if self.recorder:
            self.recorder.add_step(self.step + 1, completion_lines(self.step + 1, sampled), metrics)
        self.step, self.position = self.step + 1, self.position + len(sampled)
        self.updates_on_record = self.engine.optimizer.steps
        self.signals.release()

    def evaluate_and_save(self) -> None:
        """Whichever is due and not yet done, so that a resumed run can call it again."""
        recipe, last = self.recipe, self.step == self.recipe.train.steps

        def due(every: int) -> bool:
            return last or (every > 0 and self.step % every == 0)

        evaluating = bool(self.dataset.eval) and due(recipe.eval.every)
        if evaluating or due(recipe.train.save_every):
            self.save()  # first, since an evaluation can take long
        # A resumed run has no such evaluation if it has changed what a score depends on, such as the cap.
        if self.dataset.eval and 0 not in self.evaluated:
            self.evaluate(0)
        if evaluating and self.step not in self.evaluated:
            if not self.start_is_fresh and self.evaluator.has_unseen_conditions:
                self.evaluate(0)
            self.evaluate(self.step)
        if self.recorder:
            self.recorder.prune()
            if last:
                self._note_trained_rows(self.recorder)
                self.recorder.finish(self.engine.policy, self.step)

    def evaluate(self, step: int, what: str | None = None) -> Evaluation:
        what = what or ("the starting model again, to compare like with like," if step < self.step else f"step {step}")
        self.watcher.busy(f"Evaluating {what} on {len(self.dataset.eval)} held-out rows")
        result = self.evaluator.evaluate(step) if step == self.step else self.evaluator.evaluate_start()
        self.evaluated.add(step)
        self.start_is_fresh |= step == 0
        if self.recorder:
            self.recorder.add_evaluation(result)
        return result

    def save(self) -> None:
        """Does nothing in the middle of a step, when the weights are ahead of the record."""
        if self.recorder and self.step > self.saved and self.updates_on_record == self.engine.optimizer.steps:
            self.signals.hold()
            self._note_trained_rows(self.recorder)
            self.recorder.save(self.engine.policy, snapshot(self.engine, self.recipe, self.step, self.position))
            self.saved = self.step
            self.signals.release()

    def tell(self, on_step: Callable[[dict[str, Any]], object]) -> bool:
        """Gives the step's metrics to the user's function, and returns whether to go on."""

        def goes_on() -> bool:
            assert self.recorder
            answer = on_step(dict(self.recorder.history[-1]))
            return not (isinstance(answer, bool | np.bool_) and not answer)

        return self.engine.world.on_main(goes_on)

    def stop_early(self) -> None:
        """As after Ctrl-C, the run is unfinished and can be resumed."""
        self.save()
        if self.recorder:
            self.recorder.stop(self.step)

    def _note_trained_rows(self, recorder: Recorder) -> None:
        drawn = self.dataset.drawn(self.position, self.recipe.train.seed)
        recorder.note_trained_rows(self.step, self.inherited_rows | {example.id for example in drawn})


@contextlib.contextmanager
def open_session(
    recipe: Recipe, out: str | os.PathLike[str] | None, resume: bool, watcher: Watcher
) -> Iterator[Session]:
    hardware = pick_hardware(recipe.runtime)
    require_trackers(recipe.train.log_to)
    with contextlib.ExitStack() as stack:
        world = stack.enter_context(join_world(hardware.device))
        watcher = watcher if world.main else Watcher()
        folder = RunFolder(world.on_main(lambda: Path(out) if out else default_folder("run", resume)))
        known = world.on_main(lambda: resuming.admit(folder, recipe, resume))
        recipe = pinned(recipe, known)

        rubric = stack.enter_context(open_rubric(recipe))
        checked = preflight(recipe, rubric, run=folder if known else None)
        recipe = recipe.with_length(len(checked.dataset.train))
        for warning in idle_settings(recipe):
            log.warning("%s", warning)
        fingerprints = checked.dataset.fingerprints()
        if recipe.sft:
            fingerprints["sft"] = sft_data.fingerprint(checked.demonstrations)
        resuming.require_same_data(known, fingerprints)
        plan = plan_recipe(recipe, checked.config, hardware, world.size, _common_prefix(checked.dataset))
        watcher.planned(plan, hardware)
        warn_of_caveats(plan)
        require_fit(plan)

        world.on_main(lambda: _claim(stack, folder, recipe, resume))
        saved = world.on_main(lambda: resuming.find_checkpoint(folder, recipe))
        watcher.busy(f"Loading {recipe.model.name}")
        engine, plan = load.load_engine(recipe, checked.prompter, hardware, plan, True, saved_timings(saved, hardware))
        engine.world = world
        watcher.follow(engine.progress)
        if saved:
            restore(engine, saved, recipe, plan)
        if hardware.cuda:
            engine.rehearse(max(len(example.tokens) for example in checked.dataset.train), recipe.cache_cap)

        step, position = (saved.state["step"], saved.state["position"]) if saved else (0, 0)
        recorder = None
        if world.main:
            info = known or {
                "data": fingerprints,
                "base_revision": resolved_revision(recipe.model.name, recipe.model.revision),
                "reading": READING,
                "template_in_rows": all(example.row.templated for example in checked.dataset.train),
                "tools": checked.prompter.tools or [],
                "own_tokenizer": tokenizer.has_own_tokenizer(recipe),
            }
            info = info | {"date": checked.prompter.now.isoformat(), "model_files": provenance.describe(recipe, known)}
            recorder = stack.enter_context(Recorder(folder, recipe, info, step, watcher))
            if info.get("own_tokenizer"):
                tokenizer.keep_copy(folder, checked.prompter)
        if step and any(criterion.worker for criterion in rubric.criteria):
            log.info("Your reward files are loaded afresh: whatever state they kept in memory starts again.")
        scorer, params = (
            Scorer(checked.prompter, rubric, world, checked.player, engine.progress),
            load.sampling_params(recipe, checked.prompter),
        )
        session = Session(
            recipe,
            checked.dataset,
            engine,
            scorer,
            params,
            folder,
            recorder,
            step,
            position,
            step,
            watcher,
            checked.demonstrations,
        )
        watcher.started(folder.path, step, recipe.train.steps, params)
        with session.signals, _saving_on_failure(session, world):
            yield session


def _common_prefix(dataset: Dataset) -> int:
    prompts = [example.tokens for example in dataset.train]
    return len(packed_prefix([min(prompts, key=list), max(prompts, key=list)]))


def _claim(stack: contextlib.ExitStack, folder: RunFolder, recipe: Recipe, resume: bool) -> None:
    stack.enter_context(folder.locked())
    resuming.admit(folder, recipe, resume, locked=True)  # another trainer may have come and gone since


@contextlib.contextmanager
def _saving_on_failure(session: Session, world: World) -> Iterator[None]:
    try:
        yield
    except (Exception, Interrupted) as error:
        if not world.main:
            raise
        try:
            session.save()
        except Exception as failure:
            log.warning("Could not save step %d. %s", session.step, explain(failure))
        kept = f"Step {session.saved} is saved in {session.folder.path}." if session.saved else "No step is saved."
        if session.saved_sft and not session.saved:
            kept = f"SFT step {session.saved_sft} is saved in {session.folder.path}."
        advice = f"{kept} To go on, run the same command with --resume."
        if isinstance(error, Interrupted):
            raise Interrupted(error.signal, f"Stopped. {advice}") from None
        raise RunError(f"{explain(error)}\n{advice}") from error
