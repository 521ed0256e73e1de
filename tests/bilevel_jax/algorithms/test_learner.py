import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from bilevel_jax import Network, PolicyConfig, Prediction, Samples, ppo_policy
from bilevel_jax.algorithms.algorithm import apply_schedule
from bilevel_jax.algorithms.learner import Learner


@pytest.mark.parametrize("minibatch_size", [None, 2])
def test_an_update_favours_the_better_action_in_each_minibatch(minibatch_size):
    def predict(base_params, table, inputs):
        return Prediction(table[inputs], jnp.zeros(len(inputs)))

    network = Network(lambda key, base_params: jnp.zeros((8, 2)), None, predict)
    policy = ppo_policy(network, PolicyConfig(), epochs=3, minibatch_size=minibatch_size)
    inputs, key = np.arange(8), jax.random.key(0)
    advantages = np.where(inputs % 2, 1.0, -1.0)[:, None]
    old = Prediction(np.zeros((8, 2)), np.zeros(8))
    samples = Samples(inputs, old, np.zeros((8, 1), int), advantages, np.zeros(8))
    state, _ = jax.jit(policy.update)(key, (), policy.init(key, ()), samples)
    np.testing.assert_array_equal(np.sign(state.params[:, :1]), advantages)
    assert optax.tree.get(state.optimizer_state, "count") == 3 * 8 // (minibatch_size or 8)


def update_table(config, samples, table=((0.0, 0.0),), **options):
    """One step of SGD at the rate 1 from `table`. The untrained logits are 0 and ln 3."""
    network = Network(
        lambda key, base_params: jnp.log(jnp.array([[1.0, 3.0]])),
        None,
        lambda base_params, table, inputs: Prediction(table[inputs], jnp.zeros(len(inputs))),
    )
    policy, key = (
        Learner(lambda _: network, 1, optimizer=optax.sgd(1), **options)(config),
        jax.random.key(0),
    )
    state = policy.init(key, ())._replace(params=jnp.array(table))
    state, metrics = jax.jit(policy.update)(key, (), state, samples)
    return state.params, metrics


def build_samples(actions, advantages):
    zeros = np.zeros(len(actions), np.float32)
    fields = np.int32(actions)[:, None], np.float32(advantages)[:, None], zeros
    return Samples(np.int32(zeros), Prediction(np.zeros((len(zeros), 2)), zeros), *fields)


def test_the_kl_penalty_is_from_the_untrained_policy():
    """KL([1/2, 1/2] || [1/4, 3/4]) is ln(4/3) / 2. Its gradient in the logits is +-ln(3) / 4."""
    config = PolicyConfig(kl_weight=0.5, entropy_bonus=0.0)
    params, metrics = update_table(config, build_samples([0], [0]), has_kl_penalty=True)
    assert metrics["reference_kl"] == pytest.approx(np.log(4 / 3) / 2, rel=1e-5)
    assert metrics["loss"] == pytest.approx(np.log(4 / 3) / 4, rel=1e-5)
    np.testing.assert_allclose(params, [[-np.log(3) / 8, np.log(3) / 8]], 1e-5)


def test_padding_changes_neither_the_update_nor_the_metrics():
    config, padded = PolicyConfig(max_gradient_norm=9.0), build_samples([0, 1, 1, 0], [1, 3, 50, 7])
    padded = padded._replace(active_mask=np.bool([1, 1, 0, 0]))
    actual, expected = (update_table(config, s) for s in (padded, build_samples([0, 1], [1, 3])))
    np.testing.assert_allclose(actual[0], [[-0.5, 0.5]], 1e-6)
    np.testing.assert_equal(*jax.device_get((actual, expected)))


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [2, 2, 2]), ("linear", [2, 1.5, 0]), ("cosine", [2, 1 + 0.5**0.5, 0])],
)
def test_a_schedule_follows_the_progress(schedule, expected):
    config = PolicyConfig(learning_rate=2.0, schedule=schedule)
    rates = [apply_schedule(config, progress).learning_rate for progress in (0, 0.25, 1.5)]
    np.testing.assert_allclose(rates, expected, atol=1e-6)
