"""The code for a card, on devices that are pretended."""

import os
import sys
import types

import pytest
import tiny
import torch

from benchmarks.count import ScriptedDecoder, fake_tensors, worst_requests, worst_samples
from grpo_kernels import backend
from grpo_lite import InputError
from grpo_lite.base import hardware
from grpo_lite.base.choices import GB, RolloutPlan, UpdatePlan
from grpo_lite.base.hardware import Hardware
from grpo_lite.base.nvidia import Card, list_cards
from grpo_lite.model.adapter import LoraSpec
from grpo_lite.model.policy import assemble
from grpo_lite.model.source import skeleton
from grpo_lite.objective import Objective
from grpo_lite.planner.for_recipe import plan_recipe
from grpo_lite.recipe import load_recipe, schema
from grpo_lite.rollout.trajectory import SamplingParams
from grpo_lite.training.update import accumulate


def roll_out(policy, params):
    with torch.no_grad():
        decoder = ScriptedDecoder(policy, params, RolloutPlan(6, 3, 20, 100_000))
        decoder.run(worst_requests(3, 12))
        decoder.run_extremes()
    return decoder


@pytest.mark.parametrize("family", [*tiny.FAMILIES])
@pytest.mark.parametrize("nf4", [False, True])
def test_a_step_on_another_device_mixes_none_and_reads_nothing_back(family, nf4):
    """Fake tensors are strict about devices. On `meta`, the branches written for CUDA are the ones that run."""
    model = skeleton(tiny.config(family))
    with fake_tensors():
        policy = assemble(model, Hardware(torch.device("meta"), torch.bfloat16), LoraSpec(), nf4)
        roll_out(policy, SamplingParams(2, 9, (2,), 0.7, 0.9, 5))
        samples = worst_samples(3, 2, 12, 9)
        for objective in (Objective(), Objective("sapo", ratio="sequence", kl_correction=True)):
            sums = accumulate(policy, samples, objective, 0.7, UpdatePlan(40, 8, 1))
        assert sums.device.type == policy.adapter.grad.device.type == "meta"
        with pytest.raises(RuntimeError, match="(?i)device"):
            sums + torch.ones(len(sums))


@pytest.mark.skipif(not torch.version.cuda, reason="fake CUDA tensors need a CUDA build of torch")
@pytest.mark.parametrize("host_embeddings", [False, True])
def test_a_rollout_and_scoring_on_a_fake_card(host_embeddings, monkeypatch):
    # Otherwise torch computes one-element tensors for real, which takes a driver.
    monkeypatch.setattr("torch._subclasses.fake_tensor.CONSTANT_NUMEL_LIMIT", -1)
    model = skeleton(tiny.config())
    with fake_tensors(), torch.no_grad():
        policy = assemble(model, Hardware(torch.device("cuda", 0), torch.float16), LoraSpec(), True, 0, host_embeddings)
        decoder = roll_out(policy, SamplingParams(2, 9, (2,)))
        states = policy._shared_states([([5, 6, 7], [[8, 9], [10]])], [0, 1, 2], UpdatePlan(0, 8, 0))
    assert states.is_cuda and states.shape == (3, 64) and decoder.cache.pages.is_cuda
    embeddings = next(policy.model.get_input_embeddings().parameters())
    assert embeddings.is_cuda != host_embeddings


@pytest.fixture
def card(monkeypatch):
    """A pretend 8 GB card whose `is_bf16_supported` counts emulation, as torch's does."""
    state = types.SimpleNamespace(capability=(7, 5), fraction=None, others=GB, context=GB // 4, opened=False)

    def used():
        return state.others + state.opened * (state.context + GB)

    pretend = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "set_device": lambda _: None,
        "is_bf16_supported": lambda *_: True,
        "get_device_capability": lambda _: state.capability,
        "get_device_properties": lambda _: types.SimpleNamespace(total_memory=8 * GB, uuid="ab"),
        "mem_get_info": lambda _: (8 * GB - used(), 8 * GB),
        "is_initialized": lambda: state.opened,
        "empty_cache": lambda: None,
        "memory_reserved": lambda _: GB,
        "set_per_process_memory_fraction": lambda fraction, _: setattr(state, "fraction", fraction),
    }
    for name, function in pretend.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(hardware, "triton_problem", lambda _: None)
    monkeypatch.setattr(hardware, "list_cards", lambda: [Card("cd", "", "", 0), Card("ab", "", "", used())])
    monkeypatch.setattr(hardware, "_warm_up", lambda _: setattr(state, "opened", True))
    monkeypatch.setattr(hardware, "_open_context", hardware._open_context.__wrapped__)
    state.torch_triton = types.SimpleNamespace(enabled=True)
    monkeypatch.setitem(vars(torch.backends), "python_native", types.SimpleNamespace(triton=state.torch_triton))
    return state


