"""`score`: how likely a pretrained model finds each candidate after each prompt."""

import functools
import itertools
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bilevel_jax.config import DEFAULT_MODEL, Normalization
from bilevel_jax.errors import BilevelError
from bilevel_jax.execution.compilation import enable_compilation_cache
from bilevel_jax.execution.compute import select_compute_config
from bilevel_jax.models.backbone import Model
from bilevel_jax.models.candidates import CandidateTree, build_tree, pad_tree, repeat_tree
from bilevel_jax.models.loading import load_model
from bilevel_jax.models.tokenizer import pad_rows

MIN_WIDTH = 16
CHUNK_TOKENS = 1024  # Caps memory, both in the rows of a batch and in the nodes of a tree.


def score(
    prompts: Sequence[str],
    candidates: Sequence[str],
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    normalization: Normalization = "sum",
    max_tokens: int = 2048,
) -> np.ndarray:
    """Returns float32 log-likelihoods `[len(prompts), len(candidates)]`, as transformers does.

    Args:
      prompts: the inputs, with the tokenizer's own special tokens and no chat template.
      candidates: the outputs to score. Each gets the end token, which counts as a token.
      model: a Hugging Face name or a directory. The last one used stays in memory.
      normalization: `sum` for the log-likelihood, or that per `token` or per `word`.
      max_tokens: a longer prompt or candidate is refused; none is ever cut.
    """
    enable_compilation_cache()
    files = sorted(Path(model).iterdir()) if Path(model).is_dir() else []
    loaded = _load_cached(os.fspath(model), tuple(file.stat().st_mtime_ns for file in files))
    inputs = _encode_texts(loaded, "prompt", prompts, max_tokens)
    outputs = _encode_texts(loaded, "candidate", candidates, max_tokens)
    unique_inputs = {row: index for index, row in enumerate(sorted(set(inputs), key=_get_order))}
    scores = np.zeros((len(unique_inputs), len(outputs)), np.float32)
    for chunk in _split_into_chunks(outputs):
        tree = build_tree(candidates[chunk], outputs[chunk], normalization)
        sizes = map(_round_up, (*tree.nodes.shape, *tree.tokens.shape))
        padded = _score_rows(loaded, list(unique_inputs), pad_tree(tree, *sizes))
        scores[:, chunk] = padded[:, : len(tree.tokens)]
    return scores[[unique_inputs[row] for row in inputs]]


@functools.lru_cache(maxsize=1)
def _load_cached(name: str, modification_times: tuple[int, ...]) -> Model:
    return load_model(name, None, lambda backbone: select_compute_config(backbone, "float32"))


def _encode_texts(
    model: Model, kind: str, texts: Sequence[str], limit: int
) -> list[tuple[int, ...]]:
    if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
        raise BilevelError(f"The {kind}s must be a list of strings.")
    if kind == "prompt":
        rows = list(map(tuple, model.tokenizer.encode_prompts(texts)))
    else:
        rows = [(*row, model.tokenizer.end_token) for row in model.tokenizer.encode(texts)]
    for index, row in enumerate(rows):
        if not row:
            raise BilevelError(f"The {kind} at index {index} is empty, so nothing can follow it.")
        if len(row) > limit:
            raise BilevelError(
                f"The {kind} at index {index} has {len(row)} tokens, over the limit of {limit}. "
                "Shorten it, or raise max_tokens."
            )
    if lossy := [index for index, row in enumerate(rows) if model.tokenizer.unknown_token in row]:
        warnings.warn(
            f"{len(lossy)} of the {kind}s, first the one at index {lossy[0]}, have characters "
            "that the model lacks. It reads them as <unk>.",
            stacklevel=3,
        )
    return rows


def _split_into_chunks(rows: Sequence[Sequence[int]]) -> Iterator[slice]:
    """Returns consecutive slices of `rows` with about `CHUNK_TOKENS` tokens each."""
    chunk_indices = np.cumsum([len(row) for row in rows]) // CHUNK_TOKENS
    starts = np.unique(chunk_indices, return_index=True)[1].tolist()
    return itertools.starmap(slice, itertools.pairwise([*starts, len(rows)]))


def _score_rows(model: Model, rows: Sequence[Sequence[int]], tree: CandidateTree) -> np.ndarray:
    """Scores rows, sorted by length, in batches of a few shapes."""
    scores = [np.zeros((0, len(tree.tokens)), np.float32)]
    for width, group in itertools.groupby(rows, lambda row: _get_order(tuple(row))[0]):
        tokens = pad_rows(list(group), width)
        size = min(max(1, CHUNK_TOKENS // (width + len(tree.nodes))), _round_up(len(tokens)))
        trees = repeat_tree(tree, size)
        for start in range(0, len(tokens), size):
            batch: Any = tokens.take(range(start, start + size), axis=0, mode="clip")
            with jax.default_matmul_precision("highest"):
                result, _ = model.backbone.score_candidates(model.base_params, None, batch, trees)
            scores.append(np.asarray(result)[: len(tokens) - start])
    return np.concatenate(scores)


def _get_order(row: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    """Sorts by the padded width, and within that puts equal prefixes together."""
    return _round_up(max(len(row), MIN_WIDTH)), row


def _round_up(size: int) -> int:
    """Returns the least of 1, 2, 3, 4, 6, 8, 12, 16, ... that is at least `size`."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power
