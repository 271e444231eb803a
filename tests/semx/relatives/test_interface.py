"""The behavior that all baselines share, through `Detector` and the command line."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from command import run_command
from layouts import convert_to_writer_data, write_coco
from small_baselines import make_learner, render_dataset

import semx
from semx.boxes import compute_iou, contains_points, get_box_center, get_box_size, pad_box
from semx.factors import InvalidOptionError
from semx.features.dog_sift import DogSift
from semx.images import crop_image, read_image
from semx.presets import preset_named, with_weights
from semx.relatives.catalogue import RELATIVE_NAMES, get_feature_extractor

FIXTURE_DIRECTORY = Path(__file__).with_name("format_1")
WEAKLY_SUPERVISED_NAMES = ("naive-bayes", "bag-of-words", "constellation")
parametrize_baselines = pytest.mark.parametrize("name", RELATIVE_NAMES)
pytestmark = pytest.mark.filterwarnings("error")


def render_crops(label, image_count, seed):
    for scene in render_dataset(image_count, 0, seed, [label]):
        (annotation,) = scene.annotations
        pixels, corner = crop_image(scene.image, pad_box(annotation.box, 8))
        box = tuple(annotation.box - np.tile(corner, 2))
        yield semx.Example(pixels, [replace(annotation, box=box, mask=None)])


def train_minimal_model(name, examples, path, preset=None, **settings):
    """Train and save a model with the smallest useful settings, and return the file's bytes."""
    learner = make_learner(name, preset, 40, 12, **{"parts": 3} if name == "constellation" else {})
    semx.Detector(model=learner, mirror=False, **settings).fit(examples).save(path)
    return path.read_bytes()


@parametrize_baselines
def test_baseline_default_threshold_classifies_and_localizes(get_detector, test_set, name):
    detector, correct_count = get_detector(name), 0
    for scene in test_set:
        result, detections = detector.classify(scene.image), detector.detect(scene.image)
        assert list(result.scores.values()) == sorted(result.scores.values(), reverse=True)
        predicted_labels = [label for label, score in result.scores.items() if score >= 0.5]
        true_labels = [annotation.label for annotation in scene.annotations]
        correct_count += (
            predicted_labels == [detection.label for detection in detections] == true_labels
        )
        for annotation in scene.annotations:
            assert result.label == result.detection.label == annotation.label
            assert contains_points(annotation.box, get_box_center(result.detection.box)[None])
            if name not in WEAKLY_SUPERVISED_NAMES:
                assert compute_iou(result.detection.box, annotation.box) > 0.5
    assert correct_count >= len(test_set) - 1
    assert semx.evaluate(detector, test_set.examples[:2]).accuracy() == 1


def test_bag_of_words_single_class_rejects_other_class():
    detector = semx.Detector(model=make_learner("bag-of-words"), n_jobs=1)
    detector.fit(render_crops("cart", 8, 0))
    cart_scores, robot_scores = (
        [detector.classify(crop.image).scores["cart"] for crop in render_crops(label, 4, seed)]
        for label, seed in (("cart", 1), ("robot", 2))
    )
    assert min(cart_scores) > 0.7
    assert max(robot_scores) < 0.3


def test_classify_without_negative_images_returns_best_box_score(test_set):
    detector = semx.Detector(model=make_learner("implicit-shape"), n_jobs=1)
    detector.fit(render_crops("cart", 4, 0))
    for scene in test_set.examples[:2]:
        result = detector.classify(scene.image)
        assert result.scores["cart"] == pytest.approx(result.detection.score)


@parametrize_baselines
def test_baseline_blank_or_degenerate_image_detects_nothing(get_detector, name):
    noise = np.random.default_rng(0).integers(256, size=(1, 900), dtype=np.uint8)
    for image in (np.full((120, 150, 3), 200, np.uint8), np.zeros((1, 1), np.uint8), noise):
        assert get_detector(name).detect(image) == []
        assert max(get_detector(name).classify(image).scores.values()) < 0.5


