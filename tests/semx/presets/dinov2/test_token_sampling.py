import numpy as np
import pytest
from small_models import make_training_images

import semx
from semx.boxes import contains_points
from semx.presets.dinov2.token_plan import TokenSamplingPlan
from semx.presets.dinov2.token_sampling import (
    NEIGHBOR_SAMPLE_COUNT,
    sample_tokens,
)


class PatchColorNetwork:
    """A stub network whose token is the color at the center of a 10x10 patch."""

    def extract_tokens(self, image, token_count):
        return image[5::10, 5::10].astype(np.float16), np.ones(3, np.float32)


def test_sample_tokens_relabels_background_inside_box():
    pixels = np.zeros((200, 200, 3), np.uint8)
    pixels[..., 1], pixels[70:130, 70:130] = 1, (1, 0, 0)
    box = 50, 50, 150, 150
    (image,) = make_training_images([semx.Example(pixels, [semx.Annotation("object", box)])])
    plan = TokenSamplingPlan(
        labels=("object",),
        tokens_per_object=(2000,),
        background_token_count=1,
        random_sign_token_count=0,
        min_size_fraction=0.5,
        fine_token_count=400,
        augment=False,
        rotate=False,
        relabel=True,
        mirror=True,
        seed=0,
    )
    sample = sample_tokens(PatchColorNetwork(), plan, (image, 0, False))
    is_object = sample.tokens[:, 0] == 1
    assert is_object.any()
    assert (sample.view_indices[is_object] == 0).all()
    # A background token keeps its box's label only if every drawn neighbor is in the box too.
    positions = np.stack(np.meshgrid(range(5, 200, 10), range(5, 200, 10)), -1).reshape(-1, 2)
    inside_fraction = contains_points(box, positions[pixels[5::10, 5::10, 1].ravel() == 1]).mean()
    expected = inside_fraction**NEIGHBOR_SAMPLE_COUNT
    assert (sample.view_indices[~is_object] == 0).mean() == pytest.approx(expected, abs=0.02)
