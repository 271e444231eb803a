import numpy as np

from semx import Annotation
from semx.presets.dinov2.box_training import _remove_crowd_boxes


def test_remove_crowd_boxes_keeps_boxes_outside_crowds():
    annotations = [
        Annotation("cell", (0, 0, 100, 100), crowd=True),
        Annotation("cell", (100, 0, 120, 20), difficult=True),
    ]
    boxes = np.array([[10.0, 10, 30, 30], [100, 0, 120, 20], [95, 50, 115, 70]])
    assert _remove_crowd_boxes(boxes, annotations).tolist() == boxes[1:].tolist()
