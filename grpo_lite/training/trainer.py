"""GRPO: sample a group of completions per prompt, score them, and move towards those that beat their group.

Where this departs from the paper (DeepSeekMath, arXiv 2402.03300): only a LoRA adapter is trained, the
reference stays the starting model, and a group whose rewards are all equal is by default not run
through the update. It still counts in the denominator.
"""

from collections.abc import Callable
from typing import Any

import torch

from grpo_lite.engine.optimizer import learning_rate
from grpo_lite.engine.training_sample import Sample, with_logp_old
from grpo_lite.objective import Objective, group_advantages, token_weights
from grpo_lite.recipe.schema import Loss
from grpo_lite.task.scoring import ScoredGroup, reward_matrix
from grpo_lite.training.dead_rewards import unscored
from grpo_lite.training.metrics import Meter, step_metrics
from grpo_lite.training.session import Session
from grpo_lite.training.sft import ColdStart


def train(session: Session, on_step: Callable[[dict[str, Any]], object] | None = None) -> None:
    """Trains a session from `setup.open_session` to its last step, or until `on_step` returns False."""
    steps = session.recipe.train.steps
    if session.recipe.sft and not session.step:
        ColdStart(session).run()
    session.evaluate_and_save()
    while session.step < steps:
        take_step(session)
        session.dead_rewards.stop_if_lasting()
        if on_step and not session.call_back(on_step) and session.step < steps:
            return session.stop_early()
        session.evaluate_and_save()


def take_step(session: Session) -> None:
    recipe, engine = session.recipe, session.engine
    loss, settings, temperature = recipe.loss, recipe.train, recipe.rollout.temperature
    objective = Objective(loss.type, loss.beta, loss.epsilon, loss.epsilon_high, loss.ratio, loss.kl_correction)
    lr = learning_rate(
        session.step + 1, settings.learning_rate, settings.warmup_steps, settings.steps, settings.schedule
    )
    meter = Meter(engine.policy.hardware)

    with meter.phase("rollout"):
        sampled, groups = sample_groups(session, meter)
    if a_reward_is_dead := session.dead_rewards.find(sampled):
        sampled, groups = unscored(sampled), unscored(groups)
    else:
        sampled, groups = session.dead_rewards.without_failed(sampled), session.dead_rewards.without_failed(groups)

    with meter.phase("update"):
        samples = with_advantages(groups, loss, recipe.rollout.max_new_tokens)
        if loss.beta:
            samples = engine.with_reference(samples, temperature)
        gradients = []
        for _ in range(settings.updates_per_rollout):
            gradients.append(engine.forward_backward(samples, objective, temperature))
            # The first pass is on-policy, so it gives the old log-probs for the later ones at no cost.
            samples = with_logp_old(samples, gradients[0].logprobs)
            session.signals.hold()  # the weights change now: Ctrl-C waits until the step is on record
            if not a_reward_is_dead:
                engine.optim_step(gradients[-1], lr)

    session.record(sampled, step_metrics(sampled, gradients, meter, lr, loss))


def sample_groups(session: Session, meter: Meter) -> tuple[list[ScoredGroup], list[ScoredGroup]]:
    """Returns all groups sampled in this step, and those to learn from. They differ only under dynamic sampling."""
    task, engine, step = session.task, session.engine, session.step
    settings, wanted = session.recipe.rollout, session.recipe.train.prompts_per_step

    def draw(count: int) -> list[ScoredGroup]:
        examples, seed = session.prompt_sampler.next(count)
        rollout = task.rollout(engine, examples, settings.group_size, seed, step=step)
        meter.count(rollout)
        with meter.waiting_for_rewards():
            return task.score(engine, examples, rollout.groups, step)

    sampled = draw(wanted)
    if not settings.dynamic_sampling:
        return sampled, sampled
    for _ in range(settings.max_resamples):  # DAPO: replace groups whose rewards are all equal
        if missing := wanted - sum(not group.flat for group in sampled):
            sampled += draw(missing)
    return sampled, sorted(sampled, key=lambda group: group.flat)[:wanted]


def with_advantages(groups: list[ScoredGroup], loss: Loss, max_new_tokens: int) -> list[Sample]:
    """Returns this process's completions, each with its advantage and its tokens' weight in the whole step's loss."""
    scale = loss.scale_rewards or ("none" if loss.type == "dr_grpo" else "group")
    advantages = group_advantages(reward_matrix(groups), scale)  # [prompts, group size]
    lengths = torch.tensor([group.lengths for group in groups])
    if loss.mask_truncated:
        lengths *= ~torch.tensor([group.truncated for group in groups])
    weights = token_weights(lengths, loss.type, max_new_tokens)
    if loss.skip_flat_groups:
        weights[torch.tensor([group.flat for group in groups])] = 0

    samples = [
        Sample.of(scored.group.prompt, completion, advantage, weight)
        for scored, group_advantage, group_weight in zip(groups, advantages.tolist(), weights.tolist())
        if scored.group  # or another process sampled it
        for completion, advantage, weight in zip(scored.group.completions, group_advantage, group_weight)
    ]
    # With nothing to learn from, one completion is still scored, without a gradient, for KL and entropy.
    return [sample for sample in samples if any(sample.weights)] if weights.any() else samples[:1]
