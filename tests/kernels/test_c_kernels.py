"""The C kernels against fp64 formulas and stock models, in each instruction set that this processor has."""

import functools
import itertools
import shutil

import pytest
import test_decode_kernels as decode
import tiny
import torch
from test_delta_kernels import by_definition, close, inputs

from grpo_kernels.cpu import kernels, library
from grpo_kernels.delta_step import delta_step
from grpo_kernels.paged_attention import paged_attention
from grpo_lite.base.choices import RolloutPlan, UpdatePlan
from grpo_lite.base.hardware import pick_hardware
from grpo_lite.model.dense import dense_product
from grpo_lite.recipe.schema import Runtime
from grpo_lite.rollout.trajectory import Request, SamplingParams

pytestmark = pytest.mark.skipif(
    not (library.is_supported() and shutil.which("gcc")) or torch.cuda.is_available(),
    reason="needs gcc, Linux on x86, and no card",
)


@pytest.fixture
def called(monkeypatch):
    """The names of the C functions that ran. They get three threads, which no size here is a multiple of."""
    names = set()
    monkeypatch.setattr(kernels, "call", lambda name, *arguments: names.add(name) or library.call(name, *arguments))
    torch.manual_seed(0)
    torch.set_num_threads(3)
    yield names
    torch.set_num_threads(1)


@pytest.fixture(params=library.INSTRUCTION_SETS)
def each_instruction_set(request, monkeypatch):
    if request.param == "AVX512" != torch.backends.cpu.get_cpu_capability():
        pytest.skip("this processor has no AVX-512")
    monkeypatch.setattr(library, "_library", functools.cache(lambda: library.load(request.param)))


in_each_set = pytest.mark.usefixtures("each_instruction_set")


@in_each_set
def test_products(called):
    for rows, (size, outputs) in itertools.product([1, 7, 16, 17, 32], [(1, 1), (200, 333), (577, 16)]):
        x, weight, bias = torch.randn(rows, size + 3)[:, 3:], torch.randn(outputs, size).t(), torch.randn(outputs)
        got = dense_product(x, weight, bias, "c")
        decode.assert_near(got, x.double() @ weight.double() + bias)
        if size > 1:
            assert got[-1:].equal(dense_product(x[-1:], weight, bias, "c")), "a row depends on its neighbours"
    assert called == {"product"}


@in_each_set
@pytest.mark.parametrize(("heads", "key_heads", "size"), [(6, 1, 128), (4, 2, 48), (18, 18, 16)])
def test_paged_attention(heads, key_heads, size, called):
    keys, values = decode.make_cache(48, key_heads, size, size, torch.float32, unit=decode.PAGE * size)
    tables = decode.make_tables([37, 0, 32], [(0, 1), (2, 16), (1, 1), (0, 300), (1, 17)], 48)
    q = torch.randn(5, heads + 1, size)[:, 1:]
    for scale, window in [(0.2, None), (4.0, None), (0.2, 1), (0.2, 21), (0.2, 70)]:
        got = paged_attention(q, keys, values, tables, scale, None, window, "c")
        decode.assert_near(got, decode.attention_formula(q, keys, values, tables, scale, None, window))
    assert called == {"paged_attention"}


@in_each_set
def test_the_samplers_small_steps(called):
    decode.test_a_nan_in_the_cache_reaches_only_the_rows_that_read_it("c")
    for size, normed in [(128, True), (24, True), (96, False)]:
        decode.test_rope_and_store("c", torch.float32, size, normed)
    for with_update in (False, True):
        decode.test_add_and_norm("c", torch.float32, with_update)
    assert called == {"paged_attention", "rope_and_store", "add_and_norm"}


@in_each_set
def test_a_step_of_the_delta_rule(called):
    rows, before = inputs(3, value_size=48), torch.randn(3, 4, 12, 48)
    states, live = before.clone(), torch.tensor([1, 0, 1])
    out = delta_step(*rows, states, live, "c")
    for at in range(3):
        expected, state = by_definition(*(x[at : at + 1] for x in rows), before[at])
        assert close(out[at], expected[0], torch.float32)
        assert close(states[at], state, torch.float32) if live[at] else states[at].equal(before[at])
    assert called == {"delta_step"}


