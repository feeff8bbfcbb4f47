"""CUDA graphs: real ones on a GPU, and a recording of operators elsewhere."""

import contextlib
import dataclasses

import pytest
import tiny
import torch
from rollouts import (
    PREFIXED,
    PROMPTS,
    STOPS,
    WIDE,
    requests,
    same_samples,
    sampler_logprobs,
    tokens,
    trainer_logprobs,
)
from torch.utils._python_dispatch import TorchDispatchMode

from grpo_lite.base.choices import RolloutPlan
from grpo_lite.rollout import graphs
from grpo_lite.rollout.batch import Batch, DecodeRow, Shape
from grpo_lite.rollout.cache import cache_bytes_for
from grpo_lite.rollout.decoder import Decoder
from grpo_lite.rollout.sampler import Sampler
from grpo_lite.rollout.trajectory import SamplingParams

pytestmark = pytest.mark.gpu


def eager_policy(*args, **options):
    """These tests switch graphs on themselves, and compare them with the eager step."""
    return tiny.policy(*args, graphs=False, **options)


class Tape(TorchDispatchMode):
    """Stands in for a CUDA graph: records operators with the very tensors they used, and replays only those."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        written = [
            x
            for x, argument in zip(args, func._schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        written += [kwargs["out"]] if "out" in (kwargs or {}) else []
        self.overwritten += [(tensor, tensor.clone()) for tensor in written]
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        for func, args, kwargs, recorded in self.calls:
            result = func(*args, **kwargs)
            for old, new in zip(*(x if isinstance(x, tuple | list) else [x] for x in (recorded, result))):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class TapeRecorder:
    def warm_up(self, step):
        step()

    def capture(self, step):
        with Tape() as tape:
            step()
        while tape.overwritten:  # a capture runs nothing
            tensor, before = tape.overwritten.pop()
            tensor.copy_(before)
        return tape.replay


@pytest.fixture
def calls(monkeypatch):
    """The recorder's calls, by name."""
    made, base = [], TapeRecorder if tiny.DEVICE.type == "cpu" else graphs.GraphRecorder

    class Counting(base):
        def warm_up(self, step):
            made.append("warm up")
            return super().warm_up(step)

        def capture(self, step):
            made.append("capture")
            return super().capture(step)

    monkeypatch.setattr(graphs, "GraphRecorder", Counting)
    return made


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.TODAYS])
def test_a_recorded_step_replays_to_the_same_completions(family, calls):
    """Static shapes and fixed buffers: no Python of the step runs after its capture."""
    policy, params = eager_policy(tiny.model(family), nf4=True), SamplingParams(5, 30, STOPS, top_p=0.95)
    plan, sampler = RolloutPlan(9, 3, 40, 300_000), Sampler(policy.taking(graphs=True))
    expected = tokens(tiny.sample(policy, requests(PREFIXED), params, plan))
    assert same_samples(tokens(sampler.sample(requests(PREFIXED), params, plan).groups), expected)
    assert "capture" in calls and not sampler.graph_checks.failed


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_embeddings_on_the_host_are_fed_to_the_graphs(family, calls):
    base, params = tiny.model(family, tie_word_embeddings=False), SamplingParams(3, 30, STOPS)
    expected = tokens(tiny.sample(eager_policy(base), requests(PREFIXED), params, WIDE))
    policy = eager_policy(base, host_embeddings=True)
    sampler = Sampler(policy.taking(graphs=True))
    assert same_samples(tokens(sampler.sample(requests(PREFIXED), params, WIDE).groups), expected)
    assert "capture" in calls and not sampler.graph_checks.failed

    # A real graph cannot hold a read from the host, though a tape could.
    decoder, table = Decoder(policy, params, WIDE, graphs.GraphChecks()), policy.model.get_input_embeddings().inner
    with torch.no_grad():
        decoder.prepare(decoder.begin(4), [])
        with Tape() as tape:
            decoder.step(Batch(Shape(4, 2, 2, 1, 1), tiny.DEVICE, decoder.cache.layout))
    assert not any(arg is table.weight for _, args, *_ in tape.calls for arg in args)


def test_graphs_follow_a_cache_that_grows_and_drives_out_the_copies(calls):
    policy, params = eager_policy(), SamplingParams(3, 270, ())
    expected = tokens(tiny.sample(policy, requests(PROMPTS[:1]), params, WIDE))
    sampler, plan = Sampler(policy.taking(graphs=True)), RolloutPlan(4, 1, 64, cache_bytes_for(policy.spec, 4, [600]))
    rollout = sampler.sample(requests(PROMPTS[:1]), params, plan)
    assert same_samples(tokens(rollout.groups), expected) and rollout.recomputed_tokens
    assert len({copies for _, copies, _ in sampler.graph_checks.passed}) > 1 and not sampler.graph_checks.failed


