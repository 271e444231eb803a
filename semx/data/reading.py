"""Identifying the format of each candidate annotation file, and reading it."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from defusedxml.ElementTree import fromstring

from semx.data.discovery import BINARY_SUFFIXES
from semx.data.fields import count_numbers
from semx.data.formats import coco, csv, cvat, label_studio, labelme, voc, yolo, yolo_config
from semx.data.formats.class_directories import is_caltech_annotation
from semx.data.formats.class_names import is_class_list
from semx.data.formats.mask_classes import is_mask_class_file
from semx.data.formats.pascal_text import is_pascal_text, read_pascal_text
from semx.data.formats.yolo_config import YoloConfig
from semx.data.label_manifest import LabelManifest
from semx.data.naming import ANNOTATION_WORDS, split_words
from semx.data.pairing import ImagePathIndex
from semx.data.records import AnnotationFile, ImageRecord
from semx.data.text import (
    MAX_DATASET_FILE_BYTES,
    MAX_IMAGE_FILE_BYTES,
    read_limited_bytes,
    read_prefix,
)
from semx.errors import DataError, add_error_context
from semx.images import IMAGE_SUFFIXES

# The part of a text file that identifies its format.
_HEADER_BYTES = 512
# The part of a file in an unknown format that is searched for annotations.
_SAMPLE_BYTES = 2**16
_BOX_COORDINATE_COUNT = 4
_IMAGE_SUFFIX = re.compile(rf"\w\.({'|'.join(s[1:] for s in sorted(IMAGE_SUFFIXES))})\b", re.I)
_BOX_KEY = re.compile(r"""["'<](b?box|bndbox|x_?min|points|polygon|regions)["'> ]""", re.IGNORECASE)
_FIELD_SEPARATOR = re.compile(r"""[\s,;"'<>=/\\]+""")
_DOCUMENT_NAME = re.compile(r"readme|licen[cs]e|changelog|copying", re.IGNORECASE)
_SUBMISSION_NAME = re.compile(r"(sample[-_ ]?)?submission", re.IGNORECASE)
# Matches keys of objects or labels, and arrays of numbers, which image metadata does not have.
_OBJECT_HINT = re.compile(
    r'\[\s*-?\d|"[xy]\w{0,7}"|"\w*(box|class|coord|label|left|object|rect|shape|tag)\w*"\s*:',
    re.IGNORECASE,
)
_FORMAT_ERRORS = {
    ".csv": csv.EXPECTED_COLUMNS,
    ".tsv": csv.EXPECTED_COLUMNS,
    ".json": "not a COCO file, a LabelMe file or a Label Studio export",
    ".txt": "expected YOLO's 'class x y width height' or PASCAL text, named as an image is",
    ".xml": "not a Pascal VOC file or a CVAT export, but in another format",
}


@dataclass
class ReadResult:
    """The annotation files that were read, and a message for each one in an unknown format."""

    files: list[AnnotationFile] = field(default_factory=list)
    format_errors: dict[Path, str] = field(default_factory=dict)


@dataclass(frozen=True)
class AnnotationReader:
    """Reads annotation files in any supported format.

    Attributes
    ----------
    index : ImagePathIndex
        The images of the data set.
    selected_stems : container of str
        Errors in sidecar files with other stems are ignored, since their images are not used.
    find_config : callable
        Returns the YOLO configuration for a directory of label files.
    """

    index: ImagePathIndex
    selected_stems: Container[str]
    find_config: Callable[[Path], YoloConfig | None]

    def read_files(self, paths: Sequence[Path], *, is_explicit: bool = False) -> ReadResult:
        """Read `paths`, and skip those that contain no annotations unless `is_explicit` is true.

        Raises
        ------
        DataError
            If a file is corrupt.
        """
        result, other_task_paths = ReadResult(), coco.list_other_task_files(paths)
        text_paths, unknown_paths = defaultdict(list), []
        load_manifest = functools.cache(LabelManifest)
        for path in paths:
            stem = self.index.find_stem(path.stem)
            if not is_explicit and (path in other_task_paths or _is_auxiliary(path, stem)):
                continue
            # A Kaggle submission has placeholders or predictions for the test images.
            if not is_explicit and stem is None and _SUBMISSION_NAME.fullmatch(path.stem):
                result.files.append(AnnotationFile(path, "submission", [], is_prediction=True))
                continue
            if path.suffix.lower() == ".txt":
                text_paths[path.parent].append(path)
                continue
            try:
                if file := _read_file(path, is_sidecar=stem is not None):
                    if file.layout == voc.LAYOUT:
                        file.records[0].image_path = load_manifest(path.parent).get_image(path)
                    result.files.append(file)
                else:
                    unknown_paths.append(path)
            except DataError:
                is_used = stem is None or stem in self.selected_stems
                if is_explicit or (is_used and self._may_contain_annotations(path)):
                    raise
        for directory, directory_paths in text_paths.items():
            files = self._read_text_files(directory, directory_paths)
            read_paths = {file.path for file in files}
            result.files += files
            unknown_paths += [path for path in directory_paths if path not in read_paths]
        for path in unknown_paths:
            if is_explicit or self._may_contain_annotations(path):
                reason = _FORMAT_ERRORS.get(path.suffix.lower(), "not in a format that semx reads")
                result.format_errors[path] = f"{path}: {reason}"
        return result

    def _read_text_files(self, directory: Path, paths: Sequence[Path]) -> list[AnnotationFile]:
        """Read the PASCAL and YOLO files among the text files of one directory."""
        headers = {path: read_prefix(path, _HEADER_BYTES) for path in paths}
        stems = {path: self.index.find_stem(path.stem) for path in paths}
        files = [read_pascal_text(path) for path in paths if is_pascal_text(headers[path])]
        paths = [path for path in paths if not is_pascal_text(headers[path])]
        sidecars = [path for path in paths if stems[path] is not None]
        is_yolo = any(yolo.is_yolo_text(headers[path]) for path in sidecars) or (
            bool(sidecars) and not files and not any(headers[path].strip() for path in sidecars)
        )
        selected_paths = [p for p in sidecars if is_yolo and stems[p] in self.selected_stems]
        if selected_paths:
            files += yolo.read_yolo_directory(selected_paths, self.find_config(directory))
        # The other label files are not parsed, since their images are missing or not used.
        is_prediction = any(file.is_prediction for file in files)
        read_paths = set(selected_paths)
        return files + [
            AnnotationFile(path, yolo.LAYOUT, [ImageRecord("")], True, is_prediction)
            for path in paths
            if path not in read_paths
            and (yolo.is_yolo_text(headers[path]) or (is_yolo and stems[path] is not None))
        ]

    def _may_contain_annotations(self, path: Path) -> bool:
        """Return whether ignoring a file that cannot be read could lose boxes or labels."""
        suffix = path.suffix.lower()
        if self.index.find_stem(path.stem) is not None:
            return True
        words = {word for name in (path.parent.name, path.stem) for word in split_words(name)}
        if suffix in BINARY_SUFFIXES:
            return suffix != ".mat" or not words.isdisjoint(ANNOTATION_WORDS)
        # Removing null characters makes UTF-16 text searchable.
        sample = read_prefix(path, _SAMPLE_BYTES).replace("\0", "")
        if suffix in csv.SUFFIXES and csv.is_box_table(path):
            return True
        if not suffix or _DOCUMENT_NAME.match(path.stem):
            return False
        if not words.isdisjoint({"annotation", "annotations"}) or _BOX_KEY.search(sample):
            return True
        lines = sample.splitlines() if suffix in (".csv", ".tsv", ".txt", ".lst") else [sample]
        has_labels = suffix in csv.SUFFIXES and bool(lines) and csv.has_label_column(lines[0])
        labels = csv.list_label_cells(lines) if has_labels else [""] * len(lines)
        label_pairs, has_other_labels = set(), False
        for line, label in zip(lines, labels, strict=True):
            fields = _FIELD_SEPARATOR.split(line)
            stems = [
                stem
                for text in fields
                if (stem := self.index.find_stem(text)) and (has_labels or not text.isdecimal())
            ]
            if (stems or _IMAGE_SUFFIX.search(line)) and count_numbers(
                line
            ) >= _BOX_COORDINATE_COUNT:
                return True
            if has_labels and stems:
                directory_names = {p.parent.name for p in self.index.iterate_images(stems[0])}
                cells = {cell.strip(' "') for cell in re.split("[,;\t]", line)}
                has_other_labels |= directory_names.isdisjoint(cells)
                label_pairs.add((label, min(directory_names & set(fields) or directory_names)))
        # A table that repeats or numbers the names of class directories adds nothing to them.
        numbered_directories = {label: name for label, name in label_pairs if label.isdecimal()}
        is_numbering = len(set(numbered_directories.values())) == len(label_pairs) > 1
        return has_other_labels and not is_numbering


def is_metadata_sidecar(path: Path, index: ImagePathIndex) -> bool:
    """Return whether `path` is JSON that describes an image, without objects or labels."""
    if path.suffix.lower() != ".json" or index.find_stem(path.stem) is None:
        return False
    sample = read_prefix(path, _SAMPLE_BYTES)
    return "\0" not in sample and not (_OBJECT_HINT.search(sample) or _BOX_KEY.search(sample))


def _is_auxiliary(path: Path, image_stem: str | None) -> bool:
    """Return whether another module reads the file at `path`."""
    if path.suffix.lower() in yolo_config.SUFFIXES:
        return True
    if path.suffix.lower() == ".mat":
        return is_caltech_annotation(path)
    return image_stem is None and (is_class_list(path) or is_mask_class_file(path))


def _read_file(path: Path, *, is_sidecar: bool) -> AnnotationFile | None:
    """Return None if the file's format is unknown."""
    match path.suffix.lower():
        case ".xml":
            return _read_xml(path, MAX_IMAGE_FILE_BYTES if is_sidecar else MAX_DATASET_FILE_BYTES)
        # The Pascal VOC files of Stanford Dogs have no suffix.
        case "" if is_sidecar and read_prefix(path, _HEADER_BYTES).startswith("<annotation>"):
            return _read_xml(path, MAX_IMAGE_FILE_BYTES)
        case ".json":
            return _read_json(path)
        case ".csv" | ".tsv" if csv.is_box_table(path):
            return csv.read_box_table(path)
        # The JSON Lines of detect, classify and segment.
        case ".jsonl" if re.search('"(detections|scores?)":', read_prefix(path, _SAMPLE_BYTES)):
            return AnnotationFile(path, "JSON Lines", [], is_prediction=True)
    return None


def _read_xml(path: Path, max_bytes: int) -> AnnotationFile | None:
    content = read_limited_bytes(path, max_bytes)
    with add_error_context(path):
        root = fromstring(content)
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]  # Remove the namespace.
        if root.tag == voc.ROOT_TAG:
            return voc.parse_voc(path, root, content)
        return cvat.parse_cvat(path, root) if cvat.is_cvat(root) else None


def _read_json(path: Path) -> AnnotationFile | None:
    content = read_limited_bytes(path, MAX_DATASET_FILE_BYTES)
    with add_error_context(path):
        document = json.loads(content)
        if labelme.is_labelme(document):
            return labelme.parse_labelme(path, document)
        if label_studio.is_label_studio(document):
            return label_studio.parse_label_studio(path, document)
        if coco.is_coco(document):
            return coco.parse_coco(path, document)
        if coco.is_coco_results(document):
            return AnnotationFile(path, "COCO results", [], is_prediction=True)
    return None
