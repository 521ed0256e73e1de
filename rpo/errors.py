"""The errors that end a model call."""

from envs_jax.common.errors import RpoError


class ServerFault(RpoError):
    """A request failed, retries included. An episode that this ends is not scored."""


class ModerationError(ServerFault):
    """The server's moderation rejected one input."""


class ContextOverflowError(ServerFault):
    """A request exceeded the model's context length. It costs an agent one step."""


class UnusableReplyError(ServerFault):
    """The server worked, but the model wrote no usable text. It costs an agent one step."""


class TruncatedReplyError(UnusableReplyError):
    """The model used the token cap and left no usable text."""


class BudgetExceededError(RpoError):
    """The run has used its token budget."""