@in_each_set
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("heads", "key_heads", "size", "scale"), [(4, 2, 16, 0.3), (5, 1, 80, 2.0), (1, 1, 512, 0.05)])
def test_segments_and_their_gradients(heads, key_heads, size, scale, causal, called):
    queries = [1, 16, 17, 150, 64]
    keys = queries if causal else [70, 1, 129, 5, 64]
    q, upstream = torch.randn(2, sum(queries), heads, size)
    k, v = torch.randn(2, sum(keys), key_heads, size)
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    wide_k, wide_v = (x.repeat_interleave(heads // key_heads, 1) for x in leaves[1:])
    sees = torch.block_diag(*(torch.ones(n, m).tril(0 if causal else m) for n, m in zip(queries, keys)))
    scores = (torch.einsum("nhd,mhd->hnm", leaves[0], wide_k) * scale).masked_fill(sees == 0, -torch.inf)
    expected = torch.einsum("hnm,mhd->nhd", scores.softmax(-1), wide_v)

    bounds = (torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32) for lengths in (queries, keys))
    attention = kernels.SegmentAttention(*bounds, causal, scale)
    out, lse = attention.forward(q, k, v)
    got = [out, lse, *attention.backward(upstream, q, k, v, out, lse)]
    for ours, formula in zip(
        got, [expected, scores.logsumexp(-1).t(), *torch.autograd.grad(expected, leaves, upstream.double())]
    ):
        decode.assert_near(ours, formula)

    k[0] = torch.nan
    assert attention.forward(q, k, v)[0].isnan().flatten(1).any(1).tolist() == (sees[:, 0] == 1).tolist()


def test_what_they_cannot_do_goes_to_pytorch(called, monkeypatch):
    decode.test_paged_attention("c", torch.float32, 4, 2, 24, 40, None, 70, monkeypatch)
    decode.test_paged_attention("c", torch.float32, 2, 2, 96, 96, 5.0, None, monkeypatch)
    decode.test_paged_attention("c", torch.bfloat16, 6, 1, 128, 128, None, None, monkeypatch)
    decode.test_add_and_norm("c", torch.float16, True)
    x, weight = torch.randn(3, 40), torch.randn(40, 50)
    decode.assert_near(dense_product(x, weight, None, "c"), x.double() @ weight.double())
    assert not called


FAMILIES = {
    "llama": {},
    "qwen3": {},
    "phi4_mini": {},
    "gemma3_text": {},
    "lfm2": {},
    "qwen3_5_text": dict(linear_value_head_dim=16),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_samples_and_learns_as_the_stock_one(family, called):
    torch.set_num_threads(1)
    base = tiny.model(family, head_dim=16, **FAMILIES[family])
    policy = tiny.policy(base, backend="c")
    assert policy.paths.decode_kernels == "c" and policy.paths.fused_attention and policy.paths.dense_copies
    called.clear()
    prompts = [[*range(5, 45), *range(5, 35), *ending] for ending in ([7, 8, 9], [11] * 20)]
    groups = tiny.sample(policy, [Request(x) for x in prompts], SamplingParams(3, 40, ()), RolloutPlan(6, 2, 50, 2**25))
    stock = tiny.stock(base, policy)
    sampled = [x for group in groups for completion in group.completions for x in completion.logprobs]
    assert sampled == pytest.approx(tiny.stock_logprobs(stock, groups), abs=5e-4)

    batch = [(group.prompt, [completion.tokens for completion in group.completions]) for group in groups]
    policy.adapter.zero_grad()
    policy.logprobs(batch, 1.0, UpdatePlan(0, 64, 0))[0].sum().backward()
    for prompt, completions in batch:
        ids = torch.tensor([[*prompt, *tokens] for tokens in completions])
        logp = stock(input_ids=ids).logits[:, len(prompt) - 1 : -1].log_softmax(-1)
        logp.gather(-1, ids[:, len(prompt) :, None]).sum().backward()
    expected = torch.cat([tiny.trainable(stock)[key].grad.flatten() for key in policy.adapter.trained])
    assert (policy.adapter.grad - expected).norm() < 1e-3 * expected.norm()
    assert called >= {"product", "paged_attention", "segment_attention", "segment_attention_backward"}
    assert ("delta_step" in called) == (family == "qwen3_5_text")


@pytest.mark.parametrize(
    ("name", "path"),
    [
        *(
            (name, "decode_kernels")
            for name in ("product", "paged_attention", "add_and_norm", "rope_and_store", "delta_step")
        ),
        *((name, "fused_attention") for name in ("segment_attention", "segment_attention_backward")),
    ],
)
def test_a_wrong_kernel_gives_way(name, path, monkeypatch):
    def rigged(kernel, out, *arguments):
        library.call(kernel, out, *arguments)
        if kernel == name:
            out.mul_(0.9)

    monkeypatch.setattr(kernels, "call", rigged)
    paths = tiny.policy(tiny.model("qwen3_5_text", head_dim=16, linear_value_head_dim=16), backend="c").paths
    assert paths.own_layers
    assert (paths.decode_kernels == "c", paths.fused_attention) == (path != "decode_kernels", path != "fused_attention")


def test_they_are_the_default_in_fp32_alone():
    settings = {}, {"kernels": "torch"}, {"dtype": "bfloat16"}
    assert [pick_hardware(Runtime(**x)).backend for x in settings] == ["c", "torch", "torch"]


@pytest.mark.parametrize(
    ("fault", "said"), [("no gcc", "gcc is not installed"), ("gcc fails", "-mnone"), ("no cache", "cache")]
)
def test_a_build_that_fails_says_why_and_leaves_pytorch(fault, said, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(library, "_library", library._library.__wrapped__)
    if fault == "no gcc":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif fault == "gcc fails":
        monkeypatch.setattr(library, "FLAGS", ("-mnone",))
    else:
        (tmp_path / "cache").touch()
    assert pick_hardware(Runtime()).backend == "torch"
    assert len(caplog.records) == 1 and said in caplog.text
    assert not list(tmp_path.glob("cache/grpo-lite/*"))
