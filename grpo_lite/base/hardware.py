"""The device that a run uses: its dtype, which kernels it can launch, its memory cap and its readings."""

import ctypes
import functools
import gc
import logging
import os
import platform
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import psutil
import torch

from grpo_kernels import Backend, triton_problem
from grpo_lite.base.errors import InputError
from grpo_lite.base.fallbacks import fall_back
from grpo_lite.base.nvidia import build_to_install, list_gpus

log = logging.getLogger(__name__)

ASSUMED_CONTEXT = int(0.45 * 2**30)  # where it cannot be measured; on a CPU, Python and torch
CONTEXT_GROWTH = int(0.1 * 2**30)  # kernels and graphs are loaded into it as they are first used
_M_MMAP_THRESHOLD = -3  # mallopt's number for it


_capped: set[torch.device] = set()


def release_gpus() -> None:
    """Lifts the memory cap and frees what is no longer in use, for a program that goes on, such as a notebook."""
    gc.collect()
    while _capped:
        torch.cuda.set_per_process_memory_fraction(1.0, _capped.pop())
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@functools.cache
def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    backend: Backend = "torch"
    graphs: bool = False
    insists_on_backend: bool = False  # the recipe names it, so timings do not decide
    context: int = ASSUMED_CONTEXT  # bytes of the budget that lie outside torch's allocator

    @property
    def cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.cuda else f"CPU ({platform.machine()})"

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] if self.cuda else psutil.virtual_memory().available

    def available_bytes(self) -> int:
        """Returns the free memory. On a GPU that includes this process's CUDA context, which the plan counts."""
        self.release()
        return self.free_bytes() + self.context - CONTEXT_GROWTH

    def enforce(self, budget: int, planned: int) -> None:
        """On a GPU the allocator raises at the budget: Windows drivers would otherwise spill to RAM and crawl.

        A CPU has no such cap. glibc keeps freed blocks, which is faster and can add a half to the
        `planned` peak, so where that would break the budget it is told to return them at once.
        """
        if self.cuda:
            total = torch.cuda.get_device_properties(self.device).total_memory
            self.release()
            held = torch.cuda.memory_reserved(self.device)  # a reward model's, or a notebook's own
            cap = held + max(budget - self.context, 0)
            torch.cuda.set_per_process_memory_fraction(min(1.0, cap / total), self.device)
            _capped.add(self.device)
        elif _has_glibc() and planned > 0.6 * budget:
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**19)

    def release(self, collect: bool = False) -> None:
        """Hands freed memory back, so that one phase's blocks do not fragment the next one's."""
        if collect:
            gc.collect()
        if self.cuda:
            torch.cuda.empty_cache()
        elif collect and _has_glibc():
            ctypes.CDLL(None).malloc_trim(0)

    def reset_peak(self) -> None:
        if self.cuda:
            torch.cuda.reset_peak_memory_stats(self.device)
        elif os.access(control := Path("/proc/self/clear_refs"), os.W_OK):
            control.write_bytes(b"5")

    def peak_bytes(self) -> int:
        """Returns the allocator's reserved peak on a GPU, and the process's peak resident memory on a CPU."""
        if self.cuda:
            return torch.cuda.max_memory_reserved(self.device)
        if sys.platform == "linux":
            return 1024 * int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0])
        usage = psutil.Process().memory_info()
        return getattr(usage, "peak_wset", usage.rss)

    def clock(self) -> float:
        if self.cuda:
            torch.cuda.synchronize(self.device)
        return time.perf_counter()


def pick_dtype(setting: str, capability: tuple[int, int] | None) -> torch.dtype:
    """Chooses by compute capability (None for a CPU), since `is_bf16_supported()` counts emulation and says yes on a
    T4.
    """
    if setting == "bfloat16" and capability and capability < (8, 0):
        raise InputError("runtime.dtype: this GPU has no bfloat16. Use auto, float16 or float32.")
    if setting != "auto":
        return getattr(torch, setting)
    if capability is None:
        return torch.float32
    return torch.bfloat16 if capability >= (8, 0) else torch.float16


