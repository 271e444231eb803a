import cv2
import numpy as np
import pytest
from fake_detection import detect_gray_level, make_frames, write_gray_video
from textures import make_texture, write_video

import semx
from semx.factors.errors import InvalidOptionError
from semx.images.video import VideoFrame, read_frames
from semx.labeling import streams
from semx.outputs.annotated_media import VideoWriter
from semx.parallel.workers import Workers
from semx.storage.overwrite import OverwriteGuard


@pytest.fixture
def fake_detector(detector, monkeypatch):
    monkeypatch.setattr(semx.Detector, "detect", detect_gray_level)
    return detector


def test_detect_video_matches_detect_on_decoded_frames(detector, tmp_path):
    scenes = semx.render_scenes(2, seed=9, extent=(200, 160), objects=(1, 1))
    codec = cv2.VideoWriter.fourcc(*"FFV1")
    writer = cv2.VideoWriter(str(tmp_path / "a.mkv"), codec, 5, (200, 160))
    for scene in scenes:
        writer.write(cv2.cvtColor(scene.image, cv2.COLOR_RGB2BGR))
    writer.release()
    results = list(semx.detect_video(detector, tmp_path / "a.mkv"))
    np.testing.assert_array_equal([r.pixels for r in results], [scene.image for scene in scenes])
    assert results[1].detections == detector.detect(scenes[1].image) != []


def test_detect_video_stride_keeps_frame_indices(fake_detector, tmp_path):
    path = write_gray_video(tmp_path / "a.avi", 9)
    results = list(semx.detect_video(fake_detector, path, 4, min_score=0))
    assert [(r.frame, r.counts["cart"]) for r in results] == [(0, 0), (4, 1), (8, 2)]
    assert [result.time for result in results] == pytest.approx([0, 0.4, 0.8])


def test_detect_video_closed_early_saves_drawn_frames(fake_detector, tmp_path):
    path, output_path = write_gray_video(tmp_path / "a.avi", 9), tmp_path / "out/a.mp4"
    results = semx.detect_video(fake_detector, path, 2, draw=output_path)
    next(results), next(results), results.close()
    frames = list(read_frames(output_path))
    assert [(frame.frame_rate, frame.pixels.shape) for frame in frames] == [(5, (48, 64, 3))] * 2
    assert [np.ptp(frame.pixels) > 100 for frame in frames] == [False, True]
    assert list(output_path.parent.iterdir()) == [output_path]


def test_detect_video_truncated_raises_after_readable_frames(fake_detector, tmp_path):
    path = write_video(tmp_path / "a.avi", [make_texture(0)] * 60)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    results = []
    with pytest.raises(semx.DataError, match="only the first"):
        results.extend(semx.detect_video(fake_detector, path, draw=tmp_path / "b.mp4"))
    assert 20 < len(results) == len(list(read_frames(tmp_path / "b.mp4")))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"stride": 0}, "stride"), ({"draw": "a.gif"}, ".mp4"), ({"classes": "owl"}, "owl")],
)
def test_detect_video_invalid_option_raises_immediately(detector, options, message):
    with pytest.raises(InvalidOptionError, match=message):
        semx.detect_video(detector, "a.avi", **options)


def test_video_writer_odd_size_and_frame_rate_keep_all_pixels(tmp_path):
    writer = VideoWriter(tmp_path / "b.mp4", tmp_path / "a.avi", OverwriteGuard())
    writer.write_frame(np.zeros((33, 47, 3), np.uint8), 240_000 / 1001)
    writer.save()
    (frame,) = read_frames(tmp_path / "b.mp4")
    assert (frame.pixels.shape, frame.frame_rate) == ((34, 48, 3), pytest.approx(239.76))


def test_stream_detections_reads_few_frames_ahead(tmp_path, monkeypatch):
    read_count = 0

    def read_counted_frames(*_):
        nonlocal read_count
        for read_count, pixels in enumerate(make_frames(25) * 4, 1):
            yield VideoFrame(read_count, 0, 1, pixels)

    monkeypatch.setattr(streams, "read_frames", read_counted_frames)
    results = streams.stream_detections(lambda _: [], [tmp_path / "a.avi"], Workers(2), 1, print)
    leads = [read_count - result.frame.frame_index for result in results]
    assert (len(leads), max(leads) < 4) == (100, True)
