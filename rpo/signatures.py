"""A tool's parameters: their description for the model, and the conversion of arguments."""

import contextlib
import enum
import functools
import inspect
import json
import re
import sys
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any

import pydantic
from pydantic.fields import FieldInfo

SIGNATURE_OPTIONS: dict[str, Any] = {}
if sys.version_info >= (3, 14):  # Annotations are evaluated lazily, and may raise NameError then.
    import annotationlib

    SIGNATURE_OPTIONS["annotation_format"] = annotationlib.Format.FORWARDREF

VARIADIC_KINDS = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
CONVERSION_CONFIG = pydantic.ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


class ToolParameter:
    """One parameter. If its annotation can't be resolved or validated, it accepts any value."""

    def __init__(self, parameter: inspect.Parameter, namespace: dict[str, Any]) -> None:
        self.parameter, default = parameter, parameter.default
        annotation: Any = Any
        if parameter.annotation is not parameter.empty:
            holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
            with contextlib.suppress(Exception):  # An annotation is an arbitrary expression.
                annotation = typing.get_type_hints(holder, namespace, include_extras=True)["value"]
        self.field, metadata = None, getattr(annotation, "__metadata__", ())
        if any(isinstance(value, FieldInfo) for value in (default, *metadata)):
            self.field = field = (
                FieldInfo.from_annotation(annotation)
                if default is parameter.empty
                else FieldInfo.from_annotated_attribute(annotation, default)
            )
            description = pydantic.Field(description=field.description)
            annotation = Annotated[field.annotation, *field.metadata, description]
        # TypeAdapter takes no config for a model, but does for a tuple that holds one.
        self.adapter = pydantic.TypeAdapter[Any](tuple[Any])
        with contextlib.suppress(pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation):
            tuple_type: Any = types.GenericAlias(tuple, (annotation,))
            adapter = pydantic.TypeAdapter[Any](tuple_type, config=CONVERSION_CONFIG)
            adapter.rebuild(_types_namespace=namespace)
            self.adapter = adapter

    def convert_argument(self, value: Any) -> Any:
        if self.parameter.kind in VARIADIC_KINDS:
            return value
        try:
            return self.adapter.validate_python([value])[0]
        except pydantic.ValidationError as error:
            details = error.errors()[0]
            location = [self.parameter.name, *(details["loc"][1:] * isinstance(value, dict))]
            raise ValueError(f"Bad {'.'.join(map(str, location))}: {details['msg']}") from error

    def build_schema(self) -> tuple[dict[str, Any], bool]:
        """Returns its JSON schema, and whether definitions were inlined in it."""
        schema: dict[str, Any] = {"prefixItems": [{}]}
        with contextlib.suppress(pydantic.PydanticUserError):
            schema = self.adapter.json_schema()
        inlined = _inline_references(schema["prefixItems"][0], schema.get("$defs", {}))
        return inlined, "$defs" in schema

    def is_required(self) -> bool:
        if self.field:
            return self.field.is_required()
        return self.parameter.default is self.parameter.empty

    def describe_parameter(self) -> tuple[str, str]:
        """Returns its text in the signature, and its JSON schema if that text is insufficient."""
        parameter, field = self.parameter, self.field
        if field:
            default = parameter.empty if field.is_required() else get_field_default(field)
            parameter = parameter.replace(annotation=field.annotation, default=default)
        if isinstance(parameter.default, enum.Enum):
            parameter = parameter.replace(default=parameter.default.value)
        usage = str(parameter).removesuffix(": Any")
        inlined, has_definitions = self.build_schema()
        schema_text = json.dumps(inlined, ensure_ascii=False, default=str)
        hides_values = re.search('"enum"|"const"', schema_text) and "Literal" not in usage
        if not (field or hides_values or has_definitions):
            return usage, ""
        declaration, separator, default_text = usage.partition(" = ")
        usage = re.sub(r"([\w<>]+\.)+(?=[A-Z])", "", declaration) + separator + default_text
        return usage, f"{parameter.name}: {schema_text}"


