"""What the NVIDIA driver says of this machine's cards, whether or not torch can use them."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    uuid: str
    name: str
    driver: str
    used_bytes: int | None  # by all programs


def list_cards() -> list[Card]:
    """Empty where there is no driver, or it does not answer."""
    if not (program := shutil.which("nvidia-smi")):
        return []
    query = [program, "--query-gpu=uuid,driver_version,memory.used,name", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    lines = (
        [field.strip() for field in line.split(",", 3)] for line in done.stdout.splitlines() if line.count(",") >= 3
    )
    return [
        Card(uuid.removeprefix("GPU-"), name, driver, int(used) * 2**20 if used.isdecimal() else None)
        for uuid, driver, used, name in lines
    ]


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
