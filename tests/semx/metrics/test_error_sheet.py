from unittest import mock

import numpy as np
import pytest
from PIL import Image

from semx import Annotation, DataError, Detection, Evaluation
from semx.drawing import contact_sheet
from semx.metrics.image_result import ImageResult


def count_pixels(image, color):
    return (image == color).all(axis=-1).sum()


def test_draw_errors_shows_and_names_only_worst_cases(tmp_path, monkeypatch):
    results = []
    for gray_level, score in [(10, 0.6), (20, 0.9)]:
        (path := tmp_path / f"day{gray_level}" / "1.png").parent.mkdir()
        Image.new("L", (300, 200), gray_level).save(path)
        results.append(ImageResult([], [Detection("car", score, (5, 5, 25, 15))], None, path))
    missed_object = Annotation("car" * 40, (0, 0, 4000, 1))
    results.append(ImageResult([missed_object], [], None, np.full((1, 4000), 30, np.uint8)))
    render_text = mock.Mock(wraps=contact_sheet.render_text)
    monkeypatch.setattr(contact_sheet, "render_text", render_text)

    sheet = Evaluation(["car", missed_object.label], results).draw_errors(max_count=1)
    assert count_pixels(sheet, 20) > 40_000
    assert count_pixels(sheet, 10) < 1000
    assert {call.args[0] for call in render_text.call_args_list} >= {
        "False positives: 2 (background 2). The worst 1:",
        "day20/1.png",
        "detected: car 0.900",
        "Missed objects: 1 (undetected 1)",
        "image 2",
    }


def test_draw_errors_without_errors_has_only_titles():
    sheet = Evaluation(["car"], []).draw_errors()
    assert len(sheet) < 100
    assert sheet.min() == 0


def test_draw_errors_result_without_image_raises():
    evaluation = Evaluation(["car"], [ImageResult([Annotation("car", (0, 0, 9, 9))], [], None)])
    with pytest.raises(DataError, match=r"results\[0\].image"):
        evaluation.draw_errors()
