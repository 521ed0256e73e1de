"""The options of a run. This module imports no JAX, so that `--help` is quick."""

import dataclasses
import difflib
import functools
import statistics
import uuid
from collections.abc import Mapping
from operator import attrgetter
from typing import Annotated, Any, Literal

import pydantic

from bilevel_jax.defaults import Default, get_values, mark_default
from bilevel_jax.errors import BilevelError
from bilevel_jax.presets import METHODS, MethodName, get_policy_defaults
from envs_jax.common.validation import NonNegativeInt, PositiveInt, StrictOptions

DEFAULT_MODEL = "google/flan-t5-small"
# Either precedes a model's name in the option `thoughts`: on a server, or on the device.
MODEL_PREFIXES = LLM_PREFIX, LOCAL_PREFIX = "llm:", "local:"
MAX_THOUGHT_TOKENS = 32
ITERATIONS_UNTIL_SUCCESS, TARGET_SUCCESS_RATE = 1000, 0.95
# The defaults of these options follow the environment or the device.
SIZE_OPTIONS = "num_envs", "rollout_steps", "epochs", "action_history"

Normalization = Literal["sum", "token", "word"]
PositiveFloat = Annotated[float, pydantic.Field(gt=0)]
NonNegativeFloat = Annotated[float, pydantic.Field(ge=0)]
Probability = Annotated[float, pydantic.Field(ge=0, le=1)]


@dataclasses.dataclass(frozen=True)
class LoraConfig(StrictOptions):
    """The shape of both adapters."""

    rank: PositiveInt = 8
    """The rank of each update."""
    alpha: PositiveFloat = 16.0
    """An update is scaled by alpha / rank."""
    targets: Annotated[tuple[str, ...], pydantic.Field(min_length=1)] = ("q", "v")
    """The matrices: q, k, v, o; gate, up, down (decoders); wo, and wi_0, wi_1 or wi (T5)."""


@dataclasses.dataclass(frozen=True)
class PolicyConfig(StrictOptions):
    """How a policy scores and learns. Fields that are not set follow the method."""

    learning_rate: NonNegativeFloat = mark_default(1e-3)
    """Adam's step size."""
    schedule: Literal["constant", "linear", "cosine"] = mark_default("constant")
    """How the learning rate decays to 0 over the run's iterations."""
    adam_epsilon: PositiveFloat = mark_default(1e-4)
    """Gradients below this make small steps, so that a batch with no reward changes little."""
    discount: Probability = mark_default(0.95)
    """The discount of future rewards."""
    gae_lambda: Probability = mark_default(0.95)
    """The lambda of generalised advantage estimation."""
    clip: PositiveFloat = mark_default(0.2)
    """How far from 1 a probability ratio still has a gradient."""
    entropy_bonus: NonNegativeFloat = mark_default(0.003)
    """The weight of the policy's own entropy in its objective."""
    kl_weight: NonNegativeFloat = mark_default(0.0)
    """The weight of the KL divergence from the untrained policy, which is the frozen base."""
    value_weight: NonNegativeFloat = mark_default(0.01)
    """The weight of the squared value error. Small, so that it doesn't trigger the clipping."""
    value_gain: PositiveFloat = mark_default(3.0)
    """Scales the value head's input, so that it learns faster than the adapter."""
    value_trains_adapter: bool = mark_default(False)
    """Whether the value loss reaches the adapter. Its noise can erase the model's prior."""
    max_gradient_norm: PositiveFloat = mark_default(0.5)
    """Longer gradients are scaled down to this norm."""
    advantage_floor: PositiveFloat = mark_default(0.3)
    """Advantages are divided by their deviation or by this, whichever is larger."""
    temperature: PositiveFloat = mark_default(1.0)
    """The candidates' scores are divided by this."""
    normalization: Normalization = mark_default("sum")
    """A candidate's score: its log-likelihood, or that per token or per word."""

    def __post_init__(self) -> None:
        # A default that the caller read from another config or field is an explicit value. The
        # unset ones are the class's, or under `dataclasses.replace` those of the commonest owner.
        marked = {name: value for name, value in vars(self).items() if isinstance(value, Default)}
        owners, new_owner = [value.owner for value in marked.values()], uuid.uuid4().int
        for name, value in marked.items():
            owner = None if None in owners else statistics.mode(owners)
            new_value = get_values(value)
            if value.owner == owner and value.field_name in (None, name):
                new_value = mark_default(new_value, owner=new_owner, field_name=name)
            object.__setattr__(self, name, new_value)


