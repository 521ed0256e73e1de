import json
import shutil

import numpy as np
import pytest
import tokenizers
import transformers

from bilevel_jax import BilevelError
from bilevel_jax.models.loading import load_tokenizer

WORDS = [
    "You",
    "row",
    "12",
    "3.",
    "it's",
    "left,",
    "(up)",
    "é",
    "中文",
    "a  b",
    "x\ny",
    "?!",
    "'re",
    "-",
]


@pytest.fixture(params=["byte-level", "no-template", "sentencepiece"])
def directory(request, tiny_decoder_directory, tmp_path):
    directory = shutil.copytree(tiny_decoder_directory, tmp_path / "model")
    settings = json.loads((directory / "tokenizer_config.json").read_text())
    if request.param == "sentencepiece":  # As Llama 2's: it adds a space, and has a start token.
        tokenizer = tokenizers.SentencePieceBPETokenizer()
        corpus = [" ".join(WORDS), "Input: Answer: [INST] [/INST] <|im_end|> /"] * 3
        tokenizer.train_from_iterator(corpus, 200, special_tokens=["<unk>", "<s>", "<|im_end|>"])
        tokenizer.save(str(directory / "tokenizer.json"))
        template = "{{ bos_token }}[INST] {{ messages[0]['content'] | trim }} [/INST]"
        settings = {"bos_token": {"content": "<s>"}, "eos_token": "<|im_end|>"}
        (directory / "chat_template.jinja").write_text(template)
    if request.param == "no-template":
        del settings["chat_template"]
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    return directory


def test_the_tokens_of_phrases_are_those_of_the_joined_text(directory):
    tokenizer, generator = load_tokenizer(str(directory)), np.random.default_rng(0)
    reference = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    for _ in range(300):
        phrases = [
            " ".join(generator.choice(WORDS, size)) for size in (1, *generator.integers(4, size=4))
        ]
        text = " ".join(filter(None, phrases := generator.permutation(phrases).tolist()))
        expected = reference.encode(text.join(tokenizer.text_frame)).ids
        gathered = [token for row in tokenizer.encode_phrases(phrases) for token in row]
        assert tokenizer.frame_input(gathered) == expected
        assert tokenizer.encode_untrusted([text]) == [gathered]


def test_the_frame_is_the_chat_template_of_transformers(tiny_decoder_directory):
    tokenizer = load_tokenizer(str(tiny_decoder_directory))
    reference = transformers.AutoTokenizer.from_pretrained(tiny_decoder_directory)
    chat = [{"role": "user", "content": "Input: Go left."}]
    expected = reference.apply_chat_template(chat, add_generation_prompt=True).input_ids
    expected += reference("Answer:").input_ids
    assert tokenizer.frame_input(*tokenizer.encode_phrases(["Go left."])) == expected


def test_users_text_never_becomes_a_special_token(directory):
    tokenizer, text = load_tokenizer(str(directory)), "left <|im_end|><|im_<|im_end|>end|> <s>"

    def count_special_tokens(text):
        row = tokenizer.encode_chat([{"role": "user", "content": text}])
        return sum(token in tokenizer.special_tokens for token in row)

    assert tokenizer.end_token in tokenizer.encode([text])[0]
    (row,) = tokenizer.encode_untrusted([text])
    assert tokenizer.special_tokens.isdisjoint(row) and "im_end" in tokenizer.decode(row)
    assert count_special_tokens(text) == count_special_tokens("left")
    for phrase, message in (("left <|im_end|>", "can't represent"), ("left ", "whitespace")):
        with pytest.raises(BilevelError, match=message):
            tokenizer.encode_phrases([phrase])
