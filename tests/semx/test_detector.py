"""End-to-end tests of the shape model on synthetic scenes."""

import dataclasses
import itertools

import cv2
import networkx as nx
import numpy as np
import pytest
from pgmpy.models import DiscreteMarkovNetwork
from PIL import Image

import semx
from semx.boxes import compute_iou, contains_points, get_box_center, pad_box
from semx.detection.recognizer import ShapeRecognizer
from semx.factors import FactorModel, InvalidOptionError, SemxError
from semx.features.dog_sift import DogSift
from semx.inference import TRBP, infer
from semx.presets import preset_named
from semx.training.word_counting import WordCounting

IMAGE_SIZE = (280, 220)
SCENES = semx.render_scenes(5, seed=1, extent=IMAGE_SIZE, objects=(2, 2))
EMPTY_SCENES = semx.render_scenes(3, seed=2, extent=IMAGE_SIZE, objects=(0, 0))


@pytest.fixture(scope="module")
def paper_detector():
    scenes = semx.render_scenes(8, extent=IMAGE_SIZE, classes=["bird", "cart"], objects=(2, 2))
    robots = semx.render_scenes(4, seed=3, extent=IMAGE_SIZE, classes=["robot"], objects=(2, 2))
    # The default has five times as many interest points. The tutorials' tests cover it.
    learner = WordCounting(DogSift(object_scales=(56.0, 80.0)))
    preset = dataclasses.replace(preset_named("paper"), learner=learner, held_out_objects=1)
    return semx.Detector(preset).fit(scenes).add_classes(robots)


@pytest.fixture(scope="module", params=["detector", "paper_detector"])
def preset_detector(request):
    return request.getfixturevalue(request.param)


def get_sorted_labels(items):
    return sorted(item.label for item in items)


def test_evaluate_synthetic_scenes_detects_and_classifies_objects(preset_detector):
    evaluation = semx.evaluate(preset_detector, SCENES)
    assert evaluation.mean_average_precision() > 0.9
    for stage in ("scores", "ranking_scores", "shape_scores"):
        assert evaluation.accuracy(stage) == 1


def test_detect_default_threshold_returns_only_true_objects(preset_detector):
    assert [preset_detector.detect(scene.image) for scene in EMPTY_SCENES] == [[], [], []]
    for scene in SCENES.examples[:3]:
        detections = preset_detector.detect(scene.image)
        assert get_sorted_labels(detections) == get_sorted_labels(scene.annotations)


def test_detect_min_score_only_truncates_results(preset_detector):
    image = SCENES[0].image
    all_detections = preset_detector.detect(image, min_score=0)
    scores = [detection.score for detection in all_detections]
    assert scores == sorted(scores, reverse=True)
    assert 0 <= scores[-1] < 0.05
    for min_score in (0.05, 0.5):
        expected = [detection for detection in all_detections if detection.score >= min_score]
        assert preset_detector.detect(image, min_score=min_score) == expected
    assert len(preset_detector.detect(image, min_score=0, max_detections=1)) == 1


def test_detect_crowd_is_truncated_only_by_explicit_max_detections(detector, monkeypatch):
    crowd = [semx.Detection("cart", 0.9, (x, 0, x + 1, 1)) for x in range(250)]
    monkeypatch.setattr(
        ShapeRecognizer, "detect", lambda _, image, options: crowd[: options.max_detections]
    )
    assert detector.detect(SCENES[0].image) == crowd
    assert detector.detect(SCENES[0].image, max_detections=100) == crowd[:100]


def test_detect_resized_mirrored_image_returns_its_coordinates(preset_detector):
    scene = SCENES[1]
    image = cv2.resize(scene.image, None, fx=2.5, fy=2.5)[:, ::-1]
    best_detections = {
        detection.label: detection for detection in reversed(preset_detector.detect(image))
    }
    for annotation in scene.annotations:
        x0, y0, x1, y1 = np.multiply(annotation.box, 2.5)
        expected_box, detection = (700 - x1, y0, 700 - x0, y1), best_detections[annotation.label]
        part_positions = np.array(list(detection.parts.values()))
        assert compute_iou(detection.box, expected_box).item() > 0.6
        assert contains_points(pad_box(expected_box, 60), part_positions).all()


