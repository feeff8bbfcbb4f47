"""The GPU's attention call, run on a CPU against an imitation of torch's CUDA operator; on a GPU, the real one."""

import itertools
import random
from collections import Counter

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from grpo_lite.model import attention, block_attention
from grpo_lite.model.packing import pack_groups
from grpo_lite.model.spec import Attention

pytestmark = pytest.mark.gpu

aten = torch.ops.aten


class CudaOperators(TorchDispatchMode):
    """What `mem_eff_attention/kernel_forward.h` and `kernel_backward.h` do with segments, and what they require."""

    def __init__(self):
        super().__init__()
        self.calls, self.workspace = Counter(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        imitations = {
            aten._efficient_attention_forward.default: self.forward,
            aten._efficient_attention_backward.default: self.backward,
        }
        if func in imitations:
            self.calls[imitations[func].__name__] += 1
            if tiny.DEVICE.type == "cpu":
                return imitations[func](*args, **kwargs)
        return func(*args, **(kwargs or {}))

    def segments(self, q, k, v, q_offsets, k_offsets, longest_q, longest_k, mask, scale):
        assert len(q) == 1 and q.shape[2] == k.shape[2] == v.shape[2] and all(x.stride(3) == 1 for x in (q, k, v))
        assert q_offsets.dtype == k_offsets.dtype == torch.int32 and q_offsets.shape == k_offsets.shape
        assert q_offsets[[0, -1]].tolist() == [0, q.shape[1]] and k_offsets[[0, -1]].tolist() == [0, k.shape[1]]
        assert (q_offsets.diff().max(), k_offsets.diff().max()) == (longest_q, longest_k)
        assert q_offsets.diff().min() > 0 and k_offsets.diff().min() > 0
        for rows, keys in zip(*(itertools.pairwise(offsets.tolist()) for offsets in (q_offsets, k_offsets))):
            rows, keys = slice(*rows), slice(*keys)
            scores = torch.einsum("nhd,mhd->hnm", q[0, rows], k[0, keys]) * scale
            yield rows, keys, scores.masked_fill(torch.ones_like(scores).triu(1).bool() & (mask == 1), -torch.inf)

    def forward(self, q, k, v, bias, q_offsets, k_offsets, longest_q, longest_k, dropout, mask, with_lse, scale):
        assert bias is None and not dropout and with_lse
        out = q.new_empty((*q.shape[:3], v.shape[3]))
        lse = q.new_full((len(q_offsets) - 1, q.shape[2], -(-longest_q // 32) * 32), torch.nan)
        for at, (rows, keys, scores) in enumerate(
            self.segments(q, k, v, q_offsets, k_offsets, longest_q, longest_k, mask, scale)
        ):
            out[0, rows] = torch.einsum("hnm,mhd->nhd", scores.softmax(-1), v[0, keys])
            lse[at, :, : scores.shape[1]] = scores.logsumexp(-1)
        return out, lse, torch.empty(()), torch.empty(()), longest_q, longest_k

    def backward(self, d_out, q, k, v, bias, out, *rest, scale):
        *lengths, lse, _, _, _, mask, _ = rest
        assert out.is_contiguous() and lse.is_contiguous() and lse.shape[2] % 32 == 0
        self.workspace = max(self.workspace, len(lse) * lengths[2])
        d_q, d_k, d_v = (torch.full_like(x, torch.nan) for x in (q, k, v))
        for at, (rows, keys, scores) in enumerate(self.segments(q, k, v, *lengths, mask, scale)):
            assert (lse[at, :, scores.shape[1] :] == torch.inf).all()
            p = (scores - lse[at, :, : scores.shape[1], None]).exp()
            delta = (d_out[0, rows] * out[0, rows]).sum(-1).t()[..., None]
            d_scores = p * (torch.einsum("nhd,mhd->hnm", d_out[0, rows], v[0, keys]) - delta) * scale
            d_q[0, rows] = torch.einsum("hnm,mhd->nhd", d_scores, k[0, keys])
            d_k[0, keys] = torch.einsum("hnm,nhd->mhd", d_scores, q[0, rows])
            d_v[0, keys] = torch.einsum("hnm,nhd->mhd", p, d_out[0, rows])
        return d_q, d_k, d_v, None


def random_groups(prompts, completions, longest):
    rng, prefix = random.Random(0), [0] * 66
    # The first prompt has no tokens of its own.
    return [
        (prefix + [at + 1] * (1 + 5 * at), [[0] * rng.randint(1, longest) for _ in range(completions)])
        for at in range(prompts)
    ]


def compare(groups, spec, fused=True):
    """Output and gradients against one softmax over the whole row, with a mask written from the groups."""
    packed = pack_groups(groups)
    sees = torch.zeros(len(packed.ids), len(packed.ids), dtype=torch.bool)
    places, start = iter(packed.completions), 66
    for prompt, completions in groups:
        before = [*range(66), *range(start, start := start + len(prompt) - 67)]
        for _, own in zip(completions, places):
            history = [*before, *range(own.start, own.stop)]
            for at, token in enumerate(history):
                sees[token, history[max(0, at + 1 - (spec.window or 10**9)) : at + 1]] = True

    torch.manual_seed(0)
    *inputs, upstream = (torch.randn(len(sees), heads, 16, device=tiny.DEVICE) for heads in (4, 2, 2, 4))
    q, k, v = (x.double().requires_grad_() for x in inputs)
    scores = torch.einsum("nhd,mhd->hnm", q, k.repeat_interleave(2, 1)) * spec.scale
    scores = spec.softcap * (scores / spec.softcap).tanh() if spec.softcap else scores
    weights = scores.masked_fill(~sees.to(tiny.DEVICE), -torch.inf).softmax(-1)
    expected = torch.einsum("hnm,mhd->nhd", weights, v.repeat_interleave(2, 1))
    with CudaOperators() as operators:
        out = attention.PackedAttention(packed.blocks, packed.positions, tiny.DEVICE, fused).attend(
            0, *(x.requires_grad_() for x in inputs), spec
        )
        got = [out, *torch.autograd.grad(out, inputs, upstream)]
    for a, b in zip(got, [expected, *torch.autograd.grad(expected, (q, k, v), upstream.double())]):
        torch.testing.assert_close(a.double(), b, atol=1e-4, rtol=1e-4)
    return operators


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(attention, "fused_kernel", lambda _: block_attention.FusedOnGpu)


@pytest.mark.parametrize(("prompts", "completions"), [(2, 1), (2, 8), (6, 8)])
def test_a_gpu_makes_three_calls_however_many_completions(as_on_a_gpu, prompts, completions):
    operators = compare(random_groups(prompts, completions, 40), Attention(4, 2, 16, 16, 0.3))
    assert operators.calls == {"forward": 3, "backward": 3}


def test_a_very_uneven_batch_keeps_the_kernels_padded_workspace_small(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(block_attention, "WORKSPACE_ELEMENTS", 0)
    groups = random_groups(4, 8, 3)
    groups[2][1][3] = [0] * 300
    operators = compare(groups, Attention(4, 2, 16, 16, 0.3))
    assert operators.workspace <= len(pack_groups(groups).ids) and 3 < operators.calls["backward"] < 10


@pytest.mark.parametrize("tile", [300, 20_000, 2**22])
@pytest.mark.parametrize(("softcap", "window"), [(None, None), (2.0, 9), (None, 70)])
def test_tiles_that_cross_segments(tile, softcap, window, monkeypatch):
    monkeypatch.setattr(block_attention, "TILE_ELEMENTS", tile)
    compare(random_groups(3, 4, 25), Attention(4, 2, 16, 16, 0.3, softcap, window), fused=False)
