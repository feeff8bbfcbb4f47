"""Every path that a run takes is rigged in turn, and the start-up checks must notice."""

import dataclasses
import json

import pytest
import tiny
import torch

from benchmarks.count import LiveBytes
from grpo_lite import RunError
from grpo_lite.base.choices import RolloutPlan, UpdatePlan
from grpo_lite.base.hardware import Hardware
from grpo_lite.checks import timings, whole_model
from grpo_lite.checks.compare import trial_adapter
from grpo_lite.checks.float32 import in_float32
from grpo_lite.engine import startup
from grpo_lite.model import block_attention, fused_decoder, linear, mixers
from grpo_lite.rollout import layers, weights
from grpo_lite.rollout.trajectory import SamplingParams


def crash(*_, **__):
    raise RuntimeError("rigged")


def given_up(policy):
    all_on = dict(
        shared_prompts=True, fused_decoder=True, fused_attention=True, dequantised_weights=True, fused_optimizer=True
    )
    all_on |= dict.fromkeys(("loss_kernels", "decode_kernels"), policy.hardware.backend)
    return {path for path, value in all_on.items() if getattr(policy.paths, path) != value}


def without_adapter(merge_into):
    def rigged(projection, memory):
        pairs = [layer.pair for layer in projection.layers]
        for layer in projection.layers:
            layer.pair = None
        merge_into(projection, memory)
        for layer, pair in zip(projection.layers, pairs):
            layer.pair = pair

    return rigged


def halved(function):
    return lambda *args: [0.5 * x if x is not None else None for x in function(*args)]


FAULTS = {
    "copies crash": (weights.Projection, "merge_into", lambda _: crash, "dequantised_weights"),
    "copies lack the adapter": (weights.Projection, "merge_into", without_adapter, "dequantised_weights"),
    "copies crash in the KV cache's memory": (
        weights.DecodingWeights,
        "drop_copies",
        lambda _: lambda self, _: self.copied and crash(),
        "dequantised_weights",
    ),
    "trainer ignores norm weights": (
        mixers,
        "rms_normed",
        lambda f: lambda x, weight, eps: f(x, torch.ones_like(weight), eps),
        "fused_decoder",
    ),
    "sampler ignores norm weights": (
        layers,
        "add_and_norm",
        lambda f: lambda x, y, w, *rest: f(x, y, w * 0 + 1, *rest),
        "fused_decoder",
    ),
    "the MLP's backward is wrong": (
        fused_decoder._GatedDown,
        "backward",
        lambda f: staticmethod(lambda *args: tuple(halved(f)(*args))),
        "fused_decoder",
    ),
    "the rotation's backward crashes": (mixers._Rotation, "backward", lambda _: staticmethod(crash), "fused_decoder"),
}


@pytest.mark.falls_back
@pytest.mark.parametrize("fault", FAULTS)
def test_a_rigged_path_gives_way_alone(fault, monkeypatch, caplog):
    owner, name, rig, path = FAULTS[fault]
    monkeypatch.setattr(owner, name, rig(getattr(owner, name)))
    assert given_up(tiny.policy(nf4=True)) == {path}
    assert len(caplog.records) == 1


@pytest.mark.falls_back
@pytest.mark.parametrize("kernel", ["paged_attention", "rope", "norm", "swiglu", "dither", "int8"])
def test_a_wrong_triton_kernel_gives_way(kernel, monkeypatch):
    module = pytest.importorskip(f"grpo_kernels.{kernel}_triton")
    forward = module.forward
    monkeypatch.setattr(module, "forward", lambda *args: forward(*args).mul_(0.9))
    assert given_up(tiny.policy(nf4=True, dtype=torch.float16, backend="triton", int8_head=True)) == {"decode_kernels"}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [tiny.slow(torch.float32), tiny.slow(torch.bfloat16), torch.float16], ids=str)
def test_sound_paths_all_pass_and_the_adapter_is_left_as_it_was(dtype, caplog):
    pytest.importorskip("triton")
    policy = tiny.policy(tiny.model("qwen3"), nf4=True, dtype=dtype, backend="triton", trained=False)
    assert not given_up(policy) and not caplog.records
    assert all(view.grad is None for view in policy.adapter.trained.values())
    assert all(bool(view.any()) == ("lora_A" in key) for key, view in policy.adapter.trained.items())


def with_extreme_scores(size):
    """As in Qwen2.5: the first layer's queries and keys have huge biases, so its scores run into the thousands."""
    model = tiny.model("qwen2")
    attention = model.model.layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        projection.bias.data.view(-1, 16)[:, [7, 15]] = size
    return model


