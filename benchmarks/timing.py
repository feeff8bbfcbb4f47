"""Timing on whatever device this machine has."""

import statistics

from grpo_lite.base.hardware import Hardware, pick_hardware
from grpo_lite.recipe.schema import Runtime


def local_hardware() -> Hardware:
    return pick_hardware(Runtime())


def seconds(hardware: Hardware, work, repeats: int = 5) -> float:
    """The median, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = hardware.clock()
        work()
        times.append(hardware.clock() - start)
    return statistics.median(times[1:])
