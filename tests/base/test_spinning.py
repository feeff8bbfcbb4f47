"""The switch that stops torch's threads from spinning. Threads and their sleeps are counted, never timed."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from grpo_lite.base import spinning

pytestmark = pytest.mark.skipif(
    not spinning._openmp() or len(os.sched_getaffinity(0)) < 2, reason="needs GNU OpenMP and two cores"
)

START = """
import os, resource, subprocess, sys, threading, time, psutil
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import torch
from grpo_lite.base import spinning
from grpo_lite.base.hardware import pick_hardware
from grpo_lite.recipe.schema import Runtime

torch.set_num_threads(2)
ones = torch.ones(2**17).mul_(1)
pick_hardware(Runtime(device="cpu"))
"""


def run(code, **variables):
    plain = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    return subprocess.check_output([sys.executable, "-c", code], env=plain | variables, text=True, timeout=200).split()


def test_threads_sleep_beside_a_busy_program_and_the_extra_ones_end_with_it():
    code = """
def wait_for(count):
    while threading.active_count() != count:
        time.sleep(0.05)
    time.sleep(1)
    return psutil.Process().num_threads()

other = subprocess.Popen([sys.executable, "-c", f"import os\\nwhile os.getppid() == {os.getpid()}: pass"])
held = wait_for(3)
spinning._load_of_others = lambda: time.sleep(0.25) or 2.0
other.kill()
before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
for _ in range(500):
    ones.add_(1)
    sum(range(5000))
sleeps = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before
spinning._load_of_others = lambda: time.sleep(0.05) or 0.0
print(sleeps, held - wait_for(2), int(ones.min()), int(ones.max()))
"""
    sleeps, ended, least, most = map(int, run(START + code))
    assert sleeps > 250 and ended == 3 and least == most == 501


def test_a_choice_of_the_user_stands():
    assert run(START + "print(threading.active_count())", OMP_WAIT_POLICY="ACTIVE") == ["1"]


@pytest.mark.parametrize(("kind", "load"), [("user", 0.5), ("nice", 0.5), ("system", 0.5), ("steal", 0), ("idle", 0)])
def test_only_other_programs_count_as_load(kind, load, monkeypatch):
    nothing = dict.fromkeys(("user", "nice", "system", "steal", "idle"), 0)
    readings = iter([SimpleNamespace(**nothing), SimpleNamespace(**nothing | {kind: spinning.INTERVAL / 2})])
    monkeypatch.setattr(spinning, "psutil", SimpleNamespace(cpu_times=lambda percpu: [next(readings)]))
    monkeypatch.setattr(spinning, "os", SimpleNamespace(sched_getaffinity=lambda _: {0}))
    monkeypatch.setattr(spinning, "time", SimpleNamespace(process_time=lambda: 0, sleep=lambda _: None))
    assert spinning._load_of_others() == load
