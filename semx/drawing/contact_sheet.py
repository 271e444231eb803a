"""A grid of captioned crops."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from semx.boxes import Box, get_box_center, get_box_extent, make_box_from_corners
from semx.drawing.colors import WHITE, Color
from semx.drawing.detections import draw_outline, paste_patch
from semx.drawing.text import measure_text, render_text, replace_missing_glyphs
from semx.images import convert_to_rgb, crop_image

# In pixels. Six tiles fill a laptop's screen.
_COLUMN_COUNT = 6
_TILE_SIZE = 224
_GAP = 10
_LINE_WIDTH = 2
_TITLE_FONT_SIZE = 17
_CAPTION_FONT_SIZE = 12
# A crop's side over the longer side of its boxes, so that it shows their surroundings.
_CONTEXT_FACTOR = 2
# A smaller crop would be magnified to a blur.
_MIN_CROP_SIZE = 64
# The gray level beyond the image's border.
_PADDING_LEVEL = 235


class Tile(NamedTuple):
    pixels: np.ndarray
    caption_lines: Sequence[str]


def draw_crop(image: np.ndarray, boxes: Sequence[tuple[Box, Color]]) -> np.ndarray:
    """Return a square RGB crop of `image` around `boxes`, each outlined in its color."""
    image_size = np.array(image.shape[1::-1])
    corners = np.array([box for box, _ in boxes], float).reshape(-1, 2).clip(0, image_size)
    region = make_box_from_corners(corners.min(axis=0), corners.max(axis=0))
    side = max(_CONTEXT_FACTOR * get_box_extent(region).max(), _MIN_CROP_SIZE)
    crop_size = np.minimum(side, image_size)
    origin = (get_box_center(region) - crop_size / 2).clip(0, image_size - crop_size)
    crop, origin = crop_image(image, make_box_from_corners(origin, origin + crop_size))

    crop_size = np.array(crop.shape[1::-1])
    new_size = np.maximum(crop_size * _TILE_SIZE // crop_size.max(), 1)
    interpolation = cv2.INTER_AREA if crop_size.max() > _TILE_SIZE else cv2.INTER_LINEAR
    crop = convert_to_rgb(cv2.resize(crop, new_size.tolist(), interpolation=interpolation))
    tile = np.full((_TILE_SIZE, _TILE_SIZE, 3), _PADDING_LEVEL, np.uint8)
    offset = (_TILE_SIZE - new_size) // 2
    paste_patch(tile, crop, *offset)
    tile_boxes = np.rint((corners - origin) * new_size / crop_size + offset).reshape(-1, 4)
    for index, (tile_box, (_, color)) in enumerate(zip(tile_boxes, boxes, strict=True)):
        # Each outline lies further out than the previous one, so that equal boxes both show.
        outline = tile_box + (index + 1) * _LINE_WIDTH * np.array([-1, -1, 1, 1])
        draw_outline(tile, outline.clip(0, _TILE_SIZE).astype(int), _LINE_WIDTH, color)
    return tile


def draw_contact_sheet(
    legend: Sequence[tuple[str, Color]], sections: Sequence[tuple[str, Sequence[Tile]]]
) -> np.ndarray:
    """Return an RGB image of `legend`, and of each section's title above its rows of tiles."""
    sheet_width = _COLUMN_COUNT * (_TILE_SIZE + _GAP) + _GAP
    rows = [[render_text(text, _CAPTION_FONT_SIZE, color) for text, color in legend]]
    for title, tiles in sections:
        rows.append([_render_line(title, _TITLE_FONT_SIZE, sheet_width - 2 * _GAP)])
        cells = list(map(_render_tile, tiles))
        rows += [
            cells[start : start + _COLUMN_COUNT] for start in range(0, len(cells), _COLUMN_COUNT)
        ]
    row_tops = np.cumsum([_GAP, *(max(map(len, row)) + _GAP for row in rows)])
    sheet = np.full((row_tops[-1], sheet_width, 3), WHITE, np.uint8)
    for row, y in zip(rows, row_tops, strict=False):
        x = _GAP
        for patch in row:
            paste_patch(sheet, patch, x, y)
            x += patch.shape[1] + _GAP
    return sheet


def _render_tile(tile: Tile) -> np.ndarray:
    lines = (_render_line(line, _CAPTION_FONT_SIZE, _TILE_SIZE) for line in tile.caption_lines)
    return np.vstack([tile.pixels, *lines])


def _render_line(text: str, font_size: int, width: int) -> np.ndarray:
    """Return `text` at exactly `width`, without its middle if it is too long."""
    text = line = replace_missing_glyphs(text)
    character_count = len(text)
    while (line_width := measure_text(line, font_size)[0]) > width:
        character_count = min(character_count - 1, character_count * width // line_width)
        head_length = character_count // 2
        line = f"{text[:head_length]}…{text[len(text) - character_count + head_length :]}"
    patch = render_text(line, font_size, WHITE)
    return np.pad(patch, ((0, 0), (0, width - line_width), (0, 0)), constant_values=255)
