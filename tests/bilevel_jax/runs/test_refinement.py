"""A scripted reasoner, and a player who does what a thought says."""

import json
import shutil

import jax.numpy as jnp
import pytest

import bilevel_jax
import envs_jax
from bilevel_jax import Prediction, build_uniform_policy
from bilevel_jax.reasoners.table import read_table
from rpo.testing import ScriptedServer

OPTIONS = {"map": "SFG", "time_limit": 3}
LAKE = envs_jax.make("frozen-lake", **OPTIONS)
# A table's phrases are numbered as they first occur, and the first cell's thought is always first.
FIRST, SECOND = "Go right.", "Go left."


def build_script(principle):
    """Without a principle, the second cell's second answer is wrong."""

    def reply(request):
        text = request["messages"][-1]["content"]
        if request["messages"][0]["content"] == "You coach an agent.":
            return "The advice was wrong." if "Review the attempt" in text else principle
        is_wrong = "column 1.\nTwo?" in text and "Aim well" not in text
        return SECOND if is_wrong or ("column 1" in text and "Aim badly" in text) else FIRST

    return reply


def follow_thought(base_params, state, inputs):
    chosen = jnp.where(inputs == 0, LAKE.actions.index("right"), LAKE.actions.index("left"))
    return Prediction(50.0 * (chosen[:, None] == jnp.arange(4)), jnp.zeros(len(inputs)))


PARTS = bilevel_jax.Parts(
    action_policy=build_uniform_policy(4)._replace(
        read=lambda view: view.thought[0], predict=follow_thought
    )
)


@pytest.fixture(scope="module")
def table_run(tiny_model_directory, tmp_path_factory):
    directory, model = tmp_path_factory.mktemp("refine"), str(tiny_model_directory)
    with ScriptedServer(build_script("")) as server:
        options = {"env_options": OPTIONS, "policy_model": model, "cache": directory / "cache"}
        bilevel_jax.write_thoughts(
            "frozen-lake", server.llm(), directory / "t.toml", questions=["One?", "Two?"], **options
        )
    config = bilevel_jax.Config(
        method="random",
        thoughts=str(directory / "t.toml"),
        model=model,
        env_options=OPTIONS,
        iterations=0,
    )
    bilevel_jax.train(config, directory / "run", parts=PARTS, quiet=True)
    (directory / "t.toml").unlink()  # The run has its own copy.
    return directory / "run"


@pytest.fixture
def run(table_run, tmp_path):
    return shutil.copytree(table_run, tmp_path / "moved")


def test_a_better_table_is_kept_even_if_its_lines_were_swapped(serve, run):
    file, server = run / "thoughts.toml", serve(build_script("answer_2: Aim well."))
    old = file.read_text()
    assert 'One?" = ""\n"Two?" = ""' in old
    file.write_text(old.replace('One?" = ""\n"Two?" = ""', 'Two?" = ""\n"One?" = ""'))
    first, second = bilevel_jax.refine(run, server.llm(), rounds=3, parts=PARTS)["rounds"]
    assert (first["verdict"], first["success_after"], second["verdict"]) == (
        "kept",
        1,
        "no failures",
    )
    assert first["success_before"] == pytest.approx(0.5, abs=0.06)
    assert read_table(run / "thoughts.toml").principles == {"One?": "", "Two?": "Aim well."}
    assert (run / "thoughts-before-1.toml").read_text() == old
    texts = [request["messages"][-1]["content"] for request in server.requests]
    assert all('answer_2("Go left.")' in text and "not solved" in text for text in texts[:4])
    assert len(texts) == 4 + 1 + 3  # Only the changed question's thoughts are written again.
    assert bilevel_jax.evaluate(run, parts=PARTS)["success_rate"] == 1


@pytest.mark.parametrize("principle", ["answer_1: Aim badly.", "answer_1: Be polite."])
def test_a_table_that_is_no_better_is_reverted(serve, run, principle):
    old = (run / "thoughts.toml").read_text()
    (line,) = bilevel_jax.refine(run, serve(build_script(principle)).llm(), parts=PARTS)["rounds"]
    assert line["verdict"] == "undone" and (run / "thoughts.toml").read_text() == old
    assert line["success_after"] == (0 if "badly" in principle else line["success_before"])
    assert json.loads((run / "refinements.jsonl").read_text()) == line


def test_an_optimizer_without_principles_is_an_error(serve, run):
    with pytest.raises(bilevel_jax.BilevelError, match="No round gave a table"):
        bilevel_jax.refine(run, serve(build_script("Hm.")).llm(), parts=PARTS)
