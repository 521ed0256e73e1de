"""Every method, part and thought source works on both kinds of environment in workers."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bilevel_jax
from bilevel_jax import BilevelError, Network, Parts, PolicyConfig, Prediction, PromptConfig
from bilevel_jax.algorithms.warm_start import generate_warm_start_batches
from bilevel_jax.collectors.collector import ActingMode
from bilevel_jax.policies.language import LanguageScorer
from bilevel_jax.presets import METHODS
from bilevel_jax.reasoners.table import ThoughtTable
from envs_jax import ThoughtSource
from envs_jax.tasks.frozen_lake import FrozenLake
from tests.bilevel_jax.collectors.host.text_envs import Counter, Door

KEY = jax.random.key(0)
ENVS = {"gymnasium": Door(), "jittable": FrozenLake(map="SG", time_limit=2)}
SITUATIONS = {"gymnasium": ["You are at a door."], "jittable": ENVS["jittable"].situations}


@pytest.fixture(params=ENVS)
def kind(request):
    return request.param


@pytest.fixture
def build(tiny_config, reuse_tiny_model):
    """Returns an algorithm on the host, its weights and its first state."""

    def build_on_host(env, method, parts=Parts(), **options):  # noqa: B008
        defaults = {"env_options": {}, "host": True, "workers": 1, "epochs": 1, "rollout_steps": 4}
        config = dataclasses.replace(tiny_config, env=env, method=method, **defaults | options)
        algorithm, base_params = bilevel_jax.build_algorithm(config, parts=parts)
        stack.callback(algorithm.close)
        return algorithm, base_params, jax.jit(algorithm.init_state)(KEY, base_params)

    with contextlib.ExitStack() as stack:
        yield build_on_host


def write_table(directory, kind, questions, is_direct=False):
    thoughts = {s: {q: f"Answer {n}." for n, q in enumerate(questions)} for s in SITUATIONS[kind]}
    principles = {} if is_direct else dict.fromkeys(questions, "")
    fields = {"task": ENVS[kind].task, "principles": principles, "thoughts": thoughts}
    path = directory / "thoughts.toml"
    path.write_text(ThoughtTable(env=kind, env_version=1, **fields).to_text())
    return str(path)


def has_changed(before, after):
    leaves = (jax.tree.leaves(getattr(state, "params", state)) for state in (before, after))
    return not all(map(np.array_equal, *leaves))


def play_steps(algorithm, base_params, state, count=8):
    episodes = algorithm.collector.play_episodes(
        map(jax.random.key, range(count)), base_params, state, ActingMode()
    )
    return [step for steps, _ in episodes for step in steps]


@pytest.mark.parametrize(
    "method",
    [pytest.param(m, marks=[pytest.mark.slow] * (m != "direct-prompt")) for m in METHODS],
)
def test_every_method_updates_its_policies(build, tiny_model, tmp_path, kind, method):
    prompt_policy = METHODS[method].prompt_policy
    table = write_table(tmp_path, kind, ["Where?"], True) if prompt_policy == "direct" else None
    algorithm, base_params, first = build(ENVS[kind], method, thoughts=table)
    state, trajectory = algorithm.collect_rollout(base_params, first)
    state, metrics = algorithm.update_policies(base_params, state, trajectory)
    assert trajectory.reward.shape == (4, 8) and state.iteration == 1
    agent = algorithm.collector.agent
    is_question = trajectory.prompt.action_index < agent.choice_count - agent.offers_no_thought
    assert (trajectory.has_thought == is_question & (prompt_policy != "none")).all()
    assert np.isfinite(metrics["action_loss"]) and has_changed(first.action, state.action)
    assert has_changed(first.prompt, state.prompt) == (prompt_policy in ("language", "ucb"))
    if (method, kind) == ("direct-prompt", "gymnasium"):  # The count excludes the padding.
        text = "You are at a door. Answer 0. Question: what should you choose?"
        assert metrics["action_input_tokens"] == len(tiny_model.tokenizer.encode([text])[0]) + 1


def build_table_policy(candidate_count, read, epochs=1):
    """Returns a policy that learns one row of logits for each integer that `read` returns."""
    network = Network(
        lambda key, base_params: jnp.zeros((64, candidate_count)),
        read,
        lambda base_params, table, inputs: Prediction(table[inputs], jnp.zeros(len(inputs))),
    )
    return bilevel_jax.ppo_policy(network, PolicyConfig(learning_rate=0.5), epochs)


def test_own_policies_and_thoughts(build, kind):
    env = ENVS[kind]
    source = ThoughtSource(
        [["No.", "Yes."]], lambda key, world, question, _: jnp.int32(question == 1)[None]
    )

    def read_thought(view):
        return np.int32(view.thought == "Yes.") if kind == "gymnasium" else view.thought[0]

    parts = Parts(
        build_table_policy(len(env.questions), lambda view: np.int32(0)),
        source,
        build_table_policy(len(env.actions), read_thought),
    )
    algorithm, base_params, state = build(env, "bilevel", parts)
    for _ in range(3):
        state, trajectory = algorithm.collect_rollout(base_params, state)
        np.testing.assert_array_equal(trajectory.action.inputs, trajectory.prompt.action_index == 1)
        state, _ = algorithm.update_policies(base_params, state, trajectory)
    assert env.actions[state.action.params[:2].sum(0).argmax()] == "right"
    assert state.prompt.params[0].any()
    for step in play_steps(algorithm, base_params, state):
        assert step.thought == ("Yes." if step.question == env.questions[1] else "No.")


@pytest.mark.slow
def test_an_own_estimator_and_loss(build, kind):
    parts = Parts(
        advantage_estimator=lambda config, steps: config.discount - steps.values,
        loss=lambda config, prediction, sample: sample.returns + 0 * prediction.value,
    )
    action = PolicyConfig(discount=0.25)
    algorithm, base_params, state = build(ENVS[kind], "vanilla-ppo", parts, action=action)
    _, metrics = algorithm.run_iteration(base_params, state)
    assert metrics["action_loss"] == pytest.approx(0.25, abs=1e-5)
    assert metrics["action_gradient_norm"] == 0


@pytest.mark.slow
def test_a_table_gives_the_thought_of_the_question(build, tmp_path, kind):
    table, parts = (
        write_table(tmp_path, kind, ["A?", "B?"]),
        Parts(bilevel_jax.build_uniform_policy(2)),
    )
    steps = play_steps(*build(ENVS[kind], "symbolic", parts, thoughts=table))
    assert {(s.question, s.thought) for s in steps} == {("A?", "Answer 0."), ("B?", "Answer 1.")}


@pytest.mark.slow
def test_an_observation_that_a_table_lacks_is_named(build, tmp_path):
    env = Counter()
    env.task = Door.task
    table = write_table(tmp_path, "gymnasium", ["A?"])
    algorithm, base_params, state = build(env, "symbolic", thoughts=table)
    with pytest.raises(BilevelError, match="has no thoughts for the observation '0 </s>"):
        algorithm.collect_rollout(base_params, state)


def test_an_llm_is_asked_once_for_each_thought(build, serve, monkeypatch, kind):
    server = serve(lambda request: "Go {up}.")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    env, options = ENVS[kind], {"thoughts": "llm:any", "prompt": PromptConfig(estimator="gae")}
    parts = Parts(bilevel_jax.build_uniform_policy(len(env.questions)))
    algorithm, base_params, state = build(env, "symbolic", parts, host=False, **options)
    state, metrics = algorithm.run_iteration(base_params, state)
    assert metrics["reasoner_tokens"] > 0 and np.isfinite(metrics["action_loss"])
    assert {step.thought for step in play_steps(algorithm, base_params, state)} == {"Go (up)."}
    prompts = [r["messages"][1]["content"] for r in server.requests if "messages" in r]
    assert len(prompts) == len(set(prompts)) == len(env.questions)
    assert f"Valid actions: {', '.join(env.actions)}." in prompts[0]


def test_a_trajectory_has_the_values_that_the_device_computes(build):
    """A cell's value is 10 times its index, plus the thought's index."""
    source = ThoughtSource(
        [list("abcd")], lambda key, world, question, _: jnp.int32(question)[None]
    )
    policy = bilevel_jax.build_uniform_policy(4)._replace(
        read=lambda view: 10 * view.state.world + view.thought[0],
        predict=lambda base_params, state, inputs: Prediction(
            jnp.sin(inputs[:, None] * jnp.arange(4.0)), inputs.astype(float)
        ),
    )
    parts = Parts(bilevel_jax.build_uniform_policy(4), source, policy)
    for host in (True, False):
        env = FrozenLake(map="SFF/HFG", time_limit=2)
        algorithm, base_params, state = build(env, "bilevel", parts, host=host)
        collect = algorithm.collect_rollout if host else jax.jit(algorithm.collect_rollout)
        _, trajectory = jax.device_get(collect(base_params, state))
        steps, cells = trajectory.action, trajectory.action.inputs // 10
        np.testing.assert_array_equal(steps.inputs % 10, trajectory.prompt.action_index)
        np.testing.assert_array_equal(steps.prediction.value, steps.inputs)
        logits = np.sin((10 * cells[..., None] + np.arange(4))[..., None] * np.arange(4))
        np.testing.assert_allclose(trajectory.tried_logits, logits, atol=1e-4)

        moves = np.array([(0, -1), (1, 0), (0, 1), (-1, 0)])[steps.action_index]
        rows, columns = np.divmod(cells, 3) + np.moveaxis(moves, -1, 0)
        next_cells = 3 * np.clip(rows, 0, 1) + np.clip(columns, 0, 2)
        np.testing.assert_array_equal(trajectory.terminated, next_cells == 3)
        assert trajectory.terminated.any() and trajectory.truncated.any()
        mask = ~trajectory.terminated  # It includes the steps at the time limit.
        np.testing.assert_allclose(steps.next_value[mask], 10 * next_cells[mask] + 1.5)


@pytest.mark.parametrize("host", [False, True])
def test_the_rollout_and_the_warm_start_score_a_prefix_with_an_end_token(build, monkeypatch, host):
    def prefer_end_token(scorer, config, base_params, params, inputs):
        has_end_token = jnp.any(inputs.candidates.tokens == scorer.tokenizer.end_token, axis=-1)
        return Prediction(50.0 * has_end_token, jnp.zeros(len(has_end_token)))

    monkeypatch.setattr(LanguageScorer, "predict", prefer_end_token)
    actions = "open the door with the key", "look", "open the door", "wait"
    env = Door(actions, expert=2) if host else FrozenLake(map="SG")  # Its expert's index is 2 too.
    env.actions = actions
    algorithm, base_params, state = build(env, "gflan", host=host)
    compile_function = (lambda function: function) if host else jax.jit
    _, trajectory = compile_function(algorithm.collect_rollout)(base_params, state)
    assert (trajectory.action.action_index == 2).all()
    key, samples = next(
        generate_warm_start_batches(algorithm.collector, base_params, state, 1, 1, 8)
    )
    _, metrics = compile_function(algorithm.fit_action_policy)(key, base_params, state, samples)
    assert metrics["action_loss"] < 1e-6
