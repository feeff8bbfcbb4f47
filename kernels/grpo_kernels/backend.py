"""Choosing between Triton and PyTorch."""

import contextlib
import functools
import importlib
import sys
import warnings
from types import ModuleType
from typing import Any, Literal, get_args

import torch

Backend = Literal["auto", "triton", "torch"]


def triton_module(name: str) -> ModuleType:
    """Imports a kernel's source at first use, so that the package works where Triton is missing."""
    return importlib.import_module(f"grpo_kernels.{name}_triton")


def on_device_of(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Makes the tensor's device current, since Triton launches on the current one wherever its arguments live."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def has_tensor_cores(x: torch.Tensor) -> bool:
    """Whether a kernel should use `tl.dot` on this tensor.

    `tl.dot` gets none before sm_80, and would round fp32. The interpreter's bf16 arithmetic is wrong.
    """
    if not x.is_cuda:
        return x.dtype == torch.float16
    return x.dtype != torch.float32 and torch.cuda.get_device_capability(x.device) >= (8, 0)


def dense_rows(matrix: torch.Tensor) -> torch.Tensor:
    """Returns the matrix for kernels that take a row stride, copied only if its columns are not adjacent."""
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


@functools.cache
def triton_problem(device: torch.device) -> str | None:
    """Returns why Triton cannot run on `device`, or None. Importing proves little, so this launches a kernel."""
    try:
        import triton

        if device.type != "cuda" and not triton.knobs.runtime.interpret:
            return "Triton needs a CUDA device (or TRITON_INTERPRET=1, its slow interpreter)"
        gap = torch.linspace(-2, 2, 37, device=device)
        with on_device_of(gap):
            got = triton_module("k3").forward(gap)
        if not torch.allclose(got, gap.expm1() - gap, atol=1e-5):
            return "Triton's probe kernel gave a wrong result"
    except ImportError:
        hint = " (`pip install triton-windows`, in the version that its page pairs with your torch)"
        return "Triton is not installed" + (hint if sys.platform == "win32" else "")
    except Exception as error:  # no C compiler, an unsupported GPU, a driver that is too old
        return f"Triton failed to launch ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
    return None


def use_triton(backend: str, device: torch.device) -> bool:
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', not {backend!r}")
    if backend == "torch" or (backend == "auto" and device.type != "cuda"):
        return False
    problem = triton_problem(device)
    if problem and backend == "triton":
        raise RuntimeError(f"{problem}; use backend='torch'")
    if problem:
        warnings.warn(f"{problem}; using the PyTorch backend", stacklevel=3)
    return problem is None