class RuntimeSection(Protocol):
    """The keys under a recipe's `runtime` that choose the hardware."""

    @property
    def device(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def kernels(self) -> str: ...
    @property
    def cuda_graphs(self) -> bool: ...


def pick_hardware(section: RuntimeSection) -> Hardware:
    device = _pick_device(section.device)
    cuda = device.type == "cuda"
    context = ASSUMED_CONTEXT
    if cuda:
        context = _open_context(device)
        torch.cuda.set_device(device)
    if section.device == "auto" and not cuda and (problem := unused_gpu()):
        log.warning("Running on the CPU, which is far slower. %s", problem)
    dtype = pick_dtype(section.dtype, torch.cuda.get_device_capability(device) if cuda else None)
    backend: Backend = "torch"
    if section.kernels == "triton" or (section.kernels == "auto" and cuda):
        problem = triton_problem(device)
        if problem and section.kernels == "triton":
            raise InputError(f"runtime.kernels is triton, but: {problem}. Set runtime.kernels=auto.")
        if problem:
            fall_back(f"{problem}. Using the PyTorch kernels, which need no more memory.")
        else:
            backend = "triton"
    if cuda and backend == "torch" and (native := getattr(torch.backends, "python_native", None)):
        # Newer torch runs some of its own operators through Triton, and has no fallback if that cannot build.
        native.triton.enabled = False
    return Hardware(
        device,
        dtype,
        backend,
        cuda and section.cuda_graphs,
        insists_on_backend=section.kernels != "auto",
        context=context,
    )


class UnsupportedGpuError(InputError):
    """Torch sees the GPU, but any kernel that it launched there would fail."""


def _require_kernels(device: torch.device) -> None:
    major, minor = capability = torch.cuda.get_device_capability(device)
    if build := build_to_install(capability, torch.cuda.get_arch_list()):
        raise UnsupportedGpuError(
            f"This build of torch ({torch.__version__}) has no kernels for the {torch.cuda.get_device_name(device)}, "
            f"whose compute capability is {major}.{minor}. {build} To run without the GPU, set runtime.device=cpu."
        )


@functools.cache
def _open_context(device: torch.device) -> int:
    """Starts CUDA on `device`, and returns the bytes that takes: by the driver's count before and after."""

    def used() -> dict[str, int]:
        return {gpu.uuid: gpu.used_bytes for gpu in list_gpus() if gpu.used_bytes is not None}

    before = {} if torch.cuda.is_initialized() else used()
    _require_kernels(device)
    torch.cuda.set_device(device)
    _warm_up(device)
    uuid, after = str(getattr(torch.cuda.get_device_properties(device), "uuid", "")), used()
    if uuid in before and uuid in after:
        measured = after[uuid] - before[uuid] - torch.cuda.memory_reserved(device)
        if 2**25 < measured < 3 * 2**29:  # otherwise another program has changed its use meanwhile
            return measured + CONTEXT_GROWTH
    return ASSUMED_CONTEXT


@torch.enable_grad()
def _warm_up(device: torch.device) -> None:
    """Loads cuBLAS, and makes its workspaces for both passes now. Later they would pin larger, freed blocks."""
    x = torch.ones(8, 8, device=device, requires_grad=True)
    (x @ x).sum().backward()


def unused_gpu() -> str | None:
    """Returns the cause and the remedy if the machine has an NVIDIA GPU that torch cannot use."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if not (gpus := list_gpus()):
        if sys.platform == "linux" and Path("/proc/driver/nvidia/version").exists():
            return "An NVIDIA driver is loaded, but does not answer. Restart the machine, or reinstall the driver."
        return None
    found = f"This machine has an {gpus[0].name}, but"
    if not torch.version.cuda:
        return (
            f"{found} this build of torch has no CUDA. Run `pip uninstall torch`, then install a CUDA build "
            "with the command that pytorch.org gives for your system."
        )
    return (
        f"{found} torch's CUDA {torch.version.cuda} cannot start on its driver, {gpus[0].driver}. Update the driver, "
        "or install a build of torch for the CUDA version that `nvidia-smi` shows."
    )


def _pick_device(setting: str) -> torch.device:
    if setting == "cpu" or (setting == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "no GPU or driver was found" if torch.version.cuda else "this build of torch has no CUDA"
        remedy = unused_gpu() or "Fix that, or set runtime.device=cpu."
        raise InputError(f"runtime.device is {setting}, but {cause}. {remedy}")
    index = int(setting.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise InputError(
            f"There is no GPU {index}: this machine has {torch.cuda.device_count()}, numbered from 0. "
            "Change runtime.device, or start no more processes than there are GPUs."
        )
    return torch.device("cuda", index)


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "DefaultCPUAllocator")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )
