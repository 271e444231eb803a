import io

import numpy as np
from matplotlib.figure import Figure

from semx import Annotation, Classification, Detection, Evaluation
from semx.metrics.image_result import ImageResult
from semx.plots import plot_confusion, plot_precision_recall, plot_roc

# matplotlib omits a legend label that starts with _, and fails to parse the second as mathtext.
LABELS = ("_a", r"$\b$")
BOX = (0, 0, 9, 9)


def make_image_result(true_class, predicted_class, score):
    scores = {LABELS[0]: score, LABELS[1]: 1 - score}
    detections = [Detection(LABELS[predicted_class], score, BOX)]
    return ImageResult(
        [Annotation(LABELS[true_class], BOX)], detections, Classification(scores, {}, {}, None)
    )


def test_evaluation_plots_show_metrics_and_literal_labels():
    evaluation = Evaluation(
        LABELS,
        [make_image_result(0, 0, 0.9), make_image_result(1, 0, 0.8), make_image_result(0, 0, 0.7)],
    )
    figure = Figure()
    detection_ax, roc_ax, confusion_ax = figure.subplots(1, 3)
    plot_precision_recall(evaluation, detection_ax, "area")
    plot_roc(evaluation, roc_ax)
    plot_confusion(evaluation.box_confusion()[:2, :2], LABELS, confusion_ax)
    figure.savefig(io.BytesIO())
    np.testing.assert_allclose(
        detection_ax.lines[0].get_xydata(), [(0, 1), (0.5, 1), (0.5, 0.5), (1, 2 / 3)]
    )
    assert [text.get_text() for text in detection_ax.get_legend().texts] == [
        "_a  (AP 0.83)",
        r"$\b$  (AP 0.00)",
    ]
    assert roc_ax.get_legend().texts[0].get_text() == "_a  (area 0.50)"
    assert {text.get_position(): text.get_text() for text in confusion_ax.texts} == {
        (0, 0): "2",
        (0, 1): "1",
    }


def test_plot_roc_without_negatives_shows_message():
    ax = plot_roc(Evaluation(LABELS, [make_image_result(0, 0, 0.9)]), Figure().subplots())
    assert "with and without" in ax.texts[0].get_text()
