"""Renders a grid of tiles as terminal text, an image or an animation."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from envs_jax.common.files import PathLike, translate_write_errors

FLOOR_COLOR, WALL_COLOR, DARK_COLOR, LIGHT_COLOR = "#eef1f5", "#56606e", "#1d2430", "#ffffff"
AGENT_COLOR, GOAL_COLOR = "#2563c9", "#2e9158"
TARGET_HEIGHT, MAX_CELL_SIZE, MIN_CELL_SIZE = 338, 72, 12  # In pixels.
CAPTION_WIDTH, CAPTION_COLUMNS, LINE_HEIGHT, MARGIN = 400, 46, 21, 16
FRAME_MILLISECONDS = 900


class Tile(NamedTuple):
    """One cell. An image shows `text` on a marker of `color`, if any, on the background `ground`.

    Colours are CSS names or `#rrggbb`.
    """

    text: str
    color: str | None = None
    ground: str = FLOOR_COLOR


type Grid = Sequence[Sequence[Tile]]


class Frame(NamedTuple):
    """A grid, and the pairs of a label and a text shown beside it."""

    grid: Grid
    caption: Sequence[tuple[str, str]]


def render_text(grid: Grid) -> str:
    width = max((len(tile.text) for row in grid for tile in row), default=0)
    return "\n".join(" ".join(tile.text.center(width) for tile in row).rstrip() for row in grid)


def render_image(grid: Grid) -> Image.Image:
    if not grid:
        return Image.new("RGB", (1, 1), LIGHT_COLOR)
    column_count = max(map(len, grid))
    cell_size = min(MAX_CELL_SIZE, TARGET_HEIGHT // len(grid), 2 * TARGET_HEIGHT // column_count)
    height = 2 * max(MIN_CELL_SIZE, cell_size)  # Supersampled by 2, for antialiasing.
    font = ImageFont.load_default(min(height // 2, 34))
    text_widths = {tile.text: font.getlength(tile.text) for row in grid for tile in row}
    width = max(height, 2 * round(max(text_widths.values()) / 2 + 0.2 * height))
    image = Image.new("RGB", (column_count * width, len(grid) * height), LIGHT_COLOR)
    canvas = ImageDraw.Draw(image)
    for row, tiles in enumerate(grid):
        for column, tile in enumerate(tiles):
            left, top = column * width, row * height
            canvas.rectangle((left + 1, top + 1, left + width - 2, top + height - 2), tile.ground)
            if tile.color:
                x, y, radius = left + width / 2, top + height / 2, 0.38 * height
                half_width = max(radius, text_widths[tile.text] / 2 + 0.14 * height)
                box = x - half_width, y - radius, x + half_width, y + radius
                canvas.rounded_rectangle(box, radius - 1, tile.color)
                canvas.text((x, y), tile.text, LIGHT_COLOR, font, anchor="mm")
    return image.reduce(2)


def save_gif(file: PathLike, frames: Sequence[Frame]) -> None:
    """Writes a looping animation, which pauses on its last frame."""
    grid_images = [render_image(frame.grid) for frame in frames]
    captions = [_wrap_caption(frame.caption) for frame in frames]
    left = max(image.width for image in grid_images) + 2 * MARGIN
    height = max(*(image.height for image in grid_images), LINE_HEIGHT * max(map(len, captions)))
    font = ImageFont.load_default(16)

    def compose_frame(grid_image: Image.Image, lines: list[tuple[str, str]]) -> Image.Image:
        image = Image.new("RGB", (left + CAPTION_WIDTH, height + 2 * MARGIN), LIGHT_COLOR)
        image.paste(grid_image, (MARGIN, MARGIN))
        for index, (line, color) in enumerate(lines):
            ImageDraw.Draw(image).text((left, MARGIN + index * LINE_HEIGHT), line, color, font)
        return image

    images = map(compose_frame, grid_images, captions)
    delays = [FRAME_MILLISECONDS] * (len(frames) - 1) + [3 * FRAME_MILLISECONDS]
    with translate_write_errors(file):
        next(images).save(file, "GIF", save_all=True, append_images=images, duration=delays, loop=0)


def _wrap_caption(caption: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    lines = []
    for label, text in caption:
        body = [(line, DARK_COLOR) for line in textwrap.wrap(text, CAPTION_COLUMNS)]
        lines += [(label, AGENT_COLOR), *body]
    return lines
