"""`Parts`: the objects of a user that replace those which a config names."""

from typing import NamedTuple

import optax

from bilevel_jax.algorithms.advantages import AdvantageEstimator
from bilevel_jax.algorithms.losses import Loss
from bilevel_jax.policies.policy import Policy
from envs_jax import ThoughtSource


class Parts(NamedTuple):
    """Your own parts, which replace the config's. All but the first two are for actions.

    `optimizer` replaces Adam. `schedule` gives Adam's learning rate at each gradient step.
    """

    prompt_policy: Policy | None = None
    thoughts: ThoughtSource | None = None
    action_policy: Policy | None = None
    advantage_estimator: AdvantageEstimator | None = None
    loss: Loss | None = None
    optimizer: optax.GradientTransformation | None = None
    schedule: optax.Schedule | None = None

    def list_names(self) -> list[str]:
        return [name for name, part in self._asdict().items() if part is not None]


NO_PARTS = Parts()
LEARNING_PARTS = "advantage_estimator", "loss", "optimizer", "schedule"  # Acting needs none.