def test_dtype_follows_compute_capability_and_the_budget_caps_the_allocator(card):
    for card.capability, dtype in (((6, 1), torch.float16), ((8, 6), torch.bfloat16), ((7, 5), torch.float16)):
        picked = hardware.pick_hardware(schema.Runtime())
        assert (picked.dtype, picked.backend, picked.graphs) == (dtype, "triton", True)
    with pytest.raises(InputError, match="no bfloat16"):
        hardware.pick_hardware(schema.Runtime(dtype="bfloat16"))
    picked.enforce(5 * GB, 4 * GB)
    assert card.fraction == pytest.approx((1 + 4.55) / 8)
    hardware.hand_back_cards()
    assert card.fraction == 1


def test_triton_that_imports_but_cannot_launch_falls_back_with_its_reason(card, monkeypatch, caplog):
    pytest.importorskip("triton")

    def no_compiler(_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(backend, "triton_module", no_compiler)
    monkeypatch.setattr(hardware, "triton_problem", lambda _: backend.triton_problem.__wrapped__(tiny.DEVICE))
    assert hardware.pick_hardware(schema.Runtime()).backend == "torch" and "C compiler" in caplog.text
    assert not card.torch_triton.enabled
    with pytest.raises(InputError, match="C compiler"):
        hardware.pick_hardware(schema.Runtime(kernels="triton"))


@pytest.mark.parametrize(("taken", "charged"), [(0.25, 0.35), (0.75, 0.85), (3, 0.45), (-0.5, 0.45)])
def test_the_context_is_measured_and_charged_once(card, taken, charged):
    """A reading that no context explains comes from another program, and the assumed size stands in for it."""
    card.context = int(taken * GB)
    picked = hardware.pick_hardware(schema.Runtime())
    plan = plan_recipe(load_recipe("gsm8k"), tiny.config(), picked)
    assert plan.context / GB == pytest.approx(charged)
    assert plan.budget - plan.context == picked.free_bytes() - hardware.CONTEXT_GROWTH


@pytest.fixture
def idle_card(tmp_path, monkeypatch):
    """The driver's program reports a card, and torch sees none."""
    program = tmp_path / "nvidia-smi"
    tiny.write(program, "#!/bin/sh\necho 'GPU-ab, 470.82, 120, NVIDIA GeForce RTX 3060, Laptop'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.skipif(sys.platform == "win32", reason="the pretended driver is a shell script")
@pytest.mark.parametrize(("cuda", "remedy"), [(None, "install a CUDA build"), ("13.0", "Update the driver")])
def test_a_card_that_torch_cannot_use_is_reported_with_the_remedy(idle_card, cuda, remedy, cli, project, monkeypatch):
    assert list_cards() == [Card("ab", "NVIDIA GeForce RTX 3060, Laptop", "470.82", 120 * 2**20)]
    import bitsandbytes  # noqa: F401  It reads torch's CUDA version, which is about to be a lie.

    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr("grpo_lite.doctor.diagnosis.triton_problem", lambda _: "left out")
    sets = ["train.steps=1", "eval.limit=0"]
    assert " ".join(cli("train", "recipe.yaml", "--out", "a", sets=sets).err.split()).count(remedy) == 1
    assert "RTX" not in cli("train", "recipe.yaml", "--out", "b", sets=[*sets, "runtime.device=cpu"]).err
    assert "failed   torch can use the NVIDIA card" in cli("doctor", status=1).out
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.unused_card() is None


def test_on_windows_a_missing_triton_names_its_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(backend, "sys", types.SimpleNamespace(platform="win32"))
    assert "pip install triton-windows" in backend.triton_problem.__wrapped__(tiny.DEVICE)
