"""Extracting the regions of images and videos, and merging them into an index."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import replace
from pathlib import Path

import numpy as np

from semx.errors import DataError, DataWarning
from semx.images import ImageLike, load_image
from semx.images.video import is_video
from semx.parallel.workers import Workers, call_or_return_error
from semx.retrieval.image_table import ImageTable
from semx.retrieval.index_file import IndexData
from semx.retrieval.key_frames import KeyFrame, read_key_frames
from semx.retrieval.vocabulary import assign_words, train_vocabulary

type ErrorHandler = Callable[[str, Exception], None]


def extract_tables(
    sources: Mapping[str, ImageLike], workers: Workers, on_error: ErrorHandler
) -> Iterator[ImageTable]:
    """Yield a table for each image, and then for each key frame. Failures go to `on_error`."""
    videos = {
        name: source
        for name, source in sources.items()
        if isinstance(source, Path) and is_video(source)
    }
    named_images = [(name, source) for name, source in sources.items() if name not in videos]
    extract_image = functools.partial(call_or_return_error, _extract_image)
    results = workers.distribute(extract_image, named_images, "Extracting regions")
    for result, (name, _) in zip(results, named_images, strict=True):
        if isinstance(result, Exception):
            on_error(name, result)
        else:
            yield result
    for name, path in videos.items():
        frames = _read_frames_until_error(name, path, on_error)
        yield from workers.map(functools.partial(_extract_frame, name), frames, "Key frames")


def protect_entries(
    old_images: ImageTable, new_images: ImageTable, failed_names: Set[str], names_are_paths: bool
) -> ImageTable:
    """Return `new_images` without the replacements of `old_images` that were not requested.

    A partly read video does not replace its entry. With `names_are_paths`, a relative name whose
    content differs from its entry becomes absolute, since it may be from another directory.
    """
    shared_names = set(old_images.names) & set(new_images.names)
    if skipped_names := shared_names & failed_names:
        new_images = new_images.select_images(
            np.array([name not in skipped_names for name in new_images.names])
        )
    relative_names = {name for name in shared_names - failed_names if not Path(name).is_absolute()}
    if not (names_are_paths and relative_names):
        return new_images
    old_digests, new_digests = (
        table.compute_digests(relative_names) for table in (old_images, new_images)
    )
    conflicts = sorted(name for name in relative_names if old_digests[name] != new_digests[name])
    if not conflicts:
        return new_images
    warnings.warn(
        f"files whose relative path is already indexed with other content: {len(conflicts)}, such "
        f"as {conflicts[0]}. They were added under their absolute paths; pass --overwrite "
        "(overwrite=True in Python) to replace the entries instead",
        DataWarning,
        stacklevel=3,
    )
    new_names = {name: str(Path(name).absolute()) for name in conflicts}
    return replace(new_images, names=tuple(new_names.get(name, name) for name in new_images.names))


def merge_into_index(
    data: IndexData | None, new_images: ImageTable, seed: int, workers: Workers
) -> IndexData:
    """Add `new_images`, replacing entries of the same name.

    The vocabulary is retrained once half of the regions are newer than it.
    """
    images = new_images
    if data is not None:
        new_names = set(new_images.names)
        keep_mask = np.array([name not in new_names for name in data.images.names])
        images = ImageTable.concatenate([data.images.select_images(keep_mask), new_images])
        added_region_count = data.added_region_count + len(new_images.codes)
        if 2 * added_region_count < len(images.codes):
            old_words = data.words[np.repeat(keep_mask, data.images.region_counts)]
            new_words = assign_words(new_images.codes, data.vocabulary, workers)
            words = np.concatenate([old_words, new_words])
            return IndexData(images, data.vocabulary, words, added_region_count)
    vocabulary = train_vocabulary(images.codes, seed, workers)
    return IndexData(images, vocabulary, assign_words(images.codes, vocabulary, workers), 0)


def _extract_image(named_image: tuple[str, ImageLike]) -> ImageTable:
    name, image = named_image
    return ImageTable.from_image(name, load_image(image))


def _extract_frame(name: str, frame: KeyFrame) -> ImageTable:
    return ImageTable.from_image(name, frame.gray, frame.frame_index, frame.time)


def _read_frames_until_error(name: str, path: Path, on_error: ErrorHandler) -> Iterator[KeyFrame]:
    """Report an error without raising it, so that the frames in progress are kept."""
    try:
        yield from read_key_frames(path)
    except (DataError, OSError) as error:
        on_error(name, error)
