"""Tells the options that a user set from those that are defaults."""

from typing import Any

from envs_jax.common.validation import StrictOptions


class Default:
    """Marks a value that the user did not set, and that follows other options or the device.

    The mark is in the value's type, so `dataclasses.replace` preserves it. `owner` and `field_name`
    identify where the value belongs; both are None for a class's default.
    """

    owner: int | None = None
    field_name: str | None = None


class _DefaultFloat(Default, float): ...


class _DefaultInt(Default, int): ...


class _DefaultBool(Default, int):
    def __repr__(self) -> str:
        return repr(bool(self))


class _DefaultStr(Default, str): ...


_MARKED_TYPES = {float: _DefaultFloat, int: _DefaultInt, bool: _DefaultBool, str: _DefaultStr}
_PLAIN_TYPES = {marked: plain for plain, marked in _MARKED_TYPES.items()}


def mark_default[Value](value: Value, **attributes: Any) -> Value:
    """Returns an equal value that is an instance of `Default`."""
    marked = _MARKED_TYPES[type(value)](value)
    vars(marked).update(attributes)
    return marked


def get_values(config: Any, explicit_only: bool = False) -> Any:
    """Returns a config as nested dicts of plain values. Unlike `asdict`, it does not copy `env`."""
    if not isinstance(config, StrictOptions):
        return _PLAIN_TYPES[type(config)](config) if isinstance(config, Default) else config
    return {
        name: get_values(value, explicit_only)
        for name, value in vars(config).items()
        if not (explicit_only and isinstance(value, Default))
    }
