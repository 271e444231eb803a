import numpy as np
import pytest
from small_models import make_training_images

import semx
from semx.boxes import compute_iou
from semx.detection.model import MIN_TILE_SIZE
from semx.training.tiles import make_seam_tiles, select_tile_size, split_into_tiles


def make_grid_example(image_side, spacing, size=12):
    """Return an image of squares on a grid. A square's intensity is its index plus 1."""
    pixels, starts = (
        np.zeros((image_side, image_side), np.uint8),
        range(3, image_side - size, spacing),
    )
    boxes = [(x, y, x + size, y + size) for x in starts for y in starts]
    for index, (x0, y0, x1, y1) in enumerate(boxes):
        pixels[y0:y1, x0:x1] = 1 + index % 255
    return semx.Example(pixels, [semx.Annotation("square", box) for box in boxes])


def render_crowd(seed, object_count, image_side, label="robot"):
    return semx.render_scenes(
        1,
        seed,
        classes=[label],
        objects=(object_count, object_count),
        sizes=(30, 38),
        extent=(image_side, image_side),
    )


@pytest.fixture(scope="module")
def tiled_model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiled") / "model.semx"
    semx.Detector("sift").fit(render_crowd(0, 48, 520)).save(path)
    return path


@pytest.mark.parametrize(
    ("image_side", "spacing", "image_count", "expected"),
    [(432, 48, 1, 144), (140, 20, 1, 70), (140, 20, 4, None), (360, 90, 1, None)],
)
def test_select_tile_size_splits_only_large_or_few_crowds(
    image_side, spacing, image_count, expected
):
    images = make_training_images([make_grid_example(image_side, spacing)] * image_count)
    assert select_tile_size(images) == pytest.approx(expected)


def test_select_tile_size_class_of_large_objects_prevents_tiling():
    crowd = make_grid_example(360, 40)
    annotations = [*crowd.annotations, semx.Annotation("field", (20, 20, 300, 300))]
    assert select_tile_size(make_training_images([semx.Example(crowd.image, annotations)])) is None


def test_select_tile_size_close_ups_of_same_class_prevent_tiling():
    examples = [make_grid_example(360, 40), *[make_grid_example(360, 360, size=250)] * 5]
    assert select_tile_size(make_training_images(examples)) is None


def test_select_tile_size_small_image_returns_minimum_storable_size():
    assert select_tile_size(make_training_images([make_grid_example(80, 9)])) == MIN_TILE_SIZE


def test_split_into_tiles_translates_objects_and_ignores_truncated_ones():
    (image,) = make_training_images([make_grid_example(360, 28)])
    tiles, intensities = split_into_tiles([image], 120), []
    assert sum(tile.load_pixels().size for tile in tiles) == image.load_pixels().size
    for tile in tiles:
        boxes = [annotation.box for annotation in tile.annotations if not annotation.difficult]
        assert boxes == [obj.box for obj in tile.objects]
        for annotation in tile.annotations:
            x0, y0, x1, y1 = map(int, annotation.box)
            crop = tile.load_pixels()[y0:y1, x0:x1]
            assert crop.min() == crop.max() > 0
            assert annotation.difficult == (crop.size < 0.7 * 12**2)
            intensities += [] if annotation.difficult else [crop.max()]
    # The border at 120 truncates one of the 13 rows and one of the 13 columns.
    assert len(intensities) == len(set(intensities)) == 12**2


@pytest.mark.parametrize("size", [14, 70, 130])
def test_make_seam_tiles_contain_each_truncated_object_once(size):
    (image,) = make_training_images([make_grid_example(360, size + 14, size)])
    seam_tiles, intensities = make_seam_tiles([image], 120), []
    for tile in split_into_tiles([image], 120) + seam_tiles:
        boxes = [annotation.box for annotation in tile.annotations if not annotation.difficult]
        assert boxes == [obj.box for obj in tile.objects]
        intensities += [tile.load_pixels()[int(y0), int(x0)] for x0, y0, _, _ in boxes]
    assert seam_tiles
    assert sorted(intensities) == list(range(1, len(image.objects) + 1))


@pytest.mark.parametrize(("seed", "object_count", "image_side"), [(1, 10, 260), (2, 120, 850)])
def test_tiled_model_detects_objects_in_images_of_any_size(
    tiled_model_path, seed, object_count, image_side
):
    detector = semx.Detector.load(tiled_model_path)
    assert detector.model.tile_size == pytest.approx(260)
    evaluation = semx.evaluate(
        detector, render_crowd(seed, object_count, image_side), classify=False
    )
    curve = evaluation.precision_recall("robot", 0.5)
    assert min(curve.precision[-1], curve.recall[-1]) > 0.85


def test_update_tiled_model_learns_new_crowd_in_tiles(tiled_model_path):
    crowd = render_crowd(4, 12, 400)
    detector = semx.Detector.load(tiled_model_path)
    (previous_prior,) = detector.model.priors
    (prior,) = detector.update(crowd).model.priors
    # In tiles of 200 pixels, the objects are relatively larger than in those of 260.
    assert 0 < prior.mean[2] - previous_prior.mean[2] < np.log(260 / 200)
    assert len(detector.detect(crowd[0].image)) == len(crowd[0].annotations)


def test_add_classes_learns_object_on_tile_border(tiled_model_path):
    image = render_crowd(3, 0, 520)[0].image.copy()
    y, x = np.mgrid[-1:1:70j, -1:1:70j]
    image[225:295, 225:295] = np.cos(12 * np.hypot(x, y))[..., None] * 110 + 128
    example = semx.Example(image, [semx.Annotation("target", (225, 225, 295, 295))])
    detector = semx.Detector.load(tiled_model_path).add_classes([example])
    (detection,) = detector.detect(image[180:400, 150:380], min_score=0, max_detections=1)
    assert detection.label == "target"
    assert compute_iou(detection.box, (75, 45, 145, 115)).item() > 0.5


def test_add_classes_objects_larger_than_tiles_raises_with_limit(tiled_model_path):
    example = semx.Example(
        np.zeros((380, 380), np.uint8), [semx.Annotation("field", (0, 0, 350, 350))]
    )
    with pytest.raises(semx.DataError, match=r"class 'field' .* maximum size of 299 pixels"):
        semx.Detector.load(tiled_model_path).add_classes([example])
