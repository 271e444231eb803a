"""The samples are two seconds of FFmpeg's ``testsrc`` at 5 frames per second.

``long_audio`` has six seconds of silence, ``late_start`` is offset by 20 seconds, and
``edit_list`` is the end of a six-second clip, cut with ``-ss 4 -c copy``.
"""

from pathlib import Path

import pytest

from semx import DataError
from semx.images.containers import is_complete_video
from semx.retrieval.key_frames import read_key_frames

VIDEOS = sorted((Path(__file__).parent / "videos").iterdir())
# An Ogg file states no length.
SIZED_VIDEOS = [path for path in VIDEOS if path.suffix != ".ogv"]


@pytest.mark.parametrize("path", VIDEOS, ids=lambda path: path.name)
def test_read_key_frames_complete_video_with_longer_container_is_read(path):
    times = [frame.time for frame in read_key_frames(path)]
    assert times[0] == 0
    assert 1 <= times[-1] < 2


@pytest.mark.parametrize("path", SIZED_VIDEOS, ids=lambda path: path.name)
def test_is_complete_video_truncated_returns_false(tmp_path, path):
    assert is_complete_video(path, frame_count=10, max_duration=3)
    (tmp_path / path.name).write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10])
    assert not is_complete_video(tmp_path / path.name, frame_count=10, max_duration=3)


@pytest.mark.parametrize("path", VIDEOS, ids=lambda path: path.name)
def test_is_complete_video_undecoded_frames_returns_false(path):
    assert not is_complete_video(path, frame_count=5, max_duration=1)


@pytest.mark.parametrize("is_padded", [False, True])
def test_read_key_frames_unfinished_matroska_download_raises(tmp_path, is_padded):
    content = VIDEOS[0].with_name("long_audio.mkv").read_bytes()
    partial_content = content[: len(content) // 2].ljust(is_padded * len(content), b"\0")
    (tmp_path / "a.mkv").write_bytes(partial_content)
    with pytest.raises(DataError, match=r"only the first \d s of 6 s"):
        list(read_key_frames(tmp_path / "a.mkv"))
