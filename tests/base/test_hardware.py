"""The code for a GPU, on devices that are pretended."""

import sys
import types

import pynvml
import pytest
import tiny
import torch

from benchmarks.count import ScriptedDecoder, fake_tensors, update_pass, worst_requests, worst_samples
from grpo_kernels import backend
from grpo_lite import InputError
from grpo_lite.base import hardware
from grpo_lite.base.choices import GB, RolloutPlan, UpdatePlan
from grpo_lite.base.hardware import Hardware
from grpo_lite.base.nvidia import Gpu, build_to_install, list_gpus
from grpo_lite.doctor.shapes import config_like
from grpo_lite.model.adapter import LoraSpec
from grpo_lite.model.policy import assemble
from grpo_lite.model.source import skeleton
from grpo_lite.objective import Objective
from grpo_lite.planner.for_recipe import HEADROOM, plan_recipe
from grpo_lite.planner.search import make_plan
from grpo_lite.recipe import load_recipe, schema
from grpo_lite.rollout.trajectory import SamplingParams

CU126 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
CU130 = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]


def roll_out(policy, params):
    with torch.no_grad():
        decoder = ScriptedDecoder(policy, params, RolloutPlan(6, 3, 20, 100_000))
        decoder.run(worst_requests(3, 12))
        decoder.run_extremes()
    return decoder


@pytest.mark.parametrize("family", tiny.slow_except(tiny.FAMILIES, "qwen3", "gemma2"))
@pytest.mark.parametrize("nf4", [tiny.slow(False), True])
def test_a_step_on_another_device_mixes_none_and_reads_nothing_back(family, nf4):
    """Fake tensors are strict about devices. On `meta`, the branches written for CUDA are the ones that run."""
    model = skeleton(tiny.config(family))
    with fake_tensors():
        policy = assemble(model, Hardware(torch.device("meta"), torch.bfloat16), LoraSpec(), nf4)
        roll_out(policy, SamplingParams(2, 9, (2,), 0.7, 0.9, 5))
        samples = worst_samples(3, 2, 12, 9)
        for objective in (Objective(), Objective("sapo", ratio="sequence", kl_correction=True)):
            sums = update_pass(policy, samples, objective, 0.7, UpdatePlan(40, 8, 1))
        assert sums.device.type == policy.adapter.grad.device.type == "meta"
        with pytest.raises(RuntimeError, match="(?i)device"):
            sums + torch.ones(len(sums))


