"""Child processes that cannot outlive their work, nor leave children of their own behind.

The command runs under a small guard process, which ends all its descendants when the command ends or the program
that started it dies. A thread in the command could not do that: one long call into C keeps it from running.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def start_guarded(command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    """Starts the command in a session of its own, so that Ctrl-C and a closed terminal are the caller's alone to
    handle.
    """
    guard = [sys.executable, "-P", __file__, str(os.getpid()), *command]
    return subprocess.Popen(guard, start_new_session=True, **options)


def stop_guarded(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        if os.name == "posix":
            process.terminate()  # the guard does the rest
        else:
            _kill_descendants(process.pid)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
    process.kill()
    process.wait()


def _kill_descendants(pid: int) -> None:
    """Kills them repeatedly, since they may be starting more."""
    with contextlib.suppress(psutil.Error):
        for _ in range(100):
            if not (alive := list(filter(_is_alive, psutil.Process(pid).children(recursive=True)))):
                return
            for process in alive:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(alive, timeout=0.02)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _reap_orphans(command_pid: int) -> None:
    """Waits for orphaned processes, or a long run would collect zombies."""
    with contextlib.suppress(ChildProcessError):
        while sys.platform == "linux" and (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            if ended.si_pid == command_pid:
                return
            os.waitpid(ended.si_pid, 0)


def _guard(owner_pid: int, command: Sequence[str]) -> int:
    stopping = []
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    signal.signal(signal.SIGINT, lambda *_: None)
    if sys.platform == "linux":  # orphans, daemons among them, become this process's children
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    owner, child = psutil.Process(owner_pid), subprocess.Popen(command)
    while child.poll() is None and not stopping and _is_alive(owner):
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(0.1)
        _reap_orphans(child.pid)
    status = child.returncode
    _kill_descendants(os.getpid())
    if sys.platform == "darwin":  # it has no subreaper, so orphans are found by their group
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(0, signal.SIGTERM)
    return 1 if status is None else status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_guard(int(sys.argv[1]), sys.argv[2:]))
