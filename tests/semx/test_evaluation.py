from dataclasses import replace

import numpy as np
import pytest

import semx
from semx import Annotation, DataError, Dataset, Example
from semx.factors import InvalidOptionError

BLANK_IMAGE = np.zeros((40, 60), np.uint8)


def test_evaluate_classes_and_min_score_apply_to_evaluation(detector):
    (scene,) = semx.render_scenes(1, seed=5, classes=["cart"], objects=(2, 2))
    evaluation = semx.evaluate(detector, [scene], classify=False, classes="cart", min_score=0.3)
    (result,) = evaluation.results
    assert (evaluation.classes, evaluation.min_score) == (("cart",), 0.3)
    assert result.image is scene.image
    assert result.detections[0].parts
    assert evaluation.compute_report().overall.recall == 1


def test_evaluate_missing_image_raises_or_calls_on_error(detector, tmp_path):
    empty_annotation, failed_names = Annotation("bird", (5, 5, 5, 9)), []
    dataset = Dataset([Example(tmp_path / "a.png"), Example(BLANK_IMAGE, [empty_annotation])])
    with pytest.raises(FileNotFoundError):
        semx.evaluate(detector, dataset)
    with pytest.warns(semx.DataWarning, match="no area inside their image: 1"):
        evaluation = semx.evaluate(
            detector, dataset, on_error=lambda name, _: failed_names.append(name)
        )
    assert (len(evaluation.results), failed_names) == (1, [str(tmp_path / "a.png")])


def test_evaluate_mismatched_labels_raises_or_warns(detector):
    example = Example(BLANK_IMAGE, [Annotation("Bird")])
    with pytest.raises(DataError, match=r"\(Bird\) include none of the model's \(bird, "):
        semx.evaluate(detector, [example])
    with pytest.warns(semx.DataWarning, match="'Bird' do not count for the model's class 'bird'"):
        semx.evaluate(detector, [example, replace(example, annotations=[Annotation("cart")])])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"detect": False, "classify": False}, "at least one of detect and classify"),
        ({"n_jobs": 0}, "n_jobs must"),
        ({"threshold": 0.3}, "unknown option 'threshold'"),
    ],
)
def test_evaluate_invalid_option_raises(detector, options, message):
    with pytest.raises(InvalidOptionError, match=message):
        semx.evaluate(detector, [Example(BLANK_IMAGE)], **options)
