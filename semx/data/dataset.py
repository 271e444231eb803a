"""Annotated images, in the representation that every reader returns."""

import math
import os
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from semx.boxes import Box, clip_box, get_box_size, sort_corners
from semx.data.masks import Mask, decode_mask
from semx.errors import DataError, DataWarning, add_error_context
from semx.images import ImageLike, load_image

# Clipping reduces this to the image's box, so listing a directory need not open its images.
WHOLE_IMAGE: Box = (0.0, 0.0, math.inf, math.inf)

MatchRule = Literal["overlap", "uiuc", "uiuc-scale"]


@dataclass(frozen=True)
class Annotation:
    """One object in an image.

    Parameters
    ----------
    label : str
        The object's class.
    box : (x0, y0, x1, y1)
        The whole image by default. Swapped corners are sorted.
    view : str, optional
        The object's viewpoint. Mirroring swaps "left" and "right" in the name.
    difficult : bool
        Whether training and evaluation ignore the object.
    crowd : bool
        Whether the box contains many objects. A crowd is difficult, and evaluation ignores
        detections inside it.
    mask : array, optional
        An array of the image's size that is nonzero on the object. `Example.mask_of` decodes
        the masks that readers return.
    """

    label: str
    box: Box = WHOLE_IMAGE
    view: str | None = None
    difficult: bool = False
    crowd: bool = False
    mask: Mask | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        try:
            corners = [float(value) for value in self.box]
        except TypeError, ValueError:
            corners = []
        if len(corners) != 4 or any(map(math.isnan, corners)):
            raise DataError(f"box must be four numbers, (x0, y0, x1, y1), got {self.box}")
        if not str(self.label):
            raise DataError("label must not be empty")
        object.__setattr__(self, "box", sort_corners(*corners))
        object.__setattr__(self, "label", normalize_label(self.label))
        object.__setattr__(self, "difficult", bool(self.difficult or self.crowd))


@dataclass(frozen=True, eq=False)
class Example:
    """An image and its objects. An example without objects is a negative.

    Parameters
    ----------
    image : path or array
    annotations : sequence of Annotation
    stated_size : (width, height), optional
        The image size that the annotation file states, which `load` checks.
    is_prediction : bool
        The annotations are a detector's unreviewed output. Such an example is never a negative,
        and never replaces other annotations of its image.
    """

    image: ImageLike
    annotations: Sequence[Annotation] = ()
    stated_size: tuple[int, int] | None = None
    is_prediction: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.image, str):
            object.__setattr__(self, "image", Path(self.image))

    @property
    def name(self) -> str:
        return str(self.image) if isinstance(self.image, os.PathLike) else "<array>"

    def load(self) -> tuple[np.ndarray, list[Annotation]]:
        """Return the pixels, and the annotations that have a positive area after clipping."""
        pixels = load_image(self.image)
        height, width = pixels.shape[:2]
        if self.stated_size not in (None, (width, height)):
            raise DataError(
                f"{self.name}: the annotation states (width, height) {self.stated_size}, but the "
                f"image is displayed at {(width, height)}. Was it rotated or resized since?"
            )
        clipped_annotations = [
            replace(a, box=clip_box(a.box, width, height)) for a in self.annotations
        ]
        return pixels, [a for a in clipped_annotations if get_box_size(a.box) > 0]

    def mask_of(self, annotation: Annotation) -> np.ndarray | None:
        """Return the mask of `annotation` as a (height, width) boolean array, or None."""
        if annotation.mask is None:
            return None
        width, height = self.stated_size or load_image(self.image).shape[1::-1]
        with add_error_context(self.name):
            return decode_mask(annotation.mask, annotation.box, width, height)