@pytest.mark.skipif(not torch.version.cuda, reason="fake CUDA tensors need a CUDA build of torch")
@pytest.mark.parametrize("host_embeddings", [False, True])
def test_a_rollout_and_scoring_on_a_fake_gpu(host_embeddings, monkeypatch):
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
def gpu(monkeypatch):
    """A pretend 8 GB GPU whose `is_bf16_supported` counts emulation, as torch's does."""
    state = types.SimpleNamespace(capability=(7, 5), fraction=None, others=GB, context=GB // 4, opened=False)
    state.architectures = CU126

    def used():
        return state.others + state.opened * (state.context + GB)

    pretend = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "set_device": lambda _: None,
        "is_bf16_supported": lambda *_: True,
        "get_device_capability": lambda _: state.capability,
        "get_device_name": lambda _: "GeForce",
        "get_arch_list": lambda: state.architectures,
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
    monkeypatch.setattr(hardware, "list_gpus", lambda: [Gpu("cd", "", "", 0), Gpu("ab", "", "", used())])
    monkeypatch.setattr(hardware, "_warm_up", lambda _: setattr(state, "opened", True))
    monkeypatch.setattr(hardware, "_open_context", hardware._open_context.__wrapped__)
    state.torch_triton = types.SimpleNamespace(enabled=True)
    monkeypatch.setitem(vars(torch.backends), "python_native", types.SimpleNamespace(triton=state.torch_triton))
    return state


def test_dtype_follows_compute_capability_and_the_budget_caps_the_allocator(gpu):
    for gpu.capability, dtype in (((6, 1), torch.float16), ((8, 6), torch.bfloat16), ((7, 5), torch.float16)):
        picked = hardware.pick_hardware(schema.Runtime())
        assert (picked.dtype, picked.backend, picked.graphs) == (dtype, "triton", True)
    with pytest.raises(InputError, match="no bfloat16"):
        hardware.pick_hardware(schema.Runtime(dtype="bfloat16"))
    picked.enforce(5 * GB, 4 * GB)
    assert gpu.fraction == pytest.approx((1 + 4.55) / 8)
    hardware.release_gpus()
    assert gpu.fraction == 1


@pytest.mark.falls_back
def test_triton_that_imports_but_cannot_launch_falls_back_with_its_reason(gpu, monkeypatch, caplog):
    pytest.importorskip("triton")

    def no_compiler(_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(backend, "triton_module", no_compiler)
    monkeypatch.setattr(hardware, "triton_problem", lambda _: backend.triton_problem.__wrapped__(tiny.DEVICE))
    assert hardware.pick_hardware(schema.Runtime()).backend == "torch" and "C compiler" in caplog.text
    assert not gpu.torch_triton.enabled
    with pytest.raises(InputError, match="C compiler"):
        hardware.pick_hardware(schema.Runtime(kernels="triton"))


@pytest.mark.parametrize(("taken", "charged"), [(0.25, 0.35), (0.75, 0.85), (3, 0.45), (-0.5, 0.45)])
def test_the_context_is_measured_and_charged_once(gpu, taken, charged):
    """A reading that no context explains comes from another program, and the assumed size stands in for it."""
    gpu.context = int(taken * GB)
    picked = hardware.pick_hardware(schema.Runtime())
    plan = plan_recipe(load_recipe("gsm8k"), tiny.config(), picked)
    assert plan.context / GB == pytest.approx(charged)
    assert plan.budget - plan.context == picked.free_bytes() - hardware.CONTEXT_GROWTH - HEADROOM


@pytest.mark.parametrize(("name", "free"), [("card-4gb", 3.2), ("card-6gb", 5), ("card-8gb", 6.9), ("card-12gb", 10.8)])
def test_the_default_budget_leaves_room_for_the_desktop_and_a_named_one_is_kept(gpu, name, free):
    gpu.others = int((7 - free) * GB)
    picked, recipe = hardware.pick_hardware(schema.Runtime()), load_recipe(name)
    plan = plan_recipe(recipe, config := config_like(recipe.model.name), picked)
    allocated_and_opened = plan.budget - hardware.CONTEXT_GROWTH
    assert plan.fits and free - allocated_and_opened / GB == pytest.approx(0.5)
    assert plan_recipe(load_recipe(name, [f"runtime.memory={free - 0.2}GB"]), config, picked).budget > plan.budget


def test_a_recipe_that_only_just_fits_is_not_refused_for_the_headroom(gpu, caplog):
    picked, recipe = hardware.pick_hardware(schema.Runtime()), load_recipe("card-8gb")
    work = plan_recipe(recipe, config := config_like(recipe.model.name), picked).work
    gpu.others = 7 * GB - make_plan(work, 0, picked.context).peak - GB // 10
    plan = plan_recipe(recipe, config, picked)
    assert plan.fits and plan.budget < picked.available_bytes() and "nearly fills the GPU" in caplog.text


@pytest.mark.parametrize(
    ("capability", "architectures", "advice"),
    [
        *((capability, CU130, "cu126") for capability in ((5, 2), (6, 0), (6, 1), (7, 0))),
        *((capability, CU130, None) for capability in ((7, 5), (8, 9), (9, 0), (12, 0), (13, 0))),
        ((6, 1), CU126, None),
        ((12, 0), CU126, "cu130"),
        ((3, 7), CU126, "so old"),
        ((11, 0), ["gfx1100"], None),
    ],
)
def test_the_build_of_torch_that_a_gpu_needs(capability, architectures, advice):
    found = build_to_install(capability, architectures)
    assert advice in found if advice else found is None


@pytest.mark.skipif(tiny.ON_GPU, reason="the pretended GPU would get in the way of the real one")
def test_a_gpu_that_torch_has_no_kernels_for_is_told_the_build(cli, project, request, monkeypatch):
    cli("train", "recipe.yaml", "--out", "warm", sets=["train.steps=1"])  # imports what would ask the pretended GPU
    gpu = request.getfixturevalue("gpu")
    gpu.capability, gpu.architectures = (6, 1), CU130
    assert "cu126" in cli("train", "recipe.yaml", "--out", "run", status=2).err
    assert not gpu.opened and not (project / "run").exists()
    monkeypatch.setattr("grpo_lite.doctor.diagnosis.triton_problem", lambda _: "left out")
    printed = cli("doctor", status=1).out
    assert "cu126" in printed and printed.count("failed") == 1


@pytest.fixture
def idle_gpu(monkeypatch):
    """The driver reports a GPU, and torch sees none."""
    answers = {
        "nvmlInit": None,
        "nvmlShutdown": None,
        "nvmlDeviceGetCount": 1,
        "nvmlDeviceGetHandleByIndex": object(),
        "nvmlDeviceGetUUID": "GPU-ab",
        "nvmlDeviceGetName": "NVIDIA GeForce RTX 3060, Laptop",
        "nvmlSystemGetDriverVersion": "470.82",
        "nvmlDeviceGetMemoryInfo": pynvml.c_nvmlMemory_t(used=120 * 2**20),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, lambda *_, answer=answer: answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize(("cuda", "remedy"), [(None, "install a CUDA build"), ("13.0", "Update the driver")])
def test_a_gpu_that_torch_cannot_use_is_reported_with_the_remedy(idle_gpu, cuda, remedy, cli, project, monkeypatch):
    assert list_gpus() == [Gpu("ab", "NVIDIA GeForce RTX 3060, Laptop", "470.82", 120 * 2**20)]
    import bitsandbytes  # noqa: F401  It reads torch's CUDA version, which is about to be a lie.

    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr("grpo_lite.doctor.diagnosis.triton_problem", lambda _: "left out")
    sets = ["train.steps=1", "eval.limit=0"]
    assert " ".join(cli("train", "recipe.yaml", "--out", "a", sets=sets).err.split()).count(remedy) == 1
    assert "RTX" not in cli("train", "recipe.yaml", "--out", "b", sets=[*sets, "runtime.device=cpu"]).err
    assert "failed   torch can use the NVIDIA GPU" in cli("doctor", status=1).out
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.unused_gpu() is None


def test_on_windows_a_missing_triton_names_its_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(backend, "sys", types.SimpleNamespace(platform="win32"))
    assert "pip install triton-windows" in backend.triton_problem.__wrapped__(tiny.DEVICE)


@pytest.mark.gpu
@pytest.mark.skipif(sys.platform != "linux" and not tiny.ON_GPU, reason="only Linux can reset a process's peak")
def test_the_peak_reading_sees_a_tensor_that_is_gone_again():
    device = Hardware(tiny.DEVICE, torch.float32)
    device.release(collect=True)
    device.reset_peak()
    before = device.peak_bytes()
    torch.ones(GB // 4, device=tiny.DEVICE)
    assert device.peak_bytes() - before == pytest.approx(GB, rel=0.1)
