"""AgentBoard's Weather: on Open-Meteo, a table of daily weather, or a generated one."""

import datetime
import functools
import random
from pathlib import Path
from typing import Any

from rpo.benchmark import Benchmark
from rpo.benchmarks.agentboard import Backend, Domain, Solver, TaskCandidate, ToolCaller
from rpo.benchmarks.records import read_csv
from rpo.benchmarks.service import ServiceClient
from rpo.benchmarks.weather.backend import DailyRecord, LocalOpenMeteo, generate_weather
from rpo.benchmarks.weather.tools import AIR_QUALITY, build_weather_tools, match_weather_subgoal

ROUTE_URLS = {
    "/v1/archive": "https://archive-api.open-meteo.com",
    "/v1/search": "https://geocoding-api.open-meteo.com",
    "/v1/air-quality": "https://air-quality-api.open-meteo.com",
    "/v1/elevation": "https://api.open-meteo.com",
}
MAX_TEMP, MIN_TEMP, RAIN = "temperature_2m_max", "temperature_2m_min", "rain_sum"
PRINCIPLES = {
    "get_user_current_date": "Call it whenever the task says today, yesterday or tomorrow.",
    "get_user_current_location": "Call it when the task says here, and names no town.",
    "get_latitude_longitude": "Call it for each town before any weather tool. Never guess a place.",
    "get_historical_temp": "Use it for dates before today, and only those asked.",
    "get_historical_rain": "Use it for dates before today, and only those asked.",
    "get_temp_forecast": "Use it for dates after today, and only those asked.",
    "get_rain_forecast": "Use it for dates after today, and only those asked.",
    "finish": "Finish only when an observation holds the answer. Give just the number or word.",
}


def benchmark(
    data: Path | None = None,
    tasks: int | None = None,
    task_file: Path | None = None,
    service_url: str | None = None,
) -> Benchmark:
    """Uses the table `data`; or else Open-Meteo, for a `task_file`; or else generated weather."""
    backend = _build_backend(LocalOpenMeteo(read_csv(data, DailyRecord))) if data else None
    if task_file and not data:
        clients = {route: ServiceClient(service_url or url) for route, url in ROUTE_URLS.items()}

        def fetch_route(route: str, **query: Any) -> Any:
            return clients[route](route, **query)

        backend = Backend(functools.partial(build_weather_tools, fetch_route, None))
    result = DOMAIN.build_benchmark(backend, "local" if data else "Open-Meteo", tasks, task_file)
    for task in result.tasks:  # Validates each init_config before any tokens are spent.
        result.start(task)
    return result


def _build_backend(table: LocalOpenMeteo) -> Backend:
    def geocode_town(call: ToolCaller, town: str | None) -> tuple[float, float]:
        town = town or call("get_user_current_location")
        (hit,) = call("get_latitude_longitude", town)["results"]
        return hit["latitude"], hit["longitude"]

    def build_date_solver(tool: str, variable: str) -> Solver:
        def solve_task(call: ToolCaller, town: str, date: str, other: str) -> Any:
            return call(tool, *geocode_town(call, town), date, date)["daily"][variable][0]

        return solve_task

    def build_offset_solver(tool: str, variable: str, offset: int, is_local: bool) -> Solver:
        def solve_task(call: ToolCaller, town: str, date: str, other: str) -> Any:
            today = datetime.date.fromisoformat(call("get_user_current_date"))
            dates = [str(today + datetime.timedelta(offset))] * (2 if offset else 1)
            coordinates = geocode_town(call, None if is_local else town)
            return call(tool, *coordinates, *dates)["daily"][variable][0]

        return solve_task

    get_max_temp = build_date_solver("get_historical_temp", MAX_TEMP)

    def find_warmer_town(call: ToolCaller, town: str, date: str, other: str) -> str | None:
        first, second = (get_max_temp(call, name, date, "") for name in (town, other))
        if first == second or None in (first, second):
            return None
        return town if first > second else other

    def get_air_level(call: ToolCaller, *parameters: str) -> str | None:
        solve = build_date_solver("get_historical_air_quality_index", AIR_QUALITY)
        index = solve(call, *parameters)
        return None if index is None else call("get_air_quality_level", index)

    def get_elevation(call: ToolCaller, town: str, date: str, other: str) -> float:
        return call("get_elevation", *geocode_town(call, town))["elevation"][0]

    def get_distance(call: ToolCaller, town: str, date: str, other: str) -> int | None:
        coordinates = *geocode_town(call, town), *geocode_town(call, other)
        return round(call("get_distance", *coordinates)) or None

    def sample_candidate(solve: Solver, goal_format: str, rng: random.Random) -> TaskCandidate:
        record, other = rng.choices(table.records, k=2)
        today = record.date + datetime.timedelta(rng.randrange(1, 15))
        setup = {"current_date": str(today), "current_location": other.location}
        parameters = record.location, str(record.date), other.location
        goal = goal_format.format(*parameters)
        return TaskCandidate(goal, lambda call: solve(call, *parameters), setup)

    suffix = " Answer with a number."
    templates: list[tuple[str, Solver, str]] = [
        (MAX_TEMP, get_max_temp, "What was the highest temperature in {0} on {1}?" + suffix),
        (
            RAIN,
            build_date_solver("get_historical_rain", RAIN),
            "How many mm of rain fell in {0} on {1}?" + suffix,
        ),
        (
            MIN_TEMP,
            build_offset_solver("get_current_temp", MIN_TEMP, 0, is_local=False),
            "What is today's lowest temperature in {0}?" + suffix,
        ),
        (
            RAIN,
            build_offset_solver("get_rain_forecast", RAIN, 1, is_local=False),
            "How many mm will it rain in {0} tomorrow?" + suffix,
        ),
        (
            MAX_TEMP,
            build_offset_solver("get_historical_temp", MAX_TEMP, -1, is_local=True),
            "How warm did it get here yesterday?" + suffix,
        ),
        (
            MAX_TEMP,
            find_warmer_town,
            "Which had the higher peak temperature on {1}, {0} or {2}? Answer with its name.",
        ),
        (
            "snowfall_sum",
            build_date_solver("get_historical_snow", "snowfall_sum"),
            "How many cm of snow fell in {0} on {1}?" + suffix,
        ),
        (
            AIR_QUALITY,
            get_air_level,
            "How was the air in {0} on {1}? Answer with its quality level.",
        ),
        ("elevation", get_elevation, "How many metres above the sea is {0}?" + suffix),
        (
            "elevation",
            get_distance,
            "How many km is it from {0} to {2}? Answer with a whole number.",
        ),
    ]
    samplers = [
        functools.partial(sample_candidate, solve, goal_format)
        for variable, solve, goal_format in templates
        if variable in table.variables
    ]
    return Backend(functools.partial(build_weather_tools, table, table.variables), samplers)


DOMAIN = Domain(
    name="weather",
    instructions="Answer a question about the weather, one action at a time. Dates are YYYY-MM-DD.",
    principles=PRINCIPLES,
    generate_backend=lambda seed: _build_backend(generate_weather(seed)),
    example_thought="I need the town's coordinates, and then that day's temperatures.",
    match_subgoal=match_weather_subgoal,
)
