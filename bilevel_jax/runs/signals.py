"""Turns SIGINT and SIGTERM into a request to stop."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from bilevel_jax.execution.processes import all_reduce_max
from envs_jax.common.terminal import print_message

SIGTERM_TIMEOUT_SECONDS = 20  # Slurm sends SIGKILL after 30.
TIMEOUT_MESSAGE = "Stopped by SIGTERM. `bilevel resume` continues from the last checkpoint."

type StopCheck = Callable[[], signal.Signals | None]


def restore_sigterm_handler() -> None:
    """Reinstalls Python's handler. `jax.distributed.initialize` replaces it with a silent one."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


@contextlib.contextmanager
def catch_stop_signals() -> Iterator[StopCheck]:
    """Yields a function that returns such a signal, once any process of the run has received one.

    A second SIGINT interrupts as usual. After SIGTERM, the block has `SIGTERM_TIMEOUT_SECONDS`.
    """
    received: list[int] = []

    def handle_signal(number: int, frame: FrameType | None) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    def get_stop_signal() -> signal.Signals | None:
        number = all_reduce_max(received[0] if received else 0)
        return signal.Signals(number) if number else None

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # No other can handle signals.
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, handle_signal))
            stack.enter_context(_enforce_sigterm_timeout())
        yield get_stop_signal


@contextlib.contextmanager
def _enforce_sigterm_timeout() -> Iterator[None]:
    """Python's handlers wait while XLA compiles or computes, but the wakeup descriptor does not."""
    (reader, writer), finished = socket.socketpair(), threading.Event()

    def watch_signals() -> None:
        with reader:
            while numbers := reader.recv(64):
                if signal.SIGTERM in numbers and not finished.wait(SIGTERM_TIMEOUT_SECONDS):
                    print_message(TIMEOUT_MESSAGE, stderr=True)
                    os._exit(128 + signal.SIGTERM)

    writer.setblocking(False)
    previous_descriptor = signal.set_wakeup_fd(writer.fileno())
    threading.Thread(target=watch_signals, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
        signal.set_wakeup_fd(previous_descriptor)
        writer.close()
