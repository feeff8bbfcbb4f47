"""What the NVIDIA driver says of this machine's GPUs, whether or not torch can use them."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

import pynvml


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    driver: str
    used_bytes: int | None  # by all programs


def list_gpus() -> list[Gpu]:
    """Returns an empty list where there is no driver, or where it does not answer."""
    try:
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return [_describe(handle) for handle in handles]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []


def _describe(handle: object) -> Gpu:
    used = None
    with contextlib.suppress(pynvml.NVMLError):  # not every device reports it
        used = pynvml.nvmlDeviceGetMemoryInfo(handle).used
    uuid = pynvml.nvmlDeviceGetUUID(handle).removeprefix("GPU-")
    return Gpu(uuid, pynvml.nvmlDeviceGetName(handle), pynvml.nvmlSystemGetDriverVersion(), used)


def build_to_install(capability: tuple[int, int], architectures: Sequence[str]) -> str | None:
    """Returns advice if none of torch's `architectures`, such as sm_86 or compute_120, runs on this GPU.

    Machine code (sm) runs on later GPUs of the same major version. PTX (compute) runs on every later GPU.
    """
    found = [match for name in architectures if (match := re.match(r"(sm|compute)_(\d+)(\d)", name))]
    built = [(match[1], (int(match[2]), int(match[3]))) for match in found]
    if not built:  # a ROCm build
        return None
    if any(version <= capability and (kind == "compute" or version[0] == capability[0]) for kind, version in built):
        return None
    if capability < (5, 0):
        return "No build of torch that grpo-lite runs on supports so old a GPU."
    build = "CUDA 12.6 build (cu126)" if capability < (10, 0) else "CUDA 13.0 build (cu130), or a later one,"
    return f"Run `pip uninstall torch`, then install its {build} with the command that pytorch.org gives."
