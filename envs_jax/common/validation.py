"""Validation of options with pydantic."""

from collections.abc import Iterable
from typing import Annotated, Any

import pydantic

from envs_jax.common.errors import BilevelError, suggest_closest

PositiveInt = Annotated[int, pydantic.Field(ge=1, lt=2**31)]
NonNegativeInt = Annotated[int, pydantic.Field(ge=0, lt=2**31)]


class StrictOptions:
    """A base class of dataclasses. pydantic refuses their unknown fields, NaN and infinity."""

    __pydantic_config__ = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)


def validate_options[Options](options_type: type[Options], values: dict[str, Any]) -> Options:
    """Returns `options_type(**values)`, or raises one message for the first invalid value."""
    try:
        return pydantic.TypeAdapter(options_type).validate_python(values)
    except pydantic.ValidationError as error:
        field_names = options_type.__dataclass_fields__  # type: ignore[attr-defined]
        raise BilevelError(format_validation_error(error, field_names)) from error


def format_validation_error(error: pydantic.ValidationError, known_names: Iterable[str]) -> str:
    """Describes the first error in keyword arguments whose valid names are `known_names`."""
    details = error.errors()[0]
    name = str(details["loc"][0])
    if details["type"].startswith("unexpected_keyword"):
        return f"Unknown option {name}.{suggest_closest(name, known_names)}"
    if details["type"].startswith("missing"):
        return f"The option {name} is missing."
    return f"Bad {name}: {details['input']!r}. {details['msg']}."
