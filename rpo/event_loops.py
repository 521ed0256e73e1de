"""Event loops in background threads, on which synchronous code runs coroutines."""

import asyncio
import functools
import os
import threading


def get_event_loop(purpose: str) -> asyncio.AbstractEventLoop:
    """Returns this process's running loop for `purpose`. A thread does not survive a fork."""
    with _lock:
        return _start_event_loop(purpose, os.getpid())


_lock = threading.Lock()


@functools.cache
def _start_event_loop(purpose: str, process_id: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=purpose, daemon=True).start()
    return loop