@dataclasses.dataclass(frozen=True)
class PromptConfig(PolicyConfig):
    """How the prompt policy scores and learns."""

    estimator: Literal["trust", "expected", "gae"] = mark_default("trust")
    """trust: confidence, corrected by rewards. expected: confidence. gae: the paper's Eq. 1."""
    confidence_weight: NonNegativeFloat = mark_default(8.0)
    """With trust: the logits that a question loses for each nat of the action policy's entropy."""
    influence_weight: NonNegativeFloat = mark_default(12.0)
    """With trust: the logits that a question gains if its thought changes the action completely."""
    trust_rate: NonNegativeFloat = mark_default(2.0)
    """With trust: the logits that an episode's result adds to the questions that it followed."""
    advantage_weight: NonNegativeFloat = mark_default(2.0)
    """With trust: the same for a step's advantage, in that step's observation only."""
    distillation_speedup: PositiveFloat = mark_default(2.0)
    """With trust: multiplies each policy's learning rate, as far as it imitates a teacher."""
    teacher_temperature: PositiveFloat = mark_default(0.3)
    """With trust: sharpens the action policy with a trusted thought, which is then distilled."""
    reward: Literal["entropy", "environment"] = mark_default("entropy")
    """With gae, its reward: minus the action policy's entropy, or the environment's reward."""
    exploration: NonNegativeFloat = mark_default(1.0)
    """The weight of the confidence bound, in the method ucb."""
    learning_rate: NonNegativeFloat = mark_default(2e-3)
    """Adam's step size."""
    discount: Probability = mark_default(0.5)
    """The discount of future rewards, with the gae estimator."""
    advantage_floor: PositiveFloat = mark_default(0.1)
    """Advantages are divided by their deviation or by this, whichever is larger."""
    entropy_bonus: NonNegativeFloat = mark_default(0.08)
    """The weight of the policy's own entropy in its objective."""
    temperature: PositiveFloat = mark_default(3.0)
    """The candidates' scores are divided by this, so that the policy starts near uniform."""


