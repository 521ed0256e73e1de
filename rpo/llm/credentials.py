"""Separates a server's address from its credentials, and redacts those from text."""

import base64
import html
import os
import re
from urllib.parse import parse_qsl, unquote, urlsplit

from envs_jax.common.errors import RpoError
from rpo.llm.options import LLM

MIN_SECRET_LENGTH = 8  # Shorter ones are placeholders, which may also occur in a model's reply.
URL_ADVICE = (
    "Give a valid URL with --base-url or $OPENAI_BASE_URL, such as http://127.0.0.1:8080/v1 or "
    "https://api.openai.com/v1. Percent-encode the special characters of a password."
)


class Credentials:
    """The `origin`, `address`, `query` and `authorization` header of the requests to `llm`.

    `origin` and `address` hold no secret. No error message quotes the URL.
    """

    def __init__(self, llm: LLM) -> None:
        url = (llm.base_url or os.environ.get("OPENAI_BASE_URL") or "").strip()
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        # After an unescaped /, ? or # in a password, the rest is parsed as another URL component.
        if not is_valid or url.count("@") > parts.netloc.count("@"):
            raise RpoError(URL_ADVICE)
        self.origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self.address, self.query = (
            self.origin + parts.path.rstrip("/"),
            dict(parse_qsl(parts.query)),
        )
        if not re.fullmatch(r"\w*", llm.api_key_env or ""):
            raise RpoError("api_key_env must be the name of an environment variable, not a key.")
        key = os.environ.get(llm.api_key_env or "", "").strip()
        if not re.fullmatch(r"[!-~]*", key):
            raise RpoError(f"${llm.api_key_env} contains whitespace or non-ASCII characters.")
        self.authorization, secrets = f"Bearer {key or 'none'}", [key]
        if parts.username or parts.password:
            username, password = unquote(parts.username or ""), unquote(parts.password or "")
            token = base64.b64encode(f"{username}:{password}".encode()).decode()
            self.authorization = f"Basic {token}"
            secrets += [self.authorization, token.rstrip("="), password or username]
        secrets += [value for name, value in self.query.items() if name != "api-version"]
        secrets = sorted(filter(None, secrets), key=len, reverse=True)
        self._patterns = {secret: _compile_secret_pattern(secret) for secret in secrets}

    def redact_secrets(self, text: str, min_length: int = 1) -> str:
        """Replaces each secret of at least `min_length` characters with `[key]`."""
        for secret, pattern in self._patterns.items():
            text = pattern.sub("[key]", text) if len(secret) >= min_length else text
        return text


def _compile_secret_pattern(secret: str) -> re.Pattern[str]:
    """Matches `secret` with any of its characters escaped as in JSON, a URL or HTML."""
    pattern = ""
    for character in secret:
        code, percent_encoded = ord(character), "".join(f"%{b:02x}" for b in character.encode())
        escapes = rf"u{code:04x}|{percent_encoded}|&#0*{code};|&#x0*{code:x};"
        literals = "|".join(map(re.escape, dict.fromkeys([html.escape(character), character])))
        pattern += rf"\\{{0,7}}(?:(?i:{escapes})|{literals})"
    return re.compile(pattern if len(secret) >= MIN_SECRET_LENGTH else rf"(?<!\w){pattern}(?!\w)")
