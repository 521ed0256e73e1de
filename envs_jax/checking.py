"""`check_env`: finds the errors that JAX would hide or report obscurely."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from envs_jax.common.errors import EnvError
from envs_jax.environment import SPLITS, TRAIN, Environment, Outcome, State
from envs_jax.factories import convert_numeric_attributes
from envs_jax.levels import to_byte_rows
from envs_jax.phrases import BLANK, Phrases

TRACE_COUNT = 8  # An impure binary choice goes undetected with probability 1/128.
SAMPLED_STARTS = 1024
CONTROL_FLOW_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def check_env(env: Environment, episodes: int = 64, steps: int = 200) -> None:
    """Raises an `EnvError` that names the cause if the environment violates the interface.

    It traces each function, and then takes `steps` random steps in `episodes` environments.
    """
    check_attributes(env)
    key, question_count = jax.random.key(0), max(len(env.questions), 1)
    world = _trace_function("start", env.start, key)
    outcome = _trace_function("transition", env.transition, key, world, jnp.int32(0))
    if not isinstance(outcome, Outcome):
        raise EnvError("`transition` must return Outcome(world, reward, terminated, success).")
    for name in Outcome._fields[1:]:
        if shape := getattr(outcome, name).shape:
            raise EnvError(f"The `{name}` of `transition` must be a scalar, not of shape {shape}.")
    _check_stable_types(world, outcome.world)

    # For each function that returns indices: the function, the minimum and the upper bounds.
    index_specs: dict[str, tuple[Callable[[Any], Any], int, Any]] = {
        "describe": (env.describe, BLANK, [len(slot) for slot in env.phrases])
    }
    if env.situations:
        index_specs["situation"] = env.situation, 0, len(env.situations)
    if env.expert_action:
        index_specs["expert_action"] = env.expert_action, 0, len(env.actions)
    for name, source in env.thought_sources().items():
        _check_phrases(f"The phrases of the thought source {name!r}", source.phrases)
        sizes = [len(slot) for slot in source.phrases]
        think = functools.partial(_think_for_all_questions, source.think, question_count)
        index_specs[f"think of {name}"] = think, BLANK, [sizes] * question_count
    for name, (function, _, bounds) in index_specs.items():
        _check_array(name, _trace_function(name, function, world), np.shape(bounds), jnp.integer)
    mask = _trace_function("valid_actions", env.valid_actions, world)
    _check_array("valid_actions", mask, (len(env.actions),), jnp.bool)
    symbolic = _trace_function("symbolic", env.symbolic, world)
    _check_array("symbolic", symbolic, (np.size(symbolic),), jnp.floating)

    def observe(world: Any) -> tuple[dict[str, Array], Array]:
        values = {name: function(world) for name, (function, _, _) in index_specs.items()}
        return values, env.valid_actions(world).any()

    rollout = functools.partial(_run_rollout, env, observe, int(steps))
    results = jax.jit(jax.vmap(rollout))(jax.random.split(key, int(episodes)))
    (values, has_action), rewards, done = jax.device_get(results)
    for name, (_, minimum, bounds) in index_specs.items():
        _check_range(name, values[name], minimum, bounds)
    if not np.isfinite(rewards).all():
        raise EnvError("`transition` returned a reward that is not finite.")
    if not np.all(has_action | done):
        raise EnvError("`valid_actions` allowed no action in an episode that was not done.")
    if env.get_splits():
        _check_splits(env)


def check_attributes(env: Environment) -> None:
    """Runs the checks that need no tracing, and converts NumPy numbers to Python's."""
    for attribute in ("actions", "phrases", "time_limit"):
        if not hasattr(env, attribute):
            raise EnvError(f"{type(env).__name__} must set `{attribute}`.")
    if not (_is_text_list(env.actions) and 0 < len(env.actions) == len(set(env.actions))):
        raise EnvError("`actions` must be a tuple of one or more distinct strings.")
    if not _is_text_list(env.questions):
        raise EnvError('`questions` must be a tuple of strings; one needs a comma: ("Why?",).')
    _check_phrases("`phrases`", env.phrases)
    convert_numeric_attributes(env)
    if env.time_limit < 1:
        raise EnvError(f"time_limit must be at least 1, not {env.time_limit}.")
    if not env.reward_scale > 0:
        raise EnvError(f"reward_scale must be positive, not {env.reward_scale}.")


def _check_splits(env: Environment) -> None:
    """Compares the initial worlds of all levels, from one key, and those of a plain `start`."""
    splits, key = env.get_splits(), jax.random.key(0)
    if tuple(splits) != SPLITS:
        raise EnvError(f"`get_splits` must have the keys {SPLITS}, not {tuple(splits)}.")
    indices = np.concatenate([np.array(splits[name], np.int32) for name in SPLITS[:-1]])
    rows = iter(to_byte_rows(jax.jit(jax.vmap(lambda i: env.with_levels(i).start(key)))(indices)))
    worlds = {name: set(itertools.islice(rows, len(splits[name]))) for name in SPLITS[:-1]}
    if splits[TRAIN]:
        keys = jax.random.split(key, SAMPLED_STARTS)
        worlds[TRAIN].update(to_byte_rows(jax.jit(jax.vmap(env.start))(keys)))
    for one, other in itertools.combinations(worlds, 2):
        if count := len(worlds[one] & worlds[other]):
            raise EnvError(
                f"The splits {one} and {other} share {count} initial worlds. `start` must use the "
                "level of `super().start(key)`, or in a wrapper that of `self.env.start(key)`."
            )


