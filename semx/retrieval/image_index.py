"""`ImageIndex`, the public interface of retrieval."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Self

from semx.boxes import Box
from semx.errors import DataError, DataWarning
from semx.images import IMAGE_SUFFIXES, ImageLike, list_image_files, load_image
from semx.images.video import VIDEO_SUFFIXES
from semx.inference.options import check_number
from semx.parallel.thread_limits import limit_native_threads
from semx.retrieval.image_table import ImageTable
from semx.retrieval.index_file import INDEX_FILE, IndexData
from semx.retrieval.ranking import Hit, find_hits
from semx.validation import check_min_score, check_seed

PathLike = str | os.PathLike[str]
# An index of this many files takes about 10 GB, and their names must fit in the manifest.
MAX_FILES = 200_000


class ImageIndex:
    """Finds a particular object or scene among images and videos, as Video Google does.

    A search reads only the index, so the indexed files may be moved or deleted.

    Parameters
    ----------
    seed : int
        Seeds the visual vocabulary. The same seed and files produce the same index.
    n_jobs : int
        The number of cores for indexing; -1 uses all. Results do not depend on it.
    progress : bool
        Whether indexing shows progress bars on a terminal.

    Examples
    --------
    >>> ImageIndex().add("photos").save("photos.index")  # doctest: +SKIP
    >>> ImageIndex.load("photos.index").search("poster.jpg")[0].image  # doctest: +SKIP
    'photos/street.jpg'
    """

    def __init__(self, *, seed: int = 0, n_jobs: int = -1, progress: bool = False) -> None:
        check_seed(seed)
        self.seed, self.n_jobs, self.progress = seed, n_jobs, progress
        self._data: IndexData | None = None

    def __repr__(self) -> str:
        return f"ImageIndex({len(self)} images and key frames)"

    def __len__(self) -> int:
        return 0 if self._data is None else len(self._data.images)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the indexed images and videos. `len` counts each key frame instead."""
        return () if self._data is None else tuple(dict.fromkeys(self._data.images.names))

    @property
    def filed(self) -> IndexData:
        """The record that `save` writes."""
        if self._data is None:
            raise DataError("the index is empty: call add, or use ImageIndex.load")
        return self._data

    def add(
        self,
        images: PathLike | Iterable[PathLike] | Mapping[str, ImageLike],
        *,
        on_error: Callable[[str, Exception], None] | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Index images and videos. Each call copies the index, so add many at a time.

        Parameters
        ----------
        images : path, iterable of paths, or mapping
            Files and directories, where a file's name is its path as given; or a mapping from
            names to paths, arrays or Pillow images. A mapping's name or an absolute path replaces
            the entry of that name. A relative path that is indexed with other content may be
            another file, so it is added under its absolute path, with a `DataWarning`.
        on_error : callable, optional
            Called with the name of an unreadable file and the error. The default issues a
            `DataWarning`. The other files are indexed, as is the start of a truncated video.
        overwrite : bool
            Whether every file replaces the entry of the same name.

        Raises
        ------
        DataError
            If no file could be read. The index is then unchanged.
        """
        # Imported here, because a search needs none of their dependencies.
        from semx.parallel.workers import Workers
        from semx.retrieval.indexing import extract_tables, merge_into_index, protect_entries

        sources = _name_sources(images)
        if (file_count := len({*sources, *self.names})) > MAX_FILES:
            raise DataError(f"an index can contain at most {MAX_FILES} files, got {file_count}")
        workers = Workers(self.n_jobs, self.progress)
        failed_names = set()

        def report_error(name: str, error: Exception) -> None:
            failed_names.add(name)
            (on_error or _warn_unreadable)(name, error)

        with workers.enter_task_context():
            tables = list(extract_tables(sources, workers, report_error))
            if not tables:
                raise DataError("no image or video could be indexed")
            new_images = ImageTable.concatenate(tables)
            del tables
            if self._data is not None and not overwrite:
                names_are_paths = not isinstance(images, Mapping)
                new_images = protect_entries(
                    self._data.images, new_images, failed_names, names_are_paths
                )
            self._data = merge_into_index(self._data, new_images, self.seed, workers)
        return self

    def search(
        self, query: ImageLike, box: Box | None = None, *, top: int = 10, min_score: float = 0.5
    ) -> list[Hit]:
        """Return the images and key frames that show `query`, by descending score.

        Parameters
        ----------
        query : path, array or Pillow image
        box : (x0, y0, x1, y1), optional
            The part of `query` to search for; by default all of it.
        top : int
            The maximum number of hits.
        min_score : float
            From 0 to 1. A value below 0.5 also returns hits that are probably not matches.
        """
        check_number("top", top, 1, integer=True)
        check_min_score(min_score)
        data, pixels = self.filed, load_image(query)
        with limit_native_threads():
            hits = find_hits(pixels, box, data.images, data.inverted_file, top)
        return [hit for hit in hits if hit.score >= min_score]

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the index atomically to one file, which contains no code.

        Raises `FileExistsError` if `path` exists and is not an index, unless `overwrite`.
        """
        INDEX_FILE.write(self.filed, Path(path), overwrite=overwrite)

    @classmethod
    def load(
        cls, path: PathLike, *, seed: int = 0, n_jobs: int = -1, progress: bool = False
    ) -> Self:
        """Read a saved index. Raises `ModelFileError` if the file is corrupt or not an index."""
        index = cls(seed=seed, n_jobs=n_jobs, progress=progress)
        index._data = INDEX_FILE.read(Path(path))
        return index


def list_media_files(paths: Iterable[Path]) -> list[Path]:
    """Expand the directories in `paths` to their images and videos."""
    return list_image_files(paths, IMAGE_SUFFIXES | VIDEO_SUFFIXES)


def _name_sources(
    images: PathLike | Iterable[PathLike] | Mapping[str, ImageLike],
) -> dict[str, ImageLike]:
    if isinstance(images, Mapping):
        return {
            str(name): Path(image) if isinstance(image, str | os.PathLike) else image
            for name, image in images.items()
        }
    paths = (
        [images] if isinstance(images, str) or not isinstance(images, Iterable) else list(images)
    )
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise DataError('an image in memory needs a name: pass a mapping, such as {"first": array}')
    return {str(path): path for path in list_media_files(map(Path, paths))}


def _warn_unreadable(name: str, error: Exception) -> None:
    message = str(error) if name in str(error) else f"{name}: {error}"
    warnings.warn(message, DataWarning, stacklevel=5)
