"""Advantages and losses, as pure functions (DeepSeekMath, arXiv 2402.03300).

With r = exp(logp - logp_old) and d = logp_ref - logp, a token's loss is
-min(r A, clip(r, 1 - epsilon, 1 + epsilon) A) + beta (e^d - d - 1). docs/algorithms.md has the other surrogates.
"""

from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from grpo_kernels import EXPONENT_CAP, Backend, grpo_token_loss, k3_kl
from grpo_lite.base.losses import LossType, Ratio, Scale

__all__ = ["group_advantages", "grpo_loss"]

CISPO_CAP = 5.0


@dataclass(frozen=True)
class Objective:
    type: LossType = "grpo"
    beta: float = 0.04
    epsilon: float = 0.2
    epsilon_high: float | None = None
    ratio: Ratio = "token"
    kl_correction: bool = False


def flat_groups(rewards: Tensor) -> Tensor:
    """[B,G] -> [B]: no two scored rewards differ. By max and min, since a rounded std is not exactly 0."""
    unscored = rewards.isnan()
    return rewards.masked_fill(unscored, -torch.inf).amax(-1) <= rewards.masked_fill(unscored, torch.inf).amin(-1)


def sample_std(rewards: Tensor) -> Tensor:
    """Returns the standard deviation over the last dimension, leaving out NaN. It is 0 for fewer than two."""
    squares = (rewards - rewards.nanmean(-1, keepdim=True)).square().nansum(-1)
    return (squares / ((~rewards.isnan()).sum(-1) - 1).clamp(min=1)).sqrt()


def group_levels(rewards: Tensor) -> Tensor:
    """[B,G] -> [B]: where a group's mean lies, from its worst reward at 0 to its best at 1. A flat group is at 1."""
    # An unscored completion stands at the mean, where it changes neither the worst nor the best.
    worst, best = (rewards - rewards.nanmean(-1, keepdim=True)).nan_to_num(0.0).aminmax(dim=-1)
    levels = (-worst / (best - worst)).clamp(min=1 / rewards.shape[-1])  # it is lower only by rounding
    return levels.masked_fill(flat_groups(rewards), 1.0)


def group_advantages(rewards: Tensor, scale: Scale = "group") -> Tensor:
    """[B,G] -> [B,G]: (reward - group mean) / (sample std + 1e-4), with the std of the group, the batch or none.

    `mean` divides by the group's mean instead, on a scale from its worst reward at 0 to its best at 1. For rewards of 0
    and 1 that is MaxRL (arXiv 2602.02710): a prompt counts for more the rarer its successes are.

    A group with equal rewards gets exactly 0. A NaN reward means not scored: it leaves the baseline and gets 0.
    """
    rewards = torch.as_tensor(rewards)
    if scale not in get_args(Scale):
        raise ValueError(f"scale must be 'group', 'batch', 'mean' or 'none', not {scale!r}")
    wide = rewards.double()
    centred = wide - wide.nanmean(-1, keepdim=True)
    if scale == "mean":
        centred = centred / group_levels(wide)[..., None]
    elif scale != "none":
        centred = centred / (sample_std(wide if scale == "group" else wide.flatten())[..., None] + 1e-4)
    advantages = centred.masked_fill(wide.isnan() | flat_groups(wide)[..., None], 0.0)
    return advantages.to(torch.promote_types(rewards.dtype, torch.float32))


def token_weights(lengths: Tensor, loss_type: LossType, max_new_tokens: int) -> Tensor:
    """Returns what each completion's tokens count for, from the `lengths` of the whole step (0 for a masked
    completion).

    This is the step's one denominator: the loss is the weighted sum of token losses, however it is batched.
    """
    lengths = lengths.double()
    completions = (lengths > 0).sum()
    if loss_type in ("dapo", "cispo"):
        divisor = lengths.sum()
    elif loss_type == "dr_grpo":
        divisor = completions.double() * max_new_tokens
    else:
        divisor = lengths * completions
    return (lengths > 0) / divisor.clamp(min=1)


