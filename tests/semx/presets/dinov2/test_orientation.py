import cv2
import numpy as np
import pytest
from skimage import data

from semx import Annotation, Detector, Example
from semx.factors.errors import InvalidOptionError
from semx.features.dinov2 import Dinov2
from semx.presets.dinov2.orientation import Orientation, is_viewed_from_above
from semx.training.images import load_training_image


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_transform_annotations_boxes_follow_pixels(is_mirrored, quarter_turns):
    mask, orientation = np.zeros((30, 50), np.uint8), Orientation(is_mirrored, quarter_turns)
    mask[4:11, 7:29] = 1
    image_size, (annotation,) = orientation.transform_annotations(
        (50, 30), [Annotation("car", (7, 4, 29, 11))]
    )
    transformed_mask = orientation.transform_image(mask)
    x, y, width, height = cv2.boundingRect(transformed_mask)
    assert (image_size, annotation.box) == (
        transformed_mask.shape[::-1],
        (x, y, x + width, y + height),
    )


@pytest.mark.parametrize(
    ("load_pixels", "box", "expected"),
    [(data.astronaut, (150, 20, 310, 200), False), (data.coins, (130, 100, 180, 150), True)],
)
def test_is_viewed_from_above_separates_portrait_from_tabletop(load_pixels, box, expected):
    image = load_training_image(Example(load_pixels(), (Annotation("object", box),)))
    assert is_viewed_from_above([image], Dinov2()) == expected


def test_detector_rotate_selects_dinov2_and_rejects_other_models():
    assert "'dinov2'" in repr(Detector(rotate=True))
    for settings in {"preset": "sift"}, {"model": "naive-bayes"}:
        with pytest.raises(InvalidOptionError, match="rotate"):
            Detector(rotate=True, **settings)
