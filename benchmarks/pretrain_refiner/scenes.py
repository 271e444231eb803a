"""Synthetic scenes of many similar objects, such as those of microscopes, tables and drones."""

from collections.abc import Callable

import cv2
import numpy as np

from pretrain_refiner.views import (
    VIEW_SIZE,
    View,
    crop_photograph,
    distort_colors,
    paste_sprite,
    sample_adjacent_center,
    sample_log_uniform,
    transform_sprite,
)

_SPRITE_SIZE = 112
_VARIANT_COUNT = 8

type Rng = np.random.Generator


def make_scenes(
    photographs: list[View], sprites: list[tuple[int, np.ndarray]], scene_count: int, rng: Rng
) -> list[View]:
    """Return scenes of one random family of objects (class 0), among others without a class."""
    families = [_make_family(photographs, sprites, rng) for _ in range(3)]
    size, size_std = sample_log_uniform(rng, 24, 160), sample_log_uniform(rng, 0.04, 0.3)
    coverage, max_occlusion = sample_log_uniform(rng, 0.04, 0.9), rng.uniform(0.05, 0.5)
    mean_count = np.clip(coverage * VIEW_SIZE.prod() / size**2, 2, 36)
    distractor_fraction, adjacent_fraction = rng.uniform(0, 0.4), rng.uniform(0, 0.9)
    angle_std = rng.choice([3, 15, 360], p=[0.25, 0.2, 0.55])
    make_background = _make_background_source(photographs, rng)
    scenes = []
    for _ in range(scene_count):
        view = View.from_background(make_background())
        for index in range(int(mean_count * rng.uniform(0.8, 1.8))):
            is_distractor = index > 0 and rng.random() < distractor_fraction
            variants = families[rng.integers(1, 3) if is_distractor else 0]
            sprite = transform_sprite(
                variants[rng.integers(len(variants))],
                size * np.exp(rng.normal(0, size_std + 0.3 * is_distractor)),
                rng.normal(0, angle_std),
            )
            center = rng.uniform(0.05, 0.95, 2) * VIEW_SIZE
            if len(view.boxes) and rng.random() < adjacent_fraction:
                center = sample_adjacent_center(rng.choice(view.boxes), sprite, rng)
            if paste_sprite(view, sprite, center, max_occlusion) and not is_distractor:
                view.classes[-1] = 0
        view.pixels = distort_colors(view.pixels, 0.8, rng)
        scenes.append(view)
    return scenes


def _make_background_source(photographs: list[View], rng: Rng) -> Callable[[], np.ndarray]:
    """Return a function that draws crops of a few photographs, faded toward one color."""
    sources = [photographs[index] for index in rng.integers(len(photographs), size=4)]
    contrast, color = rng.choice([1, 1, 0.5, 0.12]), _sample_color(rng)

    def make_background() -> np.ndarray:
        pixels = crop_photograph(sources[rng.integers(len(sources))], VIEW_SIZE, 5, rng).pixels
        return cv2.transform(
            pixels, np.column_stack([contrast * np.eye(3), (1 - contrast) * color])
        )

    return make_background


def _sample_color(rng: Rng) -> np.ndarray:
    return (rng.uniform(30, 235) + rng.normal(0, 30, 3)).clip(0, 255)


def _make_family(
    photographs: list[View], sprites: list[tuple[int, np.ndarray]], rng: Rng
) -> list[np.ndarray]:
    """Return similar RGBA sprites: real objects of one class, or shapes with one texture."""
    if rng.random() < 0.35:
        class_index = sprites[rng.integers(len(sprites))][0]
        class_sprites = [sprite for label, sprite in sprites if label == class_index]
        count = rng.integers(1, _VARIANT_COUNT + 1)
        return [class_sprites[index] for index in rng.integers(len(class_sprites), size=count)]
    size = np.rint(_SPRITE_SIZE * np.array([1, sample_log_uniform(rng, 0.35, 1.3)])).astype(int)
    if rng.random() < 0.3:
        size[1] = size[0]
    x, y = np.meshgrid(*(np.linspace(-1, 1, length, dtype=np.float32) for length in size))
    # The outline is a superellipse, from a circle to a rectangle, with random harmonics.
    exponent, roughness = rng.choice([2, 2, 2, 4, 8, 30]), rng.choice([0, 0, 0.03, 0.12])
    norms, angles = (
        (np.abs(x) ** exponent + np.abs(y) ** exponent) ** (1 / exponent),
        np.atan2(y, x),
    )
    color, color_std = _sample_color(rng), rng.choice([4, 15, 60])
    texture_weight, source = rng.choice([0.08, 0.4, 1]), photographs[rng.integers(len(photographs))]
    shading = rng.normal(0, rng.choice([5, 25]), 5)
    mark_count, mark_color = rng.choice([0, 0, 2, 7]), _sample_color(rng)
    variants = []
    for _ in range(_VARIANT_COUNT):
        harmonics = sum(
            rng.normal(0, roughness) * np.cos(order * angles + rng.uniform(0, 7))
            for order in range(2, 6)
        )
        radii = norms * np.exp(harmonics.max() - harmonics)
        texture = crop_photograph(source, size, 4, rng).pixels
        colors = texture_weight * texture + (1 - texture_weight) * color
        colors += np.interp(radii, [0, 0.4, 0.7, 0.9, 1], shading)[..., None]
        colors = (colors + rng.normal(0, color_std, 3) / 2 + rng.normal(0, color_std)).clip(0, 255)
        colors = colors.astype(np.uint8)
        for _ in range(mark_count):
            center, axes = rng.uniform(0.2, 0.8, 2) * size, rng.uniform(0.04, 0.2, 2) * size.min()
            cv2.ellipse(colors, (center.tolist(), (2 * axes).tolist(), 0), mark_color.tolist(), -1)
        alpha = ((1 - radii) * size.min() / 2 + 0.5).clip(0, 1) * 255
        variants.append(np.dstack([colors, alpha.astype(np.uint8)]))
    return variants
