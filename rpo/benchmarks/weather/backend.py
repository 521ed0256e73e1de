"""Emulates Open-Meteo's routes over a table of daily weather."""

import datetime
import math
import random
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import pydantic
from geopy.distance import geodesic

from envs_jax.common.errors import RpoError
from rpo.benchmarks.names import generate_names
from rpo.benchmarks.weather.tools import AIR_QUALITY, MAX_DISTANCE_KM

# The two locations in vega-datasets' table, which has no coordinates.
KNOWN_COORDINATES = {"seattle": (47.61, -122.33), "new york": (40.71, -74.01)}
# Year first, with separators or as eight digits, and with no time other than midnight.
DATE_PATTERN = r"(\d{4})(?:[-/.](\d\d?)[-/.](\d\d?)|(\d\d)(\d\d))(?:[T ]0?0:00[:.0]*Z?)?"
# For each variable, its column and unit.
VARIABLES = {
    "temperature_2m_max": ("temp_max", "°C"),
    "temperature_2m_min": ("temp_min", "°C"),
    "temperature_2m_mean": ("temp_mean", "°C"),
    "rain_sum": ("precipitation", "mm"),
    "snowfall_sum": ("snowfall", "cm"),
    AIR_QUALITY: ("air_quality", "EAQI"),
    "elevation": ("elevation", "m"),
}


def _define_measurement(unit: str, minimum: float, maximum: float) -> Any:
    """The bounds reject other units, and sentinels such as -9999."""
    return pydantic.Field(None, ge=minimum, le=maximum, description=unit)


class DailyRecord(pydantic.BaseModel, allow_inf_nan=False):
    location: str
    date: datetime.date
    latitude: float | None = _define_measurement("°N", -90, 90)
    longitude: float | None = _define_measurement("°E", -360, 360)
    elevation: float | None = _define_measurement("m", -500, 9000)
    temp_max: float | None = _define_measurement("°C", -95, 60)
    temp_min: float | None = _define_measurement("°C", -95, 60)
    temp_mean: float | None = _define_measurement("°C", -95, 60)
    precipitation: float | None = _define_measurement("mm", 0, 2000)
    snowfall: float | None = _define_measurement("cm", 0, 500)
    air_quality: float | None = _define_measurement("European AQI (EAQI) index", 0, 2000)

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def parse_cell(cls, cell: Any, info: pydantic.ValidationInfo) -> Any:
        """Accepts the unambiguous ways in which spreadsheets write dates and numbers."""
        if not isinstance(cell, str) or info.field_name == "location":
            return cell
        if info.field_name == "date":
            if parts := re.fullmatch(DATE_PATTERN, cell):
                return datetime.date(*(int(part) for part in parts.groups() if part))
            raise ValueError("write it as YYYY-MM-DD")
        separators = "[.,]" if info.context == ";" else ","
        if info.field_name == "elevation" and re.fullmatch(rf"[1-9]{separators}\d{{3}}", cell):
            raise ValueError("write it without a thousands separator or with fewer decimals")
        return cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")


class LocalOpenMeteo:
    """A `Fetcher`. Its `variables` are those for which some record has a value."""

    def __init__(self, records: Sequence[DailyRecord]) -> None:
        self.records, self._coordinates = records, dict(KNOWN_COORDINATES)
        self._by_location: dict[str, dict[datetime.date, DailyRecord]] = {}
        for record in records:
            by_date = self._by_location.setdefault(key := _normalize_name(record.location), {})
            if by_date.setdefault(record.date, record) != record:
                raise RpoError(f"The table has two rows for {record.location} on {record.date}.")
            if record.latitude is not None and record.longitude is not None:
                self._coordinates[key] = record.latitude, record.longitude
        if missing := sorted(set(self._by_location) - set(self._coordinates)):
            raise RpoError(f"The weather table needs a latitude and a longitude for {missing[0]}.")
        self.variables = {
            name
            for name, (column, _) in VARIABLES.items()
            if any(getattr(record, column) is not None for record in records)
        }

    def __call__(self, route: str, **query: Any) -> dict[str, Any]:
        if route == "/v1/search":
            name = _normalize_name(query["name"])
            key = name if name in self._by_location else name.split(",")[0].strip()
            if key not in self._by_location:
                return {}
            first_record = next(iter(self._by_location[key].values()))
            return {"results": [{"name": first_record.location} | self._get_coordinates(key)]}
        point = query["latitude"], query["longitude"]
        distances = ((geodesic(point, self._coordinates[key]).km, key) for key in self._by_location)
        distance, key = min(distances)
        if distance > MAX_DISTANCE_KM:
            raise ValueError("There is no weather station near that place.")
        by_date = self._by_location[key]
        if route == "/v1/elevation":
            elevations = (record.elevation for record in by_date.values())
            return {"elevation": [next((value for value in elevations if value is not None), None)]}
        start, end = map(datetime.date.fromisoformat, (query["start_date"], query["end_date"]))
        dates = [start + datetime.timedelta(offset) for offset in range((end - start).days + 1)]
        if missing := [date for date in dates if date not in by_date]:
            raise ValueError(f"There is no record for {missing[0]}.")
        period = "hourly" if "hourly" in query else "daily"
        hours = [f"T{hour:02}:00" for hour in range(24)] if period == "hourly" else [""]
        units = {"time": "iso8601"}
        values = {"time": [f"{date}{hour}" for date in dates for hour in hours]}
        for name in filter(self.variables.__contains__, query[period].split(",")):
            column, units[name] = VARIABLES[name]
            values[name] = [getattr(by_date[date], column) for date in dates for _ in hours]
        return self._get_coordinates(key) | {f"{period}_units": units, period: values}

    def _get_coordinates(self, key: str) -> dict[str, Any]:
        return dict(zip(("latitude", "longitude"), self._coordinates[key], strict=True))


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def generate_weather(seed: int, location_count: int = 8, day_count: int = 120) -> LocalOpenMeteo:
    rng, records = random.Random(seed), []
    for index, location in enumerate(generate_names(rng, location_count, word_count=1)):
        site = {"latitude": 35 + 3 * index, "longitude": rng.randrange(-20, 40)}
        site["elevation"] = rng.randrange(900)
        for offset in range(day_count):
            mean = rng.gauss(12 - index - 9 * math.cos(offset / 58), 3)
            amount = max(rng.gauss(1, 4), 0)
            values = {"temp_max": mean + 4, "temp_min": mean - 4, "temp_mean": mean}
            values |= {"precipitation": amount * (mean > 0), "snowfall": amount * (mean <= 0)}
            values = {name: round(value, 1) for name, value in values.items()}
            date = datetime.date(2021, 1, 1) + datetime.timedelta(offset)
            values |= site | {"air_quality": rng.randrange(5, 110)}
            records.append(DailyRecord(location=location, date=date, **values))
    return LocalOpenMeteo(records)
