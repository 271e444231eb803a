import numpy as np
import pytest
from exemplar_scenes import run_color_network, use_color_network

from semx.boxes import compute_iou
from semx.exemplars.features import extract_features, normalize_rows
from semx.exemplars.selection import select_objects
from semx.exemplars.shapes import OUTLINES
from semx.features.dinov2 import Dinov2
from semx.parallel.workers import Workers


def test_extract_features_tiles_equal_whole_image(monkeypatch):
    use_color_network(monkeypatch)
    pixels = np.random.default_rng(0).integers(0, 256, (31 * 14, 53 * 14, 3), np.uint8)
    features = extract_features(pixels, 3.3 * 14, Dinov2(), Workers(n_jobs=2))
    expected = normalize_rows(run_color_network(pixels, None)[1:].astype(np.float32))
    np.testing.assert_allclose(features.tokens, expected.reshape(31, 53, -1), atol=1e-3)


def test_outline_extent_bounds_points_tightly():
    for outline in OUTLINES:
        assert np.ptp(outline.points, axis=0) / outline.extent == pytest.approx(0.975, abs=0.0251)
        # On a convex outline, each point is the farthest along its own normal.
        assert (outline.normals @ outline.points.T).argmax(axis=1).tolist() == list(range(16))


@pytest.mark.parametrize("seed", range(3))
def test_select_objects_returns_one_box_for_each_unknown_cluster(seed):
    rng = np.random.default_rng(seed)
    corners = rng.permutation(np.argwhere(np.ones((5, 5))))[:12] * 20
    objects = np.hstack([corners, corners + 20])
    candidates = np.repeat(objects, 30, axis=0) + rng.uniform(-1, 1, (360, 4))
    boxes, log_odds = select_objects(candidates, rng.normal(size=360), objects[:2])
    assert sorted(compute_iou(boxes, objects).argmax(axis=1)) == list(range(2, 12))
    assert (np.diff(log_odds) <= 0).all()
