import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import envs_jax
from envs_jax.tasks.overcooked.rules import HELD, PLATED

KEY = jax.random.key(0)
# Scripts are the first letters of actions. In this corridor the cook has a counter on each side.
CORRIDOR = {"layout": "#TOB#/D@..P/##L##", "recipe": "tomato"}
CHOP = "urruuuu"  # Takes the tomato to the board and chops it.
PLATE_ON_BOARD = CHOP + "udrud"  # Then puts the plate on the board, and holds the tomato.


@pytest.fixture(scope="module")
def run_script():
    env = envs_jax.make("overcooked-tomato", **CORRIDOR)
    step, initial = jax.jit(env.step), jax.jit(env.reset)(KEY)

    def run(script):
        state, timestep = initial
        for letter in script:
            assert not timestep.done
            state, timestep = step(KEY, state, "rdlus".index(letter))
        grid = "/".join(" ".join(line.split()) for line in env.render(state).splitlines())
        total_reward = round(float(state.episode_return) + 0.001 * len(script), 4)
        return grid, total_reward, bool(timestep.success), env.text(state)

    return run


@pytest.mark.parametrize(
    ("script", "expected_grid", "total_reward"),
    [
        ("sl", "# T O B #/D @ . . P/# # L # #", 0),  # Nothing to deliver.
        ("u", "# # O B #/D @T . . P/# # L # #", 0),
        ("ud", "# # O B #/D @ . . P/# T L # #", 0),
        ("uru", "# # O B #/D . @T . P/# # L # #", 0),  # That counter is taken.
        ("urrr", "# # O B #/D . . @T P/# # L # #", 0),  # Raw food can't be plated,
        ("rrrlu", "# T O B #/D . @P . #/# # L # #", 0),  # in either order.
        (CHOP[:-1], "# # O T #/D . . @ P/# # L # #", 0),
        (CHOP, "# # O t #/D . . @ P/# # L # #", 0.2),
        (CHOP + "u", "# # O B #/D . . @t P/# # L # #", 0.2),
        (CHOP + "ur", "# # O B #/D . . @ Pt/# # L # #", 0.2),  # The plate stays on a counter,
        (CHOP + "ru", "# # O B #/D . . @Pt #/# # L # #", 0.2),  # and in the hands.
        (PLATE_ON_BOARD, "# # O P #/D . . @t #/# # L # #", 0.2),
        (
            PLATE_ON_BOARD + "u",
            "# # O B #/D . . @Pt #/# # L # #",
            0.2,
        ),  # From a board, it is taken,
        ("rrrullurru", "# # O P #/D . . @T #/# # L # #", 0),  # but not with raw food.
        (
            CHOP + "udrd",
            "# # O B #/D . . @Pt #/# # L # #",
            0.2,
        ),  # Food from a counter to the plate.
        ("rrruu", "# T O B #/D . . @P #/# # L # #", 0),  # A plate on a board is not chopped.
        ("ruruuuu", "# T # o #/D . . @ P/# # L # #", 0),  # The onion is not in the recipe.
        ("ul", "# T O B #/D @ . . P/# # L # #", -0.1),
        ("rrrlll", "# T O B #/D @ . . P/# # L # #", -0.1),  # An empty plate.
        (CHOP + "ulll", "# T O B #/D @ . . P/# # L # #", 0.1),  # No plate: it goes back raw.
        (CHOP + "ulll" + CHOP, "# # O t #/D . . @ P/# # L # #", 0.1),  # And pays only once.
        ("ruruuuurulll", "# T O B #/D @ . . P/# # L # #", -0.1),  # The wrong dish.
        (
            "udruludl",
            "# O T B #/D @ . . P/# # L # #",
            -0.1,
        ),  # The onion occupies the tomato's home.
    ],
)
def test_scripted_episodes(run_script, script, expected_grid, total_reward):
    assert run_script(script)[:3] == (expected_grid, total_reward, False)


def test_the_right_dish_ends_the_episode_and_an_extra_ingredient_does_not(run_script):
    assert run_script(CHOP + "rulll")[1:3] == (1.2, True)
    assert run_script(CHOP + "ur" + "luruuuu" + "rulll")[1:3] == (0.1, False)


def test_observation_text(run_script):
    assert run_script(CHOP + "ur" + "luruu" + "ld")[3] == (
        "You are at row 1, column 2. The tomato is chopped on the plate. "
        "The lettuce is raw in your hands. The onion is cut once at row 0, column 3. "
        "The plate is at row 1, column 4."
    )


