"""Groups of complete episodes, the history of actions and no thought, on both collectors."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bilevel_jax
from bilevel_jax import Parts, PolicyConfig, Prediction, build_uniform_policy
from bilevel_jax.presets import METHODS
from envs_jax import BLANK, ChainWorld
from tests.bilevel_jax.collectors.host.test_collector import ENVS, has_changed, write_table


@pytest.fixture
def collect(tiny_config):
    """Returns the algorithm, its weights, and the state and trajectory of its first rollout."""

    def collect_rollout(env, host, parts=Parts(), **options):  # noqa: B008
        options |= {"env": env, "env_options": {}, "host": host, "workers": 1, "epochs": 1}
        config = dataclasses.replace(tiny_config, **options)
        algorithm, base_params = bilevel_jax.build_algorithm(config, parts=parts)
        stack.callback(algorithm.close)
        state = jax.jit(algorithm.init_state)(jax.random.key(0), base_params)
        function = algorithm.collect_rollout if host else jax.jit(algorithm.collect_rollout)
        return algorithm, base_params, *jax.device_get(function(base_params, state))

    with contextlib.ExitStack() as stack:
        yield collect_rollout


@pytest.mark.parametrize("host", [False, True])
def test_a_group_shares_its_start_and_each_episode_is_complete(collect, host):
    policy = build_uniform_policy(2)._replace(
        read=lambda view: jnp.hstack([view.observation_history[-1], view.action_history]),
        predict=lambda *xs: Prediction(jnp.zeros((len(xs[2]), 2)), jnp.zeros(len(xs[2]))),
    )
    options = {"algorithm": "gigpo", "group_size": 4, "num_envs": 32, "action_history": 2}
    env, parts = ChainWorld(time_limit=5), Parts(action_policy=policy)
    algorithm, base_params, state, trajectory = collect(env, host, parts, method="gflan", **options)
    mask, done = trajectory.active_mask, trajectory.terminated | trajectory.truncated
    observations, past_actions = np.split(trajectory.action.inputs, 2, axis=-1)
    starts = observations[0].reshape(8, 4, 2)
    assert (starts == starts[:, :1]).all() and len(np.unique(starts[:, 0], axis=0)) > 1
    assert (done.sum(axis=0) == 1).all() and trajectory.terminated[:-1].any()
    np.testing.assert_array_equal(mask, np.arange(5)[:, None] <= done.argmax(axis=0))
    assert not trajectory.reward[~mask].any() and trajectory.reward[mask].all()

    recorded, expected = trajectory.observations[mask], observations[mask]
    np.testing.assert_array_equal(*((x[:, None] == x).all(-1) for x in (recorded, expected)))
    actions = np.pad(trajectory.action.action_index, ((2, 0), (0, 0)), constant_values=BLANK)
    np.testing.assert_array_equal(
        past_actions[mask], np.stack([actions[:5], actions[1:6]], -1)[mask]
    )
    _, metrics = algorithm.update_policies(base_params, state, trajectory)
    counts = [metrics[name] for name in ("steps_taken", "episodes_started", "episodes_finished")]
    assert counts == [mask.sum(), 32, 32]


@pytest.mark.parametrize("host", [False, True])
def test_an_episode_keeps_a_confident_choice_and_the_last_choice_has_no_thought(collect, host):
    policy = build_uniform_policy(2)._replace(  # It is confident with a thought, and only then.
        read=lambda view: view.thought[0] != BLANK,
        predict=lambda *xs: Prediction(99.0 * xs[2][:, None] * jnp.arange(2), 0.0 * xs[2]),
    )
    prompt = bilevel_jax.PromptConfig(temperature=1e9)  # All choices are equally probable.
    options = {"num_envs": 64, "rollout_steps": 8, "prompt": prompt}
    *_, trajectory = collect(ChainWorld(time_limit=2), host, Parts(action_policy=policy), **options)
    choices, continues = trajectory.prompt.action_index, trajectory.episode_length[1:] == 2
    np.testing.assert_array_equal(trajectory.has_thought, choices != 4)
    np.testing.assert_array_equal(trajectory.tried_logits[0, 0, :, 1], [99, 99, 99, 99, 0])
    is_same, was_confident = choices[1:] == choices[:-1], choices[:-1] != 4
    assert is_same[continues & was_confident].all()
    assert is_same[continues & ~was_confident].mean() == pytest.approx(0.5 + 0.5 / 5, abs=0.2)
    assert is_same[~continues].mean() == pytest.approx(1 / 5, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["device", "gymnasium"])
@pytest.mark.parametrize(("index", "method"), list(enumerate(METHODS)))
def test_every_method_learns_from_groups_with_a_kl_penalty(collect, tmp_path, index, method, kind):
    host, kind = kind != "device", kind.replace("device", "jittable")
    is_direct = method == "direct-prompt"
    algorithm, base_params, first, trajectory = collect(
        ENVS[kind],
        host,
        method=method,
        thoughts=write_table(tmp_path, kind, ["Where?"], True) if is_direct else None,
        algorithm=("grpo", "rloo", "gigpo")[index % 3],
        action_history=1,
        action=PolicyConfig(kl_weight=0.1, schedule="cosine"),
    )
    update = algorithm.update_policies if host else jax.jit(algorithm.update_policies)
    state, metrics = update(base_params, first, trajectory)
    assert has_changed(first.action, state.action)
    assert np.isfinite(metrics["action_loss"]) and metrics["action_reference_kl"] >= -1e-6
