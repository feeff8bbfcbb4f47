"""The gated delta rule against its definition, one token at a time in float64."""

import sys
import types

import pytest
import tiny
import torch

from grpo_kernels import delta_rule as module
from grpo_kernels.delta_rule import Sequences, delta_rule
from grpo_kernels.delta_step import delta_step

pytestmark = pytest.mark.gpu


def by_definition(q, k, v, g, beta, state):
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q.double(), k.double()))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
    outs, state = [], state.double()
    for at in range(len(v)):
        state = state * g[at].double().exp()[:, None, None]
        written = beta[at, :, None] * (v[at] - torch.einsum("hk,hkv->hv", k[at], state))
        state = state + k[at, :, :, None] * written[:, None]
        outs.append(torch.einsum("hk,hkv->hv", q[at], state) / q.shape[-1] ** 0.5)
    return torch.stack(outs), state


def inputs(tokens, dtype=torch.float32, key_size=12, value_size=40):
    torch.manual_seed(0)
    q, k, v = (torch.randn(tokens, *shape).to(dtype) for shape in ((2, key_size), (2, key_size), (4, value_size)))
    g = -torch.rand(tokens, 4) * torch.tensor([0.001, 0.05, 1, 40])
    return [x.to(tiny.DEVICE) for x in (q, k, v, g, torch.rand(tokens, 4))]


def close(got, expected, dtype):
    return (got - expected).norm() <= {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}[
        dtype
    ] * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("lengths", [[1], [3, 130, 64, 1, 65, 200, 7], [300]], ids=str)
def test_values_states_and_gradients(lengths, dtype, monkeypatch):
    monkeypatch.setattr(module, "BLOCK_TOKENS", 256)
    leaves = [x.requires_grad_() for x in (*inputs(sum(lengths), dtype), torch.randn(2, 4, 12, 40).to(tiny.DEVICE))]
    starts = torch.arange(len(lengths), device=tiny.DEVICE) % 2
    got = delta_rule(*leaves, starts, Sequences(lengths, tiny.DEVICE))
    each = [
        by_definition(*parts, leaves[5][start])
        for *parts, start in zip(*(x.split(lengths) for x in leaves[:5]), starts)
    ]
    expected = torch.cat([out for out, _ in each]), torch.stack([state for _, state in each])
    upstream = [torch.randn_like(x) for x in got]
    gradients = (
        torch.autograd.grad(results, leaves, [u.to(x) for u, x in zip(upstream, results)])
        for results in (got, expected)
    )
    assert all(close(a, b, dtype) for a, b in [*zip(got, expected), *zip(*gradients)])


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_step_changes_only_the_states_of_live_rows(backend, dtype):
    rows, before = inputs(3, dtype), torch.randn(3, 4, 12, 40).to(tiny.DEVICE)
    states, live = before.clone(), torch.tensor([1, 0, 1], device=tiny.DEVICE)
    out = delta_step(*rows, states, live, backend)
    for at in range(3):
        expected, state = by_definition(*(x[at : at + 1] for x in rows), before[at])
        assert close(out[at], expected[0], dtype)
        assert close(states[at], state, torch.float32) if live[at] else states[at].equal(before[at])


@pytest.mark.falls_back
@pytest.mark.parametrize("sound", [True, False])
def test_flash_linear_attention_is_used_only_if_it_passes_its_check(sound, monkeypatch, caplog):
    """Its kernels need a GPU. This stands in for them, with the arguments and layouts that it documents."""
    calls = []

    def chunk_gated_delta_rule(q, k, v, g, beta, *, initial_state, cu_seqlens, use_qk_l2norm_in_kernel, **_):
        assert use_qk_l2norm_in_kernel and len(q) == 1 and len(initial_state) == len(cu_seqlens) - 1
        calls.append(lengths := cu_seqlens.diff().tolist())
        states = initial_state if sound else initial_state.detach()  # no gradient through the fork
        each = [by_definition(*parts) for parts in zip(*(x[0].split(lengths) for x in (q, k, v, g, beta)), states)]
        return torch.cat([out for out, _ in each])[None].to(v.dtype), torch.stack([state for _, state in each]).float()

    base = tiny.model("qwen3_5_text")
    policy = tiny.policy(base).taking(delta_kernels="fla")
    monkeypatch.setitem(
        sys.modules, "fla.ops.gated_delta_rule", types.SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule)
    )
    checked = tiny.verified(policy)
    assert calls and checked.paths.fused_decoder and checked.paths.delta_kernels == ("fla" if sound else "torch")
    assert ("flash-linear-attention's" in caplog.text) != sound
