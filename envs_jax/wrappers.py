"""Functions from an environment to another. They compose in any order."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from envs_jax.common.errors import EnvError
from envs_jax.environment import Environment, Outcome, World
from envs_jax.phrases import ThoughtSource


class Wrapper(Environment):
    """Forwards every member of `Environment` to `env`, unless a subclass defines it.

    A subclass whose world contains more than the world of `env` overrides `inner`.
    """

    def __init__(self, env: Environment) -> None:
        self.env = env
        for name in inspect.get_annotations(Environment):
            if not self._overrides(name):
                setattr(self, name, getattr(env, name))
        if (expert := env.expert_action) and not self._overrides("expert_action"):
            self.expert_action = lambda world: expert(self.inner(world))

    def inner(self, world: World) -> World:
        """Returns the world of `env`."""
        return world

    def get_base_world(self, world: World) -> World:
        """Returns the world of the environment under all wrappers."""
        world = self.inner(world)
        return self.env.get_base_world(world) if isinstance(self.env, Wrapper) else world

    def start(self, key: Array) -> World:
        return self.env.start(key)

    def with_levels(self, first: ArrayLike, count: ArrayLike = 1) -> Self:
        selected = copy.copy(self)
        selected.env = self.env.with_levels(first, count)
        return selected

    def transition(self, key: Array, world: World, action: Array) -> Outcome:
        return self.env.transition(key, world, action)

    def describe(self, world: World) -> Array:
        return self.env.describe(self.inner(world))

    def thought_sources(self) -> dict[str, ThoughtSource]:
        sources = self.env.thought_sources()
        return {name: source.map_world(self.inner) for name, source in sources.items()}

    def _overrides(self, name: str) -> bool:
        subclasses = (cls for cls in type(self).__mro__ if cls not in (Wrapper, Environment))
        return any(name in vars(cls) for cls in subclasses)


def _build_forwarding_method(method: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a method of `Wrapper` that calls `method` of `env`, on the inner world or state."""
    name, signature = method.__name__, inspect.signature(method)
    base_name = {"text": "describe", "render": "draw", "image": "draw"}.get(name, name)

    @functools.wraps(method)
    def forward(self: Wrapper, *args: Any, **kwargs: Any) -> Any:
        # These three are derived from another method, so they follow a subclass that changes it.
        changes_phrases = name == "text" and self.phrases is not self.env.phrases
        if changes_phrases or (base_name != name and self._overrides(base_name)):
            return method(self, *args, **kwargs)
        arguments = signature.bind(self, *args, **kwargs).arguments
        if "world" in arguments:
            arguments["world"] = self.inner(arguments["world"])
        if state := arguments.get("state"):
            arguments["state"] = state._replace(world=self.inner(state.world))
        return getattr(self.env, name)(*list(arguments.values())[1:])

    return forward


for _name, _method in inspect.getmembers(Environment, inspect.isfunction):
    if _name[0] != "_" and _name not in vars(Wrapper) and not hasattr(_method, "__final__"):
        setattr(Wrapper, _name, _build_forwarding_method(_method))


def transform_reward(env: Environment, transform: Callable[[Array], ArrayLike]) -> Environment:
    """Replaces each step's reward by `transform(reward)`."""

    class TransformReward(Wrapper):
        def transition(self, key: Array, world: World, action: Array) -> Outcome:
            outcome = env.transition(key, world, action)
            return outcome._replace(reward=transform(jnp.asarray(outcome.reward, jnp.float32)))

    return TransformReward(env)


def mask_actions(env: Environment, mask: Callable[[World], ArrayLike]) -> Environment:
    """Allows only the actions in `mask(world)`, where `world` is the unwrapped environment's."""

    class MaskActions(Wrapper):
        def valid_actions(self, world: World) -> Array:
            return env.valid_actions(world) & jnp.asarray(mask(self.get_base_world(world)), bool)

    return MaskActions(env)


class Sticky(NamedTuple):
    """A `world`, and the last executed `action` `[]`, which is -1 at the start."""

    world: World
    action: Array


def sticky_actions(env: Environment, probability: float = 0.25) -> Environment:
    """Repeats the previous action with the given `probability` (Machado et al., 2018)."""
    if not 0 <= probability <= 1:
        raise EnvError(f"probability must be from 0 to 1, not {probability}.")

    class StickyActions(Wrapper):
        def inner(self, world: Sticky) -> World:
            return world.world

        def start(self, key: Array) -> Sticky:
            return Sticky(self.env.start(key), jnp.int32(-1))

        def transition(self, key: Array, world: Sticky, action: Array) -> Outcome:
            repeat_key, key = jax.random.split(key)
            repeats = jax.random.bernoulli(repeat_key, probability) & (world.action >= 0)
            action = jnp.where(repeats, world.action, action).astype(jnp.int32)
            outcome = env.transition(key, world.world, action)
            return outcome._replace(world=Sticky(outcome.world, action))

    return StickyActions(env)
