"""The interface of an environment, and the bookkeeping that all of them share."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from envs_jax import rendering
from envs_jax.common.errors import EnvError, suggest_closest
from envs_jax.phrases import Phrases, ThoughtSource, join_phrases

type World = Any  # The environment-specific part of a state: any pytree of arrays.

# The last split has the levels of the other three.
SPLITS = TRAIN, VALIDATION, TEST, ALL = "train", "validation", "test", "all"
STEP_STREAM = np.uint32(2**32 - 1)  # Above any index that a reset derives from its key.


class Outcome(NamedTuple):
    """The result of `transition`. All fields except `world` are scalars."""

    world: World
    reward: ArrayLike
    terminated: ArrayLike
    success: ArrayLike


class State(NamedTuple):
    """A world, with its episode's number of steps `[]` and sum of rewards `[]` so far."""

    world: World
    steps: ArrayLike = np.int32(0)
    episode_return: ArrayLike = np.float32(0)


class TimeStep(NamedTuple):
    """The result of a reset or a step.

    Attributes:
      observation: `[slots]` indices into the environment's phrases, for the next action.
      reward: `[]` float32.
      terminated: `[]` whether the rules ended the episode.
      truncated: `[]` whether the time limit ended it, and the rules did not.
      success: `[]` whether this step solved the task.
      last_observation: `[slots]` the step's result. It differs from `observation` only where
        `step_and_reset` has started a new episode.
      episode_length: `[]` the steps of the episode, including this one.
      episode_return: `[]` the sum of their rewards.
    """

    observation: Array
    reward: Array
    terminated: Array
    truncated: Array
    success: Array
    last_observation: Array
    episode_length: Array
    episode_return: Array

    @property
    def done(self) -> Array:
        return self.terminated | self.truncated


def get_split(splits: Mapping[str, range], name: str) -> range:
    """Returns the indices of the levels in the split `name`, which must have some."""
    if not splits:
        raise EnvError(f"This environment has no levels, and so no split {name!r}.")
    if name not in splits:
        raise EnvError(f"Unknown split {name!r}.{suggest_closest(name, splits)}")
    if not splits[name]:
        raise EnvError(
            f"None of the {len(splits[ALL])} levels is in the split {name!r}. A hash assigns "
            "about 80% of them to train, and 10% each to validation and test, so give more levels."
        )
    return splits[name]


