"""GRPO: sample a group of completions per prompt, score them, and move towards those that beat their group.

With `rollout.selection: uniform` this is the paper's algorithm (DeepSeekMath, arXiv 2402.03300), except that only a
LoRA adapter is trained, the reference stays the starting model, and a group whose rewards are all equal is by default
not run through the update. `adaptive`, the default, changes which groups a step gets: see `adaptive_sampler.py`.
"""

import torch
from torch.nn.utils.rnn import pad_sequence

from grpo_lite.engine.training_sample import Sample, with_logp_old
from grpo_lite.objective import Objective, group_advantages, token_weights
from grpo_lite.recipe.schema import Recipe
from grpo_lite.task.scoring import ScoredGroup, reward_matrix
from grpo_lite.training.dead_rewards import unscored
from grpo_lite.training.metrics import Meter, reward_metrics, update_metrics
from grpo_lite.training.session import Session
from grpo_lite.training.sft import ColdStart
from grpo_lite.training.supervisor import OnStep, Supervisor


def train(session: Session, on_step: OnStep | None = None) -> None:
    """Trains a session from `setup.open_session`. The supervisor evaluates, saves, and decides when the run is over."""
    if session.recipe.sft and not session.step:
        ColdStart(session).run()
    supervisor = Supervisor(session, on_step)
    while supervisor.goes_on():
        take_step(session)
        session.dead_rewards.stop_if_lasting()


def take_step(session: Session) -> None:
    recipe, engine, tuning = session.recipe, session.engine, session.tuning
    loss, temperature, meter = recipe.loss, tuning.temperature(recipe), Meter(engine.policy.hardware)
    objective = Objective(loss.type, loss.beta, loss.epsilon, loss.epsilon_high, loss.ratio, loss.kl_correction)

    with meter.phase("rollout"):
        groups = session.sampler.sample(session.step, temperature, meter)
    a_reward_is_dead = session.dead_rewards.find(groups.sampled)
    trusted = unscored if a_reward_is_dead else session.dead_rewards.without_failed
    sampled, chosen = trusted(groups.sampled), trusted(groups.chosen)
    first_looks = trusted(groups.first_looks) or sampled

    with meter.phase("update"):
        samples = with_advantages(chosen, recipe)
        if loss.beta:
            samples = engine.with_reference(samples, temperature)
        gradients = []
        for _ in range(recipe.train.updates_per_rollout):
            gradients.append(engine.forward_backward(samples, objective, temperature))
            # The first pass gives the old log-probs for the later ones at no cost.
            samples = with_logp_old(samples, gradients[0].logprobs)
            lr = tuning.learning_rate(
                recipe, session.step + 1, gradients[-1].sensitivity, session.clock.share_of_steps()
            )
            session.signals.hold()  # the weights change now: Ctrl-C waits until the step is on record
            if not a_reward_is_dead:
                engine.optim_step(gradients[-1], lr, recipe.train.adam_beta1)
        drift = None if loss.beta else engine.drift(samples, gradients[0].logprobs, temperature)

    metrics = reward_metrics(sampled, loss, groups.metrics, first_looks)
    tuning.note_samples(first_looks)
    session.record(sampled, metrics | update_metrics(gradients, meter, lr, temperature, drift))


def with_advantages(groups: list[ScoredGroup], recipe: Recipe) -> list[Sample]:
    """Returns this process's completions, each with its advantage and its tokens' weight in the whole step's loss."""
    loss = recipe.loss
    advantages = group_advantages(reward_matrix(groups), recipe.reward_scaling)  # [prompts, group size]
    lengths = pad_sequence([torch.tensor(group.lengths) for group in groups], batch_first=True)
    if loss.mask_truncated:
        lengths *= ~pad_sequence([torch.tensor(group.truncated) for group in groups], batch_first=True)
    weights = token_weights(lengths, loss.type, recipe.rollout.max_new_tokens)
    if loss.skip_flat_groups:
        weights[torch.tensor([group.flat for group in groups])] = 0

    samples = [
        Sample.of(scored.group.prompt, completion, advantage, weight)
        for scored, group_advantage, group_weight in zip(groups, advantages.tolist(), weights.tolist())
        if scored.group  # or another process trains on it
        for completion, advantage, weight in zip(scored.group.completions, group_advantage, group_weight)
    ]
    # With nothing to learn from, one completion is still scored, without a gradient, for KL and entropy.
    return [sample for sample in samples if any(sample.weights)] if weights.any() else samples[:1]
