"""Both backends against fp64 formulas. Triton runs natively on a GPU, and in its interpreter elsewhere."""

import importlib.util
import itertools
import math

import pytest
import torch

from benchmarks.count import LiveBytes
from grpo_kernels import EXPONENT_CAP, grpo_token_loss, k3_kl, matmul_fp32, token_logprobs

pytestmark = pytest.mark.gpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
backends = pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=needs_triton)])
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_near(got, expected, tolerance):
    assert (got.double() - expected).abs().max() <= tolerance * expected.abs().max()


def reference(hidden, weight, targets, temperature, bias=None, logit_scale=1.0, softcap=None):
    logits = (hidden @ weight.t() + (0 if bias is None else bias)) * logit_scale
    logp = ((softcap * (logits / softcap).tanh() if softcap else logits) / temperature).log_softmax(-1)
    return logp.gather(-1, targets[:, None])[:, 0], -(logp.exp() * logp).sum(-1)


@backends
@dtypes
@pytest.mark.parametrize(("rows", "width", "vocabulary"), [(1, 1, 2), (7, 13, 257), (5, 24, 9001)])
@pytest.mark.parametrize("options", [{}, {"logit_scale": 0.7, "softcap": 3.0, "bias": True}], ids=["plain", "capped"])
def test_logprobs_match_fp64_on_odd_shapes_and_strides(backend, dtype, rows, width, vocabulary, options):
    hidden = torch.randn(2 * width, rows + 1, device=DEVICE).to(dtype)[::2, :-1].t().requires_grad_()
    weight = torch.randn(vocabulary + 3, width + 2, device=DEVICE).to(dtype)[3:, 1:-1]
    targets = torch.randint(vocabulary, (2 * rows,), device=DEVICE)[::2]
    targets[-1] = vocabulary - 1
    if options:
        options = options | {"bias": torch.randn(2 * vocabulary, device=DEVICE).to(dtype)[::2]}
    before = hidden.detach().clone(), weight.clone()
    wide = hidden.detach().double().requires_grad_()

    got = token_logprobs(hidden, weight, targets, 0.6, backend, chunk_size=3, **options)
    expected = reference(wide, weight.double(), targets, 0.6, **options)
    for a, b in zip(got, expected):
        assert a.dtype == torch.float32
        assert_near(a, b, 2e-5)
    upstream = torch.randn(rows, device=DEVICE)
    # A stride-0 upstream gradient from sum(), a varied one, and one through the entropy.
    for loss in (lambda p, _: p.sum(), lambda p, _: (p * upstream).sum(), lambda p, e: (p - upstream * e).sum()):
        (a,), (b,) = (torch.autograd.grad(loss(*y), x, retain_graph=True) for y, x in ((got, hidden), (expected, wide)))
        assert_near(a, b, max(2e-5, 2 * torch.finfo(dtype).eps))
    assert torch.equal(hidden, before[0]) and torch.equal(weight, before[1])


@backends
def test_a_trainable_head_gets_its_gradient(backend):
    inputs = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in ((5, 8), (33, 8), (33,))]
    wide, targets = [x.detach().double().requires_grad_() for x in inputs], torch.arange(5, device=DEVICE)
    token_logprobs(*inputs[:2], targets, 2.0, backend, bias=inputs[2], chunk_size=2)[0].sum().backward()
    reference(*wide[:2], targets, 2.0, wide[2])[0].sum().backward()
    for a, b in zip(inputs, wide):
        assert_near(a.grad, b.grad, 1e-5)


@backends
def test_huge_logits_and_banned_tokens_stay_finite(backend):
    hidden = (100 * torch.randn(3, 8, device=DEVICE)).half().requires_grad_()
    weight, bias = (300 * torch.randn(5000, 8, device=DEVICE)).half(), torch.zeros(5000, device=DEVICE)
    bias[:4500] = -math.inf
    targets = torch.tensor([4500, 4700, 4999], device=DEVICE)
    logp, entropy = token_logprobs(hidden, weight, targets, backend=backend, bias=bias)
    (logp + entropy).sum().backward()
    assert_near(logp, reference(hidden.double(), weight.double()[4500:], targets - 4500, 1.0)[0], 1e-5)
    assert entropy.isfinite().all() and hidden.grad.isfinite().all()


@backends
def test_tokens_times_vocabulary_never_exists(backend):
    hidden, weight = torch.randn(512, 8, device=DEVICE, requires_grad=True), torch.randn(4096, 8, device=DEVICE)
    targets, chunk = torch.zeros(512, dtype=torch.long, device=DEVICE), 32 * 4096 * 4
    with LiveBytes(DEVICE) as count:
        token_logprobs(hidden, weight, targets, backend=backend, chunk_size=32)[0].sum().backward()
    interpreted = backend == "triton" and DEVICE == "cpu"  # which copies a kernel's arguments, how often by its version
    assert chunk <= count.peak < (5.1 if interpreted else 1.4) * chunk  # all the logits would be 16