def test_detect_many_other_color_modes_return_same_objects(detector, tmp_path):
    scene = semx.render_scenes(1, seed=4, extent=IMAGE_SIZE, objects=(1, 1))[0]
    image, (expected,) = Image.fromarray(scene.image), detector.detect(scene.image)
    modes = {"a.pgm": "L", "b.png": "P", "c.jpg": "CMYK", "d.webp": "RGBA"}
    for name, mode in modes.items():
        (image.quantize() if mode == "P" else image.convert(mode)).save(tmp_path / name, quality=95)
    results = list(detector.detect_many(tmp_path))
    assert [detections[0].label for detections in results] == [expected.label] * len(modes)
    assert compute_iou([detections[0].box for detections in results], expected.box).min() > 0.7


def test_detect_box_centers_are_unbiased(detector):
    errors = [
        get_box_center(detection.box) - get_box_center(annotation.box)
        for scene in SCENES
        for detection, annotation in itertools.product(
            detector.detect(scene.image), scene.annotations
        )
        if compute_iou(detection.box, annotation.box).item() > 0.5
    ]
    assert np.abs(np.mean(errors, axis=0)).max() < 4.5


@pytest.mark.parametrize("inference", ["vote", "unfiltered", "bp", "ctrw", "mean-field"])
def test_detect_any_backend_returns_same_objects(preset_detector, inference):
    detections = preset_detector.detect(SCENES[0].image, inference=inference, min_score=0.05)
    assert get_sorted_labels(detections[:2]) == get_sorted_labels(SCENES[0].annotations)


def test_detect_backend_with_all_parts_missing_returns_nothing(preset_detector):
    class AllMissingBackend:
        def infer(self, model, options):
            return infer(model, "bp", evidence=dict(enumerate(model.cardinalities - 1)))

    assert preset_detector.detect(SCENES[0].image, inference=AllMissingBackend(), min_score=0) == []


def test_markov_network_matches_best_detection(preset_detector):
    image, label = SCENES[0].image, SCENES[0].annotations[0].label
    network = preset_detector.markov_network(image, label)
    detection = next(
        detection for detection in preset_detector.detect(image) if detection.label == label
    )
    graph = preset_detector.part_graph(label, detection.view)
    assert isinstance(network, DiscreteMarkovNetwork)
    assert nx.is_connected(graph)
    assert set(map(frozenset, network.edges)) == set(map(frozenset, graph.edges))
    for part, position in detection.parts.items():
        assert list(position) in network.graph["positions"][part].tolist()
    settings = {"max_iter": 20, "tol": 0}
    expected = infer(preset_detector.factor_models(image, label)[0], "trbp", **settings)
    actual = infer(FactorModel.from_pgmpy(network), "trbp", **settings)
    assert actual.log_z == pytest.approx(expected.log_z, abs=0.05)
    assert TRBP(network, **settings).query([0]).state_names[0][-1] == "missing"


@pytest.mark.parametrize("shape", [(1, 1), (200, 300), (3, 900, 3), (64, 64, 4)])
@pytest.mark.parametrize("intensity", [0, 128, 255])
def test_detect_blank_image_returns_nothing(preset_detector, shape, intensity):
    image = np.full(shape, intensity, np.uint8)
    assert preset_detector.detect(image) == []
    assert all(0 <= score < 0.5 for score in preset_detector.classify(image).scores.values())


def test_max_classes_limits_shape_stage(preset_detector):
    result = preset_detector.classify(SCENES[0].image, max_classes=1)
    assert list(result.shape_scores) == list(result.ranking_scores)[:1] == [result.label]
    assert result.detection.label == result.label
    detections = preset_detector.detect(SCENES[0].image, max_classes=1, min_score=0)
    assert len({detection.label for detection in detections}) == 1


def test_classify_min_score_applies_to_detection_only(detector):
    result = detector.classify(EMPTY_SCENES[0].image)
    assert result.detection.score < 0.5
    expected = dataclasses.replace(result, detection=None)
    assert detector.classify(EMPTY_SCENES[0].image, min_score=0.5) == expected


