"""The content of an annotation file, before its images are located."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from semx.data.dataset import Annotation, Example
from semx.data.naming import Split


@dataclass(eq=False, slots=True)
class ImageRecord:
    """The annotations that one file has for one image.

    Attributes
    ----------
    image_name : str
        The image's path as the file states it. It may be stale, and empty in a sidecar file.
    annotations : sequence of Annotation
    stated_size : (width, height), optional
    splits : collection of Split
        The splits to which the file assigns the image.
    has_unread_objects : bool
        The file marks objects that have no box, such as points, so the image is not a negative.
    image_path : Path, optional
        The image's exact path, which semx's exports record. It is used if the data set has it.
    """

    image_name: str
    annotations: Sequence[Annotation] = ()
    stated_size: tuple[int, int] | None = None
    splits: Collection[Split] = ()
    has_unread_objects: bool = False
    image_path: Path | None = None

    @property
    def labels(self) -> set[str]:
        return {annotation.label for annotation in self.annotations}

    def to_example(self, image: Path) -> Example:
        """Apply the annotations to `image`."""
        return Example(image, self.annotations, self.stated_size)


@dataclass(frozen=True, eq=False, slots=True)
class AnnotationFile:
    """A parsed annotation file.

    Attributes
    ----------
    path : Path
    layout : str
        The name of its format.
    records : sequence of ImageRecord
    is_sidecar : bool
        It has one record, for the image that has its stem.
    is_prediction : bool
        It contains a detector's unreviewed output, not ground truth.
    """

    path: Path
    layout: str
    records: Sequence[ImageRecord]
    is_sidecar: bool = False
    is_prediction: bool = False


class Source(NamedTuple):
    """A record and the file that contains it."""

    file: AnnotationFile
    record: ImageRecord

    def __str__(self) -> str:
        path = self.file.path
        return str(path) if self.file.is_sidecar else f"{self.record.image_name!r} in {path}"
