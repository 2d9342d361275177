"""A process that cleans up after the doctor, however the doctor ends. Its standard input is the lifeline.

Each line is a JSON pair: ["process", pid to kill with its descendants], ["command", pid to kill alone], ["ended", pid]
or ["path", file or folder to remove].
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import time


def kill_tree(pid: int) -> None:
    """Kill a process with all its descendants. It is for POSIX: on Windows a Job Object does this."""
    victims = [pid]
    with contextlib.suppress(Exception):
        import psutil

        # torchrun's workers leave its process group, so the group alone is not enough.
        victims += [child.pid for child in psutil.Process(pid).children(recursive=True)]
    for victim in victims:
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(OSError):
                kill(victim, signal.SIGKILL)


def remove(path: str) -> None:
    """Remove a file or a folder, and keep trying for five seconds."""
    # A dying process can still create files, and on Windows it keeps them locked.
    for _ in range(100):
        if not os.path.lexists(path):
            return
        import shutil

        try:
            shutil.rmtree(path) if os.path.isdir(path) else os.remove(path)
        except OSError:
            time.sleep(0.05)


def main() -> None:
    """Note what the doctor sends, and clean it up when the pipe closes."""
    sys.path[:] = json.loads(sys.argv[1])
    if sys.platform != "win32":  # Slurm and systemd signal every process, and the doctor may go on after that.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    processes: dict[int, str] = {}
    paths = []
    for kind, value in map(json.loads, sys.stdin):
        if kind == "path":
            paths.append(value)
        elif kind == "ended":
            processes.pop(value, None)
        else:
            processes[value] = kind
    for pid, kind in processes.items():
        if kind == "process":
            kill_tree(pid)
        else:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
    for path in paths:
        remove(path)


if __name__ == "__main__":
    main()