class Dataset:
    """A sequence of examples. Images are read on demand.

    Parameters
    ----------
    examples : iterable of Example
    match_rule : {"overlap", "uiuc", "uiuc-scale"}
        The rule by which evaluation counts a detection as a true positive.
    layout : str
        The name of the format from which the examples were read.
    split_description : str
        The name and source of the declared split, if one was selected.
    """

    def __init__(
        self,
        examples: Iterable[Example],
        match_rule: MatchRule = "overlap",
        layout: str = "",
        *,
        split_description: str = "",
    ) -> None:
        self.examples = () if isinstance(examples, os.PathLike) else tuple(examples)
        for example in [examples] if isinstance(examples, os.PathLike) else self.examples:
            if not isinstance(example, Example):
                raise DataError(
                    f"a data set must contain Example objects, got {type(example).__name__}; "
                    "read a path with load_dataset"
                )
        self.match_rule, self.layout = match_rule, layout
        self.split_description = split_description

    @classmethod
    def from_arrays(
        cls,
        images: Sequence[ImageLike],
        boxes: Sequence[ArrayLike],
        labels: str | Sequence[str | Sequence[str]] = "object",
    ) -> Self:
        """Create a data set from images and arrays of boxes.

        Parameters
        ----------
        images : sequence of arrays or paths
        boxes : sequence of (n, 4) arrays
            Each image's ``(x0, y0, x1, y1)``. An empty array makes a negative.
        labels
            One label for all boxes, or for each image either one label or one for each box.
        """
        labels_by_image = [labels] * len(images) if isinstance(labels, str) else labels
        if not len(images) == len(boxes) == len(labels_by_image):
            raise DataError(
                "images, boxes and labels must have equal lengths, "
                f"got {len(images)}, {len(boxes)} and {len(labels_by_image)}"
            )
        examples = []
        for index, (image, image_boxes, image_labels) in enumerate(
            zip(images, boxes, labels_by_image, strict=True)
        ):
            with add_error_context(f"image {index}"):
                rows = np.atleast_2d(image_boxes).tolist() if np.size(image_boxes) else []
                repeat_count = 1 if np.ndim(image_labels) else len(rows)
                box_labels = np.ravel(image_labels).tolist() * repeat_count
                if len(box_labels) != len(rows):
                    raise DataError(f"expected {len(rows)} labels, got {len(box_labels)}")
                annotations = list(map(Annotation, box_labels, rows, strict=True))
                examples.append(Example(image, annotations))
        return cls(examples)

    @property
    def box_counts(self) -> dict[str, int]:
        """The number of objects in each class, excluding difficult and zero-area ones."""
        counts = Counter(
            annotation.label
            for example in self
            for annotation in example.annotations
            if not annotation.difficult
            and get_box_size(clip_box(annotation.box, *example.stated_size or WHOLE_IMAGE[2:])) > 0
        )
        return dict(sorted(counts.items()))

    def __iter__(self) -> Iterator[Example]:
        return iter(self.examples)

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example:
        return self.examples[index]

    def __repr__(self) -> str:
        counts = self.box_counts
        return f"Dataset({len(self)} images, {sum(counts.values())} boxes, {len(counts)} classes)"


def replace_examples(dataset: Dataset, examples: Iterable[Example]) -> Dataset:
    """Return a data set of `examples`, with the other attributes of `dataset`."""
    return Dataset(
        examples, dataset.match_rule, dataset.layout, split_description=dataset.split_description
    )


def remove_empty_predictions(dataset: Dataset) -> Dataset:
    """Skip the unreviewed images without detections, in which the detector may miss objects."""

    def is_empty(example: Example) -> bool:
        return example.is_prediction and all(item.difficult for item in example.annotations)

    names = [example.name for example in dataset if is_empty(example)]
    warn_skipped("images without detections, which may contain objects", names)
    return replace_examples(dataset, (example for example in dataset if not is_empty(example)))


def normalize_unicode(text: str) -> str:
    """Convert to NFC, because macOS decomposes accents in file names and editors do not."""
    return unicodedata.normalize("NFC", text)


def normalize_label(label: object) -> str:
    """Convert to NFC, and replace the no-break spaces that pasted text contains."""
    return normalize_unicode(str(label)).replace("\N{NO-BREAK SPACE}", " ")


def warn_similar_labels(labels: Iterable[str]) -> None:
    """Report labels that are probably one class. Single letters may differ in case on purpose."""
    labels_by_key: dict[str, str] = {}
    for label in sorted(set(labels)):
        key = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if len(key) > 1 and labels_by_key.setdefault(key, label) != label:
            message = f"the labels {labels_by_key[key]!r} and {label!r} are read as two classes"
            warnings.warn(message, DataWarning, stacklevel=3)
            return


def warn_skipped(description: str, items: Sequence[object]) -> None:
    """Issue one `DataWarning` with the number of skipped `items` and the first of them."""
    if items:
        message = f"skipped {description}: {len(items)}, such as {items[0]}"
        warnings.warn(message, DataWarning, stacklevel=2)
