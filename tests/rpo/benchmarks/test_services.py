"""The clients of TMDB and Open-Meteo, against mock replies in the providers' forms."""

import json

import pytest

import rpo
from rpo.benchmarks import service
from rpo.testing import RawResponse

TOKEN = "mock-token-0123"
COORDINATES = {"latitude": 52.5, "longitude": 13.4}
IGNORED_FIELDS = {"generationtime_ms": 0.1, "timezone": "GMT", "elevation": 38.0}
CREW = [{"id": n, "name": f"P{n}", "job": "Grip" if n < 11 else "Director"} for n in range(12)]
TRANSLATIONS = [
    {"iso_3166_1": code, "data": {"title": "T", "tagline": "x"}} for code in ("FR", "DE")
]
HOURS = {
    "time": [f"2020-01-01T{h:02}:00" for h in range(24)],
    "european_aqi_pm2_5": list(range(24)),
}
DAY_QUERY = {"latitude": "52.5", "longitude": "13.4", "timezone": "GMT"}
DAY_QUERY |= {"start_date": "2020-01-01", "end_date": "2020-01-01"}
# The action, the request that it should make, the reply, and the observation.
CASES = [
    (
        "movie",
        'get_search_movie("A & B?")',
        "/search/movie",
        {"query": "A & B?"},
        {"results": [{"id": 5, "title": "A", "overview": "O", "adult": False}] * 2},
        [{"id": 5, "overview": "O", "title": "A"}],
    ),
    (
        "movie",
        'get_search_person("X")',
        "/search/person",
        {"query": "X"},
        {"page": 1, "results": []},
        [],
    ),
    ("movie", 'get_movie_details("5")', "/movie/5", {}, {"title": "A", "id": 5}, {"title": "A"}),
    (
        "movie",
        "get_movie_crew(5)",
        "/movie/5/credits",
        {},
        {"crew": CREW},
        {"crew": [CREW[11], *CREW[:9]]},
    ),
    (
        "movie",
        "get_movie_keywords(5)",
        "/movie/5/keywords",
        {},
        {"keywords": [{"id": 1, "name": "k"}]},
        {"keywords": ["k"]},
    ),
    (
        "movie",
        "get_movie_translation(5)",
        "/movie/5/translations",
        {},
        {"translations": TRANSLATIONS},
        {"translations": [{"iso_3166_1": "DE", "data": {"tagline": "x"}}]},
    ),
    (
        "movie",
        "get_person_cast(7)",
        "/person/7/movie_credits",
        {},
        {"cast": [{"id": 5, "title": "A", "character": "C", "order": 0}]},
        {"cast": [{"id": 5, "title": "A", "character": "C"}]},
    ),
    (
        "movie",
        "get_person_external_ids(7)",
        "/person/7/external_ids",
        {},
        {"id": 7, "imdb_id": None},
        {"imdb_id": None},
    ),
    (
        "weather",
        'get_latitude_longitude("Nowhere")',
        "/v1/search",
        {"name": "Nowhere", "count": "3", "language": "en", "format": "json"},
        {"generationtime_ms": 0.1},
        {"results": []},
    ),
    (
        "weather",
        "get_elevation(52.5, 13.4)",
        "/v1/elevation",
        {"latitude": "52.5", "longitude": "13.4"},
        {"elevation": [38.0]},
        {"elevation": [38.0]},
    ),
    (
        "weather",
        'get_current_snow(52.5, 13.4, "2020-01-01")',
        "/v1/archive",
        DAY_QUERY | {"daily": "snowfall_sum"},
        COORDINATES | IGNORED_FIELDS | {"daily_units": {}, "daily": {"snowfall_sum": [None]}},
        COORDINATES | {"daily_units": {}, "daily": {"snowfall_sum": [None]}},
    ),
    (
        "weather",
        'get_current_air_quality_index(52.5, 13.4, "2020-01-01")',
        "/v1/air-quality",
        DAY_QUERY | {"hourly": "european_aqi_pm2_5"},
        COORDINATES | IGNORED_FIELDS | {"hourly_units": {}, "hourly": HOURS},
        COORDINATES
        | {"daily_units": {}, "daily": {"time": ["2020-01-01T12:00"], "european_aqi_pm2_5": [12]}},
    ),
]


