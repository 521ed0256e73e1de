import itertools
import random

import jax.numpy as jnp
import numpy as np
import pytest

import envs_jax
from envs_jax import Outcome


class Counter(envs_jax.Environment):
    actions = ("wait", "count")
    phrases = (("zero", "one", "two"),)
    time_limit = 9

    def start(self, key):
        return {"count": 0}

    def transition(self, key, world, action):
        count = world["count"] + action
        return Outcome({"count": count}, 0, count == 2, count == 2)

    def describe(self, world):
        return jnp.array([world["count"]])


def transition_in_place(self, key, world, action):
    world["count"] += action
    return Outcome(world, 0, False, False)


def replace_outcome(**changes):
    return lambda *arguments: Counter.transition(*arguments)._replace(**changes)


RNG, CALL_COUNTER = random.Random(0), itertools.count()
SHORT_SOURCE = envs_jax.ThoughtSource([["Go."]], lambda key, world, *_: world["count"][None])


def test_python_and_numpy_numbers_are_accepted():
    envs_jax.check_env(Counter(), episodes=np.int64(4), steps=np.float32(9))
    state, _ = Counter().reset(None)
    assert not state.world["count"].weak_type


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"phrases": ["zero", "one"]}, "a list of slots"),
        ({"actions": ("wait", "wait")}, "distinct strings"),
        ({"questions": "Why?"}, "needs a comma"),
        ({"phrases": [["zero", "one"]]}, "index 2 for slot 0, but there are only 2"),
        ({"describe": lambda self, world: world["count"]}, r"shape \[1\], not int32\[\]"),
        ({"describe": lambda self, world: jnp.zeros(1)}, "must return integer"),
        ({"describe": lambda self, world: [world["count"]]}, "must return one array"),
        ({"describe": lambda self, world: jnp.array([1 if world["count"] else 0])}, "jnp.where"),
        ({"describe": lambda self, world: np.arange(3)[world["count"], None]}, "jnp.asarray"),
        ({"start": lambda self, key: {"count": RNG.randrange(2)}}, "`start` is not pure"),
        (
            {"describe": lambda self, world: np.array([next(CALL_COUNTER)])},
            "`describe` is not pure",
        ),
        ({"transition": transition_in_place}, "changes the world in place"),
        ({"transition": lambda *arguments: (0, 0, 0, 0)}, "must return Outcome"),
        (
            {"transition": replace_outcome(world={"count": 0.5})},
            r"\['count'\] is int32\[\] after `start`",
        ),
        (
            {"transition": replace_outcome(world={"count": jnp.zeros(2, int)})},
            r"but int32\[2\] after",
        ),
        ({"transition": replace_outcome(world={"total": 0})}, "one structure"),
        (
            {"transition": replace_outcome(reward=jnp.zeros(1))},
            "`reward` of `transition` must be a scalar",
        ),
        ({"transition": replace_outcome(reward=jnp.nan)}, "not finite"),
        ({"valid_actions": lambda self, world: jnp.zeros(2, bool)}, "allowed no action"),
        ({"valid_actions": lambda self, world: jnp.ones(3, bool)}, r"shape \[2\]"),
        ({"expert_action": lambda self, world: world["count"]}, "`expert_action` gave the index 2"),
        ({"situations": ["Any."]}, "must define `situation`"),
        (
            {"thought_sources": lambda self: {"guide": SHORT_SOURCE}},
            "`think of guide` gave the index 1",
        ),
    ],
)
def test_an_interface_violation_is_reported(members, message):
    with pytest.raises(envs_jax.EnvError, match=message):
        envs_jax.check_env(type("Invalid", (Counter,), members)())


def test_an_out_of_range_thought_index_is_reported():
    source = envs_jax.thoughts_by_question((["Zero.", "One."], lambda world: world["count"]))
    table = envs_jax.thought_table([["Zero."], ["One."]], lambda world: world["count"])
    for invalid_source in (source, table):
        members = {
            "thought_sources": lambda self, invalid_source=invalid_source: {
                "expert": invalid_source
            }
        }
        with pytest.raises(envs_jax.EnvError, match="`think of expert`"):
            envs_jax.check_env(type("Invalid", (Counter,), members)())
