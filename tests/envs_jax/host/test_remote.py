import functools
import importlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from envs_jax.common.errors import EnvError
from envs_jax.host.remote import RemoteObject, WorkerTimeoutError

IMPORT_OS = functools.partial(importlib.import_module, "os")


def test_an_exit_is_reported_and_the_next_call_restarts_the_process(wait_for_exit):
    remote = RemoteObject(IMPORT_OS, "It")
    first_pid = remote.call(60, "getpid")
    os.kill(first_pid, signal.SIGTERM)  # Only the parent decides when to stop.
    assert first_pid == remote.call(60, "getpid") != os.getpid()
    with pytest.raises(EnvError, match="FileNotFoundError"):
        remote.call(60, "stat", "no such file")
    with pytest.raises(WorkerTimeoutError, match=r"It died \(Killed"):
        remote.call(60, "kill", first_pid, 9)
    second_pid = remote.call(60, "getpid")
    remote.close()
    assert second_pid != first_pid and wait_for_exit(second_pid)


def test_a_timeout_kills_the_process_group(tmp_path, wait_for_exit):
    remote = RemoteObject(IMPORT_OS, "It")
    pid = remote.call(60, "getpid")
    with pytest.raises(WorkerTimeoutError, match="no answer in 1 s"):
        remote.call(1, "system", f"echo $$ > {tmp_path}/pid; sleep 100")
    assert wait_for_exit(pid) and wait_for_exit(int(Path(tmp_path, "pid").read_text()))


def test_a_busy_process_exits_when_its_parent_is_killed(wait_for_exit):
    code = (
        "import os, time, envs_jax.host.remote\n"
        "remote = envs_jax.host.remote.RemoteObject(lambda: os, 'It')\n"
        "print(remote.call(60, 'getpid'), flush=True)\n"
        "remote.call(100, 'system', 'sleep 100')"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        time.sleep(0.2)
        parent.kill()
    assert wait_for_exit(pid)
