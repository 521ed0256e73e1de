"""An object in a subprocess, with a timeout on each call and detection of the process's exit.

Unlike `multiprocessing`, this never imports the user's main script again, and the process ends
with its parent even if that is killed.
"""

import os
import signal
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle

from envs_jax.common.errors import EnvError

CLOSE_TIMEOUT_SECONDS = 5


class WorkerTimeoutError(EnvError):
    """A worker process timed out or exited. The next call starts a new process."""


class RemoteObject:
    """Calls the methods of `factory()`, which runs at the first call. `name` labels errors."""

    def __init__(self, factory: Callable[[], Any], name: str) -> None:
        self._pickled_factory, self._name = cloudpickle.dumps(factory), name
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, timeout: float, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive(timeout)

    def send(self, method: str, *arguments: Any) -> None:
        """Starts a call without waiting for its result, which `receive` returns."""
        with suppress(ConnectionError):  # `receive` reports the cause.
            if self._process is None:
                self._start()
            self._pipe.send((method, arguments))

    def receive(self, timeout: float) -> Any:
        assert self._process is not None
        try:
            if not self._pipe.poll(timeout):
                raise WorkerTimeoutError(f"{self._name} gave no answer in {timeout:g} s.")
            error_message, result = self._pipe.recv()
        except BaseException as error:  # After Ctrl-C too, the response would go to the next call.
            process, self._process = self._process, None
            self._kill()
            if isinstance(error, EOFError | ConnectionError):
                exit_code = process.returncode
                cause = (
                    signal.strsignal(-exit_code) if exit_code < 0 else f"exit status {exit_code}"
                )
                raise WorkerTimeoutError(f"{self._name} died ({cause}).") from None
            raise
        if error_message:
            raise EnvError(error_message)
        return result

    def close(self) -> None:
        """Calls the object's `close`, if it has one, and terminates the process group."""
        if self._process is not None:
            self._pipe.close()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(CLOSE_TIMEOUT_SECONDS)
            self._process = None
            self._kill()

    def _start(self) -> None:
        self._pipe, child_pipe = Pipe()
        with child_pipe:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(child_pipe.fileno())],
                stdin=subprocess.PIPE,
                stdout=2,  # Its output must not mix with a command's JSON.
                pass_fds=[child_pipe.fileno()],
                start_new_session=True,  # Only the parent handles SIGINT.
                # Only the parent uses the accelerator.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"},
            )
        self._kill = weakref.finalize(self, _kill_process_group, self._process)
        self._pipe.send_bytes(self._pickled_factory)


def _kill_process_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


def _serve_requests(pipe: Connection) -> None:
    def exit_with_parent() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)

    # A scheduler signals the whole job, and the parent needs responses until it has saved.
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    pickled_factory, instance = pipe.recv_bytes(), None
    response: tuple[str | None, Any]
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            try:
                instance = cloudpickle.loads(pickled_factory)() if instance is None else instance
                response = None, getattr(instance, method)(*arguments)
            except EnvError as error:
                response = str(error), None
            except Exception:
                response = f"A worker process failed.\n{traceback.format_exc().strip()}", None
            pipe.send(response)
    getattr(instance, "close", lambda: None)()


if __name__ == "__main__":
    _serve_requests(Connection(int(sys.argv[1])))
