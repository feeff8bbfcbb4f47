"""The decode step's kernels against fp64 formulas, on both backends."""

import importlib.util
import random

import pytest
import torch
from torch.nn.functional import silu

from grpo_kernels import int8
from grpo_kernels import paged_attention as paged
from grpo_kernels.dither import add_dithered, dither_noise
from grpo_kernels.norm import add_and_norm
from grpo_kernels.rope import HeadNorms, Slots, rope_and_store
from grpo_kernels.swiglu import swiglu

pytestmark = pytest.mark.gpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PAGE = 16
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")
backends = pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=needs_triton)])
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(dtype)


def assert_near(got, expected, units=2):
    tolerance = max(2e-5, units * torch.finfo(got.dtype).eps)
    assert got.shape == expected.shape and (got.double() - expected).abs().max() <= tolerance * expected.abs().max()


def make_cache(pages, heads, size, value_size, dtype, unit=None):
    """Keys and values as views into a KV cache that holds other layers too."""
    unit = unit or PAGE * size * value_size
    memory = randn(pages, (2 + heads * PAGE * (size + value_size) // unit) * unit, dtype=dtype)
    keys, values, _ = memory.split(
        [heads * PAGE * size, heads * PAGE * value_size, memory.shape[1] - heads * PAGE * (size + value_size)], 1
    )
    return keys.unflatten(1, (heads, PAGE, size)), values.unflatten(1, (heads, PAGE, value_size))


def make_tables(prompt_lengths, rows, pages):
    """`rows` are pairs of a prompt and an own length. Pages are dealt at random, those past a length too."""
    rng, free = random.Random(0), random.Random(1).sample(range(pages), pages)

    def table(lengths):
        width = max(1, *(-(-length // PAGE) for length in lengths)) + 1
        return [[free.pop() if at * PAGE < n else rng.randrange(pages) for at in range(width)] for n in lengths]

    groups = [[at for at, (prompt, _) in enumerate(rows) if prompt == line] for line in range(len(prompt_lengths))]
    values = dict(
        prompt_pages=table(prompt_lengths),
        own_pages=table([length for _, length in rows]),
        prompt=[prompt for prompt, _ in rows],
        prompt_length=[prompt_lengths[prompt] for prompt, _ in rows],
        own_length=[length for _, length in rows],
        members=[group + [0] * (len(rows) - len(group)) for group in groups],
        member=[groups[prompt].index(at) for at, (prompt, _) in enumerate(rows)],
    )
    return paged.PageTables(**{name: torch.tensor(value, device=DEVICE) for name, value in values.items()})


def attention_formula(q, keys, values, tables, scale, softcap, window):
    def history(cache, row):
        runs = (
            (tables.prompt_pages[tables.prompt[row]], tables.prompt_length[row]),
            (tables.own_pages[row], tables.own_length[row]),
        )
        tokens = torch.cat([cache[pages].transpose(0, 1).flatten(1, 2)[:, :length] for pages, length in runs], dim=1)
        return tokens[:, -(window or 10**9) :].double().repeat_interleave(q.shape[1] // cache.shape[1], dim=0)

    out = []
    for row in range(len(q)):
        scores = torch.einsum("hd,hmd->hm", q[row].double(), history(keys, row)) * scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        out.append(torch.einsum("hm,hmd->hd", scores.softmax(-1), history(values, row)))
    return torch.stack(out)


@backends
@dtypes
@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "value_size", "softcap", "window"),
    [(6, 1, 128, 128, None, None), (4, 2, 24, 40, 2.0, 70), (18, 1, 16, 16, None, 3), (2, 2, 96, 96, 5.0, None)],
)
def test_paged_attention(backend, dtype, heads, key_heads, size, value_size, softcap, window, monkeypatch):
    monkeypatch.setattr(paged, "GATHER_ELEMENTS", 30_000)
    keys, values = make_cache(48, key_heads, size, value_size, dtype)
    # Shared prompts that end inside a page and on its edge, no prompt at all, and a row long enough to be split.
    tables = make_tables([37, 0, 32], [(0, 1), (2, 16), (1, 1), (0, 300), (1, 17)], 48)
    q = randn(5, heads + 1, size, dtype=dtype)[:, 1:]
    got = paged.paged_attention(q, keys, values, tables, 0.2, softcap, window, backend)
    assert got.dtype == dtype
    assert_near(got, attention_formula(q, keys, values, tables, 0.2, softcap, window))


@needs_triton
@pytest.mark.parametrize("tensor_cores", [False, True])
@pytest.mark.parametrize("programs", [1, 512])
def test_tritons_attention_is_the_same_with_either_product_and_split_or_whole(tensor_cores, programs, monkeypatch):
    from grpo_kernels import paged_attention_triton as triton_backend

    monkeypatch.setattr(triton_backend, "has_tensor_cores", lambda _: tensor_cores)
    monkeypatch.setattr(triton_backend, "PROGRAMS", programs)
    keys, values = make_cache(40, 2, 64, 64, torch.float16)
    tables, q = (
        make_tables([200], [(0, 290), (0, 2)], 40),
        30 * randn(2, 6, 64, dtype=torch.float16),
    )  # scores overflow fp16's exp
    got = paged.paged_attention(q, keys, values, tables, 0.125, backend="triton")
    assert_near(got, attention_formula(q, keys, values, tables, 0.125, None, None))


@backends
def test_a_nan_in_the_cache_reaches_only_the_rows_that_read_it(backend):
    keys, values = make_cache(8, 1, 16, 16, torch.float32)
    tables = make_tables([3], [(0, 5), (0, 5)], 8)
    tables.own_pages[:, 1] = tables.prompt_pages[:, 1] = tables.prompt_pages[0, 0].item()
    keys[tables.own_pages[1, 0], 0, 2] = torch.nan
    got = paged.paged_attention(randn(2, 2, 16, dtype=torch.float32), keys, values, tables, 1.0, backend=backend)
    assert got[0].isfinite().all() and got[1].isnan().all()


@needs_triton
def test_pages_past_2_to_the_31():
    if DEVICE == "cuda" and torch.cuda.mem_get_info()[0] < 5 * 2**30:
        pytest.skip("needs 5 GB on the GPU")
    # Three pages, far apart in a buffer whose other memory is never touched.
    memory = torch.empty_strided(
        (3, 2, 1, PAGE, 16), (2**30 + 256, 256, 256, 16, 1), dtype=torch.float16, device=DEVICE
    )
    keys, values = memory.copy_(torch.randn(memory.shape)).unbind(1)
    q, k, v = randn(3, 1, 1, 16, dtype=torch.float16)
    tables = make_tables([9], [(0, 4)], 3)
    tables.own_pages[0, 0], tables.prompt_pages[0, 0] = 2, 1
    slots = Slots(tables.own_pages[:, 0], tables.own_length - 1)
    rope_and_store(q, k, v, torch.ones_like(q), torch.zeros_like(q), keys, values, slots, backend="triton")
    assert keys[2, :, 3].equal(k[0]) and values[2, :, 3].equal(v[0])
    got = paged.paged_attention(q, keys, values, tables, 0.25, backend="triton")
    assert_near(got, attention_formula(q, keys, values, tables, 0.25, None, None))


@backends
@dtypes
@pytest.mark.parametrize(("size", "normed"), [(128, True), (24, True), (96, False)])
def test_rope_and_store(backend, dtype, size, normed):
    keys, values = make_cache(4, 2, size, size, dtype, unit=PAGE * size)
    expected_keys, expected_values = keys.double(), values.clone()
    q, k, v = randn(3, 7, size, dtype=dtype).split([3, 2, 2], dim=1)
    angles = (10 * torch.rand(3, 1, size // 2, device=DEVICE)).repeat(1, 1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    norms = HeadNorms(randn(size, dtype=dtype), randn(size, dtype=dtype), 0.1) if normed else None

    def formula(x, weight):
        x = x.double()
        if normed:
            x = x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight.double()
        first, second = x.chunk(2, -1)
        return x * cos.double() + torch.cat((-second, first), -1) * sin.double()

    signed = torch.cat((-sin[..., : size // 2], sin[..., size // 2 :]), -1)
    slots = Slots(*torch.tensor([[3, 0, 3], [15, 0, 4]], device=DEVICE))
    assert_near(
        rope_and_store(q, k, v, cos, signed, keys, values, slots, norms, backend), formula(q, norms and norms.query)
    )
    for row, (page, offset) in enumerate(((3, 15), (0, 0), (3, 4))):
        expected_keys[page, :, offset], expected_values[page, :, offset] = formula(k, norms and norms.key)[row], v[row]
    assert_near(keys, expected_keys)
    assert values.equal(expected_values)


@backends
@dtypes
@pytest.mark.parametrize("with_update", [False, True])
def test_add_and_norm(backend, dtype, with_update):
    hidden, weight = 300 * randn(5, 577, dtype=dtype), randn(577, dtype=dtype)  # its squares overflow fp16
    update = 100 * randn(577, 5, dtype=dtype).t() if with_update else None
    total = hidden.double() + (update.double() if with_update else 0)
    got = add_and_norm(hidden, update, weight, 1000.0, backend)
    assert_near(hidden, total, 1)
    assert_near(got, total * (total.square().mean(-1, keepdim=True) + 1000).rsqrt() * weight.double())


@backends
@dtypes
def test_swiglu(backend, dtype):
    both = 3 * randn(3, 2 * 1500, dtype=dtype)
    both[0, :2] = torch.tensor([-200, 20])
    gate, up = both.chunk(2, dim=1)
    for pair in ((gate, up), (gate.t().contiguous().t(), up)):
        assert_near(swiglu(*pair, backend), silu(gate.double()) * up.double())


@backends
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_dithered_sum_keeps_a_term_that_rounding_drops(backend, dtype):
    if (backend, dtype, DEVICE) == ("triton", torch.bfloat16, "cpu"):
        pytest.skip("Triton's interpreter truncates where it should round to bf16")
    total = randn(64, 3001, dtype=dtype)
    term = (0.03 * torch.finfo(dtype).eps * total.float() * torch.randn_like(total).sign()).to(dtype)
    assert (total + term).equal(total)
    noise = dither_noise(4000, total.device)
    moved = add_dithered(total.clone(), term, noise, backend).double() - total.double()
    assert ((moved * term).sum() / term.double().square().sum()).item() == pytest.approx(1, abs=0.05)
    assert (moved.abs() <= torch.finfo(dtype).eps * total.double().abs()).all()
    total[0, :2] = torch.tensor([torch.nan, 0])
    same = add_dithered(total.clone(), torch.zeros_like(total), noise, backend)
    assert same[0, 0].isnan() and same[0, 1] == 0 and (same != total).float().mean() < 0.01


@backends
@dtypes
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 7, 24), (33, 130, 200)])
def test_int8_products(backend, dtype, rows, outputs, inputs, monkeypatch):
    monkeypatch.setattr(int8, "SLICE_ELEMENTS", 5000)
    codes = torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8, device=DEVICE)
    scales = torch.rand(outputs, device=DEVICE) / 100
    weight = (codes * scales[:, None]).to(dtype).double()
    x, upstream = randn(rows, 2 * inputs, dtype=dtype)[:, ::2], randn(rows, outputs, dtype=dtype)
    product = int8.int8_product(x, codes, scales, backend)
    truncates = (backend, dtype, DEVICE) == ("triton", torch.bfloat16, "cpu")  # the interpreter, in casting to bf16
    assert_near(product.bfloat16() if truncates else product, x.double() @ weight.t())
    assert_near(int8.int8_product_back(upstream, codes, scales), upstream.double() @ weight)


@needs_triton
@pytest.mark.parametrize("rows", [1, 5, 32])
def test_without_tensor_cores_the_int8_head_is_read_as_it_is_stored(rows, monkeypatch):
    for module in ("int8", "int8_triton"):
        monkeypatch.setattr(f"grpo_kernels.{module}.has_tensor_cores", lambda _: False)
    monkeypatch.setattr(int8, "_slices", lambda *_: pytest.fail("the head was dequantised"))
    codes = torch.randint(-127, 128, (130, 200), dtype=torch.int8, device=DEVICE)
    scales, x = torch.rand(130, device=DEVICE) / 100, randn(rows, 200, dtype=torch.float16)
    weight = (codes * scales[:, None]).half().double()
    assert_near(int8.int8_product(x, codes, scales, "triton"), x.double() @ weight.t())
