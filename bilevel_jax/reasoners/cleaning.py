"""Converts a chat model's text to what a policy's model can read."""

import re
import unicodedata

from bilevel_jax.models.tokenizer import Tokenizer

SUBSTITUTIONS = str.maketrans("{}`<", "()'(")


def clean_text(text: str, tokenizer: Tokenizer, max_tokens: int) -> str:
    """Returns one line that `tokenizer` can encode, cut to whole sentences, or else whole words."""

    def convert_character(character: str) -> str:
        unaccented = unicodedata.normalize("NFKD", character)[0]
        return next(filter(tokenizer.can_encode, (character, unaccented)), " ")

    text = re.sub(r"(?<=\s)<(?=\s)", "is less than", text).translate(SUBSTITUTIONS)
    words, token_count = "".join(map(convert_character, text)).split(), 0
    for word_count, tokens in enumerate(tokenizer.encode(words)):
        if (token_count := token_count + len(tokens)) > max_tokens:
            ends = [end for end, word in enumerate(words[:word_count], 1) if word[-1] in ".!?"]
            return " ".join(words[: ends[-1] if ends else word_count])
    return " ".join(words)