@pytest.fixture
def load_with_mock_service(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("TMDB_TOKEN", TOKEN)
    monkeypatch.setattr(service, "RETRIES", service.RETRIES.new(backoff_factor=0))

    def load_with_mock_service(name, *replies):
        pending_replies = list(replies)
        server = serve(
            lambda request: (
                pending_replies.pop(0) if len(pending_replies) > 1 else pending_replies[0]
            )
        )
        config = {"current_date": "2020-01-01", "current_location": "Berlin"}
        task = {
            "goal": "?",
            "subgoals": [1],
            "additional_info": {"tool": name, "init_config": config},
        }
        (tmp_path / "t.jsonl").write_text(json.dumps(task))
        url = server.url.removesuffix("/v1")
        return server, rpo.load(name, task_file=tmp_path / "t.jsonl", service_url=url)

    return load_with_mock_service


@pytest.mark.parametrize(("name", "action", "path", "query", "reply", "expected"), CASES)
def test_response_is_cached_and_filtered(
    load_with_mock_service, run_actions, tmp_path, name, action, path, query, reply, expected
):
    server, benchmark = load_with_mock_service(name, RawResponse(200, json.dumps(reply)))
    observations, _ = run_actions(benchmark, benchmark.tasks[0], action, action)
    assert list(map(json.loads, observations)) == [expected, expected]
    token = f"Bearer {TOKEN}" if name == "movie" else None
    assert server.requests == [{"path": path, "query": query, "authorization": token}]
    assert not any(TOKEN in file.read_text() for file in tmp_path.rglob("*.json"))


@pytest.mark.parametrize(("main_count", "expected_count"), [(3, 10), (10, 10), (14, 14)])
def test_crew_lists_all_main_jobs(load_with_mock_service, run_actions, main_count, expected_count):
    jobs = ["Grip"] * 9 + ["Producer"] * (main_count - 1) + ["Director"]
    crew = [{"id": index, "name": f"P{index}", "job": job} for index, job in enumerate(jobs)]
    _, benchmark = load_with_mock_service("movie", RawResponse(200, json.dumps({"crew": crew})))
    (observation,), _ = run_actions(benchmark, benchmark.tasks[0], "get_movie_crew(5)")
    assert json.loads(observation)["crew"] == (crew[9:] + crew[:9])[:expected_count]


def test_failed_cache_write_names_the_file(load_with_mock_service, run_actions, tmp_path):
    _, benchmark = load_with_mock_service("movie", RawResponse(200, '{"title": "A"}'))
    (tmp_path / "cache").write_text("A file in the position of the cache directory.")
    with pytest.raises(rpo.RpoError, match=r"Can't write .*services.*\.json"):
        run_actions(benchmark, benchmark.tasks[0], "get_movie_details(5)")


def test_multiline_token_is_rejected_and_not_quoted(tmp_path, monkeypatch):
    monkeypatch.setenv("TMDB_TOKEN", f"{TOKEN}\nsecond line")
    with pytest.raises(rpo.RpoError, match="must be one line") as error:
        rpo.load("movie", task_file=tmp_path / "t.jsonl")
    assert TOKEN not in str(error.value)


def test_rate_limit_is_retried(load_with_mock_service, run_actions):
    _, benchmark = load_with_mock_service(
        "movie", RawResponse(429, '{"status_code": 25}'), RawResponse(200, '{"title": "A"}')
    )
    assert run_actions(benchmark, benchmark.tasks[0], "get_movie_details(5)")[0] == [
        '{"title": "A"}'
    ]


@pytest.mark.parametrize(
    ("name", "action", "reply"),
    [
        (
            "movie",
            "get_movie_cast(0)",
            RawResponse(404, '{"status_code": 34, "status_message": "No."}'),
        ),
        ("weather", "get_elevation(99, 0)", RawResponse(400, '{"error": true, "reason": "No."}')),
    ],
)
def test_invalid_request_is_an_observation(
    load_with_mock_service, run_actions, name, action, reply
):
    _, benchmark = load_with_mock_service(name, reply)
    assert run_actions(benchmark, benchmark.tasks[0], action)[0] == ["Error: No."]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (RawResponse(401, '{"status_code": 7}'), "Check its token"),
        (RawResponse(429, ""), "episodes were lost.*429"),
        (RawResponse(503, ""), "episodes were lost.*503"),
        (RawResponse(200, ""), "episodes were lost.*no usable body"),
        (RawResponse(200, "[" * 100_000), "episodes were lost.*no usable body"),
        (RawResponse(404, "<html>"), "episodes were lost.*404"),
    ],
)
def test_service_failure_is_not_scored(load_with_mock_service, serve, reply, message):
    _, benchmark = load_with_mock_service("movie", reply)
    with pytest.raises(rpo.RpoError, match=message):
        rpo.evaluate(benchmark, serve(lambda request: "get_movie_cast(5)").llm(), quiet=True)


def test_air_quality_bands_have_no_gaps(load_with_mock_service, run_actions):
    _, benchmark = load_with_mock_service("weather", RawResponse(500, ""))
    calls = [f"get_air_quality_level({index})" for index in (20, 20.5, 41, 100, 101)]
    levels = ["good", "fair", "moderate", "very poor", "extremely poor"]
    assert run_actions(benchmark, benchmark.tasks[0], *calls)[0] == levels
