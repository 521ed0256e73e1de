"""An MLP as the action policy, on the symbolic observation or on sentence embeddings."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bilevel_jax.config import PolicyConfig
from bilevel_jax.execution.bucketing import round_up_to_bucket
from bilevel_jax.models.backbone import Model
from bilevel_jax.models.candidates import build_tree, check_distinguishable, repeat_tree
from bilevel_jax.models.tokenizer import pad_rows
from bilevel_jax.policies.policy import Network, NetworkFactory, View
from bilevel_jax.policies.template import PromptTemplate
from bilevel_jax.types import MASKED_LOGIT, Params, Prediction
from envs_jax import Environment, Phrases

HIDDEN_SIZES = (64, 64)
CHUNK_SIZE, EMBEDDING_BATCH_SIZE = 256, 32


class SymbolicInput(NamedTuple):
    """One input: the `features` `[F]`, the `thought` `[slots]`, and which actions are `valid`."""

    features: Array
    thought: Array
    valid: Array


class EmbeddingInput(NamedTuple):
    """One input: `features` `[2 * hidden]`, `actions` `[C, hidden]`, and which are `valid`."""

    features: Any
    actions: Any
    valid: Any


class ActorCritic(nn.Module):
    """Two separate tanh networks, initialised as is usual for PPO."""

    output_size: int

    @nn.compact
    def __call__(self, features: Array) -> Prediction:
        def apply_mlp(output_size: int, gain: float) -> Array:
            x = features
            for width in HIDDEN_SIZES:
                x = nn.tanh(nn.Dense(width, kernel_init=nn.initializers.orthogonal(2**0.5))(x))
            return nn.Dense(output_size, kernel_init=nn.initializers.orthogonal(gain))(x)

        return Prediction(apply_mlp(self.output_size, 0.01), apply_mlp(1, 1.0)[:, 0])


def build_symbolic_network(
    model: Model, env: Environment, phrases: Phrases, history: int = 0
) -> NetworkFactory:
    """Reads `env.symbolic` and a thought of `phrases`. With none, this is Vanilla PPO's network.

    The phrases and actions of `history` earlier steps are one-hot.
    """
    slot_sizes = [*map(len, env.phrases), len(env.actions)]
    module, tables = ActorCritic(len(env.actions)), []
    for slot in phrases:
        # All embeddings lie close together. These are centred, with a mean length of one.
        table = embed_rows(model, model.tokenizer.encode_phrases(slot), EMBEDDING_BATCH_SIZE)
        table -= table.mean(axis=0)
        table /= max(np.linalg.norm(table, axis=1).mean(), 1e-6)
        tables.append(np.pad(table, ((0, 1), (0, 0))))  # `BLANK` selects the row of zeros.

    def init(key: Array, base_params: Params) -> Params:
        size = jax.eval_shape(lambda: env.symbolic(env.start(key))).size
        size += history * sum(slot_sizes)
        return module.init(key, jnp.zeros((1, size + sum(table.shape[1] for table in tables))))

    def read(view: View) -> SymbolicInput:
        world = view.state.world
        features = env.symbolic(world)
        if history:
            slots = [*view.observation_history[-history - 1 : -1].T, view.action_history[-history:]]
            earlier = map(jax.nn.one_hot, slots, slot_sizes)
            features = jnp.concatenate([features, *map(jnp.ravel, earlier)])
        return SymbolicInput(features, view.thought, env.valid_actions(world))

    def predict(config: PolicyConfig, base: Params, params: Params, inputs: SymbolicInput) -> Any:
        pairs = zip(tables, inputs.thought.T, strict=True)
        embeddings = [jnp.asarray(table)[indices] for table, indices in pairs]
        outputs: Any = module.apply(params, jnp.concatenate([inputs.features, *embeddings], 1))
        return _mask_logits(config, outputs, inputs.valid)

    return lambda config: Network(init, read, functools.partial(predict, config), CHUNK_SIZE)


def build_embedding_network(model: Model, template: PromptTemplate) -> NetworkFactory:
    """Reads strings. An action's logit is the product of its embedding and the MLP's output."""
    size = model.backbone.hidden_size

    def embed_raw(text: str) -> np.ndarray:
        rows = model.tokenizer.encode_untrusted([text])
        width = round_up_to_bucket(len(model.tokenizer.frame_input(rows[0])), 32)
        return embed_rows(model, rows, 1, width)[0]

    module, origin = ActorCritic(size), embed_raw("")

    @functools.lru_cache(2**14)
    def embed_text(text: str) -> np.ndarray:
        offset = embed_raw(text) - origin
        return offset / max(np.linalg.norm(offset), 1e-6)

    def read(view: View) -> EmbeddingInput:
        check_distinguishable(view.actions, model.tokenizer.encode_untrusted(view.actions))
        text = template._replace(suffix=()).format_text(
            view.observation_history, None, view.action_history
        )
        texts, count = (text, view.thought), len(view.actions)
        features = np.concatenate(list(map(embed_text, texts)))
        actions = np.zeros((round_up_to_bucket(count, 8, 4), size), np.float32)
        actions[:count] = list(map(embed_text, view.actions))
        return EmbeddingInput(features, actions, np.arange(len(actions)) < count)

    def predict(config: PolicyConfig, base: Params, params: Params, inputs: EmbeddingInput) -> Any:
        outputs: Any = module.apply(params, inputs.features)
        logits = jnp.einsum("bch,bh->bc", inputs.actions, outputs.logits)
        return _mask_logits(config, outputs._replace(logits=logits), inputs.valid)

    def init(key: Array, base_params: Params) -> Params:
        return module.init(key, jnp.zeros((1, 2 * size)))

    return lambda config: Network(
        init, read, functools.partial(predict, config), CHUNK_SIZE, ragged=True
    )


def embed_rows(
    model: Model, rows: Sequence[Sequence[int]], batch_size: int, width: int | None = None
) -> np.ndarray:
    """Returns `[len(rows), hidden]` the frozen model's hidden states, as Sentence-T5 does."""
    tokens = pad_rows(list(map(model.tokenizer.frame_input, rows)), width)
    trees = repeat_tree(build_tree(["end"], [[model.tokenizer.end_token]]), batch_size)
    states = []
    for start in range(0, len(rows), batch_size):
        batch: Any = tokens.take(range(start, start + batch_size), axis=0, mode="clip")
        _, hidden = model.backbone.score_candidates(model.base_params, None, batch, trees, True)
        states.append(hidden)
    return np.concatenate(states)[: len(rows)]


def _mask_logits(config: PolicyConfig, outputs: Prediction, valid: Array) -> Prediction:
    logits = jnp.where(valid, outputs.logits / config.temperature, MASKED_LOGIT)
    return outputs._replace(logits=logits)
