"""Choosing tokens on the device, by inverse CDF. The vocabulary is sorted only for top-p."""

import torch
from torch import Tensor

from grpo_lite.rollout.trajectory import SamplingParams


def sample_tokens(logits: Tensor, uniforms: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """fp32 logits[N,V] and uniforms[N,1] -> tokens[N,1] and their log-probs[N,1]. Overwrites `logits`."""
    if params.temperature not in (0.0, 1.0):
        logits /= params.temperature
    probs = logits.softmax(-1)
    tokens = logits.argmax(-1, keepdim=True) if params.temperature == 0 else _draw(probs, uniforms, params)
    return tokens, probs.gather(-1, tokens).log()


def _draw(probs: Tensor, uniforms: Tensor, params: SamplingParams) -> Tensor:
    order = None
    if 0 < params.top_k < probs.shape[-1]:
        probs, order = probs.topk(params.top_k)
    elif params.top_p < 1:
        probs, order = probs.sort(descending=True)
    cumulative = probs.cumsum(-1)

    def first_above(level: Tensor) -> Tensor:
        return torch.searchsorted(cumulative, level, right=True).clamp_(max=probs.shape[-1] - 1)

    mass = cumulative[:, -1:]
    if params.top_p < 1:
        mass = cumulative.gather(-1, first_above(mass * params.top_p))
    if params.min_p:  # like top-p, it keeps the likeliest tokens, so the stricter of the two decides
        cumulative = probs.masked_fill(probs < params.min_p * probs.amax(-1, keepdim=True), 0).cumsum(-1)
        mass = torch.minimum(mass, cumulative[:, -1:])
    picks = first_above(uniforms * mass)
    return picks if order is None else order.gather(-1, picks)
