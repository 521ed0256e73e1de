"""The paper's iteration in PyTorch, transformers and PEFT: the peer that speed is measured against.

It samples one question a step, encodes each input once, and decodes candidates that differ only in
their last token together. It steps the same jitted environments, so they cost it next to nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import peft
import torch
import transformers
from torch.distributions import Categorical

import envs_jax
from bilevel_jax import Config, PolicyConfig
from bilevel_jax.models.decoder import Decoder
from bilevel_jax.models.tokenizer import pad_rows
from bilevel_jax.types import PAD_TOKEN

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class Setting(NamedTuple):
    """`precision` is float32, bfloat16 (the weights) or autocast."""

    precision: str
    batch_size: int


def build_base_model(config: Config, model: Any) -> Any:
    """Returns transformers' version of our `model`, with random weights if ours has."""
    if isinstance(model.backbone, Decoder):
        return transformers.AutoModelForCausalLM.from_pretrained(config.model)
    if "random" not in model.fingerprint:
        return transformers.T5ForConditionalGeneration.from_pretrained(config.model)
    values = {k: v for k, v in vars(model.backbone).items() if k != "compute"}
    with torch.device(DEVICE):
        return transformers.T5ForConditionalGeneration(transformers.T5Config(**values))


class TorchPolicy:
    """A PEFT adapter and a value head. `model` is ours, for its architecture and tokenizer."""

    def __init__(
        self,
        config: Config,
        model: Any,
        options: PolicyConfig,
        candidates: Sequence[str],
        setting: Setting,
    ) -> None:
        self.options, self.setting, self.epochs = options, setting, config.epochs
        self.tokenizer, self.is_decoder = model.tokenizer, isinstance(model.backbone, Decoder)
        dtype = torch.bfloat16 if setting.precision == "bfloat16" else torch.float32
        base = build_base_model(config, model).to(dtype)
        rank, alpha, targets = config.lora.rank, config.lora.alpha, list(config.lora.targets)
        targets = [f"{name}_proj" for name in targets] if self.is_decoder else targets
        lora = peft.LoraConfig(r=rank, lora_alpha=int(alpha), target_modules=targets)
        self.model: Any = peft.get_peft_model(base, lora).to(DEVICE).eval()
        self.head = torch.nn.Linear(base.config.hidden_size, 1, device=DEVICE)
        self.params = [p for p in self.model.parameters() if p.requires_grad]
        self.params += self.head.parameters()
        learning_rate, epsilon = float(options.learning_rate), float(options.adam_epsilon)
        self.optimizer = torch.optim.Adam(self.params, learning_rate, eps=epsilon)
        self.labels = _pad_rows(self.tokenizer.encode_phrases(candidates))
        shifted = torch.nn.functional.pad(self.labels[:, :-1].clip(0), (1, 0))
        self.prefixes, self.prefix_indices = shifted.unique(dim=0, return_inverse=True)
        if self.is_decoder and (len(self.prefixes) > 1 or self.labels.min() == PAD_TOKEN):
            raise ValueError("With a decoder, the candidates may differ only in their last token.")

    def compile_blocks(self) -> None:
        """Applies `torch.compile` to each layer. Equal layers share their code."""
        torch._dynamo.config.recompile_limit = 64  # Past its default, new shapes run eagerly.
        for block in self.model.modules():
            if type(block).__name__.endswith(("T5Block", "DecoderLayer")):
                block.compile()

    def encode(self, texts: Sequence[str]) -> torch.Tensor:
        suffix = self.labels[0, :-1].tolist() if self.is_decoder else []
        rows = self.tokenizer.encode_untrusted(texts)
        return _pad_rows([self.tokenizer.frame_input(row) + suffix for row in rows])

    def predict(self, tokens: torch.Tensor) -> tuple[Categorical, torch.Tensor]:
        score = self._score_decoder if self.is_decoder else self._score_t5
        with torch.autocast(DEVICE, torch.bfloat16, self.setting.precision == "autocast"):
            scores, states = score(tokens.clip(0), tokens != PAD_TOKEN)
        policy = Categorical(logits=scores.float() / self.options.temperature, validate_args=False)
        return policy, self.head(states.detach().float())[:, 0]

    def _score_decoder(self, tokens: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Only the candidates' rows of the head are needed. Padding follows, so needs no mask."""
        model = self.model.get_base_model()
        states = model.model(input_ids=tokens, use_cache=False).last_hidden_state
        states = states[torch.arange(len(tokens)), mask.sum(1) - 1]
        return states @ model.lm_head.weight[self.labels[:, -1]].T, states

    def _score_t5(self, tokens: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, ...]:
        count = len(self.prefixes)
        encoded = self.model.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        states = self.model.decoder(
            input_ids=self.prefixes.repeat(len(tokens), 1),
            encoder_hidden_states=encoded.repeat_interleave(count, 0),
            encoder_attention_mask=mask.repeat_interleave(count, 0),
            use_cache=False,
        ).last_hidden_state.unflatten(0, (len(tokens), count))
        log_probabilities = self.model.lm_head(states).float().log_softmax(-1)
        positions, labels = torch.arange(self.labels.shape[1]), self.labels.clip(0)
        selected = log_probabilities[:, self.prefix_indices[:, None], positions, labels]
        return (selected * (self.labels != PAD_TOKEN)).sum(-1), states[:, 0, 0]

    @torch.no_grad()
    def act(self, texts: Sequence[str]) -> tuple[torch.Tensor, ...]:
        """Returns the actions, their log-probabilities, the values, entropies and tokens."""
        policy, values = self.predict(tokens := self.encode(texts))
        actions = policy.sample()
        return actions, policy.log_prob(actions), values, policy.entropy(), tokens

    def update(self, steps: Sequence[Any], rewards: torch.Tensor, done: torch.Tensor) -> None:
        """PPO with GAE on one minibatch. `steps` are what `act` returned; the rest is `[T, N]`."""
        options, (*fields, token_batches) = self.options, zip(*steps, strict=True)
        actions, old_log_probabilities, values, _ = map(torch.stack, fields)
        # The last step bootstraps from its own value, which saves the baseline one more pass.
        advantages, next_advantage, next_value = (
            torch.zeros_like(values),
            0 * values[-1],
            values[-1],
        )
        for t in reversed(range(len(values))):
            future = (
                options.discount * ~done[t] * (next_value + options.gae_lambda * next_advantage)
            )
            advantages[t] = next_advantage = rewards[t] + future - values[t]
            next_value = values[t]
        returns = (advantages + values).ravel()
        advantages -= advantages.mean()
        advantages = advantages.ravel() / advantages.std().clamp(min=options.advantage_floor)
        width = max(batch.shape[1] for batch in token_batches)
        tokens = torch.cat(
            [
                torch.nn.functional.pad(b, (0, width - b.shape[1]), value=PAD_TOKEN)
                for b in token_batches
            ]
        )
        batches = self.split_by_length(tokens)
        for _ in range(self.epochs):
            self.optimizer.zero_grad()
            for rows, batch in batches:
                policy, value = self.predict(batch)
                log_ratio = (
                    policy.log_prob(actions.ravel()[rows]) - old_log_probabilities.ravel()[rows]
                )
                clipped = log_ratio.exp().clamp(1 - options.clip, 1 + options.clip)
                objective = torch.minimum(
                    log_ratio.exp() * advantages[rows], clipped * advantages[rows]
                )
                loss = options.value_weight * (value - returns[rows]) ** 2 - objective
                ((loss - options.entropy_bonus * policy.entropy()).sum() / len(tokens)).backward()
            torch.nn.utils.clip_grad_norm_(self.params, options.max_gradient_norm)
            self.optimizer.step()

    def split_by_length(self, tokens: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns the rows and tokens of batches of similar lengths, each cut to its longest."""
        lengths = (tokens != PAD_TOKEN).sum(1)
        batches = lengths.argsort().split(self.setting.batch_size)
        return [(rows, tokens[rows, : int(lengths[rows].max())]) for rows in batches]


class TorchTrainer:
    """Algorithm 1 with expert thoughts and no history."""

    def __init__(self, config: Config, model: Any, setting: Setting) -> None:
        self.config, self.env = config, envs_jax.make(config.env, **config.env_options)
        numbers = [str(number + 1) for number in range(len(self.env.questions))]
        self.question_list = " ".join(map(" ".join, zip(numbers, self.env.questions, strict=True)))
        self.prompt = TorchPolicy(config, model, config.prompt, numbers, setting)
        self.action = TorchPolicy(config, model, config.action, self.env.actions, setting)
        self.thoughts = self.env.thought_sources()["expert"]
        self.think = jax.jit(jax.vmap(self.thoughts.think, in_axes=(0, 0, 0, None)))
        self.step, self.key = jax.jit(jax.vmap(self.env.step_and_reset)), jax.random.key(0)
        self.state, self.timestep = jax.jit(jax.vmap(self.env.reset))(self.split_keys())

    def split_keys(self) -> jax.Array:
        self.key, key = jax.random.split(self.key)
        return jax.random.split(key, int(self.config.num_envs))

    def run_iteration(self, step_count: int) -> float:
        """Runs a rollout of `step_count` steps and both updates. Returns a step's mean reward."""
        prompt_steps, action_steps, outcomes = [], [], []
        for _ in range(step_count):
            observations = _join_rows(self.env.phrases, self.timestep.observation)
            prompt_steps.append(
                self.prompt.act([f"{o} {self.question_list}" for o in observations])
            )
            questions = _to_jax(prompt_steps[-1][0])
            indices = self.think(self.split_keys(), self.state.world, questions, 0.0)
            pairs = zip(observations, _join_rows(self.thoughts.phrases, indices), strict=True)
            action_steps.append(
                self.action.act([" ".join([*p, self.env.action_request]) for p in pairs])
            )
            actions = _to_jax(action_steps[-1][0])
            self.state, self.timestep = self.step(self.split_keys(), self.state, actions)
            outcomes.append((self.timestep.reward, self.timestep.done))
        rewards, done = torch.tensor(np.array(outcomes), device=DEVICE).unbind(1)
        self.action.update(action_steps, rewards, done.bool())
        entropies = torch.stack([step[3] for step in action_steps])
        self.prompt.update(prompt_steps, -entropies, done.bool())
        return rewards.mean().item()


def _pad_rows(rows: Sequence[Sequence[int]]) -> torch.Tensor:
    return torch.from_numpy(pad_rows(rows)).long().to(DEVICE)


def _join_rows(phrases: envs_jax.Phrases, rows: jax.Array) -> list[str]:
    return [envs_jax.join_phrases(phrases, row) for row in np.asarray(rows)]


def _to_jax(tensor: torch.Tensor) -> jax.Array:
    return jnp.asarray(tensor.cpu().numpy(), jnp.int32)
