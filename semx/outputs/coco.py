"""COCO JSON: a data set, and the list of results that pycocotools' ``loadRes`` reads."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TextIO

from semx.data.dataset import normalize_unicode
from semx.data.formats.coco import DIRECTORY_KEY, read_coco_document
from semx.data.pairing import ImagePathIndex
from semx.data.references import make_reference
from semx.errors import DataError, add_error_context
from semx.outputs.paths import make_absolute
from semx.outputs.rows import ImageDetections


@dataclass(frozen=True)
class CocoIds:
    """The ID of each image, by its path as given, and of each class, by its label."""

    images: dict[str, Any]
    categories: dict[str, Any]

    @classmethod
    def from_order(cls, images: Sequence[Path], classes: Sequence[str]) -> Self:
        """Count from 1, unless the stems of `images` are distinct integers, as in COCO itself."""
        image_ids = [int(image.stem) for image in images if image.stem.isdecimal()]
        if len(set(image_ids)) < len(images):
            image_ids = list(range(1, len(images) + 1))
        category_ids = {label: category_id for category_id, label in enumerate(classes, 1)}
        return cls(dict(zip(map(str, images), image_ids, strict=True)), category_ids)

    @classmethod
    def from_file(cls, path: Path, images: Sequence[Path], classes: Sequence[str]) -> Self:
        """Read the IDs from a COCO annotation file, which must list all `images` and `classes`."""
        document, image_index = read_coco_document(path), ImagePathIndex(map(Path.absolute, images))
        with add_error_context(path):
            category_ids = {
                normalize_unicode(str(category["name"]).strip()): category["id"]
                for category in document["categories"]
            }
            if missing_labels := set(classes) - category_ids.keys():
                raise DataError(f"has no category {min(missing_labels)!r}, a class of the model")
            entries: dict[Path | None, list[dict[str, Any]]] = {}
            for entry in document["images"]:
                entries.setdefault(image_index.resolve_name(path, entry["file_name"]), []).append(
                    entry
                )
            image_ids = {
                str(image): _select_image_id(image, entries.get(image.absolute(), []))
                for image in images
            }
        return cls(image_ids, category_ids)


def write_coco(results: Iterable[ImageDetections], ids: CocoIds, stream: TextIO) -> None:
    """Write one JSON list, and close it even if `results` raises, so that it stays valid."""
    separator = "\n"
    stream.write("[")
    try:
        for image, _, detections, *_ in results:
            for detection in detections:
                x0, y0, x1, y1 = detection.box
                entry = {
                    "image_id": ids.images[image],
                    "category_id": ids.categories[detection.label],
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                    "score": detection.score,
                    "file_name": image,
                    "category_name": detection.label,
                }
                stream.write(separator + json.dumps(entry))
                separator = ",\n"
            stream.flush()
    finally:
        print("\n]", file=stream, flush=True)


def encode_dataset(
    results: Iterable[ImageDetections],
    classes: Sequence[str],
    image_directory: Path,
    output_directory: Path,
) -> Iterator[str]:
    """Yield the text of a data set whose file names are relative to `image_directory`."""
    info = {
        "description": "Detected by semx",
        DIRECTORY_KEY: make_reference(image_directory, output_directory),
    }
    category_ids = CocoIds.from_order([], classes).categories
    categories = [
        {"id": category_id, "name": label, "supercategory": ""}
        for label, category_id in category_ids.items()
    ]
    yield f'{{"info": {json.dumps(info)},\n"licenses": [],\n'
    yield f'"categories": {json.dumps(categories)},\n"images": ['
    # The annotations follow all images, so they are buffered on disk.
    with tempfile.TemporaryFile("w+", encoding="utf-8", dir=output_directory) as buffer:
        annotation_id = 0
        for image_id, result in enumerate(results, 1):
            height, width = result.shape[:2]
            name = make_absolute(Path(result.image)).relative_to(image_directory).as_posix()
            image = {"id": image_id, "file_name": name, "width": width, "height": height}
            yield (",\n" if image_id > 1 else "\n") + json.dumps(image)
            for detection, (x0, y0, x1, y1) in result.iterate_clipped_boxes():
                annotation_id += 1
                annotation = {
                    "id": annotation_id,
                    "image_id": image_id,
                    "category_id": category_ids[detection.label],
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                    "area": (x1 - x0) * (y1 - y0),
                    "segmentation": [],
                    "iscrowd": 0,
                    "score": detection.score,
                }
                buffer.write((",\n" if annotation_id > 1 else "\n") + json.dumps(annotation))
        yield '\n],\n"annotations": ['
        buffer.seek(0)
        yield from buffer
    yield "\n]}\n"


def _select_image_id(image: Path, entries: list[dict[str, Any]]) -> Any:
    if len(entries) > 1:  # The same name in several directories, of which only one is an input.
        image_index = ImagePathIndex([image.absolute()])
        entries = [entry for entry in entries if image_index.find_by_suffix(entry["file_name"])]
    if len(image_ids := {entry["id"] for entry in entries}) != 1:
        raise DataError(f"expected one entry for {image}, got {len(image_ids)}")
    return entries[0]["id"]
