"""Finds, measures and kills this process's descendants, and no others."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import time
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36


def call(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def adopt_orphans() -> None:
    """Whatever outlives a run then becomes this process's child, however it detached itself."""
    call("prctl", PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def status(pid: int, field: str) -> int:
    """A number from the process's status, or 0 if it is gone."""
    try:
        found = re.search(rf"^{field}:\s*(\d+)".encode(), Path(f"/proc/{pid}/status").read_bytes(), re.MULTILINE)
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return int(found[1]) if found else 0


def all_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def children(parent: int, strangers: set[int] | None = None) -> list[int]:
    """Oldest first. Passing over the known `strangers` makes it quick."""
    pids = [pid for pid in all_pids() - (strangers or set()) if status(pid, "PPid") == parent]
    return sorted(pids, key=lambda pid: (pid < parent, pid))


def kill(pid: int) -> bool:
    """Kills a live descendant. The pidfd keeps the pid from meaning another process after the check."""
    with contextlib.ExitStack() as stack, contextlib.suppress(ProcessLookupError):
        pidfd = os.pidfd_open(pid)
        stack.callback(os.close, pidfd)
        ancestor = status(pid, "PPid")
        while ancestor not in (0, os.getpid()):
            ancestor = status(ancestor, "PPid")
        # A zombie has no memory.
        if ancestor and status(pid, "VmSize"):
            signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            return True
    return False


def all_end(seconds: float) -> bool:
    """Reaps children until there are none, and returns whether that happened in time."""
    deadline = time.monotonic() + seconds
    try:
        while os.waitpid(-1, os.WNOHANG)[0] or time.monotonic() < deadline:
            time.sleep(0.001)
    except ChildProcessError:
        return True
    return False


def end_descendants() -> None:
    while not all_end(0.02):
        for pid in children(os.getpid()):
            kill(pid)
