"""Several processes under torchrun, each with a share of the prompts. With one process, every method is a no-op."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from grpo_lite.base.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1

    @property
    def main(self) -> bool:
        """The one process that writes."""
        return self.rank == 0

    def share_of(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, share: Sequence[T]) -> list[T]:
        """Undoes `share_of`, on every process. It is for small objects, never for tensors."""
        if self.size == 1:
            return list(share)
        shares: list[Any] = [None] * self.size
        dist.all_gather_object(shares, list(share))
        return [part[at] for at in range(max(map(len, shares))) for part in shares if at < len(part)]

    def on_main(self, action: Callable[[], T]) -> T:
        """Runs `action` on the main process, and gives every process its result or its refusal."""
        if self.size == 1:
            return action()
        box: list[Any] = [None]
        if self.main:
            try:
                box[0] = action()
            except InputError as error:
                box[0] = error
        dist.broadcast_object_list(box)
        if isinstance(box[0], InputError):
            raise box[0]
        return box[0]


@contextlib.contextmanager
def join_world(device: torch.device) -> Iterator[World]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World()
        return
    ours = not dist.is_initialized()
    if ours:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
        # A process with nothing to train waits for the slowest one's whole rollout and update.
        dist.init_process_group(backend, timeout=datetime.timedelta(hours=2))
    try:
        yield World(dist.get_rank(), dist.get_world_size())
    finally:
        if ours:
            dist.destroy_process_group()
