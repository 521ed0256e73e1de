import dataclasses
import enum
import sys
from typing import TYPE_CHECKING, Annotated, Literal

import pydantic
import pytest

import rpo
from rpo.llm.responses import Reply
from rpo.replies import parse_action

if TYPE_CHECKING:
    from decimal import Decimal


class Speed(enum.Enum):
    SLOW = "by_barge"
    FAST = "by_plane"


@dataclasses.dataclass
class Address:
    postal_code: str


class Parcel(pydantic.BaseModel):
    title: str
    fragile: bool = False
    address: Address | None = None
    contents: list["Parcel"] = []


class Opaque:
    pass


def echo(text: str) -> str:
    return text


def run_action(tool, reply, truncated=False):
    benchmark = rpo.with_tools([tool], ["Any."])
    _, action = parse_action(Reply(reply, truncated, 0, 0, False))
    return benchmark.start(benchmark.tasks[0]).step(action)[0]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (
            'echo("""def f(x):\n    y = g(x)\n\n    return y""")',
            "def f(x):\n    y = g(x)\n\n    return y",
        ),
        ("echo(\n  text='''a)\n```\n* b  \n''',\n)", "a)\n```\n* b  \n"),
        ('echo("a :)\n  Action: b")', "a :)\n  Action: b"),
        ("echo[one\n  two]", "one\n  two"),
        (r'echo("\ud83d\ude00 \ud83d")', "\U0001f600 \ufffd"),
        (f"echo({'9' * 9000})", "9" * 9000),
        (f"echo(0x{'f' * 9000})", f"0x{'f' * 9000}"),
        ("echo(1e999)", "1e999"),
    ],
    ids=range(8),
)
def test_text_argument_arrives_unchanged(call, expected):
    assert run_action(echo, f"Action: {call}\nObservation: (invented)") == expected


def test_incomplete_call_is_not_executed():
    assert run_action(echo, 'echo("""f(x)\ng(y)\nh(', truncated=True).startswith("Error")
    assert run_action(echo, 'echo("""f(x)\ng(y)').startswith("Error")


def test_numbers_that_overflow_are_errors():
    def power(exponent: int) -> int:
        return 10**exponent

    def halve(number: float) -> float:
        return number / 2

    assert run_action(power, "power(9000)").startswith("Error: Exceeds the limit")
    assert run_action(power, f"power({'9' * 9000})").startswith("Error: Bad exponent")
    assert run_action(halve, f"halve({'9' * 9000})").startswith("Error: Bad number")
    benchmark = rpo.with_tools([], [("Any.", 10**9000)])
    assert benchmark.start(benchmark.tasks[0]).step(f"finish(1{'0' * 9000})")[1] == 1


def test_unresolvable_annotations_do_not_prevent_a_call():
    def pay(
        amount: "Decimal", count: "int", tags: list["Decimal"], extra: Opaque = None
    ) -> "Decimal":
        return [amount, count, tags, extra]

    assert run_action(pay, 'pay(1.5, "2", [3], 4)') == "[1.5, 2, [3], 4]"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated eagerly")
def test_lazy_annotation_that_is_imported_only_for_type_checking():
    def pay(amount: Decimal | None, count: int) -> Decimal:
        return [amount, count]

    assert run_action(pay, 'pay(1.5, "2")') == "[1.5, 2]"


def test_fields_and_enum_values_are_shown():
    def send(parcels: "list[Parcel]", speed: Speed | None = Speed.SLOW, mode: Literal["a"] = "a"):
        """Sends."""
        return [parcels[0].fragile, parcels[0].address.postal_code, speed.name]

    _, usage, description = rpo.with_tools([send], ["Any."]).actions[0]
    assert "= 'by_barge'" in usage and "mode" not in description
    assert all(f'"{name}"' in description for name in ("title", "postal_code", "by_plane"))
    parcel = '{"title": "x", "fragile": true, "address": {"postal_code": "N1"}}'
    assert run_action(send, f'send([{parcel}], "by_plane")') == '[true, "N1", "FAST"]'
    assert run_action(send, 'send([], "by_car")').startswith("Error: Bad speed")


def test_field_defaults_and_constraints():
    def order(
        size: Annotated[int, pydantic.Field(default=3)],
        copies: int = pydantic.Field(1, ge=1, description="How many."),
        tags: list[str] = pydantic.Field(default_factory=list),  # noqa: B008
        name: str = pydantic.Field(description="Whose."),
    ):
        return [size, copies, tags, name]

    _, usage, description = rpo.with_tools([order], ["Any."]).actions[0]
    assert usage == "order(size: int = 3, copies: int = 1, tags: list[str] = [], name: str)"
    assert "How many." in description and '"minimum": 1' in description
    assert run_action(order, 'order(name="Ada")') == '[3, 1, [], "Ada"]'
    assert run_action(order, "order()").startswith("Error: missing a required argument: 'name'")
    assert run_action(order, 'order(1, 0, name="Ada")').startswith("Error: Bad copies")
