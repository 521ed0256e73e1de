"""Emulates TMDB's routes over a list of films."""

import collections
import random
from collections.abc import Sequence
from typing import Annotated, Any

import pydantic
from rapidfuzz import fuzz, process

from rpo.benchmarks.names import generate_names

GENRES = "Action", "Comedy", "Drama", "Horror", "Romance", "Thriller", "Western"
FIRST_FILM_ID, FIRST_PERSON_ID = 1000, 500_000  # Disjoint ranges, so that a mixed-up id fails.
MIN_SIMILARITY = 80  # Of a query and a search result, out of 100.


class Film(pydantic.BaseModel):
    title: str
    year: int
    genres: list[str] = []
    cast: list[Annotated[str, pydantic.Field(min_length=1)]] = []
    director: str | None = None


class LocalTmdb:
    """A `Fetcher`. `unique_films` are those whose title no other film has."""

    def __init__(self, films: Sequence[Film]) -> None:
        self._films = dict(enumerate(films, FIRST_FILM_ID))
        names = (name for film in films for name in (*film.cast, film.director) if name)
        self._people = dict(enumerate(dict.fromkeys(names), FIRST_PERSON_ID))
        self._person_ids = {name: person_id for person_id, name in self._people.items()}
        self._titles = {film_id: film.title for film_id, film in self._films.items()}
        self._credits = {name: dict[str, list](cast=[], crew=[]) for name in self._person_ids}
        for film_id, film in self._films.items():
            for name in dict.fromkeys(film.cast):
                self._credits[name]["cast"].append({"id": film_id, "title": film.title})
            if film.director:
                credit = {"id": film_id, "title": film.title, "job": "Director"}
                self._credits[film.director]["crew"].append(credit)
        title_counts = collections.Counter(film.title.casefold() for film in films)
        self.unique_films = [film for film in films if title_counts[film.title.casefold()] == 1]

    def __call__(self, route: str, query: str = "") -> dict[str, Any]:
        resource, key, *subresource = route.strip("/").split("/")
        if resource == "search":
            names, field = (self._titles, "title") if key == "movie" else (self._people, "name")
            hit = process.extractOne(
                query, names, scorer=fuzz.ratio, processor=str.casefold, score_cutoff=MIN_SIMILARITY
            )
            return {"results": [{"id": hit[2], field: hit[0]}] if hit else []}
        if int(key) not in (self._films if resource == "movie" else self._people):
            raise ValueError(f"There is no {resource} with the id {key}.")
        if resource == "person":
            return self._credits[self._people[int(key)]]
        film = self._films[int(key)]
        if not subresource:
            return {"title": film.title, "genres": film.genres, "release_date": str(film.year)}
        crew = [self._get_person(film.director) | {"job": "Director"}] if film.director else []
        return {"cast": list(map(self._get_person, film.cast)), "crew": crew}

    def _get_person(self, name: str) -> dict[str, Any]:
        return {"id": self._person_ids[name], "name": name}


def generate_films(seed: int, count: int = 300) -> LocalTmdb:
    rng = random.Random(seed)
    people = generate_names(rng, count, word_count=2)
    films = [
        Film(
            title=f"The {title}",
            year=rng.randrange(1990, 2020),
            genres=rng.sample(GENRES, 2),
            cast=rng.sample(people, 3),
            director=rng.choice(people[: count // 3]),
        )
        for title in generate_names(rng, count, word_count=1)
    ]
    return LocalTmdb(films)