class Environment(abc.ABC):
    """A text environment of pure functions, each written for one world; callers `vmap` them.

    A subclass sets the first three attributes and implements `start`, `transition` and `describe`.
    The rest is optional. The arguments of its constructor are its options.

    Attributes:
      actions: the text of each action.
      phrases: the slots of an observation.
      time_limit: the number of steps after which an episode is truncated.
      task: the goal and the rules, for a reader who knows nothing else.
      action_request: the text that asks a model for an action.
      questions: the questions that a prompt policy chooses from.
      history: the default number of previous observations in a prompt policy's input.
      default_action_history: the same for an action policy, which also reads their actions.
      situations: the text of each class of observations that share their stored thoughts.
      expert_action: a function from a world to a best action, if the environment has one.
      reward_scale: the divisor of rewards, for a trainer that does not normalise them.
      version: incremented whenever the rules or the texts change.
      compatible_versions: the earlier versions whose stored runs and thought tables still open.
    """

    actions: tuple[str, ...]
    phrases: Phrases
    time_limit: int
    task: str = ""
    action_request: str = "Question: what should you choose?"
    questions: tuple[str, ...] = ()
    history: int = 0
    default_action_history: int = 0
    situations: Sequence[str] = ()
    expert_action: Callable[[World], Array] | None = None
    reward_scale: float = 1.0
    version: int = 1
    compatible_versions: tuple[int, ...] = ()

    @abc.abstractmethod
    def start(self, key: Array) -> World:
        """Returns the initial world of an episode."""

    @abc.abstractmethod
    def transition(self, key: Array, world: World, action: Array) -> Outcome:
        """Applies `action` to `world`."""

    @abc.abstractmethod
    def describe(self, world: World) -> Array:
        """Returns the observation: `[slots]` indices into `phrases`."""

    def symbolic(self, world: World) -> Array:
        """Returns the observation as float32 `[features]`: by default each slot, one-hot."""
        pairs = zip(self.describe(world), self.phrases, strict=True)
        return jnp.concatenate([jax.nn.one_hot(index, len(slot)) for index, slot in pairs])

    def situation(self, world: World) -> Array:
        """Returns the index `[]` of the observation's class in `situations`."""
        raise EnvError(f"{type(self).__name__} must define `situation` to have situations.")

    def valid_actions(self, world: World) -> Array:
        """Returns the mask `[len(actions)]` of the actions that the agent may choose."""
        return jnp.ones(len(self.actions), bool)

    def is_out_of_time(self, world: World) -> ArrayLike:
        """Returns `[]` whether a limit that depends on the level truncates the episode."""
        return False

    def get_splits(self) -> Mapping[str, range]:
        """Returns the indices of the levels in each of `SPLITS`, or nothing if there are none."""
        return {}

    def with_levels(self, first: ArrayLike, count: ArrayLike = 1) -> Self:
        """Returns a copy that starts from one of `count` consecutive levels. Both may be traced."""
        return self

    def thought_sources(self) -> Mapping[str, ThoughtSource]:
        """Returns the environment's reasoners by name. The first is the default."""
        return {}

    def draw(self, world: World) -> rendering.Grid:
        """Returns rows of tiles that depict a world of NumPy arrays. Runs on the host."""
        return []

    def pinned_options(self) -> dict[str, Any]:
        """Returns the options that may name a file, with the file's content inlined."""
        return {}

    def variation(self, generator: np.random.Generator) -> dict[str, Any]:
        """Returns options for another task of the same kind, such as another map."""
        return {}

    @final
    def with_split(self, split: str) -> Self:
        """Returns a copy that starts from the levels of `split`."""
        indices = get_split(self.get_splits(), split)
        return self.with_levels(indices.start, len(indices))

    @final
    def reset(self, key: Array) -> tuple[State, TimeStep]:
        """Starts an episode."""
        return self._build_timestep(Outcome(self.start(key), 0, False, False), 0, 0)

    @final
    def step(self, key: Array, state: State, action: ArrayLike) -> tuple[State, TimeStep]:
        """Takes one action. It does not reset an episode that ends."""
        outcome = self.transition(key, state.world, jnp.asarray(action, jnp.int32))
        return self._build_timestep(outcome, state.steps + 1, state.episode_return)

    @final
    def step_and_reset(self, key: Array, state: State, action: ArrayLike) -> tuple[State, TimeStep]:
        """Like `step`, but where the episode ends, the state and `observation` are a new one's."""
        # Key derivation dominates a small world's cost. XLA removes `fold_in` if it is unused.
        state, timestep = self.step(jax.random.fold_in(key, STEP_STREAM), state, action)
        reset_state, _ = self.reset(key)
        state = jax.tree.map(
            lambda new, old: jnp.where(timestep.done, new, old), reset_state, state
        )
        return state, timestep._replace(observation=jnp.asarray(self.describe(state.world)))

    def text(self, state: State) -> str:
        """Returns the observation as text. Runs on the host."""
        return join_phrases(self.phrases, self.describe(state.world))

    def render(self, state: State) -> str:
        """Returns the world as terminal text, which may show unobserved state."""
        return rendering.render_text(self.draw(jax.device_get(state.world)))

    def image(self, state: State) -> np.ndarray:
        """Returns the world as an RGB image: uint8 `[height, width, 3]`."""
        return np.asarray(rendering.render_image(self.draw(jax.device_get(state.world))))

    @final
    def _build_timestep(
        self, outcome: Outcome, steps: ArrayLike, previous_return: ArrayLike
    ) -> tuple[State, TimeStep]:
        # Explicit dtypes drop JAX's weak types, which would make a caller trace twice.
        world = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), outcome.world)
        steps, reward = jnp.asarray(steps, jnp.int32), jnp.asarray(outcome.reward, jnp.float32)
        observation, total_reward = jnp.asarray(self.describe(world)), reward + previous_return
        terminated = jnp.asarray(outcome.terminated, bool)
        return State(world, steps, total_reward), TimeStep(
            observation=observation,
            reward=reward,
            terminated=terminated,
            truncated=((steps >= self.time_limit) | self.is_out_of_time(world)) & ~terminated,
            success=jnp.asarray(outcome.success, bool),
            last_observation=observation,
            episode_length=steps,
            episode_return=total_reward,
        )
