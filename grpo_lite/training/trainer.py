"""GRPO: sample a group of completions per prompt, score them, and move towards those that beat their group.

Where this departs from the paper (DeepSeekMath, arXiv 2402.03300): only a LoRA adapter is trained, the
reference stays the starting model, and a group whose rewards are all equal is by default not run
through the update. It still counts in the denominator.
"""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from grpo_lite.engine.forward_backward import Sample
from grpo_lite.engine.optimizer import learning_rate
from grpo_lite.objective import Objective, group_advantages, token_weights
from grpo_lite.recipe.schema import Loss, Recipe
from grpo_lite.run.watcher import Watcher
from grpo_lite.task.scoring import ScoredGroup, reward_matrix
from grpo_lite.task.task import roll_out
from grpo_lite.training.metrics import Meter, step_metrics
from grpo_lite.training.session import Session, open_session
from grpo_lite.training.sft import ColdStart


def train(
    recipe: Recipe,
    out: str | os.PathLike[str] | None,
    resume: bool,
    watcher: Watcher,
    on_step: Callable[[dict[str, Any]], object] | None,
    on_start: Callable[[str], None],
) -> Path:
    """`on_start` gets the run's id."""
    with open_session(recipe, out, resume, watcher) as session:
        if session.recorder:
            on_start(session.recorder.info["id"])
        if recipe.sft and not session.step:
            ColdStart(session).run()
        session.evaluate_and_save()
        while session.step < session.recipe.train.steps:
            take_step(session)
            if on_step and not session.tell(on_step) and session.step < session.recipe.train.steps:
                session.stop_early()
                break
            session.evaluate_and_save()
        return session.folder.path


def take_step(session: Session) -> None:
    recipe, engine = session.recipe, session.engine
    loss, schedule, meter = recipe.loss, recipe.train, Meter(engine.policy.hardware)
    objective = Objective(loss.type, loss.beta, loss.epsilon, loss.epsilon_high, loss.ratio, loss.kl_correction)
    rate = learning_rate(
        session.step + 1, schedule.learning_rate, schedule.warmup_steps, schedule.steps, schedule.schedule
    )

    with meter.phase("rollout"):
        sampled, groups = fill_step(session, meter)

    with meter.phase("update"):
        samples = weigh(groups, loss, recipe.rollout.max_new_tokens)
        gradients = []
        for _ in range(schedule.updates_per_rollout):
            gradients.append(engine.gradient(samples, objective, recipe.rollout.temperature))
            session.signals.hold()  # the weights change now: Ctrl-C waits until the step is on record
            engine.apply(gradients[-1], rate)

    session.record(sampled, step_metrics(sampled, gradients, meter, rate, loss))


def fill_step(session: Session, meter: Meter) -> tuple[list[ScoredGroup], list[ScoredGroup]]:
    """All groups sampled in this step, and those to learn from. They differ only under dynamic sampling."""
    settings, wanted, scorer = session.recipe.rollout, session.recipe.train.prompts_per_step, session.scorer
    sampled: list[ScoredGroup] = []
    for _ in range(1 + settings.max_resamples if settings.dynamic_sampling else 1):
        if missing := wanted - sum(not group.flat for group in sampled):
            examples, seed = session.next_examples(missing, skip=len(sampled))
            early = functools.partial(scorer.begin, examples, session.step)
            rollout = roll_out(session.engine, scorer.player, examples, session.params, seed, on_done=early)
            with meter.waiting_for_rewards():
                sampled += scorer.score(examples, rollout.groups, session.step)
            meter.count(rollout)
    return sampled, sorted(sampled, key=lambda group: group.flat)[:wanted] if settings.dynamic_sampling else sampled


def weigh(groups: list[ScoredGroup], loss: Loss, max_new_tokens: int) -> list[Sample]:
    """This process's completions, each with its advantage and its tokens' weight in the whole step's loss."""
    scale = loss.scale_rewards or ("none" if loss.type == "dr_grpo" else "group")
    advantages = group_advantages(reward_matrix(groups), scale)  # [B,G]
    lengths = torch.tensor([group.lengths for group in groups])
    if loss.mask_truncated:
        lengths *= ~torch.tensor([group.truncated for group in groups])
    weights = token_weights(lengths, loss.type, max_new_tokens)
    if loss.skip_flat_groups:
        weights[torch.tensor([group.flat for group in groups])] = 0

    samples = [
        Sample(scored.group.prompt, completion, advantage, weight)
        for scored, group_advantage, group_weight in zip(groups, advantages.tolist(), weights.tolist())
        if scored.group
        for completion, advantage, weight in zip(scored.group.completions, group_advantage, group_weight)
    ]
    # With nothing to learn from, one completion is still scored, without a gradient, for KL and entropy.
    return [sample for sample in samples if sample.weight] if weights.any() else samples[:1]
