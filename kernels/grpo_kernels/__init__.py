"""Fused kernels for GRPO. Each has a Triton and a PyTorch backend that give the same result.

The names in `__all__` are public; the submodules are internal.
"""

from grpo_kernels.backend import Backend, triton_problem
from grpo_kernels.k3 import EXPONENT_CAP, k3_kl
from grpo_kernels.logprobs import token_logprobs
from grpo_kernels.loss import grpo_token_loss
from grpo_kernels.matmul import matmul_fp32

__all__ = ["EXPONENT_CAP", "Backend", "grpo_token_loss", "k3_kl", "matmul_fp32", "token_logprobs", "triton_problem"]
