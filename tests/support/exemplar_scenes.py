"""Scenes of repeated objects, and a fast stand-in for DINOv2 that sees only color."""

import cv2
import numpy as np

from semx.boxes import compute_iou

# The second and third discs touch.
DISC_CENTERS = [(25, 25), (80, 30), (107, 32), (30, 90), (135, 95)]
_RADIUS = 14
_PROJECTION = np.random.default_rng(0).normal(0, 1 / 60, (3, 16))


def draw_scene(centers=DISC_CENTERS):
    """Return a 160x120 image of red discs and one blue square, and the discs' boxes."""
    pixels = np.random.default_rng(0).normal(200, 3, (120, 160, 3)).astype(np.uint8)
    cv2.rectangle(pixels, (68, 75), (94, 101), (40, 60, 200), cv2.FILLED)
    for center in centers:
        cv2.circle(pixels, center, _RADIUS, (120, 20, 20), cv2.FILLED, cv2.LINE_AA)
        cv2.circle(pixels, center, _RADIUS - 3, (210, 50, 50), cv2.FILLED, cv2.LINE_AA)
    boxes = [(x - _RADIUS, y - _RADIUS, x + _RADIUS + 1, y + _RADIUS + 1) for x, y in centers]
    return pixels, boxes


def run_color_network(pixels, _network):
    """Return a class token, then random Fourier features of each patch's mean color."""
    height, width = pixels.shape[:2]
    phases = pixels.reshape(height // 14, 14, width // 14, 14, 3).mean(axis=(1, 3)) @ _PROJECTION
    tokens = np.dstack([np.cos(phases), np.sin(phases)]).reshape(-1, 32)
    return np.vstack([np.zeros(32), tokens]).astype(np.float16)


def use_color_network(monkeypatch):
    monkeypatch.setattr("semx.exemplars.features.run_network", run_color_network)


def assert_same_objects(boxes, expected_boxes, min_iou=0.6):
    assert len(boxes) == len(expected_boxes)
    assert compute_iou(boxes, expected_boxes).max(axis=0).min() > min_iou
