from semx.parallel.workers import Workers
from semx.training.report import TrainingReport


def test_fit_reports_held_out_metrics_of_each_class(detector):
    report = detector.training_report
    assert (report.preset, report.preset_reason) == ("sift", None)
    assert tuple(report.held_out.by_class) == detector.classes
    # The four folds cover all training images.
    assert report.held_out_image_count == 16
    assert report.held_out.overall.objects == len(detector.trained.history.boxes)
    assert min(report.held_out.overall.ap, report.held_out.overall.recall) > 0.9


def test_from_held_out_images_without_images_has_note_and_no_metrics(detector):
    report = TrainingReport.from_held_out_images(detector.model, [], Workers(1))
    assert report.held_out is None
    assert report.notes[0].startswith("No image could be held out")
