"""The keys of a checkpoint.

No key is derived from a field's name, so the code's records can be renamed freely. A change to a
key needs a new `FORMAT_VERSION`, a migration and a stored run in the tests.
"""

import collections
import dataclasses
from typing import Any

import jax

from bilevel_jax.algorithms.learner import LearnerState
from bilevel_jax.algorithms.rewards import RewardRange
from bilevel_jax.algorithms.trust import Trust
from bilevel_jax.collectors.agent import Episodes
from bilevel_jax.collectors.host.histories import ActionHistories
from bilevel_jax.policies.bandit import BanditState
from bilevel_jax.policies.language import LanguageParams
from bilevel_jax.runs.progress import TrainingProgress
from bilevel_jax.types import PyTree, TrainState
from envs_jax import State

# The keys of each record's fields, by position. An environment's world and a user's own policy
# are stored under their own field names.
# Of `TrainState`, only these first fields are stored.
STATE_KEYS = ("prompt", "action", "episodes", "key", "reward_range", "trust")
RECORD_KEYS: dict[type, tuple[str, ...]] = {
    LearnerState: ("params", "optimizer"),
    LanguageParams: ("adapter", "value_head", "bias"),
    BanditState: ("pulls", "rewards"),
    Episodes: ("state", "window", "prompt_return", "actions", "choice_noise"),
    RewardRange: ("lowest", "highest"),
    Trust: ("logits", "agreement_sums", "solved", "statistics"),
    State: ("world", "steps", "episode_return"),
    ActionHistories: ("seeds", "choices", "prompt_return"),
}
QUESTION_BIAS_KEY = "prompt.params.bias"
PROGRESS_KEYS = (
    *("iteration", "env_steps", "episodes", "wall_seconds", "episodes_to_95", "seconds_to_95"),
    *("reached_stop", "evaluation_cost", "token_sums", "untrained", "latest"),
)


def list_array_keys(state: TrainState) -> list[str]:
    """Returns the keys of the first leaves of `state`. The others are not stored."""

    def to_dicts(tree: PyTree) -> PyTree:
        def convert(node: Any) -> Any:
            if keys := RECORD_KEYS.get(type(node)):
                return collections.OrderedDict(zip(keys, map(to_dicts, node), strict=True))
            return node

        return jax.tree.map(convert, tree, is_leaf=lambda node: type(node) in RECORD_KEYS)

    named = to_dicts(collections.OrderedDict(zip(STATE_KEYS, state, strict=False)))
    paths = (path for path, _ in jax.tree.leaves_with_path(named))
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]


def encode_progress(progress: TrainingProgress) -> dict[str, Any]:
    return dict(zip(PROGRESS_KEYS, dataclasses.astuple(progress), strict=True))


def decode_progress(values: dict[str, Any]) -> TrainingProgress:
    return TrainingProgress(*(values[key] for key in PROGRESS_KEYS))