@parametrize_baselines
def test_detect_applies_search_options(get_detector, test_set, name):
    detector, image = get_detector(name), np.hstack([test_set[0].image, test_set[1].image])
    all_detections = detector.detect(image, min_score=0)
    scores = [detection.score for detection in all_detections]
    assert len(all_detections) > 2
    assert scores == sorted(scores, reverse=True)
    assert 0 <= scores[-1] <= scores[0] <= 1
    assert detector.detect(image, min_score=0, max_detections=2) == all_detections[:2]
    assert detector.detect(image, min_score=(scores[1] + scores[2]) / 2) == all_detections[:2]
    assert {detection.label for detection in all_detections} == {"cart", "robot"}
    detections = detector.detect(image, min_score=0, max_classes=1)
    assert {detection.label for detection in detections} == {all_detections[0].label}
    for min_size, max_size in ((40, 40), (60, 90)):
        detections = detector.detect(image, min_score=0, min_size=min_size, max_size=max_size)
        boxes = [detection.box for detection in detections]
        unclipped_boxes = [box for box in boxes if min(box) > 0 and box[2] < 300 and box[3] < 120]
        assert unclipped_boxes
        for box in unclipped_boxes:
            assert min_size - 1e-6 <= get_box_size(box) <= max_size + 1e-6
    assert detector.detect(image, min_score=0, min_size=1000) == []


@parametrize_baselines
def test_detect_unsupported_option_raises(get_detector, test_set, name):
    with pytest.raises(InvalidOptionError, match=f"passes does not apply to model '{name}', got 5"):
        get_detector(name).detect(test_set[0].image, passes=5)
    if name != "constellation":
        with pytest.raises(InvalidOptionError, match="inference does not apply"):
            semx.Detector.load(FIXTURE_DIRECTORY / f"{name}.semx", "bp")


@pytest.mark.parametrize("name", ["implicit-shape", "agarwal-roth", "constellation"])
def test_detect_two_objects_returns_both(get_detector, test_set, name):
    detections = get_detector(name).detect(np.hstack([test_set[0].image, test_set[2].image]))
    assert [detection.label for detection in detections] == ["cart", "cart"]
    assert sorted(get_box_center(detection.box)[0] > 150 for detection in detections) == [
        False,
        True,
    ]


@pytest.mark.parametrize("name", ["implicit-shape", "agarwal-roth", "constellation"])
def test_detect_min_size_below_limit_raises(get_detector, name):
    with pytest.raises(InvalidOptionError, match=r"min_size must be at least \d+ pixels .* got 20"):
        get_detector(name).detect(np.zeros((2000, 2000), np.uint8), min_size=20)


@parametrize_baselines
def test_load_returns_equivalent_detector(get_detector, test_set, name, tmp_path):
    get_detector(name).save(tmp_path / "model")
    detector, image = semx.Detector.load(tmp_path / "model"), test_set[0].image
    assert name in repr(detector)
    assert detector.detect(image) == get_detector(name).detect(image)
    assert detector.classify(image) == get_detector(name).classify(image)
    with pytest.raises(InvalidOptionError, match="needs the semi-explicit shape model"):
        detector.part_graph("cart")


def test_fit_all_baselines_learn_equal_vocabularies(get_detector):
    reference_vocabulary, *other_vocabularies = (
        get_detector(name).trained.recogniser.vocabulary for name in RELATIVE_NAMES
    )
    assert all(
        np.array_equal(reference_vocabulary.words, vocabulary.words)
        for vocabulary in other_vocabularies
    )


@parametrize_baselines
def test_fit_other_n_jobs_or_unused_boxes_saves_same_file(name, tmp_path):
    examples = render_dataset(2, 1, seed=2, classes=["cart"])
    expected = train_minimal_model(name, examples, tmp_path / "first", n_jobs=1)
    if name in WEAKLY_SUPERVISED_NAMES:
        examples = [
            replace(example, annotations=[semx.Annotation("cart")] * len(example.annotations))
            for example in examples
        ]
    assert train_minimal_model(name, examples, tmp_path / "second", n_jobs=2) == expected


@parametrize_baselines
def test_fit_single_image_with_paper_preset_localizes_object(name, tmp_path):
    (scene,) = render_dataset(1, 0, seed=2, classes=["cart"])
    train_minimal_model(name, [scene], tmp_path / "model", "paper")
    detector = semx.Detector.load(tmp_path / "model")
    assert "'paper'" in repr(detector)
    best_detection = detector.detect(scene.image, min_score=0)[0]
    assert contains_points(scene.annotations[0].box, get_box_center(best_detection.box)[None])


