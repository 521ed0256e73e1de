"""A jittable environment in a worker process."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax

from envs_jax.environment import Environment
from envs_jax.gymnasium_env import GymnasiumEnv


class StateReportingEnv(GymnasiumEnv):
    """Lets the worker send the state too, so that the trainer can run pure functions on it."""

    def get_state_leaves(self) -> list[Any]:
        return jax.device_get(jax.tree.leaves(self.state))


def build_worker_env(build_env: Callable[[], Environment]) -> StateReportingEnv:
    return copy.copy(_build_adapter(build_env))  # A worker's copies share the compiled functions.


@functools.cache
def _build_adapter(build_env: Callable[[], Environment]) -> StateReportingEnv:
    return StateReportingEnv(build_env())
