"""Keeps torch's idle CPU threads from spinning while other programs need the cores.

Between operators those threads spin, which on a free machine is much faster than being woken for each one. On a busy
machine it uses up their turns on the cores, and each operator then waits for a thread that has none left.

GNU OpenMP reads its settings only once, but it spins just 100 rounds while it has more threads than there are cores
(see GOMP_SPINCOUNT in its manual). So a team of sleeping threads is the switch. No result depends on it.
"""

import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

INTERVAL = 0.25  # seconds over which the other programs' load is measured
TOLERANCE = 0.4  # cores that they may take from torch's threads


@functools.cache
def spin_only_on_free_cores() -> None:
    """From now on. It does nothing where torch has no GNU OpenMP, or where the user has chosen how threads wait."""
    is_chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    if not is_chosen and torch.get_num_threads() > 1 and _openmp():
        threading.Thread(target=_watch, args=(torch.get_num_threads(),), name="spinning", daemon=True).start()


@functools.cache
def _openmp() -> ctypes.CDLL | None:
    path = Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"
    if sys.platform != "linux" or not path.exists():
        return None
    library = ctypes.CDLL(str(path))
    is_gnu = hasattr(library, "GOMP_parallel") and not hasattr(library, "kmp_set_blocktime")
    return library if is_gnu else None


def _watch(threads: int) -> None:
    is_busy = functools.partial(_cores_are_short, threads)
    while True:
        if is_busy():
            holder = threading.Thread(target=_hold_team, args=(is_busy,), daemon=True)
            holder.start()
            holder.join()


def _hold_team(is_busy: Callable[[], bool]) -> None:
    """A team belongs to the thread that starts it, and ends with that thread."""
    library = _openmp()
    assert library
    library.GOMP_parallel(library.getpid, None, len(os.sched_getaffinity(0)) + 1, 0)  # each member does next to nothing
    while is_busy():  # which sleeps as it measures
        pass


def _cores_are_short(threads: int) -> bool:
    spare = max(len(os.sched_getaffinity(0)) - threads, 0)
    return _load_of_others() > spare + TOLERANCE


def _load_of_others() -> float:
    """How many of this process's cores other programs use. Takes `INTERVAL` to find out.

    Time that a virtual machine's host takes does not count: a core that sleeps must then wait to be given back.
    """
    cores, start = os.sched_getaffinity(0), time.process_time()
    before = _work_seconds(cores)
    time.sleep(INTERVAL)
    return (_work_seconds(cores) - before - (time.process_time() - start)) / INTERVAL


def _work_seconds(cores: set[int]) -> float:
    times = (each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
    return sum(each.user + each.nice + each.system for each in times)
