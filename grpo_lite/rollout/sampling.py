"""Choosing tokens on the device, by inverse CDF. The vocabulary is sorted only for top-p."""

import torch
from torch import Tensor

from grpo_lite.rollout.groups import Sampling


def choose(logits: Tensor, uniforms: Tensor, how: Sampling) -> tuple[Tensor, Tensor]:
    """fp32 logits[N,V] and uniforms[N,1] -> tokens[N,1] and their log-probs[N,1]. Overwrites `logits`."""
    if how.temperature not in (0.0, 1.0):
        logits /= how.temperature
    probs = logits.softmax(-1)
    tokens = logits.argmax(-1, keepdim=True) if how.temperature == 0 else _draw(probs, uniforms, how)
    return tokens, probs.gather(-1, tokens).log()


def _draw(probs: Tensor, uniforms: Tensor, how: Sampling) -> Tensor:
    order = None
    if 0 < how.top_k < probs.shape[-1]:
        probs, order = probs.topk(how.top_k)
    elif how.top_p < 1:
        probs, order = probs.sort(descending=True)
    cumulative = probs.cumsum(-1)

    def first_above(level: Tensor) -> Tensor:
        return torch.searchsorted(cumulative, level, right=True).clamp_(max=probs.shape[-1] - 1)

    mass = cumulative[:, -1:]
    if how.top_p < 1:
        mass = cumulative.gather(-1, first_above(mass * how.top_p))
    picks = first_above(uniforms * mass)
    return picks if order is None else order.gather(-1, picks)
