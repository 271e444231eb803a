import numpy as np
import pytest

from semx.detection.model import ShapeView
from semx.presets.grid.box_regression import DetectedObject, RegressionSample, select_scale_factor
from semx.presets.grid.cell_weights import make_cell_weights
from semx.presets.grid.part_grid import BOX_FEATURE_COUNT, GridViewEvidence, make_grid_layout
from semx.presets.grid.response_maps import PART_COUNT, ResponseMap


@pytest.mark.parametrize(("true_shift", "expected"), [(8, 1), (4, 0.5), (0, 0), (-4, 0)])
def test_select_scale_factor_matches_error_of_detected_boxes(true_shift, expected):
    values, image_size = np.zeros((10, 10, PART_COUNT), np.float32), np.array([100.0, 100.0])
    evidence = GridViewEvidence(
        ShapeView("object", "any", 1.0, make_grid_layout(), 0.0),
        [ResponseMap(values, image_size, 0, is_probability=False)],
        make_cell_weights(1, 0, 0),
        0.0,
        np.log(0.4),
    )
    # The samples teach a shift of 0.2 box widths, which is 8 pixels.
    sample = RegressionSample(
        np.zeros((1000, BOX_FEATURE_COUNT)), np.tile([0.2, 0, 0.2, 0], (1000, 1))
    )
    detected = DetectedObject(
        evidence, (20, 20, 60, 60), (20 + true_shift, 20, 60 + true_shift, 60)
    )
    assert select_scale_factor([sample] * 4, [[detected]] * 4) == expected