def _is_text_list(texts: Any) -> bool:
    is_sequence = isinstance(texts, Sequence) and not isinstance(texts, str)
    return is_sequence and all(isinstance(text, str) for text in texts)


def _check_phrases(name: str, phrases: Phrases) -> None:
    if not (isinstance(phrases, Sequence) and all(map(_is_text_list, phrases)) and all(phrases)):
        raise EnvError(
            f"{name} must be a list of slots, each a list of one or more strings: "
            '[["It is dark.", "It is light."], ["You have a key."]].'
        )


def _trace_function(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns the output shapes of `function`, which must be traceable and pure."""

    def call(*arguments: Any) -> Any:
        leaf_ids = [id(leaf) for leaf in jax.tree.leaves(arguments)]
        result = function(*arguments)
        if leaf_ids != [id(leaf) for leaf in jax.tree.leaves(arguments)]:
            raise EnvError(f"`{name}` changes the world in place. Build a new one instead.")
        return jax.tree.map(jnp.asarray, result)

    programs = set()
    for _ in range(TRACE_COUNT):
        try:  # A new function each time, or JAX would reuse its trace.
            program, shapes = jax.make_jaxpr(lambda *a: call(*a), return_shape=True)(*arguments)
        except EnvError:
            raise
        except Exception as error:  # Whatever the user's code raises.
            cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
            suggestion = isinstance(error, CONTROL_FLOW_ERRORS) * (
                " Under jit, use jnp.where for `if`, & | ~ for `and`, `or`, `not`, "
                "and jnp.asarray(table)[index] for a list or a NumPy array."
            )
            raise EnvError(f"`{name}` fails when it is traced ({cause}){suggestion}") from error
        text = re.sub(r"0x[0-9a-f]+", "", str(program))
        programs.add((text, *map(_to_bytes, program.consts)))
    if len(programs) > 1:
        raise EnvError(
            f"`{name}` is not pure: it differs from call to call, and jit would freeze the first. "
            "Sample from the key with jax.random, and keep mutable state in the world."
        )
    return shapes


def _to_bytes(array: Any) -> bytes:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()


def _check_stable_types(initial: Any, stepped: Any) -> None:
    """Checks that a step preserves the world's types, as `scan` and a single trace require."""
    before, after = (str(jax.tree.structure(world)) for world in (initial, stepped))
    if before != after:
        raise EnvError(
            f"`start` and `transition` must return one structure, not {before} and {after}."
        )
    leaves = zip(jax.tree.leaves_with_path(initial), jax.tree.leaves(stepped), strict=True)
    for (path, old), new in leaves:
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise EnvError(
                f"world{jax.tree_util.keystr(path)} is {old.dtype}{list(old.shape)} after `start` "
                f"but {new.dtype}{list(new.shape)} after `transition`, so a step would be traced "
                "again. Give it one shape and dtype in both."
            )


def _check_array(name: str, actual: Any, shape: tuple[int, ...], dtype: Any) -> None:
    if not isinstance(actual, jax.ShapeDtypeStruct):
        raise EnvError(f"`{name}` must return one array. Wrap its values in jnp.array([...]).")
    if actual.shape != shape or not jnp.issubdtype(actual.dtype, dtype):
        raise EnvError(
            f"`{name}` must return {dtype.__name__} values of shape {list(shape)}, "
            f"not {actual.dtype}{list(actual.shape)}."
        )


def _check_range(name: str, values: np.ndarray, minimum: int, bounds: Any) -> None:
    if len(invalid := np.argwhere((values < minimum) | (values >= np.array(bounds)))):
        index = tuple(invalid[0])
        if values[index] == np.iinfo(np.int32).min:  # The fill value of `jnp.take`.
            raise EnvError(f"`{name}` selected an index beyond the end of its texts.")
        bound = np.broadcast_to(bounds, values.shape)[index]
        slot = f" for slot {index[-1]}" if np.ndim(bounds) else ""
        raise EnvError(
            f"`{name}` gave the index {values[index]}{slot}, but there are only {bound} texts to "
            "select from. Add texts or fix the index, which must be valid in a terminal world too."
        )


def _think_for_all_questions(think: Callable[..., Array], question_count: int, world: Any) -> Array:
    batched_think = jax.vmap(think, (None, None, 0, None))
    return batched_think(jax.random.key(0), world, jnp.arange(question_count), jnp.float32(0))


def _run_rollout(env: Environment, observe: Callable[[Any], Any], steps: int, key: Array) -> Any:
    """Applies `observe` to each world of a random rollout, initial and terminal ones included."""

    def step(carry: tuple[State, Array], key: Array) -> tuple[tuple[State, Array], Any]:
        state, done = carry
        action_key, step_key, reset_key = jax.random.split(key, 3)
        action = jax.random.categorical(action_key, jnp.log(env.valid_actions(state.world)))
        next_state, timestep = env.step(step_key, state, action)
        outputs = observe(state.world), jnp.where(done, 0, timestep.reward), done
        reset_state = env.reset(reset_key)[0]
        state = jax.tree.map(lambda new, old: jnp.where(done, new, old), reset_state, next_state)
        return (state, timestep.done & ~done), outputs

    start_key, key = jax.random.split(key)
    carry = env.reset(start_key)[0], jnp.bool(False)
    return jax.lax.scan(step, carry, jax.random.split(key, steps))[1]