def token_losses(
    logp: Tensor,
    logp_old: Tensor,
    logp_ref: Tensor | None,
    advantages: Tensor,
    owner: Tensor,
    objective: Objective,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Loss, KL and a clipped flag for each of N tokens; `owner[N]` is the completion that a token belongs to."""
    everything = torch.ones_like(owner, dtype=torch.bool)
    clip = objective.epsilon, objective.epsilon_high
    if objective.type not in ("sapo", "cispo") and objective.ratio == "token" and not objective.kl_correction:
        return grpo_token_loss(logp, logp_old, logp_ref, advantages, everything, *clip, objective.beta, backend)

    token_log_ratio = log_ratio = logp - logp_old.detach()
    if objective.ratio == "sequence":
        totals = torch.zeros_like(log_ratio).index_add(0, owner, log_ratio)
        counts = torch.zeros_like(log_ratio).index_add(0, owner, torch.ones_like(log_ratio))
        log_ratio = totals[owner] / counts[owner]
    if objective.type == "sapo":
        t = torch.where(advantages > 0, 1.0, torch.full_like(advantages, 1.05))
        loss = -advantages * (4 / t) * torch.sigmoid(t * (log_ratio.clamp(max=EXPONENT_CAP).exp() - 1))
        clipped = torch.zeros_like(loss)
    elif objective.type == "cispo":
        # The gradient is that of -min(r, cap) A logp with r held constant. On-policy its value is GRPO's, -A.
        ratio = log_ratio.detach().clamp(max=EXPONENT_CAP).exp()
        loss = -ratio.clamp(max=CISPO_CAP) * advantages * (1 + logp - logp.detach())
        clipped = (ratio > CISPO_CAP).to(loss.dtype)
    else:
        zero = torch.zeros_like(log_ratio)
        loss, _, clipped = grpo_token_loss(log_ratio, zero, None, advantages, everything, *clip, 0.0, backend)
    kl = torch.zeros_like(loss) if logp_ref is None else k3_kl(logp, logp_ref.detach(), backend)
    if objective.kl_correction:
        kl = kl * token_log_ratio.clamp(max=EXPONENT_CAP).exp()
    return loss + objective.beta * kl, kl.detach(), clipped


def grpo_loss(
    logp: Tensor,
    logp_old: Tensor,
    logp_ref: Tensor | None,
    advantages: Tensor,
    mask: Tensor,
    epsilon: float = 0.2,
    beta: float = 0.04,
    *,
    loss_type: LossType = "grpo",
    epsilon_high: float | None = None,
    ratio: Ratio = "token",
    kl_correction: bool = False,
    max_new_tokens: int | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Returns the scalar loss for log-probs and a mask of shape [B,G,T], and `advantages[B,G]`.

    Whatever lies under the mask is ignored, and a wholly masked completion leaves the denominator too.
    """
    if loss_type not in get_args(LossType) or ratio not in get_args(Ratio):
        raise ValueError(f"unknown loss_type {loss_type!r} or ratio {ratio!r}")
    mask, dtype = mask.bool(), torch.promote_types(logp.dtype, torch.float32)
    if advantages.ndim < mask.ndim:
        advantages = advantages[..., None]
    weights = token_weights(mask.sum(-1), loss_type, max_new_tokens or mask.shape[-1])[..., None]
    # Numbering completions by their first unmasked token keeps every number below the count of tokens.
    lengths = mask.sum(-1).flatten()
    owner = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)

    def live(tensor: Tensor) -> Tensor:
        return tensor.expand(mask.shape)[mask].to(dtype)

    objective = Objective(loss_type, beta, epsilon, epsilon_high, ratio, kl_correction)
    reference = None if logp_ref is None or beta == 0 else live(logp_ref)
    losses, _, _ = token_losses(live(logp), live(logp_old), reference, live(advantages), owner, objective, backend)
    return (losses * live(weights)).sum()