EXTREME = [(torch.bfloat16, 40), (torch.float16, 100)]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "size"), [*EXTREME, (torch.bfloat16, 100)], ids=str)
def test_extreme_attention_scores_keep_the_fast_paths(dtype, size, monkeypatch):
    policy = tiny.policy(with_extreme_scores(size), nf4=True, dtype=dtype)
    assert not given_up(policy)
    monkeypatch.setattr(whole_model, "ERROR_RATIO", 0)  # the fixed tolerances alone would refuse this model
    monkeypatch.setattr(whole_model, "TRIES", 1)
    with trial_adapter(policy.adapter):
        texts = (list(range(start, start + 24)) for start in range(5, 200, 24))
        assert any(whole_model.gradient_problem(policy, text, UpdatePlan(0, 16, 0)) for text in texts)


@pytest.mark.falls_back
@pytest.mark.parametrize(("dtype", "size"), EXTREME, ids=str)
@pytest.mark.parametrize("fault", [name for name in FAULTS if "crash" not in name])
def test_extreme_attention_scores_hide_no_bug(fault, dtype, size, monkeypatch):
    owner, name, rig, path = FAULTS[fault]
    monkeypatch.setattr(owner, name, rig(getattr(owner, name)))
    assert given_up(tiny.policy(with_extreme_scores(size), nf4=True, dtype=dtype)) == {path}


@pytest.mark.parametrize("family", ["gpt2", "qwen3_5_text", "gemma4_text", tiny.falling_back("lfm2_moe")])
def test_the_fp32_reference_is_near_the_fp32_model_and_is_undone(family):
    base = tiny.model(family).bfloat16()
    policy = tiny.policy(base, dtype=torch.bfloat16)
    ids = policy.tensor([list(range(5, 29))])

    @torch.no_grad()
    def hidden(model):
        return model(input_ids=ids, output_hidden_states=True, use_cache=False).hidden_states[-1].float()

    exact, before = hidden(tiny.stock(base.float(), policy)), hidden(policy.stock_model())
    with in_float32(policy):
        widened = hidden(policy.stock_model())
    assert (widened - exact).norm() < 0.5 * (before - exact).norm()
    assert hidden(policy.stock_model()).equal(before)


@pytest.mark.parametrize(
    "rig", [lambda _: crash, lambda f: lambda *args, **options: halved(lambda: f(*args, **options))()]
)
def test_a_rigged_lora_backward_stops_the_run_before_it_starts(rig, monkeypatch):
    monkeypatch.setattr(linear, "adapter_gradients", rig(linear.adapter_gradients))
    with pytest.raises(RunError, match="the LoRA layer"):
        tiny.policy()


@pytest.mark.falls_back
def test_a_fused_adamw_that_fails_gives_way(cli, project, monkeypatch):
    sets = ["train.steps=2", "runtime.device=cpu"]
    cli("train", "recipe.yaml", "--out", "fused", sets=sets)
    monkeypatch.setattr(torch, "_fused_adamw_", crash)
    assert "plain AdamW" in cli("train", "recipe.yaml", "--out", "plain", sets=sets).err
    torch.testing.assert_close(tiny.adapter_of("plain"), tiny.adapter_of("fused"), atol=1e-4, rtol=0)


@pytest.mark.falls_back
def test_attention_is_checked_at_the_real_head_size_and_past_the_first_key_tile(monkeypatch):
    fused = block_attention.fused_kernel(tiny.DEVICE)
    forward = fused.forward

    def wrong_only_there(self, q, k, v):
        out, lse = forward(self, q, k, v)
        return out * (0.5 if q.shape[2] == 128 and self.call.keys.longest > 128 else 1), lse

    monkeypatch.setattr(fused, "forward", wrong_only_there)
    assert given_up(tiny.policy(tiny.model("qwen2", hidden_size=512, initializer_range=0.05))) == {"fused_attention"}


def test_doctor_notices_a_decoder_that_ignores_norm_weights(cli, monkeypatch):
    owner, name, rig, _ = FAULTS["trainer ignores norm weights"]
    monkeypatch.setattr(owner, name, rig(getattr(owner, name)))
    monkeypatch.setattr("grpo_lite.doctor.diagnosis.triton_problem", lambda _: "left out")
    assert "failed   shared-prompt log-probs" in cli("doctor", status=1).out


