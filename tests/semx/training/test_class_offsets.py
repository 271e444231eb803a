from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import logit

import semx
from semx.detection.options import SearchOptions
from semx.training.class_offsets import (
    apply_class_offsets,
    list_rare_labels,
    select_offset,
    shrink_class_offsets,
)


@pytest.mark.parametrize(
    ("log_odds", "targets", "object_count", "expected"),
    [
        ([-3, -4, -5, -6], [1, 0, 1, 0], 2, 5),
        # The default threshold is already the best.
        ([2, 1, -1], [1, 1, 0], 2, 0),
        # The only true positive follows many false positives.
        ([-1, -2, -3, -4], [0, 0, 0, 1], 1, 0),
        # One more true positive gains too little.
        ([1] * 9 + [-2], [1] * 10, 10, 0),
        ([], [], 3, 0),
    ],
)
def test_select_offset_moves_best_threshold_to_zero(log_odds, targets, object_count, expected):
    arrays = np.array(log_odds, float), np.array(targets, float), np.ones(len(targets))
    assert select_offset(*arrays, object_count) == expected


def test_list_rare_labels_omits_frequent_classes():
    assert list_rare_labels(Counter(cell=90, other=40, platelet=6)) == ["platelet"]


def test_class_offset_changes_detection_scores_only(detector):
    scene = semx.render_scenes(1, seed=5, extent=(280, 220))[0]
    model, label = detector.model, scene.annotations[0].label
    offset_model = replace(model, views=apply_class_offsets(model, {label: 1.5}))
    options = SearchOptions(classes=[label])
    before, after = (item.detect(scene.image, options)[0].score for item in (model, offset_model))
    assert logit(after) - logit(before) == pytest.approx(1.5, abs=1e-3)
    options = SearchOptions()
    assert offset_model.classify(scene.image, options) == model.classify(scene.image, options)


def test_shrink_class_offsets_scales_with_object_count(detector):
    views = apply_class_offsets(detector.model, {"bird": 4, "cart": 4})
    model = replace(detector.model, views=views)
    views = shrink_class_offsets(model, Counter(bird=5, cart=5), Counter(bird=20, cart=4))
    assert {view.label: view.log_odds_offset for view in views} == {
        "bird": 1,
        "cart": 4,
        "robot": None,
    }
