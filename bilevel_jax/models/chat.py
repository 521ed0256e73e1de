"""The tokenizer of a decoder-only model, which frames a policy's input by the chat template."""

import json
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from bilevel_jax.errors import BilevelError
from bilevel_jax.models.backbone import TextReader
from bilevel_jax.models.tokenizer import Tokenizer

# Each phrase follows a space, so that its tokens don't depend on whether it is the first.
INPUT_LABEL, ANSWER_LABEL = "Input:", "Answer:"
PLACEHOLDER = "{{CONTENT}}"


class ChatTokenizer(Tokenizer):
    """A policy's input ends in `ANSWER_LABEL`: a bare word is an improbable start of a reply."""

    candidate_prefix = " "

    def __init__(self, definition: dict[str, Any], read_file: TextReader) -> None:
        settings = json.loads(read_file("tokenizer_config.json") or "{}")
        self._token_texts = {
            name: value["content"] if isinstance(value, dict) else value
            for name in ("bos_token", "eos_token")
            if (value := settings.get(name))
        }
        if "eos_token" not in self._token_texts:
            raise ValueError("it has no tokenizer_config.json with an eos_token")
        super().__init__(definition, self._token_texts["eos_token"], None)
        special = [token["content"] for token in definition["added_tokens"] if token["special"]]
        self._special_pattern = re.compile("|".join(map(re.escape, special)) or "(?!)")
        template = read_file("chat_template.jinja") or settings.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}["default"]
        self._template = template and _compile_template(template)
        text = self._render([{"role": "user", "content": f"{INPUT_LABEL} {PLACEHOLDER}"}])
        if text.count(f" {PLACEHOLDER}") != 1:
            raise ValueError("its chat template does not show the user's message once")
        before, after = text.split(f" {PLACEHOLDER}")
        after += ANSWER_LABEL if self._template else ""
        self.text_frame = f"{before} ", after
        self.adds_special_tokens = not self._template
        start = self.encode([before], self.adds_special_tokens)[0]
        self._frame = start, self._encode_after_label([after])[0]
        self.fingerprint = zlib.crc32(
            repr((self._frame, self.end_token)).encode(), self.fingerprint
        )

    def encode_prompts(self, texts: Sequence[str]) -> list[list[int]]:
        return self.encode(texts, add_special_tokens=True)

    def encode_untrusted(self, texts: Sequence[str]) -> list[list[int]]:
        rows = self._encode_after_label([text and f" {self._escape(text)}" for text in texts])
        return self._drop_special_tokens(rows)

    def encode_phrases(self, phrases: Sequence[str]) -> list[list[int]]:
        for phrase in phrases:
            if phrase != phrase.strip():  # Its tokens would depend on the phrase beside it.
                raise BilevelError(f"Remove the whitespace around the phrase {phrase!r}.")
        super().encode_phrases(phrases)
        return self.encode_untrusted(phrases)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """Returns the tokens after which the model writes its reply."""
        escaped = [{**message, "content": self._escape(message["content"])} for message in messages]
        return self.encode([self._render(escaped)], self.adds_special_tokens)[0]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens))

    def get_input_frame(self) -> tuple[list[int], list[int]]:
        return self._frame

    def _render(self, messages: Sequence[Mapping[str, str]]) -> str:
        if not self._template:
            return "\n".join(message["content"] for message in messages) + f" {ANSWER_LABEL}"
        options = {"add_generation_prompt": True, "enable_thinking": False}
        return self._template.render(messages=messages, **options, **self._token_texts)

    def _encode_after_label(self, texts: Sequence[str]) -> list[list[int]]:
        """Some tokenizers add a space to the beginning of a text."""
        label, *rows = self.encode([INPUT_LABEL, *(INPUT_LABEL + text for text in texts)])
        return [row[len(label) :] for row in rows]

    def _escape(self, text: str) -> str:
        """Puts a space inside each spelling of a special token."""
        return self._special_pattern.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)

    def _drop_special_tokens(self, rows: list[list[int]]) -> list[list[int]]:
        """A normaliser can turn other characters into such a spelling."""
        return [[token for token in row if token not in self.special_tokens] for row in rows]


def _compile_template(source: str) -> Any:
    """A template is a downloaded program, so it runs in Jinja's sandbox, as in transformers."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment  # T5 doesn't need it.

    def raise_error(message: str) -> NoReturn:
        raise BilevelError(f"The model's chat template refused the input: {message}")

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    return environment.from_string(source, {"raise_exception": raise_error})
