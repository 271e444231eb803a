import numpy as np
import pytest

from semx.boxes import compute_iou
from semx.refinement.channels import compute_evidence_fields
from semx.refinement.regions import RegionSampler


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("x_sign", "y_sign"), [(-1, 1), (1, -1), (-1, -1)])
def test_sample_channels_orientation_equals_transformed_image(is_transposed, x_sign, y_sign):
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, (16, 24, 3), np.uint8).repeat(8, axis=0).repeat(8, axis=1)
    tokens, parts = rng.normal(size=(8, 12, 96)), rng.random((8, 12, 3, 3), np.float32) / 9

    def transform(array):
        array = array[::y_sign, ::x_sign]
        return np.ascontiguousarray(array.swapaxes(0, 1) if is_transposed else array)

    def sample(image, tokens, parts, corners, *orientation):
        parts = parts.reshape(*tokens.shape[:2], 9)
        evidence = compute_evidence_fields(parts, np.ones_like(parts[..., :1]))
        sampler = RegionSampler.from_image(image, tokens)
        return sampler.sample_channels(evidence, corners.reshape(1, 4), *orientation)

    orientation = np.diag([x_sign, y_sign])[:, :: -1 if is_transposed else 1].astype(float)
    corners, center = np.array([[10.0, 30], [70, 75]]), np.array([96, 64])
    new_corners = np.sort((corners - center) @ orientation + np.abs(center @ orientation), axis=0)
    new_parts = transform(transform(parts).transpose(2, 3, 0, 1)).transpose(2, 3, 0, 1)
    expected = sample(transform(image), transform(tokens), new_parts, new_corners)
    # OpenCV rounds the pixels' sample positions.
    assert np.abs(sample(image, tokens, parts, corners, orientation) - expected).mean() < 2e-3


def test_sample_batch_targets_have_reported_iou_in_every_orientation(make_task):
    task, rng = make_task((60, 40, 150, 120)), np.random.default_rng(0)
    for _ in range(16):
        batch = task.sample_batch(4, rng)
        assert compute_iou([-0.5, -0.5, 0.5, 0.5], batch.targets)[0] == pytest.approx(batch.ious)