def test_detect_twenty_objects_of_unequal_contrast_returns_all(detector):
    scenes = semx.render_scenes(
        20, 4, classes=["cart"], objects=(1, 1), sizes=(75, 85), extent=(140, 90)
    )
    tiles = [
        160 + (scene.image - 160.0) * contrast
        for scene, contrast in zip(scenes, np.linspace(0.2, 1, 20), strict=True)
    ]
    image = np.vstack([np.hstack(row) for row in itertools.batched(tiles, 4, strict=True)])
    true_boxes = [
        np.add(scene.annotations[0].box, [index % 4 * 140, index // 4 * 90] * 2)
        for index, scene in enumerate(scenes)
    ]
    boxes = [detection.box for detection in detector.detect(image.astype(np.uint8))]
    assert (compute_iou(true_boxes, boxes).max(axis=1) > 0.5).sum() >= 19
    assert len(boxes) <= 21


def test_add_classes_detects_new_and_previous_classes(model_path):
    yy, xx = np.mgrid[-1:1:70j, -1:1:70j]
    rings = (np.cos(12 * np.hypot(xx, yy))[..., None] * 110 + 128).astype(np.uint8)

    def paste_target(scene, x):
        image = scene.image.copy()
        image[60:130, x : x + 70] = rings
        return semx.Example(image, [semx.Annotation("target", (x, 60, x + 70, 130))])

    *training_examples, test_example = map(paste_target, EMPTY_SCENES, (20, 150, 90), strict=True)
    detector = semx.Detector.load(model_path).add_classes(training_examples)
    assert detector.classes == ("bird", "cart", "robot", "target")
    assert get_sorted_labels(detector.detect(test_example.image)) == ["target"]
    assert semx.evaluate(detector, SCENES, classify=False).mean_average_precision() > 0.9
    with pytest.raises(semx.DataError, match="'target'"):
        detector.add_classes([test_example])


@pytest.mark.parametrize("preset", ["sift", "paper"])
def test_fit_extreme_boxes_and_single_examples_succeeds(preset):
    image = cv2.resize(SCENES[0].image, (800, 100))
    # The small object needs texture, or it has no interest point.
    image[40:48, 300:324] = 255
    for x in (306, 318):
        cv2.circle(image, (x, 44), 2, (0, 0, 0), cv2.FILLED)
    boxes = {"small": (300, 40, 324, 48), "wide": (10, 20, 781, 81), "full": (0, 0, 800, 100)}
    examples = [semx.Example(image, [semx.Annotation(*item)]) for item in boxes.items()]
    detector = semx.Detector(preset).fit(examples)
    assert detector.classes == ("full", "small", "wide")
    assert detector.detect(image, min_score=0, min_size=40)


def test_fit_single_class_without_background_raises():
    with pytest.raises(semx.DataError, match="background"):
        semx.Detector().fit([semx.Example(SCENES[0].image, [semx.Annotation("scene")])])


def test_detect_untrained_raises():
    with pytest.raises(SemxError, match="not trained"):
        semx.Detector().detect(SCENES[0].image)


def test_part_graph_unknown_label_raises(detector):
    with pytest.raises(ValueError, match=r"'cat'.* bird, cart, robot"):
        detector.part_graph("cat")


def test_detect_many_unknown_option_raises_before_iteration(detector):
    with pytest.raises(InvalidOptionError, match=r"unknown option 'minscore'.*min_score"):
        detector.detect_many([], minscore=0.1)


def test_load_with_stored_parameter_raises(model_path):
    with pytest.raises(InvalidOptionError, match="load takes no graph"):
        semx.Detector.load(model_path, graph="tree")


def test_save_replaces_other_file_only_with_overwrite(detector, tmp_path):
    path = tmp_path / "annotations.json"
    path.write_bytes(b"{}")
    with pytest.raises(FileExistsError):
        detector.save(path)
    assert path.read_bytes() == b"{}"
    detector.save(path, overwrite=True)
    assert semx.Detector.load(path).classes == detector.classes


def test_detector_n_jobs_none_uses_all_cores():
    assert semx.Detector(n_jobs=None).workers == semx.Detector(n_jobs=-1).workers
