import numpy as np
import pytest

from semx.refinement.channels import compute_evidence_fields
from semx.refinement.regions import RegionSampler
from semx.refinement.tasks import Task


@pytest.fixture(scope="session")
def make_task():
    """Return a function that renders a bright rectangle, with tokens and evidence that match it."""

    def make_task(box, seed=0, annotated_box=None):
        rng, (x0, y0, x1, y1) = np.random.default_rng(seed), box
        mask = np.zeros((168, 224))
        mask[y0:y1, x0:x1] = 1
        image = (60 + 120 * mask[..., None] + rng.normal(0, 5, (168, 224, 3))).astype(np.uint8)
        coverage = mask.reshape(12, 14, 16, 14).mean(axis=(1, 3))[..., None].astype(np.float32)
        foreground, background = rng.normal(size=(2, 96))
        tokens = coverage * foreground + (1 - coverage) * background
        sampler = RegionSampler.from_image(image, tokens + rng.normal(0, 0.6, tokens.shape))
        evidence = compute_evidence_fields(coverage.repeat(9, axis=-1) / 9, coverage)
        true_boxes = np.array([annotated_box or box], float)
        return Task(sampler, evidence, true_boxes, np.array([False]), orientation_count=8)

    return make_task
