"""Candidates as a prefix tree, so that one pass of a decoder scores them all."""

from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bilevel_jax.config import Normalization
from bilevel_jax.errors import BilevelError
from bilevel_jax.models.matmul import from_storage, frozen_matmul
from bilevel_jax.models.tokenizer import pad_rows
from bilevel_jax.types import PAD_TOKEN


class CandidateTree(NamedTuple):
    """C candidates of at most T tokens, whose distinct proper prefixes are N nodes in preorder.

    Attributes:
      nodes: `[N]` the last token of each prefix. Node 0 is the empty prefix.
      depths: `[N]` each prefix's length.
      subtree_ends: `[N]` the last node that extends each prefix.
      tokens: `[C, T]` each candidate's tokens, with `PAD_TOKEN` at the end.
      sources: `[C, T]` the node that predicts each of those tokens.
      divisors: `[C]` what each candidate's log-likelihood is divided by.
    """

    nodes: Any
    depths: Any
    subtree_ends: Any
    tokens: Any
    sources: Any
    divisors: Any


def build_tree(
    texts: Sequence[str], rows: Sequence[Sequence[int]], normalization: Normalization = "sum"
) -> CandidateTree:
    """Returns the tree of `texts`, whose token ids are `rows`."""
    if normalization not in get_args(Normalization):
        raise BilevelError(f"normalization must be sum, token or word, not {normalization!r}.")
    if not all(rows):
        raise BilevelError(f"One of the candidates {tuple(texts)!r} is empty.")
    prefixes = sorted({tuple(row[:end]) for row in rows for end in range(len(row))})
    node_indices = {prefix: index for index, prefix in enumerate(prefixes)}
    subtree_ends = list(range(len(prefixes)))
    for prefix in reversed(prefixes[1:]):
        parent = node_indices[prefix[:-1]]
        subtree_ends[parent] = max(subtree_ends[parent], subtree_ends[node_indices[prefix]])
    divisors = {
        "sum": [1] * len(rows),
        "token": [len(row) for row in rows],
        "word": [max(len(text.split()), 1) for text in texts],
    }
    fields = (
        [prefix[-1] if prefix else PAD_TOKEN for prefix in prefixes],
        [len(prefix) for prefix in prefixes],
        subtree_ends,
        pad_rows(rows),
        pad_rows([[node_indices[tuple(row[:end])] for end in range(len(row))] for row in rows]),
        divisors[normalization],
    )
    return CandidateTree(*(np.asarray(field, np.int32) for field in fields))


def check_distinguishable(texts: Sequence[str], rows: Sequence[Sequence[int]]) -> None:
    """Refuses two candidates with equal tokens, whose scores no training could separate."""
    text_by_row: dict[tuple[int, ...], str] = {}
    for text, row in zip(texts, rows, strict=True):
        if (other := text_by_row.setdefault(tuple(row), text)) != text:
            raise BilevelError(
                f"The model's tokenizer gives the actions {other!r} and {text!r} the same tokens, "
                "so a policy cannot tell them apart. It reads characters that it lacks as <unk>, "
                "and ignores extra whitespace. Reword one of them."
            )


def terminate_prefixes(rows: Sequence[Sequence[int]], end_token: int) -> list[list[int]]:
    """Appends `end_token` to each row that begins another, which could otherwise never pass it."""
    prefixes = {tuple(row[:end]) for row in rows for end in range(1, len(row))}
    return [[*row, end_token] if tuple(row) in prefixes else list(row) for row in rows]


def pad_tree(tree: CandidateTree, node_count: int, count: int, length: int) -> CandidateTree:
    """Raises N, C and T, so that the tree shares a shape with others. The padding scores 0."""

    def pad(field: np.ndarray, shape: tuple[int, ...], value: int) -> np.ndarray:
        widths = [(0, new - old) for new, old in zip(shape, field.shape, strict=True)]
        return np.pad(field, widths, constant_values=value)

    return CandidateTree(
        pad(tree.nodes, (node_count,), 0),
        pad(tree.depths, (node_count,), 0),
        pad(tree.subtree_ends, (node_count,), 0),
        pad(tree.tokens, (count, length), PAD_TOKEN),
        pad(tree.sources, (count, length), PAD_TOKEN),
        pad(tree.divisors, (count,), 1),
    )


def repeat_tree(tree: CandidateTree, batch_size: int) -> CandidateTree:
    """Returns the same tree for each row of a batch."""
    return jax.tree.map(lambda field: np.broadcast_to(field, (batch_size, *field.shape)), tree)


def compute_ancestor_mask(trees: CandidateTree) -> Array:
    """Returns `[B, N, N]`: whether the second node is the first, or one of its ancestors."""
    order = jnp.arange(trees.nodes.shape[1])
    return (order <= order[:, None]) & (order[:, None] <= trees.subtree_ends[:, None])


def compute_scores(trees: CandidateTree, states: Array, head: Array, relative: bool) -> Array:
    """Returns `[B, C]` log-likelihoods from the nodes' `states` and the `[vocab, hidden]` head.

    With `relative`, candidates of one token skip the product with the whole vocabulary.
    """
    gather = jax.vmap(lambda values, sources: values[sources])
    logits = jnp.sum(gather(states, trees.sources) * from_storage(head[trees.tokens]), -1)
    if not (relative and states.shape[1] == 1):
        logits -= gather(jax.nn.logsumexp(frozen_matmul(states, head), -1), trees.sources)
    return jnp.sum(logits, -1, where=trees.tokens != PAD_TOKEN) / trees.divisors
