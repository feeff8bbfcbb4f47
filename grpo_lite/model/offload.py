"""Offloading the tensors that autograd saves to CPU RAM, without making the CPU wait for the copies."""

import contextlib
from typing import Any

import torch
from torch import Tensor

# torch keeps freed pinned memory, and reuses a block only for a request of the same power of two. Micro-batches
# vary in length, so whole tensors would pin a set of blocks for each size. Blocks of one size are always reused.
BLOCK_BYTES = 2**22


class Offloaded:
    """A tensor in pinned CPU RAM. Both copies are queued on the GPU's stream, in order, and the CPU reads neither."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self.block_elements = BLOCK_BYTES // tensor.itemsize
        self.blocks = []
        for part in self._parts(tensor.detach().contiguous()):
            block = torch.empty(self.block_elements, dtype=self.dtype, device="cpu", pin_memory=tensor.is_cuda)
            self.blocks.append(block[: len(part)].copy_(part, non_blocking=True))

    def restore(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for part, block in zip(self._parts(tensor), self.blocks):
            part.copy_(block, non_blocking=True)
        return tensor

    def _parts(self, tensor: Tensor) -> tuple[Tensor, ...]:
        return tensor.view(-1).split(self.block_elements) if tensor.numel() else ()


def offloading(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Whatever is saved for the backward pass in this context waits in CPU RAM."""
    if not enabled:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Offloaded, Offloaded.restore)
