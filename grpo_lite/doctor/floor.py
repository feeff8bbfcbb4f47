"""The least time that this device needs for a step: by the bytes that it must read, and by the arithmetic."""

from dataclasses import dataclass

import torch

from grpo_lite.base.hardware import Hardware
from grpo_lite.checks.timings import milliseconds
from grpo_lite.planner.estimate import Workload


@dataclass(frozen=True)
class Rates:
    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls, hardware: Hardware) -> "Rates":
        """Reads more than any cache holds, and multiplies in the run's dtype."""
        large = torch.ones(2**26, device=hardware.device)
        side = 4096 if hardware.cuda else 1024 if hardware.dtype == torch.float32 else 256
        square = torch.randn(side, side, device=hardware.device).to(hardware.dtype)
        return cls(
            1000 * large.nbytes / milliseconds(hardware, large.sum),
            1000 * 2 * side**3 / milliseconds(hardware, lambda: square @ square),
        )


def _flops_per_token(work: Workload) -> int:
    """Counts the linear layers and the head. Attention and the adapter are left out, so this is a lower bound."""
    return 2 * (work.linear_elements + work.spec.vocabulary * work.spec.hidden)


def decode_floor(work: Workload, rates: Rates, rows: float) -> float:
    """Returns the seconds for one decode step, which reads the stored weights once and multiplies each row by them."""
    reading = (work.linear_bytes + work.head_bytes) / rates.bytes_per_second
    return max(reading, rows * _flops_per_token(work) / rates.flops)


def update_floor(work: Workload, rates: Rates, tokens: float) -> float:
    """Returns the seconds for the forward, backward and reference passes over so many completion tokens."""
    return (2 + work.reference_pass) * tokens * _flops_per_token(work) / rates.flops
