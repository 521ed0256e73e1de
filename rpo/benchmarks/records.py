"""Reads the files that users write, JSON lines and CSV, into validated records."""

import csv
import difflib
import io
import itertools
import re
import reprlib
from collections.abc import Iterable
from typing import Any

import pydantic

from envs_jax.common.errors import RpoError
from envs_jax.common.files import PathLike, parse_json, read_text

MAX_MEGABYTES = 200
MAX_TITLE_LINES = 100
MISSING_VALUES = {"-", "na", "n/a", "#n/a", "nan", "none", "null"}
# For a word in a column's or key's name, the words that a field's name has in its position.
SYNONYMS = {
    word: replacement.split()
    for replacement, words in {
        "": "2m daily sum deg degrees",
        "c": "celsius",
        "location": "city town",
        "latitude": "lat",
        "longitude": "lon lng long",
        "elevation": "altitude elev",
        "temp": "temperature",
        "max": "maximum high highest",
        "min": "minimum low lowest",
        "mean": "average avg",
        "temp max": "tmax tempmax maxtemp",
        "temp min": "tmin tempmin mintemp",
        "temp mean": "tavg tmean tempmean meantemp",
        "precipitation": "precip prcp rain rainfall",
        "snowfall": "snow",
        "air quality": "aqi",
    }.items()
    for word in words.split()
}


def read_json_lines[Record: pydantic.BaseModel](
    path: PathLike, record_type: type[Record]
) -> list[Record]:
    """Skips blank lines, and treats null as a missing value."""
    rows = {}
    for line_number, line in enumerate(read_text(path, MAX_MEGABYTES).split("\n"), 1):
        if line.strip():
            try:
                rows[f"line {line_number}"] = row = parse_json(line)
            except ValueError as error:
                reason = getattr(error, "msg", error)
                raise RpoError(
                    f"{path}, line {line_number} is not JSON: {reason}. Write one object a line."
                ) from error
            if not isinstance(row, dict):
                raise RpoError(f"{path}, line {line_number}, the record must be a JSON object.")
    keys = list(dict.fromkeys(itertools.chain.from_iterable(rows.values())))
    fields = _map_to_fields(path, keys, record_type)
    for position, row in rows.items():
        rows[position] = {fields[key]: row[key] for key in fields if row.get(key) is not None}
    return validate_records(path, record_type, rows.items())


def read_csv[Record: pydantic.BaseModel](path: PathLike, record_type: type[Record]) -> list[Record]:
    """Detects the delimiter and the header. Validators get the delimiter as their context."""
    lines = io.StringIO(read_text(path, MAX_MEGABYTES)).readlines()
    required = [name for name, field in record_type.model_fields.items() if field.is_required()]
    try:
        header_index, delimiter = _find_header(path, lines, required)
        reader = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True)
        header, rows = next(reader), []
        fields = _map_to_fields(path, header, record_type)
        for row in reader:
            position, cells = f"line {header_index + reader.line_num}", list(map(str.strip, row))
            if any(cells[len(header) :]):  # An unquoted decimal comma would shift the values.
                raise RpoError(f"{path}, {position}: it has more cells than the header.")
            values = {
                fields[name]: cell
                for name, cell in zip(header, cells, strict=False)
                if name in fields and cell
                if fields[name] in required or cell.lower() not in MISSING_VALUES
            }
            rows += [(position, values)] if values else []
    except csv.Error as error:
        raise RpoError(f"{path} is not CSV: {error}.") from error
    return validate_records(path, record_type, rows, delimiter)


def validate_records[Record: pydantic.BaseModel](
    path: PathLike, record_type: type[Record], rows: Iterable[tuple[str, Any]], context: Any = None
) -> list[Record]:
    """Each row is a position in `path`, for the error message, and the values at that position."""
    records = []
    for position, values in rows:
        try:
            records.append(record_type.model_validate(values, context=context))
        except pydantic.ValidationError as error:
            details = error.errors()[0]
            field = ".".join(map(str, details["loc"])) or "the record"
            reason = details["msg"].removeprefix("Value error, ")
            reason += f", got {reprlib.repr(details['input'])}"
            reason = "the value is missing" if details["type"] == "missing" else reason
            raise RpoError(f"{path}, {position}, {field}: {reason}.") from error
    if not records:
        raise RpoError(f"{path} has no records.")
    return records


def _find_header(path: PathLike, lines: list[str], required: list[str]) -> tuple[int, str]:
    """Returns the index and delimiter of the first line that names all `required` fields."""
    for (index, line), delimiter in itertools.product(enumerate(lines[:MAX_TITLE_LINES]), ",;\t|"):
        cells = list(map(_split_words, next(csv.reader([line], delimiter=delimiter))))
        if all(_split_words(name) in cells for name in required):
            return index, delimiter
    raise RpoError(
        f"{path} has no header with the columns {' and '.join(required)}, separated by commas, "
        f"semicolons or tabs. Its first line is {''.join(lines[:1]).strip()[:100]!r}."
    )


def _map_to_fields(
    path: PathLike, names: list[str], record_type: type[pydantic.BaseModel]
) -> dict[str, str]:
    """Maps `names` such as `Max Temp (°C)` to fields. A field's description is its unit.

    Other names are ignored, unless one resembles a field that the file lacks.
    """
    fields, missing_fields = dict[str, str](), dict[str, str | None]()
    for field, info in record_type.model_fields.items():
        words, unit = _split_words(field), _split_words(info.description or "")
        matches = [name for name in names if _split_words(name) - unit == words]
        matches = [name for name in matches if name.strip().lower() == field] or matches
        if len(set(matches)) < len(matches) or len(set(map(_squash_name, matches))) > 1:
            raise RpoError(f"{path} has {field} more than once, as {matches}. Remove all but one.")
        fields |= dict.fromkeys(matches, field)
        missing_fields |= {} if matches else {field: info.description}
    for name, (field, description) in itertools.product(names, missing_fields.items()):
        is_similar = difflib.get_close_matches(_squash_name(name), [field], cutoff=0.8)
        if name not in fields and (is_similar or _split_words(field) <= _split_words(name)):
            expected = f"{field} (in {description})" if description else field
            raise RpoError(f"{path} has {name!r} but no {expected}. Rename it, or remove it.")
    return fields


def _split_words(name: str) -> set[str]:
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return {synonym for word in words for synonym in SYNONYMS.get(word, [word])}


def _squash_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
