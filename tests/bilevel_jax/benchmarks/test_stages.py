"""What the benchmarks count and run. No test depends on a time."""

import json

import PIL.Image
import pytest

import envs_jax
from bilevel_jax import BilevelError
from bilevel_jax.benchmarks import build_random_play, build_stepper, peak_flops
from bilevel_jax.benchmarks import stages as stages_module
from bilevel_jax.cli import display
from bilevel_jax.cli.main import main
from bilevel_jax.models import random_model


def test_the_command_with_random_weights(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(random_model.SIZES, "tiny", (16, 24, 1, 1))
    monkeypatch.setattr(peak_flops, "CPU_SHAPES", [(64, 64)])
    monkeypatch.setattr(stages_module, "ENV_STEPS", 4096)
    flags = "--model tiny --random-weights --method random --map SG --num-envs 4 --scale 4 --json"
    files = ["--plot", str(tmp_path / "plot.png"), "--trace", str(tmp_path)]
    main(["bench", *flags.split(), "--chunk-tokens", "1", *files])
    result = json.loads(capsys.readouterr().out)
    stages, counts = {row["stage"]: row for row in result["stages"]}, result["inputs"]
    assert stages["iteration"]["rate"] * stages["iteration"]["seconds"] == pytest.approx(4 * 40)
    assert stages["environment"]["matrix_share"] is None and stages["update"]["matrix_share"] > 0
    # One observation, and four questions.
    assert counts["action_scored_inputs"] == counts["action_distinct_inputs"] == 4
    assert PIL.Image.open(tmp_path / "plot.png").width == 720
    assert list(tmp_path.rglob("*.xplane.pb"))
    display.show_benchmark(result)
    assert "scoring and gradient" in capsys.readouterr().out


def test_random_weights_have_only_the_published_sizes():
    with pytest.raises(BilevelError, match="flan-t5-small, flan-t5-base"):
        random_model.build_random_model("gpt2")


def test_random_play_takes_every_step_and_resets():
    stepper = build_stepper(envs_jax.make("frozen-lake", map="SG", time_limit=1))
    _, (_, rewards, terminated, _) = build_random_play(stepper, 100, 40)()
    assert rewards.sum() == pytest.approx(1000, abs=90) and terminated.all()
