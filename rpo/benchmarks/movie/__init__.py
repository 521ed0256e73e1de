"""AgentBoard's Movie: questions about films, on TMDB, a file of films, or generated ones."""

import os
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from envs_jax.common.errors import RpoError
from rpo.benchmark import Benchmark
from rpo.benchmarks.agentboard import Backend, Domain, Solver, TaskCandidate, ToolCaller
from rpo.benchmarks.movie.backend import Film, LocalTmdb, generate_films
from rpo.benchmarks.movie.tools import MAX_ITEMS, build_movie_tools, match_movie_subgoal
from rpo.benchmarks.records import read_json_lines
from rpo.benchmarks.service import ServiceClient

TMDB_URL, TOKEN_VARIABLE = "https://api.themoviedb.org/3", "TMDB_TOKEN"
PRINCIPLES = {
    "get_search_movie": "Call it first for each film that the task names. Never guess an id.",
    "get_movie_details": (
        "Use it for a film's year or genres, only after get_search_movie has given the id."
    ),
    "get_movie_cast": (
        "Use it to learn who acted in a film, only after get_search_movie has given the id."
    ),
    "get_movie_crew": "Use it to learn who directed a film. It also gives the director's id.",
    "get_search_person": (
        "Call it first when the task names an actor and no film. Never guess an id."
    ),
    "get_person_cast": "Use it to count the films that someone acted in, after get_search_person.",
    "get_person_crew": "Use it with the director's id, when the task asks for a director's films.",
    "finish": "Finish only when an observation holds the answer. Give just that value.",
}


def benchmark(
    data: Path | None = None,
    tasks: int | None = None,
    task_file: Path | None = None,
    service_url: str = TMDB_URL,
) -> Benchmark:
    """Uses the films in `data`; or else TMDB, for a `task_file`; or else generated films."""
    backend, label = None, "local" if data else "TMDB"
    if data:
        backend = _build_backend(LocalTmdb(read_json_lines(data, Film)))
    elif task_file:
        if not (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
            raise RpoError(f"Put TMDB's read access token in ${TOKEN_VARIABLE}, or give --data.")
        if not (token.isascii() and token.isprintable()):  # urllib3's error would quote it.
            raise RpoError(f"${TOKEN_VARIABLE} must be one line of ASCII characters.")
        client = ServiceClient(service_url, token)
        backend = Backend(lambda setup: build_movie_tools(client, has_all_routes=True))
    return DOMAIN.build_benchmark(backend, label, tasks, task_file)


def _build_backend(tmdb: LocalTmdb) -> Backend:
    """The templates' solutions read nothing but their tools' results."""

    def call_for_film(call: ToolCaller, tool: str, film: Film) -> Any:
        return call(tool, call("get_search_movie", film.title)[0]["id"])

    def get_year(call: ToolCaller, film: Film) -> int:
        return int(call_for_film(call, "get_movie_details", film)["release_date"])

    def get_director(call: ToolCaller, film: Film) -> dict:
        return call_for_film(call, "get_movie_crew", film)["crew"][0]

    def list_credits(call: ToolCaller, credit_type: str, person_id: int) -> list[str] | None:
        films = call(f"get_person_{credit_type}", person_id)[credit_type]
        titles = [film["title"] for film in films]
        return titles if len(titles) < MAX_ITEMS else None  # Or else it may be truncated.

    def list_directed_films(call: ToolCaller, film: Film) -> list[str] | None:
        return list_credits(call, "crew", get_director(call, film)["id"])

    def count_roles(call: ToolCaller, film: Film) -> int | None:
        titles = list_credits(call, "cast", call("get_search_person", film.cast[0])[0]["id"])
        return len(titles) if titles else None

    def find_earlier_film(call: ToolCaller, film: Film, other: Film) -> str | None:
        difference = get_year(call, film) - get_year(call, other)
        return (film if difference < 0 else other).title if difference else None

    def build_template(solve: Solver, answer_type: str, *goal_formats: str) -> Callable:
        def sample_candidate(rng: random.Random) -> TaskCandidate:
            films = rng.choices(tmdb.unique_films, k=2 if solve is find_earlier_film else 1)
            titles, actor = [film.title for film in films], next(iter(films[0].cast), "")
            question = rng.choice(goal_formats).format(*titles, actor=actor)
            goal = f"{question} Answer with {answer_type}."
            return TaskCandidate(goal, lambda call: solve(call, *films))

        return sample_candidate

    templates = [
        build_template(
            lambda *arguments: get_director(*arguments)["name"],
            "a name",
            'Who directed "{}"?',
            'Who is the director of "{}"?',
        ),
        build_template(
            get_year,
            "a number",
            'In which year was "{}" released?',
            'Give the year of the film "{}".',
        ),
        build_template(
            lambda call, film: call_for_film(call, "get_movie_cast", film)["cast"][0]["name"],
            "a name",
            'Who is listed first in the cast of "{}"?',
            'Which actor has top billing in "{}"?',
        ),
        build_template(
            lambda call, film: call_for_film(call, "get_movie_details", film)["genres"],
            "a list",
            'Which genres does "{}" belong to?',
            'What kind of film is "{}"? Give all its genres.',
        ),
        build_template(
            count_roles,
            "a number",
            "In how many films has {actor} acted?",
            "Count the films with {actor} in the cast.",
        ),
        build_template(
            list_directed_films,
            "a list of titles",
            'Which films has the director of "{}" made, that one included?',
            'List all films by whoever directed "{}".',
        ),
        build_template(
            find_earlier_film,
            "its title",
            'Which came out first, "{}" or "{}"?',
            'Of "{}" and "{}", which film is older?',
        ),
    ]
    tools = build_movie_tools(tmdb, has_all_routes=False)
    return Backend(lambda setup: tools, templates if tmdb.unique_films else ())


DOMAIN = Domain(
    name="movie",
    instructions="Answer a question about films. Look every fact up, one action at a time.",
    principles=PRINCIPLES,
    generate_backend=lambda seed: _build_backend(generate_films(seed)),
    example_thought="I need the film's id, and then its crew.",
    match_subgoal=match_movie_subgoal,
)