@parametrize_baselines
def test_fit_without_background_or_texture_raises(name):
    annotations, blank_image = [semx.Annotation("cart")], np.zeros((90, 90), np.uint8)
    examples = [replace(scene, annotations=annotations) for scene in render_dataset(2, 0, seed=2)]
    with pytest.raises(semx.DataError, match="background"):
        semx.Detector(model=name).fit(examples)
    with pytest.raises(semx.DataError, match="too uniform"):
        semx.Detector(model=name).fit(
            [semx.Example(blank_image, annotations), semx.Example(blank_image)]
        )


@pytest.mark.parametrize("name", ["implicit-shape", "agarwal-roth"])
def test_fit_class_below_search_limit_raises(name):
    objects = [semx.Annotation("cart", (0, 0, 90, 90)), semx.Annotation("dot", (99, 99, 115, 115))]
    with pytest.raises(semx.DataError, match="every 'dot' is under 1/48"):
        semx.Detector(model=name).fit([semx.Example(np.zeros((900, 900), np.uint8), objects)])


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("naive-bayes", {"words": 100.0}, "words must"),
        ("bag-of-words", {"cost": 0}, "cost must"),
        ("agarwal-roth", {"cost": -1}, "cost must"),
        ("implicit-shape", {"occurrences": 0}, "occurrences must"),
        ("constellation", {"parts": 17}, "parts must"),
        ("constellation", {"inference": "trws"}, "trws"),
        ("constellation", {"inference": "vote"}, "computes beliefs"),
    ],
)
def test_learner_invalid_setting_raises(name, settings, message):
    with pytest.raises(ValueError, match=message):
        make_learner(name, **settings)


def test_fit_after_load_trains_same_model_type():
    detector = semx.Detector.load(FIXTURE_DIRECTORY / "naive-bayes.semx", n_jobs=1)
    model = detector.fit(render_dataset(2, 1, seed=2, classes=["robot"])).trained.recogniser
    assert (model.name, model.labels) == ("naive-bayes", ("robot",))


def test_get_feature_extractor_keeps_preset_settings():
    features, paper = DogSift(sigma=1.5), preset_named("paper")
    preset = replace(paper, learner=replace(paper.learner, features=features))
    assert get_feature_extractor(preset) == features
    assert get_feature_extractor(paper) == get_feature_extractor("paper") == DogSift()
    assert get_feature_extractor(with_weights("dinov2", "a/b")).network.weights == "a/b"


def test_get_feature_extractor_custom_preset_raises():
    with pytest.raises(InvalidOptionError, match="got 'custom'"):
        get_feature_extractor(replace(preset_named("paper"), name="custom"))


def test_commands_accept_baseline_model(tmp_path):
    image_directory, model_path = tmp_path / "images", tmp_path / "model"
    image_directory.mkdir()
    write_coco(image_directory, convert_to_writer_data(render_dataset(6, 0, seed=0)))
    options = "--model", "bag-of-words", "--preset", "sift"
    assert run_command("train", image_directory, "-o", model_path, *options).returncode == 0
    arguments = model_path, image_directory, "--jobs", 1
    for command in ("detect", "classify"):
        result = run_command(command, *arguments)
        assert (result.returncode, "robot" in result.stdout) == (0, True)
    assert run_command("segment", *arguments, "--out", tmp_path / "masks").returncode == 0
    assert [read_image(path).any() for path in (tmp_path / "masks").glob("*.png")] == [True] * 6


def test_classify_with_loaded_model_imports_no_training_library(get_detector, tmp_path):
    get_detector("bag-of-words").save(tmp_path / "model")
    code = (
        "import sys, semx\n"
        "for path in sys.argv[2:]:\n"
        "    semx.Detector.load(path).classify(sys.argv[1])\n"
        "print(*sys.modules)"
    )
    paths = [tmp_path / "model", *(FIXTURE_DIRECTORY / f"{name}.semx" for name in RELATIVE_NAMES)]
    command = [sys.executable, "-P", "-c", code, FIXTURE_DIRECTORY / "cart.jpg", *paths]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "semx.relatives.constellation.model" in modules
    assert {"sklearn", "pgmpy", "matplotlib"}.isdisjoint(modules)