class ToolSignature:
    """The `parameters` of a function, by name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._signature = inspect.signature(function, **SIGNATURE_OPTIONS)
        function = inspect.unwrap(function)
        namespace = getattr(function, "__globals__", {}).copy()
        with contextlib.suppress(TypeError, ValueError):  # A builtin, or an empty closure cell.
            namespace.update(inspect.getclosurevars(function).nonlocals)
        parameters = self._signature.parameters.items()
        self.parameters = {name: ToolParameter(value, namespace) for name, value in parameters}

    @property
    def names(self) -> list[str]:
        return list(self.parameters)

    def describe_parameters(self) -> list[tuple[str, str]]:
        return [parameter.describe_parameter() for parameter in self.parameters.values()]

    def build_schema(self) -> dict[str, Any]:
        """Returns the JSON schema of the arguments, but for `*args` and `**kwargs`."""
        named = {k: v for k, v in self.parameters.items() if v.parameter.kind not in VARIADIC_KINDS}
        return {
            "type": "object",
            "properties": {name: parameter.build_schema()[0] for name, parameter in named.items()},
            "required": [name for name, parameter in named.items() if parameter.is_required()],
        }

    def bind_call(self, positional: list, keywords: dict[str, Any]) -> Callable[[], Any]:
        """Raises a `TypeError` or a `ValueError` if the arguments don't match."""
        positional, keywords = [*positional], dict(keywords)
        for name, parameter in list(self._signature.parameters.items())[len(positional) :]:
            if parameter.kind is not parameter.POSITIONAL_ONLY or name not in keywords:
                break
            positional.append(keywords.pop(name))  # A native call names every argument.
        call = self.bind_arguments(positional, keywords)
        return functools.partial(self._function, *call.args, **call.kwargs)

    def bind_arguments(self, positional: list, keywords: dict[str, Any]) -> inspect.BoundArguments:
        """Converts the arguments, and adds the defaults of pydantic fields."""
        has_fields = any(parameter.field for parameter in self.parameters.values())
        bind = self._signature.bind_partial if has_fields else self._signature.bind
        call = bind(*positional, **keywords)
        given_names = set(call.arguments)
        call.apply_defaults()
        for name, parameter in self.parameters.items():
            if name in given_names:
                call.arguments[name] = parameter.convert_argument(call.arguments[name])
            elif parameter.field and not parameter.field.is_required():
                call.arguments[name] = get_field_default(parameter.field)
            elif parameter.field or name not in call.arguments:
                raise TypeError(f"missing a required argument: {name!r}")
        return call


class SchemaTool:
    """A tool that a JSON schema describes. `call` takes the arguments as a dict, and checks them.

    It has the methods of `ToolSignature` itself.
    """

    def __init__(
        self,
        name: str,
        description: str | None,
        schema: dict[str, Any],
        call: Callable[[dict], Any],
    ) -> None:
        self.__name__, self.__doc__, self._call = name, description or "", call
        self._schema: dict[str, Any] = {"properties": {}} | schema
        self.names = list(self._schema["properties"])

    def __call__(self, /, **arguments: Any) -> Any:
        return self._call(arguments)

    def describe_parameters(self) -> list[tuple[str, str]]:
        required, definitions = self._schema.get("required", ()), self._schema.get("$defs", {})
        return [
            (
                name + "=..." * (name not in required),
                f"{name}: {json.dumps(schema, ensure_ascii=False)}",
            )
            for name in self.names
            for schema in [_inline_references(self._schema["properties"][name], definitions)]
        ]

    def build_schema(self) -> dict[str, Any]:
        return self._schema

    def bind_call(self, positional: list, keywords: dict[str, Any]) -> Callable[[], Any]:
        if len(positional) > len(self.names):
            raise TypeError("too many positional arguments")
        arguments = dict(zip(self.names, positional, strict=False)) | keywords
        if missing := [name for name in self._schema.get("required", ()) if name not in arguments]:
            raise TypeError(f"missing a required argument: {missing[0]!r}")
        return functools.partial(self._call, arguments)


def get_signature(tool: Callable[..., Any]) -> ToolSignature | SchemaTool:
    return tool if isinstance(tool, SchemaTool) else ToolSignature(tool)


def get_field_default(field: FieldInfo) -> Any:
    return field.get_default(call_default_factory=True, validated_data={})


def _inline_references(node: Any, definitions: dict[str, Any]) -> Any:
    """Inlines `$ref`s and removes titles. A recursive reference remains."""
    if isinstance(node, list):
        return [_inline_references(child, definitions) for child in node]
    if not isinstance(node, dict):
        return node
    if (name := str(node.get("$ref")).removeprefix("#/$defs/")) in definitions:
        remaining = {key: value for key, value in definitions.items() if key != name}
        siblings = {key: value for key, value in node.items() if key != "$ref"}
        return _inline_references(definitions[name] | siblings, remaining)
    items = [(k, v) for k, v in node.items() if not (k == "title" and isinstance(v, str))]
    return {key: _inline_references(value, definitions) for key, value in items}