@pytest.mark.parametrize(
    ("slow", "decode_kernels", "dequantised_weights", "loss_kernels"),
    [("nothing", "triton", True, "triton"), ("triton", "torch", True, "torch"), ("copies", "triton", False, "triton")],
)
def test_the_faster_of_each_pair_is_taken(slow, decode_kernels, dequantised_weights, loss_kernels, monkeypatch):
    """The clock is pretended: a path costs less than its alternative, unless it is the slow one."""
    pytest.importorskip("triton")
    seen = set()

    def note(owner, name, label):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: seen.add(label) or function(*args))

    def milliseconds(hardware, work):
        seen.clear()
        work()
        return 10 - len(seen) + 5 * (slow in seen)

    policy = tiny.policy(nf4=True).taking(decode_kernels="triton", loss_kernels="triton")
    note(pytest.importorskip("grpo_kernels.paged_attention_triton"), "forward", "triton")
    note(pytest.importorskip("grpo_kernels.logprobs_triton"), "forward", "triton")
    note(weights, "linear", "copies")
    monkeypatch.setattr(timings, "milliseconds", milliseconds)
    work = SamplingParams(2, 20, ()), RolloutPlan(2, 1, 64, 2**20), 4
    paths = timings.faster_paths(policy, timings.time_paths(policy, *work)).paths
    assert (paths.decode_kernels, paths.dequantised_weights, paths.loss_kernels) == (
        decode_kernels,
        dequantised_weights,
        loss_kernels,
    )
    named = dataclasses.replace(policy, hardware=dataclasses.replace(policy.hardware, insists_on_backend=True))
    assert list(timings.time_paths(named, *work)) == ["dequantised_weights"]


def test_a_cpu_takes_no_timings_and_a_resumed_run_keeps_those_it_has(cli, project, monkeypatch):
    merged, refresh = [], weights.DecodingWeights.refresh
    monkeypatch.setattr(
        weights.DecodingWeights, "refresh", lambda self, *args: (refresh(self, *args), merged.append(bool(self.copied)))
    )

    def train(steps, *sets):
        cli(
            "train",
            "recipe.yaml",
            "--out",
            "run",
            "--resume",
            sets=[f"train.steps={steps}", "runtime.device=cpu", *sets],
        )
        return merged[-1]

    with monkeypatch.context() as patch:
        patch.setattr(startup, "_time_paths", lambda *_: {"dequantised_weights": (2.0, 1.0)})
        assert not train(1)
    monkeypatch.setattr(startup, "time_paths", crash)
    assert not train(2)
    assert train(3, "runtime.dtype=float16")  # the timings were of something else


def test_doctor_launches_each_path_and_shows_its_timings(cli):
    printed = cli("doctor").out
    skipped = [line for line in printed.splitlines() if line.startswith("skipped")]
    assert len(skipped) == (0 if torch.cuda.is_available() else 1) and all("CUDA graphs" in line for line in skipped)
    assert printed.count("\nok ") == 14 - len(skipped) and "decode step from dequantised weights" in printed


@pytest.mark.slow
def test_doctors_benchmark_sets_measured_beside_predicted(cli, monkeypatch):
    """The device's reading is replaced by a count of live tensors, which the rest of this process cannot disturb."""
    monkeypatch.setattr("grpo_lite.doctor.diagnosis.triton_problem", lambda _: "left out")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    sets = ["rollout.max_new_tokens=8", "data.max_prompt_tokens=16", "model.head=int8", "runtime.device=cpu"]
    with LiveBytes() as count, monkeypatch.context() as patch:
        patch.setattr(Hardware, "peak_bytes", lambda _: count.peak)
        patch.setattr(Hardware, "reset_peak", lambda _: count.take_peak())
        found = json.loads(cli("doctor", "--benchmark", "--shape", "small", "--json", sets=sets).out)["benchmark"]
    assert [row["phase"] for row in found["phases"]] == ["load", "rollout", "update", "rollout", "update"]
    ratios = [row["measured_gb"] / (row["predicted_gb"] - found["plan"]["allowance_gb"]) for row in found["phases"]]
    assert ratios[0] <= 1 and all(0.8 < ratio <= 1 for ratio in ratios[1:])
    assert found["paths"]["fused_decoder"] and not found["shrank"] and "int8 head" in found["workload"]
    printed = cli("doctor", "--benchmark", "--shape", "small", sets=sets).out
    assert all(words in printed for words in ("predicted GB", "measured GB", "times the limit", "fused_decoder=True"))
    assert "Qwen3-4B" in cli("doctor", "--benchmark", "--shape", "Qwen3-4b", status=2).err
