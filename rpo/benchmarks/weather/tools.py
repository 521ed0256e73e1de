"""AgentBoard's Weather tools, over the routes of Open-Meteo."""

import bisect
import datetime
from collections.abc import Container
from typing import Any

from geopy.distance import geodesic

from envs_jax.common.errors import RpoError
from rpo.benchmarks.service import Fetcher
from rpo.tools import Tool

AIR_QUALITY = "european_aqi_pm2_5"
# For each measure, its label and variables. Its tools are offered if any variable is available.
MEASURES = {
    "temp": ("temperature", ("temperature_2m_max", "temperature_2m_min", "temperature_2m_mean")),
    "rain": ("rain", ("rain_sum",)),
    "snow": ("snowfall", ("snowfall_sum",)),
    "air_quality_index": ("air quality index", (AIR_QUALITY,)),
}
AIR_QUALITY_LEVELS = "good", "fair", "moderate", "poor", "very poor", "extremely poor"
MAX_DAYS, MAX_DISTANCE_KM = 30, 50


def build_weather_tools(fetch: Fetcher, available: Container[str] | None, setup: Any) -> list[Tool]:
    """Builds the tools for the `available` variables, by default all, on a task's date."""
    try:
        today, location = _parse_date(setup["current_date"]), setup["current_location"]
    except (KeyError, TypeError, ValueError) as error:
        expected = "a current_date, as YYYY-MM-DD, and a current_location"
        raise RpoError(f"A weather task needs {expected} in init_config, not {setup}.") from error

    def get_user_current_date() -> str:
        """Today's date."""
        return today.isoformat()

    def get_user_current_location() -> str:
        """The name of the user's town."""
        return location

    def get_latitude_longitude(name: str) -> dict:
        """Where the towns of that name are."""
        fields = "name", "latitude", "longitude", "country_code"
        body = fetch("/v1/search", name=name, count=3, language="en", format="json")
        hits = body.get("results", [])
        return {"results": [{key: hit[key] for key in fields if key in hit} for hit in hits]}

    def get_elevation(latitude: float, longitude: float) -> dict:
        """A place's height, in metres."""
        return fetch("/v1/elevation", latitude=latitude, longitude=longitude)

    def get_distance(
        latitude1: float, longitude1: float, latitude2: float, longitude2: float
    ) -> float:
        """The distance between two places, in km."""
        return geodesic((latitude1, longitude1), (latitude2, longitude2)).km

    def get_air_quality_level(air_quality_index: float) -> str:
        """The word for an air quality index."""
        return AIR_QUALITY_LEVELS[bisect.bisect_left((20, 40, 60, 80, 100), air_quality_index)]

    tools: list[Tool] = [get_user_current_date, get_user_current_location]
    tools += [get_latitude_longitude, get_distance]
    tools += [get_elevation] if available is None or "elevation" in available else []
    tools += [get_air_quality_level] if available is None or AIR_QUALITY in available else []
    for measure, (_, variables) in MEASURES.items():
        if available is None or any(variable in available for variable in variables):
            tools += _build_measure_tools(fetch, measure, today)
    return tools


def _build_measure_tools(fetch: Fetcher, measure: str, today: datetime.date) -> list[Tool]:
    """The historical, current and forecast tools all read the archive."""
    label, variables = MEASURES[measure]

    def fetch_range(latitude: float, longitude: float, start: str, end: str) -> dict:
        end_date, start_date = _parse_date(end), _parse_date(start)
        if not 0 <= (end_date - start_date).days <= MAX_DAYS:
            raise ValueError(f"end_date must be from 0 to {MAX_DAYS} days after start_date.")
        query = {"latitude": latitude, "longitude": longitude, "timezone": "GMT"}
        query |= {"start_date": start_date.isoformat(), "end_date": end_date.isoformat()}
        if AIR_QUALITY in variables:
            body = fetch("/v1/air-quality", **query, hourly=AIR_QUALITY)
            noon_values = {name: hours[12::24] for name, hours in body["hourly"].items()}
            body |= {"daily_units": body["hourly_units"], "daily": noon_values}
        else:
            body = fetch("/v1/archive", **query, daily=",".join(variables))
        return {name: body[name] for name in ("latitude", "longitude", "daily_units", "daily")}

    def get_history(latitude: float, longitude: float, start_date: str, end_date: str) -> dict:
        if _parse_date(end_date) >= today:
            raise ValueError("History ends before the current date.")
        return fetch_range(latitude, longitude, start_date, end_date)

    def get_current(latitude: float, longitude: float, current_date: str) -> dict:
        return fetch_range(latitude, longitude, current_date, current_date)

    def get_forecast(latitude: float, longitude: float, start_date: str, end_date: str) -> dict:
        if _parse_date(start_date) <= today:
            raise ValueError("A forecast starts after the current date.")
        return fetch_range(latitude, longitude, start_date, end_date)

    tools: list[Tool] = [get_history, get_current, get_forecast]
    names = f"get_historical_{measure}", f"get_current_{measure}", f"get_{measure}_forecast"
    docs = "The daily {} before today.", "Today's {}.", "The daily {} after today."
    for tool, name, doc in zip(tools, names, docs, strict=True):
        tool.__name__, tool.__doc__ = name, doc.format(label)
    return tools[:2] if AIR_QUALITY in variables else tools


def match_weather_subgoal(subgoal: Any, result: Any) -> bool:
    """Equality, except for temperatures, and for coordinates within `MAX_DISTANCE_KM`."""
    coordinates, remainders = [], []
    for value in (subgoal, result):
        if not (isinstance(value, dict) and {"latitude", "longitude"} <= set(value)):
            return bool(subgoal == result)
        remainders.append(remainder := dict(value))
        coordinates.append((remainder.pop("latitude"), remainder.pop("longitude")))
        if isinstance(daily := remainder.get("daily"), dict):
            remainder["daily"] = {key: daily[key] for key in daily.keys() - MEASURES["temp"][1]}
    try:
        return remainders[0] == remainders[1] and geodesic(*coordinates).km <= MAX_DISTANCE_KM
    except (TypeError, ValueError):  # The values are not valid coordinates.
        return False


def _parse_date(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise ValueError(f"A date is YYYY-MM-DD, not {text!r}.") from None