@pytest.mark.parametrize("name", ["overcooked-tomato", "overcooked-salad", "overcooked-large"])
def test_items_are_conserved_and_shaping_is_paid_once(sample_worlds, name):
    env, worlds = sample_worlds(name)
    kitchen = env.kitchen
    step = jax.vmap(jax.vmap(env.transition, (None, None, 0)), (None, 0, None))
    next_worlds, reward, _, success = jax.device_get(jax.jit(step)(KEY, worlds, jnp.arange(5)))
    locations, chops = next_worlds.places[~success], next_worlds.chops[~success]
    # Each item is in one valid location, and only the plate holds more than one.
    assert np.isin(locations, [HELD, PLATED, *np.flatnonzero(~kitchen.is_delivery)]).all()
    sorted_locations = np.sort(locations, axis=1)
    assert np.all((np.diff(sorted_locations) > 0) | (sorted_locations[:, 1:] == PLATED))
    assert np.all(locations[:, -1] != PLATED) and np.all(chops[locations[:, :-1] == PLATED] == 3)
    # Without success, only a newly set `paid` flag is rewarded, and no flag is cleared.
    newly_paid = next_worlds.paid.astype(int) - worlds.paid[:, None]
    assert newly_paid.min() == 0 and not next_worlds.paid[..., ~kitchen.recipe].any()
    assert np.all(reward[~success] < 0.2 * newly_paid.sum(axis=-1)[~success])
    # The rollouts reached food that was chopped, sent back and chopped again.
    assert np.any((next_worlds.chops > worlds.chops[:, None]) & worlds.paid[:, None])


def test_situations_omit_locations(sample_worlds):
    env, worlds = sample_worlds("overcooked-tomato")
    situations = np.unique(jax.jit(jax.vmap(env.situation))(worlds))
    assert situations.tolist() == list(range(10))
    assert env.situations[env.situation(env.start(KEY))] == (
        "The tomato is raw. The plate is on a counter."
    )


def test_a_layout_ignores_case_delimiters_and_a_bom(tmp_path):
    file, expected_rows = tmp_path / "kitchen.txt", envs_jax.make("overcooked-salad").kitchen.rows
    for delimiter in (" ", ",", "\t", ";", '","'):
        lines = [delimiter.join(row.lower()) + "  " for row in expected_rows]
        file.write_text("\n" + "\n".join(lines) + "\n\n", encoding="utf-8-sig", newline="\r\n")
        assert envs_jax.make("overcooked-salad", layout=str(file)).kitchen.rows == expected_rows


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "#TB#/D@P"}, "Row 2 of the layout has 3 cells, not 4"),
        ({"layout": "#T#/D@P"}, r"it lacks the board \(B\)"),
        ({"layout": "#TB/D@P"}, r"can't reach the board \(B\)"),
        ({"layout": "#T#/D@P/#B#", "recipe": "Tomato, Onion"}, "it lacks the onion"),
        ({"layout": "#T#/D.P/#B#"}, "exactly one @; this one has 0"),
        ({"layout": "#TT/D@P/#B#"}, "exactly one T; this one has 2"),
        ({"layout": ["#T#", "D@X"]}, "Row 2 of the layout has 'X'"),
        ({"layout": "." * 17}, "at most 16"),
        ({"layout": ""}, "exactly one @"),
        ({"recipe": "soup"}, "one or more of tomato, lettuce, onion"),
    ],
)
def test_an_invalid_layout_raises_a_specific_error(options, message):
    with pytest.raises(envs_jax.EnvError, match=message):
        envs_jax.make("overcooked-tomato", **options)


@pytest.mark.parametrize("name", ["overcooked-tomato", "overcooked-salad"])
def test_the_expert_succeeds_from_every_reachable_state(name):
    env = envs_jax.make(name)
    initial_row, unravel = ravel_pytree(env.start(KEY))

    @jax.jit
    @jax.vmap
    def expand(row):
        world = unravel(row)
        outcomes = jax.vmap(env.transition, (None, None, 0))(KEY, world, jnp.arange(5))
        next_rows = jnp.column_stack(outcomes.world)
        return next_rows, outcomes.success, env.expert_action(world)

    queue, expert_successors = {tuple(initial_row.tolist())}, {}
    while queue:
        rows = [queue.pop() for _ in range(min(len(queue), 512))]
        outputs = expand(np.resize(np.int32(rows), (512, len(initial_row))))
        for row, next_rows, success, action in zip(
            rows, *(x.tolist() for x in outputs), strict=False
        ):
            successors = [
                None if done else tuple(x) for x, done in zip(next_rows, success, strict=True)
            ]
            expert_successors[row] = successors[action]
            queue.update(x for x in successors if x and x not in expert_successors)
        queue.difference_update(rows)
    assert len(expert_successors) > 1000
    remaining = set(expert_successors)
    for _ in range(env.time_limit):
        remaining = {expert_successors[row] for row in remaining} - {None}
    assert not remaining


def test_version_1_remains_compatible():
    assert (envs_jax.Overcooked.version, envs_jax.Overcooked.compatible_versions) == (2, (1,))