@pytest.mark.parametrize("copies", [True, False])
@pytest.mark.parametrize("keep", [True, False])
def test_a_later_rollout_keeps_its_graphs_or_only_captures_them_and_sees_the_new_adapter(calls, keep, copies):
    policy = eager_policy(nf4=True, dtype=torch.float16).taking(graphs=True, dequantised_weights=copies)
    sampler, params, plan = Sampler(policy), SamplingParams(2, 12, ()), dataclasses.replace(WIDE, keep=keep)
    first = sampler.sample(requests(PROMPTS), params, plan).groups
    assert calls == ["warm up", "capture"]
    calls.clear()
    policy.adapter.weights.mul_(-0.5)
    second = sampler.sample(requests(PREFIXED), params, plan).groups
    assert calls == ([] if keep else ["capture"]) and bool(sampler.kept) == keep
    assert sampler_logprobs(second) == pytest.approx(trainer_logprobs(policy, second), abs=0.03)
    assert sampler_logprobs(first) != pytest.approx(trainer_logprobs(policy, first), abs=0.3)
    greedy = dataclasses.replace(params, temperature=0.0)
    rows = tokens(sampler.sample(requests(PROMPTS), greedy, plan).groups)
    assert all(one == other for one, other in rows)


def refuse(self, step):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.falls_back
@pytest.mark.parametrize(("capture", "reason"), [(lambda *_: lambda: None, "differs"), (refuse, "not permitted")])
def test_a_bad_graph_falls_back_with_its_reason(capture, reason, calls, monkeypatch, caplog):
    monkeypatch.setattr(graphs.GraphRecorder, "capture", capture)
    policy, params = eager_policy(), SamplingParams(3, 12, STOPS)
    expected, sampler = (
        tokens(tiny.sample(policy, requests(PROMPTS), params, WIDE)),
        Sampler(policy.taking(graphs=True)),
    )
    for _ in range(2):
        assert same_samples(tokens(sampler.sample(requests(PROMPTS), params, WIDE).groups), expected)
    assert sampler.graph_checks.failed and caplog.text.count(reason) == 1


@torch.no_grad()
@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.TODAYS])
def test_a_step_never_reads_from_the_device_or_sorts(family):
    policy = eager_policy(tiny.model(family), nf4=True)
    decoder = Decoder(policy, SamplingParams(2, 8, STOPS), RolloutPlan(4, 2, 8, 150_000), graphs.GraphChecks())
    decoder.prepare(decoder.begin(4), [])
    batch = Batch(Shape(4, 2, 2, 1, 1), tiny.DEVICE, decoder.cache.layout)
    with Tape() as tape:
        decoder.step(batch)
    names = {func.overloadpacket.__name__ for func, *_ in tape.calls}
    assert "searchsorted" in names
    assert not names & {
        "_local_scalar_dense",
        "item",
        "nonzero",
        "sort",
        "topk",
        "lift_fresh",
        "masked_select",
        "equal",
    }


@pytest.mark.parametrize("torch_cleans_up", [False, True])
def test_a_failed_capture_leaves_the_allocator_usable(torch_cleans_up, monkeypatch):
    """CUDA is pretended here. Older torch leaves the pool open; newer torch refuses to close it a second time."""
    open_pools, released = [], []

    @contextlib.contextmanager
    def graph(_, pool, **options):
        open_pools.append(pool)
        try:
            yield
        finally:
            if torch_cleans_up:
                open_pools.remove(pool)

    def end(_, pool):
        if pool not in open_pools:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        open_pools.remove(pool)

    for name in ("current_device", "current_stream", "CUDAGraph", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, object)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "graph", graph)
    monkeypatch.setattr(graphs, "_side_stream", id)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", end, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_releasePool", lambda _, pool: released.append(pool), raising=False)
    with pytest.raises(RuntimeError, match="not permitted"):
        graphs.GraphRecorder().capture(lambda: refuse(None, None))
    assert not open_pools and len(released) == (not torch_cleans_up)


@pytest.mark.skipif(not torch.version.cuda, reason="these exist only in a CUDA build of torch")
def test_torch_has_the_calls_that_end_a_failed_capture():
    assert callable(torch._C._cuda_endAllocateToPool) and callable(torch._C._cuda_releasePool)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_after_a_really_failed_capture_memory_is_still_given_back():
    x = torch.ones(8, device="cuda")
    with pytest.raises(RuntimeError):
        graphs.GraphRecorder().capture(lambda: (x * 2).sum().item())
    torch.empty(2**28, device="cuda")
    held = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= held - 2**30


@pytest.mark.parametrize(("running", "width"), [(1, 1), (2, 2), (3, 3), (4, 4), (5, 8), (17, 24)])
def test_the_last_three_sequences_are_not_padded(running, width):
    policy, plan = eager_policy().taking(graphs=True), RolloutPlan(24, 3, 8, 2**20)
    decoder = Decoder(policy, SamplingParams(8, 8, ()), plan, graphs.GraphChecks())
    assert decoder.shape([DecodeRow(0, at // 8, [2], 5, [3], 1, ()) for at in range(running)]).rows == width