@dataclasses.dataclass(frozen=True)
class Config(StrictOptions):
    """Everything that decides a run."""

    env: Any = "frozen-lake"
    """A registered name, package.module:Class, file.py:Class, or an instance or class itself."""
    env_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The environment's own options."""
    method: MethodName = "bilevel"
    """The paper's method, a baseline or an ablation. Each has its own defaults for the policies."""
    thoughts: str | None = None
    """The source: expert (the default), guide, none, FILE.toml, llm:MODEL or local:MODEL."""
    keep_thoughts: bool = False
    """Evaluate with thoughts, as the paper does. By default, bilevel learns to act without them."""
    wean: PositiveInt | None = None
    """Withdraw the thoughts over this many iterations, and evaluate without them."""
    algorithm: Literal["ppo", "grpo", "rloo", "gigpo"] = "ppo"
    """The action policy's advantages: by GAE, or by comparing a group of complete episodes."""
    group_size: Annotated[int, pydantic.Field(ge=2)] = 8
    """With grpo, rloo and gigpo: the episodes that start from one state."""
    normalize_rewards: bool = True
    """Divide rewards by the largest magnitude so far, and not by the environment's reward_scale."""
    model: str = DEFAULT_MODEL
    """A T5, Llama, Qwen or Gemma model: its Hugging Face name, or a directory."""
    model_revision: str | None = None
    """The model's commit, branch or tag on the hub. A run records the commit that it loaded."""
    seed: NonNegativeInt = 0
    """The seed of all random numbers."""
    iterations: NonNegativeInt | None = None
    """How many times to roll out and update. By default, bilevel stops at 95% or after 200."""
    num_envs: PositiveInt = mark_default(8)
    """Environments stepped in parallel. On an accelerator, by default enough to fill it."""
    rollout_steps: PositiveInt = mark_default(8)
    """Steps of each environment in an iteration. With groups of episodes, the time limit."""
    epochs: PositiveInt = mark_default(4)
    """Passes of PPO over each rollout."""
    minibatch_size: PositiveInt | None = None
    """Steps in each gradient update; by default the whole rollout, or with levels 32."""
    history: NonNegativeInt | None = None
    """Earlier observations that the prompt policy sees. By default as the environment says."""
    action_history: NonNegativeInt = mark_default(0)
    """Earlier observations and actions that the action policy sees. The environment may set it."""
    show_task: bool = False
    """Begin the action policy's input with the environment's task text."""
    stop_at_success: Probability | None = None
    """Stop once an evaluation reaches this success rate and fresh episodes confirm it."""
    init_from: str | None = None
    """Start from the adapters and value heads of this run."""
    warm_start: NonNegativeInt = 0
    """First fine-tune the action policy on this many episodes of the environment's expert."""
    warm_start_batches: PositiveInt = 5
    """The length of the warm start, in batches of a rollout's size."""
    eval_interval: PositiveInt | None = None
    """Iterations between evaluations. By default 1, or more where evaluating costs more."""
    eval_episodes: Annotated[int, pydantic.Field(ge=1, le=10**8)] | None = None
    """Episodes of an evaluation, by default 200. Five times as many confirm a success rate."""
    checkpoint_seconds: NonNegativeFloat = 20.0
    """Seconds between checkpoints; 0 saves after every iteration."""
    keep_checkpoints: Annotated[int, pydantic.Field(ge=2)] = 2
    """How many of the latest checkpoints are kept. The best one is kept as well."""
    max_input_tokens: PositiveInt = 512
    """A run whose inputs could be longer is refused."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the model's large products. auto is bfloat16 where the hardware gains from it."""
    chunk_tokens: PositiveInt | None = None
    """Input tokens that the model gets at once. By default what suits the device."""
    executor: Literal["deduplicating", "dense"] = "deduplicating"
    """Whether equal inputs are computed once, or every input is. The results are equal."""
    shard_model: bool = False
    """Divide the frozen model among this host's devices, if it is too large for one."""
    terminate_prefixes: bool = True
    """Score an action that begins another with an end token. False in runs of format version 1."""
    host: bool = False
    """Step a jittable environment in worker processes too, as all others are."""
    workers: Annotated[int, pydantic.Field(ge=1, le=1024)] | None = None
    """How many such processes. By default one for each CPU core, up to 16."""
    worker_timeout: PositiveFloat = 120.0
    """Seconds that a reset or a step may take in a worker."""
    logger: Literal["tensorboard", "wandb"] | None = None
    """Also log the metrics for TensorBoard, in the run's directory, or to Weights & Biases."""
    tensorboard: bool = False
    """Log for TensorBoard, whatever the logger is."""
    lora: LoraConfig = LoraConfig()
    action: PolicyConfig = PolicyConfig()
    prompt: PromptConfig = PromptConfig()

    def __post_init__(self) -> None:
        for name, overrides in get_policy_defaults(self.method).items():
            if isinstance(policy := getattr(self, name), PolicyConfig):
                defaults = {key: mark_default(value) for key, value in overrides.items()}
                values = defaults | get_values(policy, explicit_only=True)
                object.__setattr__(self, name, type(policy)(**values))

    @property
    def total_iterations(self) -> int:
        """`iterations`, or its default."""
        if self.iterations is not None:
            return self.iterations
        if self.stop_at_success is not None:
            return ITERATIONS_UNTIL_SUCCESS
        method = METHODS[self.method]
        if self.wean:  # Such a run has no default stop, so it needs no room for one.
            return max(2 * self.wean, 0 if method.acts_alone else method.iterations)
        return method.iterations

    @property
    def acts_alone(self) -> bool:
        """Whether the action policy learns to act without thoughts, and is evaluated so."""
        return self.wean is not None or (METHODS[self.method].acts_alone and not self.keep_thoughts)

    @property
    def env_name(self) -> str:
        """`env`, or the name of the class or function if `env` is an object."""
        if isinstance(self.env, str):
            return self.env
        return getattr(self.env, "__name__", type(self.env).__name__)


