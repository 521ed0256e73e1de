"""A client of a web service that answers GET with JSON, with a disk cache."""

import json
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import urllib3

from envs_jax.common.errors import RpoError
from envs_jax.common.files import get_cache_directory, get_cache_path, parse_json, write_text_atomic
from rpo.errors import ServerFault

type Fetcher = Callable[..., Any]  # `fetch(route, **query)`: a service, or its local emulation.

RETRIES = urllib3.Retry(3, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503, 504))
TIMEOUT_SECONDS = 30.0


class ServiceClient:
    """A `Fetcher`. An invalid request raises `ValueError`, and a failing service `ServerFault`."""

    def __init__(self, url: str, token: str = "") -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise RpoError("service_url must begin with http:// or https://.")
        self._url, self._host, self._token = url.rstrip("/"), parts.hostname, token
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._pool = urllib3.PoolManager(
            headers=headers, retries=RETRIES, timeout=TIMEOUT_SECONDS, maxsize=8
        )

    def __call__(self, route: str, **query: Any) -> Any:
        cache_path = get_cache_path(get_cache_directory() / "services", [self._url, route, query])
        try:
            return parse_json(cache_path.read_bytes())
        except (OSError, ValueError):
            body = self._send_request(route, query)
        write_text_atomic(cache_path, json.dumps(body))
        return body

    def _send_request(self, route: str, query: dict[str, Any]) -> dict[str, Any]:
        try:
            response = self._pool.request("GET", self._url + route, fields=query)
        except urllib3.exceptions.HTTPError as error:
            raise ServerFault(f"{self._host} failed: {getattr(error, 'reason', error)}") from None
        if response.status in (401, 403):
            raise RpoError(f"{self._host} returned status {response.status}. Check its token.")
        try:
            body = dict(parse_json(response.data))
        except (ValueError, TypeError):
            body = {}
        reason = body.get("reason") or body.get("status_message")  # Open-Meteo's, or TMDB's.
        if response.status in (400, 404, 422) and reason:
            raise ValueError(str(reason).replace(self._token or "\0", "[key]"))
        if response.status != 200 or not body:
            raise ServerFault(f"{self._host} returned status {response.status} and no usable body.")
        return body
