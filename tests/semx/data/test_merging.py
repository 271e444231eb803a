import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import semx


def make_dataset(images, label):
    return semx.Dataset(semx.Example(image, [semx.Annotation(label)]) for image in images)


def get_labels(dataset):
    return [example.annotations[0].label for example in dataset]


def test_merge_datasets_copied_file_takes_last_annotations_and_warns(tmp_path):
    # The two images have the same name and the same number of bytes.
    paths = [tmp_path / name / "image.bmp" for name in "ab"]
    for intensity, path in enumerate(paths):
        path.parent.mkdir()
        Image.new("L", (8, 8), intensity).save(path)
    copy_path = shutil.copy(paths[0], tmp_path / "renamed.bmp")
    datasets = make_dataset(paths, "cat"), make_dataset([copy_path], "dog")
    with pytest.warns(semx.DataWarning, match=r"last one: 1, such as .*a.image\.bmp"):
        merged = semx.merge_datasets(datasets)
    assert [example.image for example in merged] == [paths[1], copy_path]
    assert get_labels(merged) == ["cat", "dog"]


def test_merge_datasets_duplicates_within_one_dataset_are_kept():
    image = np.zeros((4, 6), np.uint8)
    merged = semx.merge_datasets([make_dataset([image] * 2, "cat"), make_dataset([image.T], "dog")])
    assert get_labels(merged) == ["cat", "cat", "dog"]


def test_merge_datasets_labels_differing_in_case_warns():
    images = np.arange(2, dtype=np.uint8).reshape(2, 1, 1)
    with pytest.warns(semx.DataWarning, match="'Cat' and 'cat'"):
        semx.merge_datasets([make_dataset(images[:1], "cat"), make_dataset(images[1:], "Cat")])


@pytest.mark.parametrize("path", ["photos", Path("photos")])
def test_merge_datasets_path_raises(path):
    with pytest.raises(semx.DataError, match="read a path with load_dataset"):
        semx.merge_datasets([path])


def test_merge_datasets_predictions_do_not_replace_ground_truth():
    images = np.arange(2, dtype=np.uint8).reshape(2, 1, 1)
    predictions = semx.Dataset(
        replace(example, is_prediction=True) for example in make_dataset(images, "dog")
    )
    with pytest.warns(semx.DataWarning, match="predictions for images that have ground truth: 1"):
        merged = semx.merge_datasets([make_dataset(images[:1], "cat"), predictions])
    assert get_labels(merged) == ["cat", "dog"]
