"""The gated activation of a Llama-style MLP, and its PyTorch backend. Not differentiable."""

from torch import Tensor
from torch.nn.functional import silu

from grpo_kernels.backend import Backend, on_device_of, triton_module, use_triton


def swiglu(gate: Tensor, up: Tensor, backend: Backend = "auto") -> Tensor:
    """Returns silu(gate) * up, for two [N,M] that may be columns of one matrix."""
    if use_triton(backend, gate.device):
        with on_device_of(gate):
            return triton_module("swiglu").forward(gate, up)
    return silu(gate).mul_(up)
