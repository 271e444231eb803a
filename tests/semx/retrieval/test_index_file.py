from pathlib import Path

import numpy as np
import pytest
from fuzzing import assert_peak_memory_below, corrupt_bytes, mutate_content

from semx import Detector, ImageIndex, ModelFileError
from semx.images import load_image
from semx.retrieval import ranking
from semx.retrieval.views import generate_query_views
from semx.storage import archive
from semx.storage.archive import read_archive, write_archive

TEST_DIRECTORY = Path(__file__).parent
FILE_TYPE = "semx search index"
INDEX_PATH = TEST_DIRECTORY / "format_1/small.index"
QUERY_PATH = TEST_DIRECTORY / "format_1/query.png"


def load_content(content, tmp_path, version=1):
    write_archive(tmp_path / "index", FILE_TYPE, version, content)
    return ImageIndex.load(tmp_path / "index")


def test_load_format_1_searches_and_saves_identically(tmp_path):
    index = ImageIndex.load(INDEX_PATH)
    hits = index.search(QUERY_PATH)
    assert {(hit.image, hit.frame, hit.time) for hit in hits} == {
        ("still", None, None),
        ("clip", 2, 0.5),
    }
    assert [hit.box for hit in hits] == [pytest.approx((10, 8, 58, 44), abs=1)] * 2
    index.save(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == INDEX_PATH.read_bytes()


def test_load_other_format_or_newer_version_raises(tmp_path):
    with pytest.raises(ModelFileError, match="semx model"):
        ImageIndex.load(TEST_DIRECTORY.parent / "storage/format_1/paper.semx")
    with pytest.raises(ModelFileError, match="semx search index"):
        Detector.load(INDEX_PATH)
    with pytest.raises(ModelFileError, match="upgrade semx"):
        load_content(None, tmp_path, version=2)


def test_save_oversized_manifest_writes_nothing(tmp_path, monkeypatch):
    index = ImageIndex.load(INDEX_PATH)
    monkeypatch.setattr(archive, "_MAX_MANIFEST_BYTES", 100)
    with pytest.raises(ModelFileError, match="manifest exceeds"):
        index.save(tmp_path / "index")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("key", "modify", "message"),
    [
        ("words", lambda words: words + 99, "words must"),
        ("words", lambda words: words[1:], "words is"),
        ("vocabulary", lambda vocabulary: vocabulary[:0], "number of words"),
        ("names", lambda names: names[1:], "sizes is"),
        ("counts", lambda counts: counts + 1, "sum to the number of regions"),
        ("extents", lambda extents: extents * 0, "sizes must"),
        ("geometry", lambda geometry: geometry * np.nan, "out of range"),
        ("codes", lambda codes: codes[:, 1:], "codes is"),
    ],
)
def test_load_invalid_record_raises(tmp_path, key, modify, message):
    content = read_archive(INDEX_PATH, FILE_TYPE, 1)[0]
    record = content if key in content else content["pictures"]
    record[key] = modify(record[key])
    with pytest.raises(ModelFileError, match=f"search index .*{message}"):
        load_content(content, tmp_path)


def test_load_mutated_content_raises_or_searches(tmp_path, monkeypatch):
    original, rng, valid_indexes = (
        read_archive(INDEX_PATH, FILE_TYPE, 1)[0],
        np.random.default_rng(0),
        [],
    )
    with assert_peak_memory_below(2**24):
        for _ in range(150):
            try:
                valid_indexes.append(load_content(mutate_content(original, rng), tmp_path))
            except ModelFileError:
                continue
    assert 10 < len(valid_indexes) < 75
    # The views depend only on the query, and take most of the time of a search.
    query = load_image(QUERY_PATH)
    views = list(generate_query_views(query, (0, 0, *query.shape[1::-1])))
    monkeypatch.setattr(ranking, "generate_query_views", lambda *_: views)
    hits = [hit for index in valid_indexes for hit in index.search(QUERY_PATH, min_score=0)]
    assert len(hits) > 10
    assert all(0 <= hit.score <= 1 and np.isfinite(hit.box).all() for hit in hits)


def test_load_corrupt_bytes_raises_or_is_intact(tmp_path):
    expected, rng, path = INDEX_PATH.read_bytes(), np.random.default_rng(0), tmp_path / "index"
    error_count = 0
    for _ in range(100):
        path.write_bytes(corrupt_bytes(expected, rng))
        try:
            ImageIndex.load(path).save(path)
        except ModelFileError:
            error_count += 1
        else:
            assert path.read_bytes() == expected
    assert error_count > 70
