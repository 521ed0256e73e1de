"""The language model as a policy's network, on phrase indices or on strings."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bilevel_jax.config import LoraConfig, Normalization, PolicyConfig
from bilevel_jax.errors import BilevelError
from bilevel_jax.execution.bucketing import round_up_to_bucket
from bilevel_jax.execution.chunking import ChunkPlan, LengthBucket
from bilevel_jax.models.backbone import Backbone
from bilevel_jax.models.candidates import (
    CandidateTree,
    build_tree,
    check_distinguishable,
    pad_tree,
    repeat_tree,
    terminate_prefixes,
)
from bilevel_jax.models.lora import Adapter, init_adapter
from bilevel_jax.models.tokenizer import Tokenizer, pad_rows
from bilevel_jax.policies.policy import Network, NetworkFactory, View
from bilevel_jax.policies.template import PromptTemplate, format_past_action
from bilevel_jax.policies.tokens import TokenTable, join_tokens
from bilevel_jax.types import MASKED_LOGIT, PAD_TOKEN, Params, Prediction
from envs_jax import Environment, Phrases

TOKENS_PER_NODE = 4  # A node, with its logits over the vocabulary, takes that many tokens' memory.
MAX_ACTIONS, MAX_NODES = 1024, 2048
BUCKET_RATIO = 0.75  # Of each length bucket's width to the next one's.
# With levels, these quantiles of the inputs' lengths are the widths, if they differ enough.
LENGTH_QUANTILES, LENGTH_SAMPLE_COUNT, MAX_MEASURED_RATIO = (0.995, 0.85, 0.5), 1024, 0.9


class TokenInput(NamedTuple):
    """One input: `tokens` `[L]`, its `candidates`, and which of those are `valid` `[C]`."""

    tokens: Any
    candidates: CandidateTree
    valid: Any


class PhraseInput(NamedTuple):
    """One input as phrase indices. Only the unique ones are expanded to tokens."""

    observations: Array
    thought: Array | None
    valid: Array
    actions: Any = ()


class LanguageParams(NamedTuple):
    """What one policy learns.

    Attributes:
      adapter: its LoRA adapter.
      value_head: `[hidden + 1]` the weights, and then the bias.
      bias: `[C]` added to the logits. It gets no gradient: the objective `trust` sets it.
    """

    adapter: Adapter
    value_head: Array
    bias: Array | None = None


@dataclasses.dataclass(frozen=True)
class LanguageScorer:
    """Scores candidates with an adapter, and reads the value from the same pass."""

    backbone: Backbone
    tokenizer: Tokenizer
    lora: LoraConfig
    normalization: Normalization = "sum"
    max_input_tokens: int = 512
    terminate_prefixes: bool = True
    bias_size: int = 0

    def init(self, key: Array, base_params: Params) -> LanguageParams:
        adapter = init_adapter(key, base_params, self.lora.rank, self.lora.alpha, self.lora.targets)
        bias = jnp.zeros(self.bias_size) if self.bias_size else None
        return LanguageParams(adapter, jnp.zeros(self.backbone.hidden_size + 1), bias)

    def predict(
        self, config: PolicyConfig, base_params: Params, params: LanguageParams, inputs: TokenInput
    ) -> Prediction:
        scores, hidden = self.backbone.score_candidates(
            base_params, params.adapter, inputs.tokens, inputs.candidates, relative=True
        )
        hidden = hidden if config.value_trains_adapter else jax.lax.stop_gradient(hidden)
        features = config.value_gain * jax.nn.standardize(hidden)
        value = features @ params.value_head[:-1] + params.value_head[-1]
        logits = scores / config.temperature
        if params.bias is not None:
            logits = logits.at[:, : len(params.bias)].add(jax.lax.stop_gradient(params.bias))
        return Prediction(jnp.where(inputs.valid, logits, MASKED_LOGIT), value)

    def build_candidates(self, texts: Sequence[str], rows: list[list[int]]) -> CandidateTree:
        check_distinguishable(texts, rows)
        ended = terminate_prefixes(rows, self.tokenizer.end_token)
        if not self.terminate_prefixes or ended == rows:
            return build_tree(texts, rows, self.normalization)
        # By the sum, the longer action starts too improbable to be explored.
        return build_tree(texts, ended, "word" if self.normalization == "word" else "token")

    def check_length(self, token_count: int, text: str = "") -> None:
        if token_count > self.max_input_tokens:
            raise BilevelError(
                f"A policy's input {'is' if text else 'can be'} {token_count} tokens long, over "
                f"the limit of {self.max_input_tokens}. Shorten the history or the texts, or raise "
                f"max_input_tokens, which `resume` takes too.{text and f' It is {text!r:.200}'}"
            )

    def get_chunk_size(self, width: int, node_count: int) -> int:
        tokens_per_input = max(width, TOKENS_PER_NODE * node_count)
        return max(1, self.backbone.compute.chunk_tokens // tokens_per_input)

    def plan_chunks(
        self,
        lengths: Array,
        min_width: int,
        width: int,
        node_count: int,
        expand: Callable[[Any], TokenInput] = lambda chunk: chunk,
        measured_widths: Sequence[int] = (),
    ) -> ChunkPlan:
        """Gives inputs whose `lengths` `[B]` are well below `width` narrower chunks.

        `measured_widths` hold nearly all inputs. Their chunks are half as large, to fill better.
        """

        def trim(width: int, chunk: Any) -> TokenInput:
            inputs = expand(chunk)
            return inputs._replace(tokens=inputs.tokens[:, :width])

        powers = range(self.backbone.compute.length_bucket_count, 0, -1)
        widths = [w for power in powers if (w := round(width * BUCKET_RATIO**power)) >= min_width]
        is_measured = bool(measured_widths and powers)
        buckets = tuple(
            LengthBucket(
                max(1, self.get_chunk_size(w, node_count) // (1 + is_measured)),
                lengths <= w,
                functools.partial(trim, w),
            )
            for w in (measured_widths if is_measured else widths)
        )
        return ChunkPlan(self.get_chunk_size(width, node_count), buckets, is_measured)


def build_phrase_network(
    scorer: LanguageScorer,
    template: PromptTemplate,
    env: Environment,
    thought_phrases: Phrases | None = None,
) -> NetworkFactory:
    """Returns an action policy's network or, with no `thought_phrases`, a prompt policy's."""
    tokenizer, texts = scorer.tokenizer, template.candidates or ()
    observation_table = TokenTable(tokenizer, env.phrases)
    thought_table = TokenTable(tokenizer, thought_phrases or ())
    past_actions = [list(map(format_past_action, texts))] if template.action_count else []
    action_table = TokenTable(tokenizer, past_actions)
    start, end = tokenizer.get_input_frame()
    prefix = start + tokenizer.encode_untrusted([template.prefix])[0]
    suffix = [token for row in tokenizer.encode_phrases(template.suffix) for token in row] + end
    tree = scorer.build_candidates(texts, tokenizer.encode_phrases(texts))
    width = observation_table.width * template.observation_count + thought_table.width
    width += action_table.width * template.action_count
    scorer.check_length(width := width + len(prefix) + len(suffix))

    measured_widths: list[int] = []
    if env.get_splits():  # Most texts of a level are far shorter than the longest possible one.
        lengths = observation_table.count_tokens(_sample_observations(env))
        lengths = lengths * template.observation_count + action_table.width * template.action_count
        lengths[::2] += thought_table.width
        for quantile in np.quantile(lengths, LENGTH_QUANTILES, method="higher").tolist():
            candidate = quantile + len(prefix) + len(suffix)
            if candidate <= MAX_MEASURED_RATIO * min([width, *measured_widths]):
                measured_widths.insert(0, candidate)

    def read(view: View) -> PhraseInput:
        observations = view.observation_history[-template.observation_count :]
        if thought_phrases is None:
            return PhraseInput(observations, None, jnp.ones(len(texts), bool))
        actions = view.action_history[-template.action_count :] if template.action_count else ()
        return PhraseInput(observations, view.thought, env.valid_actions(view.state.world), actions)

    def gather_parts(inputs: PhraseInput) -> list[Array]:
        observations = list(map(observation_table.gather, inputs.observations))
        thought = None if inputs.thought is None else thought_table.gather(inputs.thought)
        actions = [action_table.gather(action[None]) for action in inputs.actions]
        parts = template.arrange(observations, actions, thought)
        return [jnp.array(prefix, jnp.int32), *parts, jnp.array(suffix)]

    def expand(inputs: PhraseInput) -> TokenInput:
        tokens = jax.vmap(lambda row: join_tokens(gather_parts(row)))(inputs)
        return TokenInput(tokens, repeat_tree(tree, len(tokens)), inputs.valid)

    def predict(config: PolicyConfig, base: Params, params: Params, inputs: Any) -> Prediction:
        is_expanded = isinstance(inputs, TokenInput)  # By a length bucket.
        return scorer.predict(config, base, params, inputs if is_expanded else expand(inputs))

    def count_tokens(inputs: PhraseInput) -> Array:
        return jnp.sum(jnp.concatenate(gather_parts(inputs)) != PAD_TOKEN)

    def plan_chunks(inputs: PhraseInput) -> ChunkPlan:
        min_width = observation_table.min_width + thought_table.min_width + len(prefix + suffix)
        lengths, compute = jax.vmap(count_tokens)(inputs), scorer.backbone.compute
        plan = scorer.plan_chunks(
            lengths, min_width, width, len(tree.nodes), expand, measured_widths
        )
        if compute.token_block_size:  # The thoughts of one observation then share its tokens.
            plan = plan._replace(locality=inputs.observations)
        is_single_size = compute.executor == "deduplicating" and compute.gradient_divisors == (1,)
        if is_single_size and template.observation_count == 1:  # It needn't exceed the inputs.
            input_count = observation_table.text_count * thought_table.text_count
            return plan._replace(chunk_size=min(plan.chunk_size, input_count))
        return plan

    return lambda config: Network(
        scorer.init, read, functools.partial(predict, config), plan_chunks, count_tokens
    )


def _sample_observations(env: Environment) -> np.ndarray:
    keys = jax.random.split(jax.random.key(0), LENGTH_SAMPLE_COUNT)
    return np.asarray(jax.jit(jax.vmap(env.reset))(keys)[1].observation)


def build_text_network(scorer: LanguageScorer, template: PromptTemplate) -> NetworkFactory:
    """Returns a network that reads strings. Inputs of similar size are padded to one shape."""
    tokenizer = scorer.tokenizer

    @functools.lru_cache(2**12)
    def encode_candidates(texts: tuple[str, ...]) -> CandidateTree:
        tree = scorer.build_candidates(texts, tokenizer.encode_untrusted(texts))
        (node_count,), (count, length) = tree.nodes.shape, tree.tokens.shape
        if count > MAX_ACTIONS or node_count > MAX_NODES:
            raise BilevelError(
                f"A step has {count:,} valid actions with {node_count:,} different prefixes. "
                f"The limits are {MAX_ACTIONS:,} and {MAX_NODES:,}."
            )
        if node_count == 1:
            return pad_tree(tree, 1, round_up_to_bucket(count, 8, 4), 1)
        # Only the nodes cost much, so the other two sizes follow them.
        node_count = round_up_to_bucket(node_count, *((8, 4) if node_count <= 32 else (64, 2)))
        count = round_up_to_bucket(count, 2 * node_count)
        return pad_tree(tree, node_count, count, round_up_to_bucket(length, min(node_count, 16)))

    @functools.lru_cache(2**12)
    def encode(text: str, candidates: tuple[str, ...]) -> TokenInput:
        row = tokenizer.frame_input(tokenizer.encode_untrusted([text])[0])
        scorer.check_length(len(row), text)
        tree = encode_candidates(candidates)
        width = min(round_up_to_bucket(len(row), max(32, len(tree.nodes))), scorer.max_input_tokens)
        valid = np.arange(len(tree.tokens)) < len(candidates)
        return TokenInput(pad_rows([row], width)[0], tree, valid)

    def read(view: View) -> TokenInput:
        text = template.format_text(view.observation_history, view.thought, view.action_history)
        return encode(text, template.candidates or view.actions)

    return lambda config: Network(
        scorer.init,
        read,
        functools.partial(scorer.predict, config),
        lambda x: ChunkPlan(scorer.get_chunk_size(x.tokens.shape[1], x.candidates.nodes.shape[1])),
        lambda inputs: np.sum(inputs.tokens != PAD_TOKEN),
        ragged=True,
    )
