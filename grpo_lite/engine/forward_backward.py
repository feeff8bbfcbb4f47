"""The gradient of one step's loss, accumulated over micro-batches of a planned number of tokens."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_kernels import EXPONENT_CAP
from grpo_lite.base.choices import UpdatePlan
from grpo_lite.base.progress import Progress
from grpo_lite.model.packing import Tokens, packed_prefix
from grpo_lite.model.policy import Policy
from grpo_lite.objective import Objective, token_losses
from grpo_lite.rollout.trajectory import Trajectory

SUMS = ("loss", "tokens", "kl", "entropy", "clipped", "gap", "capped")


@dataclass(eq=False)
class Sample:
    """A completion on its way through the update."""

    prompt: Tokens
    completion: Trajectory
    advantage: float
    weight: float  # of each of its chosen tokens in the step's loss
    # From the first update on this rollout, kept for the later ones. Never the sampler's: it may be truncated.
    logp_old: Tensor | None = None
    logp_ref: Tensor | None = None


def _by_prompt(samples: Sequence[Sample]) -> list[list[Sample]]:
    return [list(group) for _, group in itertools.groupby(samples, key=lambda sample: sample.prompt)]


def micro_batches(samples: Sequence[Sample], max_tokens: int, padding: int = 1) -> Iterator[list[Sample]]:
    """Whole groups where they fit. A split group pays for its prompt in each part; a common prefix, once a batch."""

    def padded(tokens: int) -> int:
        return -(-tokens // padding) * padding

    groups = _by_prompt(samples)
    prefix = len(packed_prefix([group[0].prompt for group in groups]))
    batch: list[Sample] = []
    used = prefix
    for group in groups:
        prompt = padded(len(group[0].prompt) - 1 - prefix)
        whole = prompt + sum(padded(len(sample.completion.tokens)) for sample in group)
        if batch and used + whole > max_tokens:
            yield batch
            batch, used = [], prefix
        used += prompt
        for sample in group:
            if batch and used + padded(len(sample.completion.tokens)) > max_tokens:
                yield batch
                batch, used = [], prefix + prompt
            batch.append(sample)
            used += padded(len(sample.completion.tokens))
    if batch:
        yield batch


def accumulate(
    policy: Policy,
    samples: Sequence[Sample],
    objective: Objective,
    temperature: float,
    plan: UpdatePlan,
    loss_scale: float = 1.0,
    progress: Progress | None = None,
) -> Tensor:
    """Leaves `loss_scale` times the gradient in `policy.adapter.grad`, and returns the totals named in `SUMS`."""
    policy.adapter.zero_grad()
    sums = torch.zeros(len(SUMS), device=policy.hardware.device)
    max_tokens = plan.micro_batch_tokens if policy.paths.shared_prompts else 0
    with policy.adapter.cast_once(policy.hardware.dtype):
        for batch in micro_batches(samples, max_tokens, policy.spec.padding):
            with torch.set_grad_enabled(any(sample.weight for sample in batch)):
                sums += _backward(policy, batch, objective, temperature, plan, loss_scale)
            if progress:
                progress.done += len(batch)
                progress.tokens += sum(sample.completion.length for sample in batch)
    return sums


def _backward(
    policy: Policy, samples: list[Sample], objective: Objective, temperature: float, plan: UpdatePlan, loss_scale: float
) -> Tensor:
    batch = [(group[0].prompt, [sample.completion.tokens for sample in group]) for group in _by_prompt(samples)]
    mask = [chosen for sample in samples for chosen in sample.completion.mask]
    lengths = [sample.completion.length for sample in samples]

    def remembered(name: str, fresh: Tensor | None) -> Tensor:
        for sample, values in zip(samples, () if fresh is None else fresh.detach().split(lengths)):
            if getattr(sample, name) is None:
                setattr(sample, name, values)
        return torch.cat([getattr(sample, name) for sample in samples])

    logp_ref = None
    if objective.beta:
        if any(sample.logp_ref is None for sample in samples):
            with policy.adapter.as_reference():
                logp_ref, _ = policy.logprobs(batch, temperature, plan, mask)
        logp_ref = remembered("logp_ref", logp_ref)
    logp, entropy = policy.logprobs(batch, temperature, plan, mask)
    logp_old = remembered("logp_old", logp)

    owner = policy.tensor([at for at, length in enumerate(lengths) for _ in range(length)])
    advantages, weights = policy.tensor([(s.advantage, s.weight) for s in samples], torch.float32)[owner].unbind(1)
    losses, kl, clipped = token_losses(
        logp, logp_old, logp_ref, advantages, owner, objective, policy.paths.loss_kernels
    )
    loss = (losses * weights).sum()
    if loss.requires_grad:
        (loss * loss_scale).backward()

    with torch.no_grad():
        sampled = policy.tensor([value for sample in samples for value in sample.completion.logprobs], torch.float32)
        capped = (logp if logp_ref is None else logp_ref) - logp > EXPONENT_CAP
        totals = loss, torch.ones_like(kl), kl, entropy, clipped, (sampled - logp_old).abs(), capped.float()
        return torch.stack([values.sum() for values in totals])
