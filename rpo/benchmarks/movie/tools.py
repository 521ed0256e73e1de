"""AgentBoard's Movie tools, over the routes of TMDB's API, version 3."""

from typing import Any

from rpo.benchmarks.service import Fetcher
from rpo.tools import Tool

MAX_ITEMS = 10
MAIN_JOBS = "Director", "Producer", "Writer"
COUNTRY_CODES = "NL", "CN", "US", "DE"
DETAIL_FIELDS = "title", "budget", "genres", "revenue", "vote_average", "release_date"
VOLATILE_FIELDS = "overview", "biography", *DETAIL_FIELDS[1:]


def build_movie_tools(fetch: Fetcher, has_all_routes: bool) -> list[Tool]:
    """Without `has_all_routes`, the data is only titles, years, genres, casts and directors."""

    def get_search_movie(movie_name: str) -> list[dict]:
        """Find a film's id."""
        hits = fetch("/search/movie", query=movie_name)["results"]
        return [_pick_keys(hit, "id", "overview", "title") for hit in hits[:1]]

    def get_movie_details(movie_id: int) -> dict:
        """A film's title, genres, release date and other facts."""
        return _pick_keys(fetch(f"/movie/{movie_id}"), *DETAIL_FIELDS)

    def get_movie_cast(movie_id: int) -> dict:
        """A film's first ten actors."""
        cast = fetch(f"/movie/{movie_id}/credits")["cast"]
        return {
            "cast": [_pick_keys(person, "id", "name", "character") for person in cast[:MAX_ITEMS]]
        }

    def get_movie_crew(movie_id: int) -> dict:
        """A film's crew, with its directors, producers and writers first."""
        crew = fetch(f"/movie/{movie_id}/credits")["crew"]
        main = [person for person in crew if person["job"] in MAIN_JOBS]
        main_ids = {person["id"] for person in main}
        others = [person for person in crew if person["id"] not in main_ids]
        crew = (main + others)[: max(MAX_ITEMS, len(main))]  # AgentBoard never truncates main.
        return {"crew": [_pick_keys(person, "id", "name", "job") for person in crew]}

    def get_search_person(person_name: str) -> list[dict]:
        """Find a person's id."""
        hits = fetch("/search/person", query=person_name)["results"]
        return [_pick_keys(hit, "id", "name") for hit in hits[:1]]

    def get_person_cast(person_id: int) -> dict:
        """Up to ten films that a person acted in."""
        films = fetch(f"/person/{person_id}/movie_credits")["cast"]
        return {
            "cast": [_pick_keys(film, "id", "title", "character") for film in films[:MAX_ITEMS]]
        }

    def get_person_crew(person_id: int) -> dict:
        """Up to ten films that a person worked on, as director or otherwise."""
        films = fetch(f"/person/{person_id}/movie_credits")["crew"]
        return {"crew": [_pick_keys(film, "id", "title", "job") for film in films[:MAX_ITEMS]]}

    def get_movie_production_companies(movie_id: int) -> dict:
        """The companies that made a film."""
        return _pick_keys(fetch(f"/movie/{movie_id}"), "production_companies")

    def get_movie_production_countries(movie_id: int) -> dict:
        """The countries in which a film was made."""
        return _pick_keys(fetch(f"/movie/{movie_id}"), "production_countries")

    def get_movie_keywords(movie_id: int) -> dict:
        """A film's keywords."""
        keywords = fetch(f"/movie/{movie_id}/keywords")["keywords"]
        return {"keywords": [keyword["name"] for keyword in keywords]}

    def get_movie_alternative_titles(movie_id: int) -> dict:
        """A film's titles in other countries."""
        return fetch(f"/movie/{movie_id}/alternative_titles")

    def get_movie_translation(movie_id: int) -> dict:
        """A film's description for the Netherlands, China, the United States and Germany."""
        body = fetch(f"/movie/{movie_id}/translations")
        translations = [
            item for item in body["translations"] if item["iso_3166_1"] in COUNTRY_CODES
        ]
        for item in translations:
            item["data"].pop("title", None)
        return body | {"translations": translations}

    def get_person_details(person_id: int) -> dict:
        """A person's name, biography, birthday and place of birth."""
        person = fetch(f"/person/{person_id}")
        return _pick_keys(person, "name", "biography", "birthday", "place_of_birth")

    def get_person_external_ids(person_id: int) -> dict:
        """A person's ids on IMDb, Facebook, Instagram and Twitter."""
        fields = "imdb_id", "facebook_id", "instagram_id", "twitter_id"
        return _pick_keys(fetch(f"/person/{person_id}/external_ids"), *fields)

    tools: list[Tool] = [get_search_movie, get_movie_details, get_movie_cast, get_movie_crew]
    tools += [get_search_person, get_person_cast, get_person_crew]
    if has_all_routes:
        tools += [get_movie_production_companies, get_movie_production_countries]
        tools += [get_movie_keywords, get_movie_alternative_titles, get_movie_translation]
        tools += [get_person_details, get_person_external_ids]
    return tools


def match_movie_subgoal(subgoal: Any, result: Any) -> bool:
    """Equality, except for the fields that change at TMDB."""
    return _drop_volatile_fields(subgoal) == _drop_volatile_fields(result)


def _drop_volatile_fields(result: Any) -> Any:
    if isinstance(result, list):
        return [_drop_volatile_fields(item) for item in result]
    if isinstance(result, dict):
        return {name: value for name, value in result.items() if name not in VOLATILE_FIELDS}
    return result


def _pick_keys(values: dict, *names: str) -> dict:
    return {name: values[name] for name in names if name in values}