@needs_triton
def test_row_offsets_past_2_to_the_31():
    from grpo_kernels import logprobs, logprobs_triton

    if DEVICE == "cuda" and torch.cuda.mem_get_info()[0] < 5 * 2**30:
        pytest.skip("needs 5 GB on the GPU")
    # Three short rows, far apart in a buffer whose other pages are never touched.
    raw = torch.empty_strided((3, 50), (2**30 + 64, 1), dtype=torch.float16, device=DEVICE).copy_(torch.randn(3, 50))
    wide, targets = raw.double().requires_grad_(), torch.tensor([0, 7, 49], device=DEVICE)
    expected = wide.log_softmax(-1).gather(-1, targets[:, None])[:, 0]
    expected.sum().backward()
    logp, entropy, lse = torch.empty(3, 3, device=DEVICE)
    transform = logprobs.Transform(None, 1.0, None, 1.0)
    logprobs_triton.forward(raw, targets, transform, logp, entropy, lse)
    assert_near(logp, expected, 1e-5)
    grad = logprobs_triton.backward(raw, targets, transform, entropy, lse, torch.ones_like(lse), None, torch.float16)
    assert_near(grad, wide.grad, 2e-3)


@backends
@dtypes
def test_k3_matches_fp64(backend, dtype):
    logp = (-3 * torch.rand(41, 37, device=DEVICE)).to(dtype).t()[:, ::2].requires_grad_()
    ref = (-6 * torch.rand(37, 21, device=DEVICE)).to(dtype).requires_grad_()
    d = ref.detach().double() - logp.detach().double()
    value = k3_kl(logp, ref, backend)
    value.sum().backward()
    torch.testing.assert_close(value.double(), d.expm1() - d, rtol=2e-5, atol=1e-12)
    for grad in (ref.grad, -logp.grad):
        torch.testing.assert_close(grad.double(), d.expm1(), rtol=max(1e-5, torch.finfo(dtype).eps), atol=1e-7)


@backends
def test_k3_is_accurate_near_0_and_keeps_pulling_past_the_cap(backend):
    gaps = torch.tensor([0, 1e-7, -1e-5, 1e-3, 0.24, -0.26, 12, -99, 99, math.nan], device=DEVICE)
    logp = (-gaps).requires_grad_()
    value = k3_kl(logp, torch.zeros_like(gaps), backend)
    value.sum().backward()
    d = gaps.double()[:8]
    torch.testing.assert_close(value[:8].double(), d.expm1() - d, rtol=2e-5, atol=0)
    torch.testing.assert_close(-logp.grad[:8].double(), d.expm1(), rtol=2e-5, atol=0)
    assert value[8].item() == pytest.approx(math.exp(EXPONENT_CAP) * (1 + 99 - EXPONENT_CAP) - 100, rel=1e-5)
    assert logp.grad[8].item() == pytest.approx(-math.expm1(EXPONENT_CAP), rel=1e-5)
    assert value[9].isnan()


@backends
@dtypes
def test_token_loss_matches_fp64_whatever_is_under_the_mask(backend, dtype):
    logp, old, ref = (-torch.rand(3, 61, 11, device=DEVICE) - 1).to(dtype).mT
    advantages, mask = torch.randn(11, 1, device=DEVICE), torch.rand(11, 61, device=DEVICE) < 0.7
    wide = logp.double().requires_grad_()
    r, d = (wide - old.double()).exp(), ref.double() - wide
    expected = mask * (-torch.min(r * advantages, r.clamp(0.8, 1.28) * advantages) + 0.1 * (d.exp() - d - 1))
    expected.sum().backward()

    junk = torch.tensor(list(itertools.islice(itertools.cycle([math.nan, -math.inf, -200, 200]), 61)), device=DEVICE)
    logp, old, ref = (torch.where(mask, x, junk.roll(at).to(dtype)) for at, x in enumerate((logp, old, ref)))
    loss, kl, clipped = grpo_token_loss(logp.requires_grad_(), old, ref, advantages, mask, 0.2, 0.28, 0.1, backend)
    loss.sum().backward()
    assert_near(loss, expected, 1e-6)
    assert_near(kl, mask * (d.exp() - d - 1), 2e-6)
    assert_near(logp.grad, wide.grad, max(1e-6, torch.finfo(dtype).eps))
    assert torch.equal(clipped.bool(), mask & (r.clamp(0.8, 1.28) * advantages < r * advantages)) and clipped.any()


@backends
def test_no_tokens(backend):
    hidden, weight = torch.zeros(0, 4, device=DEVICE), torch.ones(5, 4, device=DEVICE)
    logp, _ = token_logprobs(hidden, weight, torch.zeros(0, dtype=torch.long, device=DEVICE), backend=backend)
    assert logp.shape == k3_kl(logp, logp, backend).shape == (0,)


@pytest.mark.parametrize("shapes", [((3, 5000), (5000, 4)), ((2, 3, 4), (2, 4, 5000))])
def test_matmul_fp32_does_not_round(shapes):
    a, b = (torch.randn(shape, device=DEVICE).half() for shape in shapes)
    assert_near(matmul_fp32(a, b), a.double() @ b.double(), 2e-5)


def test_bad_arguments_are_named():
    hidden, weight, targets = torch.ones(2, 4), torch.ones(5, 4), torch.zeros(2, dtype=torch.long)
    for changes, word in (({"temperature": 0}, "temperature"), ({"backend": "cuda"}, "backend")):
        with pytest.raises(ValueError, match=word):
            token_logprobs(hidden, weight, targets, **changes)
    with pytest.raises(ValueError, match=r"targets\[N\]"):
        token_logprobs(hidden, weight, targets[:1])
