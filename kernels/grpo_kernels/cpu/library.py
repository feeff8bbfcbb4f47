"""Building the C kernels with gcc at their first use, as Triton builds its own, and calling them."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor

Argument = Tensor | int | float | None

SOURCES = Path(__file__).parent
# The kernels run on torch's own OpenMP threads, since torch has loaded that library for the whole process.
FLAGS = ("-O2", "-shared", "-fPIC", "-fopenmp", "-mavx2", "-mfma")
INSTRUCTION_SETS = {"AVX2": (), "AVX512": ("-mavx512f",)}


def is_supported() -> bool:
    return sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in INSTRUCTION_SETS


def build_problem() -> str | None:
    """Why the kernels cannot be used on a system that `is_supported`, or None."""
    try:
        _library()
    except subprocess.CalledProcessError as error:
        return f"gcc failed to build the C kernels ({' '.join(error.stderr.split())[:200]})"
    except OSError as error:
        return f"The C kernels could not be built ({error})"
    return None


@functools.cache
def _library() -> ctypes.CDLL:
    return load(torch.backends.cpu.get_cpu_capability())


def load(instruction_set: str) -> ctypes.CDLL:
    """From the user's cache. A new build appears there whole or not at all, since processes may race for it."""
    flags = [*FLAGS, *INSTRUCTION_SETS[instruction_set]]
    contents = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]")))
    digest = hashlib.sha256(contents + " ".join(flags).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "grpo-lite")
    path = cache / f"kernels-{digest}.so"
    if not path.exists():
        if not shutil.which("gcc"):
            raise FileNotFoundError("gcc is not installed")
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            built = Path(folder, path.name)
            command = ["gcc", *flags, *map(str, sorted(SOURCES.glob("*.c"))), "-o", str(built), "-lm"]
            subprocess.run(command, check=True, capture_output=True, encoding="utf-8", errors="replace")
            built.replace(path)
    return ctypes.CDLL(str(path))


def call(name: str, *arguments: Argument) -> None:
    """A tensor or None becomes a pointer, an int an int64_t, and a float a float. C checks nothing: the caller must."""
    getattr(_library(), name)(*map(_for_c, arguments))


def _for_c(argument: Argument) -> object:
    if argument is None:
        return None
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    return ctypes.c_float(argument) if isinstance(argument, float) else ctypes.c_int64(argument)