# These change no result but for rounding, so runs that differ in them are comparable.
EXECUTION_OPTIONS = {"checkpoint_seconds", "chunk_tokens", "executor", "shard_model", "workers"}
EXECUTION_OPTIONS |= {"worker_timeout", "logger", "tensorboard"}
BENCHMARK_SIZES: dict[str, Any] = {"iterations": 4, "num_envs": 32, "rollout_steps": 40}


def parse_fields(values: Mapping[str, Any], origin: str) -> Config:
    """Like `parse_config`, but checks each value alone, for options that are not yet complete."""
    try:
        return _get_validator().validate_python(dict(values))
    except pydantic.ValidationError as error:
        details = error.errors()[0]
        name = ".".join(map(str, details["loc"]))
        if details["type"] == "unexpected_keyword_argument":
            closest = find_closest_option(name)
            suggestion = f" Did you mean {closest}?" if closest else ""
            raise BilevelError(f"Unknown option {name} in {origin}.{suggestion}") from error
        raise BilevelError(
            f"Bad {name} in {origin}: {details['input']!r:.200}. {details['msg']}."
        ) from error


def parse_config(values: Mapping[str, Any], origin: str = "the options") -> Config:
    """Returns a validated `Config` from nested values. `origin` names their source in errors."""
    config = parse_fields(values, origin)
    if not (isinstance(config.env, str) or callable(config.env) or hasattr(config.env, "reset")):
        raise BilevelError(f"Bad env in {origin}: {config.env!r:.200} is not an environment.")
    step_count = config.num_envs * config.rollout_steps
    has_num_envs = not isinstance(config.num_envs, Default)  # The builder checks a default.
    has_steps = config.algorithm == "ppo" or not isinstance(config.rollout_steps, Default)
    if config.minibatch_size and has_num_envs and has_steps and step_count % config.minibatch_size:
        raise BilevelError(
            f"minibatch_size ({config.minibatch_size}) must divide "
            f"num_envs x rollout_steps ({step_count})."
        )
    if config.algorithm != "ppo" and has_num_envs and config.num_envs % config.group_size:
        raise BilevelError(
            f"group_size ({config.group_size}) must divide num_envs ({config.num_envs})."
        )
    if config.keep_thoughts and config.wean:
        raise BilevelError("keep_thoughts and wean contradict each other. Give only one of them.")
    needs_gae = config.prompt.reward == "environment" or config.method == "ucb"
    if needs_gae and config.prompt.estimator != "gae":
        raise BilevelError("With ucb, or the environment's reward, prompt.estimator must be gae.")
    return config


def update_config(config: Config, **changes: Any) -> Config:
    """Returns a validated copy with `changes`. A dotted name is a field of a nested config."""
    values = get_values(config, explicit_only=True)
    for name, value in changes.items():
        section, _, field = name.partition(".")
        is_nested = field and isinstance(values.get(section), dict)
        values |= {section: values[section] | {field: value}} if is_nested else {name: value}
    return parse_config(values)


def resolve_length(config: Config) -> Config:
    """Fills in `iterations`. If the method stops on success by default, it sets that stop too."""
    stop = config.stop_at_success
    if (
        stop is None
        and config.iterations is config.wean is None
        and METHODS[config.method].acts_alone
    ):
        stop = TARGET_SUCCESS_RATE
    return update_config(config, iterations=config.total_iterations, stop_at_success=stop)


def apply_defaults(config: Config, defaults: Mapping[str, Any]) -> Config:
    """Like `update_config`, but only for the options that are not set."""
    unset = (name for name in defaults if isinstance(attrgetter(name)(config), Default | None))
    return update_config(config, **{name: defaults[name] for name in unset})


@functools.cache  # Building it takes far longer than using it.
def _get_validator() -> pydantic.TypeAdapter[Config]:
    return pydantic.TypeAdapter(Config)


def is_table_path(thoughts: str | None) -> bool:
    """Returns whether the option `thoughts` is the path of a table."""
    return str(thoughts).lower().endswith(".toml")


def find_closest_option(name: str, cutoff: float = 0.6) -> str | None:
    """Returns the dotted option that `name` most resembles, if any does."""
    names = []
    for key, value in get_values(Config()).items():
        names += [key, *(f"{key}.{field}" for field in value)] if isinstance(value, dict) else [key]
    return next(iter(difflib.get_close_matches(name, names, n=1, cutoff=cutoff)), None)
