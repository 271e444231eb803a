import pickle
from dataclasses import replace

import pytest

from semx import Detection
from semx.metrics.image_result import CompactDetections


def test_compact_detections_drop_only_parts_of_low_scores():
    detections = [
        Detection(label, score, (score, 1, 2.1, 3), view, {0: (1, 2)})
        for label, score, view in [("a", 0.5, "left"), ("b", 0.3, "left"), ("b", 0.1, "right")]
    ]
    expected = [detections[0], *(replace(detection, parts={}) for detection in detections[1:])]
    compact = pickle.loads(pickle.dumps(CompactDetections(detections, 0.5)))
    assert compact == expected
    assert compact != detections
    assert [compact[index] for index in range(-3, 3)] == expected * 2
    assert compact[1:] == expected[1:]
    with pytest.raises(IndexError):
        compact[3]
