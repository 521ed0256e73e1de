"""The errors that training raises, beyond the plain `BilevelError`."""

from typing import Any

from envs_jax.common.errors import BilevelError as BilevelError


class NonFiniteError(BilevelError):
    """A loss, a score or a reward is NaN or infinite."""


class OutOfMemoryError(BilevelError):
    """The options need more memory than the device has."""


class OtherProcessError(BilevelError):
    """Another process of the same run has raised an error."""


class RunStopped(KeyboardInterrupt):
    """SIGINT or SIGTERM stopped a run, which has saved. Like Ctrl-C, it ends a script too."""

    def __init__(self, summary: dict[str, Any]) -> None:
        super().__init__(f"The run is saved in {summary['folder']}.")
        self.summary = summary
