import re

import pytest
from PIL import Image

from envs_jax import EnvError, Tile
from envs_jax.rendering import Frame, save_gif

FRAMES = [Frame([[Tile(text, "red")]], [("Step", text)]) for text in "ab"]


def test_a_gif_has_every_frame(tmp_path):
    save_gif(tmp_path / "episode.gif", FRAMES)
    with Image.open(tmp_path / "episode.gif") as gif:
        assert gif.n_frames == 2


def test_a_failed_write_names_the_file(tmp_path):
    file = tmp_path / "missing" / "episode.gif"
    with pytest.raises(EnvError, match=re.escape(f"Can't write {file}")):
        save_gif(file, FRAMES)
