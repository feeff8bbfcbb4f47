"""One token of the gated delta rule for each row, in place, and its PyTorch backend. Not differentiable."""

import torch
from torch import Tensor

from grpo_kernels.backend import Backend, on_device_of, triton_module, use_triton
from grpo_kernels.delta_rule import unit_length


def delta_step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, live: Tensor, backend: Backend = "auto"
) -> Tensor:
    """Takes one step of the gated delta rule.

    See `delta_rule.py` for the rule and the shapes. Only rows whose `live`[N] is not 0 change their state.
    """
    if not states.is_contiguous():
        raise ValueError("states are changed in place, so they must be contiguous")
    if use_triton(backend, q.device):
        with on_device_of(q):
            return triton_module("delta_step").forward(q, k, v, g, beta, states, live)

    rows, heads, _ = v.shape
    pair = unit_length(torch.stack((q, k), dim=2))[:, :, None].expand(-1, -1, heads // q.shape[1], -1, -1).flatten(0, 2)
    state, decay = states.flatten(0, 1), g.exp().reshape(-1, 1, 1)
    by_query, by_key = (pair @ state).mul_(decay).split(1, dim=1)  # one pass over the state serves both
    query, key = pair.split(1, dim=1)
    written = (v.reshape(rows * heads, 1, -1) - by_key).mul_(beta.reshape(-1, 1, 1))
    out = torch.addcmul(by_query, (query * key).sum(-1, keepdim=True), written).mul_(q.shape[2] ** -0.5)

    held = (live == 0)[:, None].expand(-1, heads).reshape(-1, 1, 1)
    state.mul_(decay.masked_fill_(held, 1)).addcmul_(key.mT.masked_fill(held, 0), written.masked_fill_(held, 0))
    return out.view(v.shape).to(v.dtype)
