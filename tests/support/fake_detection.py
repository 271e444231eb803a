"""A replacement for `Detector.detect` whose result encodes the image's gray level."""

import numpy as np
from textures import write_video

from semx import Detection
from semx.images import load_image

# The difference between the gray levels of consecutive images, which survives compression.
GRAY_STEP = 10


def make_frames(count, width=64, height=48):
    return [np.full((height, width), GRAY_STEP * index, np.uint8) for index in range(count)]


def write_gray_video(path, frame_count):
    return write_video(path, make_frames(frame_count))


def detect_gray_level(_, image, min_score=0.5, **__):
    """Return `index` % 3 carts in the image `index`, with a score of 1 - `index` / 10."""
    index = round(load_image(image).mean() / GRAY_STEP)
    score = max(1 - index / 10, 0)
    return [Detection("cart", score, (index, 8, 40, 40))] * (index % 3) * (score >= min_score)
