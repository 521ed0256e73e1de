"""The paper's methods: the policies that each one uses, and its default options."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

MethodName = Literal[
    "bilevel",
    "bilevel-paper",
    "gflan",
    "vanilla-ppo",
    "random",
    "ucb",
    "env-reward",
    "symbolic",
    "direct-prompt",
]


class Method(NamedTuple):
    """A method.

    Attributes:
      prompt_policy: with `direct`, the LLM has chosen each situation's question. With `none`,
        there are no thoughts either.
      action_policy: the type of the action policy.
      iterations: the default length of a run.
      acts_alone: whether a default run trains the action policy until it succeeds with no thoughts.
      action: the action policy's options that differ from `PolicyConfig`'s defaults.
      prompt: the same for the prompt policy.
    """

    prompt_policy: Literal["language", "random", "ucb", "direct", "none"] = "language"
    action_policy: Literal["language", "mlp"] = "language"
    iterations: int = 200
    acts_alone: bool = False
    action: Mapping[str, Any] = {}
    prompt: Mapping[str, Any] = {}


PLAIN_PPO = {
    "learning_rate": 3e-4,
    "adam_epsilon": 1e-8,
    "advantage_floor": 1e-8,
    "entropy_bonus": 0.01,
    "temperature": 1.0,
    "discount": 0.95,
    "value_weight": 0.5,
    "value_gain": 1.0,
    "value_trains_adapter": True,
}
LOW_ADVANTAGE_FLOOR = {"advantage_floor": 0.05}
MLP = {"learning_rate": 3e-3, "adam_epsilon": 1e-5, "entropy_bonus": 0.01, "value_weight": 0.5}

METHODS: Mapping[str, Method] = {
    "bilevel": Method(acts_alone=True),
    "bilevel-paper": Method(
        iterations=50, action=PLAIN_PPO, prompt=PLAIN_PPO | {"estimator": "gae"}
    ),
    "gflan": Method(prompt_policy="none", iterations=100, action=LOW_ADVANTAGE_FLOOR),
    "vanilla-ppo": Method(prompt_policy="none", action_policy="mlp", iterations=200, action=MLP),
    "random": Method(prompt_policy="random", iterations=50, action={"entropy_bonus": 0.03}),
    # Without a discount, a step's return is its reward, which is what a bandit learns from.
    "ucb": Method(
        prompt_policy="ucb",
        iterations=50,
        action=LOW_ADVANTAGE_FLOOR,
        prompt={"estimator": "gae", "discount": 0.0},
    ),
    "env-reward": Method(
        iterations=50, prompt={"estimator": "gae", "reward": "environment", "discount": 0.95}
    ),
    "symbolic": Method(
        action_policy="mlp",
        iterations=100,
        action=MLP,
        prompt={"estimator": "expected", "entropy_bonus": 0.3},
    ),
    "direct-prompt": Method(prompt_policy="direct", iterations=100, action=LOW_ADVANTAGE_FLOOR),
}


SPEEDUP_OPTION = "prompt.distillation_speedup"  # Small minibatches are too noisy for a speedup.
# For an environment with levels. Its inputs seldom repeat, so each costs a pass of the model.
LEVEL_DEFAULTS: Mapping[str, Any] = {"num_envs": 32, "epochs": 1, SPEEDUP_OPTION: 1.0}
LEVEL_MINIBATCH_SIZE = 32


def get_policy_defaults(method_name: Any) -> dict[str, Mapping[str, Any]]:
    """Returns each policy's options. `parse_config` refuses an unknown `method_name`."""
    method = METHODS.get(str(method_name), METHODS["bilevel"])
    return {"action": method.action, "prompt": method.prompt}
