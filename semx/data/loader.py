"""Choosing the ground truth among a data set's files, and converting it to examples."""

import functools
import itertools
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from semx.data import split_declarations
from semx.data.dataset import Dataset, Example, normalize_unicode, warn_skipped
from semx.data.discovery import DatasetFiles
from semx.data.formats import class_directories, csv, mask_images, pascal_text, yolo
from semx.data.label_manifest import has_manifest
from semx.data.pairing import ImagePathIndex
from semx.data.reading import AnnotationReader, ReadResult, is_metadata_sidecar
from semx.data.records import AnnotationFile, Source
from semx.data.sources import Assignment, assign_records, reconcile_sources
from semx.data.split_declarations import SplitDeclaration
from semx.data.split_directories import find_split_directories, remove_split_levels
from semx.data.split_lists import select_listed_images
from semx.data.splits import Purpose, Selection, select_split
from semx.errors import DataError, DataWarning

SUPPORTED_LAYOUTS = (
    "semx reads Pascal VOC XML, COCO JSON, YOLO text, CSV, CVAT XML, LabelMe JSON, Label Studio "
    "JSON, PASCAL text, mask images, class directories, Caltech101 and UIUC cars"
)


def _is_label_table(path: Path) -> bool:
    return path.suffix.lower() in csv.SUFFIXES and csv.has_label_column(csv.read_header_line(path))


class DatasetLoader:
    """Reads the data set at `path`, whose listing is `files`.

    The ground truth is the first of these that exists: annotation files, masks, class
    directories, predictions. `split_file`, if not None, lists the images to use.
    """

    def __init__(self, path: Path, files: DatasetFiles, split_file: Path | None) -> None:
        self._path, self._files, self._split_file = path, files, split_file
        all_images = [*files.images, *files.neighbor_images]
        self._index = ImagePathIndex(all_images)
        listed_images = set(select_listed_images(all_images, split_file))
        self._images = [image for image in files.images if image in listed_images]
        self._other_files = [*files.files, *files.neighbor_files]
        self._split_paths = [
            file
            for file in self._other_files
            if file != path and split_declarations.is_split_file(file, self._index)
        ]
        self._reader = AnnotationReader(
            self._index,
            {normalize_unicode(image.stem) for image in self._images},
            yolo.make_config_finder(files.configs, self._other_files),
        )
        self._mask_paths = mask_images.pair_masks(files.masks, self._index, files.root)
        self._mask_reader = mask_images.MaskReader(self._mask_paths, self._other_files, files.root)
        self._has_only_predictions = False

    def load(self, purpose: Purpose | None) -> Dataset:
        """Return the examples for `purpose`."""
        result, assignment = self._read_ground_truth()
        predictions = [file for file in result.files if file.is_prediction]
        if not self._files.images:
            return self._load_without_images(result)
        has_masks = not self._mask_paths.keys().isdisjoint(self._files.images)
        if assignment.sources:
            dataset = self._load_records(result, assignment, purpose)
        elif has_masks and self._files.is_image_directory and not assignment.orphans:
            dataset = self._load_masks(purpose)
        else:
            self._raise_for_unused_files(result, assignment)
            if predictions and not self._has_class_directories(predictions):
                return self._load_predictions(predictions, purpose)
            dataset = self._load_class_directories(purpose)
        warn_skipped("files in an unknown format", list(result.format_errors.values()))
        warn_skipped("files of unreviewed predictions", [file.path for file in predictions])
        return dataset

    def _read_ground_truth(self) -> tuple[ReadResult, Assignment]:
        """Read the requested files or, if they have no ground truth, those beside the images."""
        result, assignment = self._read_files(self._files.files)
        if assignment.sources or not self._files.is_image_directory:
            return result, assignment
        neighbor_result, neighbor_assignment = self._read_files(self._files.neighbor_files)
        requested_images = set(self._files.images)
        if not requested_images.isdisjoint(neighbor_assignment.sources):
            result.files += neighbor_result.files
            return result, Assignment(neighbor_assignment.sources, assignment.orphans)
        # Files beside the directory may be the annotations of its images, in an unknown format.
        if not neighbor_assignment.sources:
            result.format_errors |= neighbor_result.format_errors
        return result, assignment

    def _read_files(self, paths: Sequence[Path]) -> tuple[ReadResult, Assignment]:
        # A table of splits may also have labels that contradict the directories.
        excluded_paths = {
            *itertools.filterfalse(_is_label_table, self._split_paths),
            self._split_file,
        }
        paths = [path for path in paths if path not in excluded_paths or path == self._path]
        result = self._reader.read_files(paths, is_explicit=paths == [self._path])
        ground_truth = (file for file in result.files if not file.is_prediction)
        return result, assign_records(ground_truth, self._index)

    def _raise_for_unused_files(self, result: ReadResult, assignment: Assignment) -> None:
        """Raise if annotations exist but none was used, so that directories are not the classes."""
        for source in assignment.orphans:
            raise DataError(
                f"{source}: neither this image nor any other annotated one is in {self._files.root}"
            )
        for file in result.files:
            if not file.is_prediction and not file.records:
                raise DataError(f"{file.path}: this {file.layout} file annotates no image")
        for path, message in result.format_errors.items():
            if path == self._path or not is_metadata_sidecar(path, self._index):
                raise DataError(f"{message}; {SUPPORTED_LAYOUTS}")
        for mask in self._files.masks if self._files.is_image_directory else ():
            if mask.is_relative_to(self._files.root):
                raise DataError(f"{mask}: no image has the stem of this mask or of any other")

    def _load_records(
        self, result: ReadResult, assignment: Assignment, purpose: Purpose | None
    ) -> Dataset:
        sources = assignment.sources
        negatives = self._list_yolo_negatives(result, assignment)
        files = [file for file in result.files if file.is_prediction == self._has_only_predictions]
        selection = self._select({*sources, *negatives}, purpose, assignment, files)
        examples, layouts, incomplete_sources = {}, set(), {}
        for image in (image for image in self._images if image in selection.images):
            if image in sources:
                source, examples[image] = reconcile_sources(image, sources[image])
                if source.file.is_prediction:
                    examples[image] = replace(examples[image], is_prediction=True)
                layouts.add(source.file.layout)
                if source.record.has_unread_objects:
                    incomplete_sources[image] = source
            elif image in negatives:
                examples[image] = Example(image)
        if not self._has_only_predictions:
            examples = self._mask_reader.add_masks(examples)
        for image in list(incomplete_sources):
            if image in examples and not examples[image].annotations:
                del examples[image]
            elif image in self._mask_paths:
                del incomplete_sources[image]
        if self._split_file is None:
            descriptions = [
                self._describe_orphan(source, assignment) for source in assignment.orphans
            ]
            warn_skipped("annotations whose image is missing", descriptions)
        warn_skipped("objects that have no box, such as points", list(incomplete_sources.values()))
        # Ultralytics defines unlabeled images as negatives. Labeling tools leave them unfinished.
        if not self._files.configs and (used_negatives := sorted(negatives & examples.keys())):
            message = f"{len(used_negatives)}, such as {used_negatives[0]}"
            message = f"as in YOLO, images with no label file are negatives: {message}"
            warnings.warn(message, DataWarning, stacklevel=2)
        return self._make_dataset(examples, selection, ", ".join(sorted(layouts)) or yolo.LAYOUT)

    def _describe_orphan(self, orphan: Source, assignment: Assignment) -> str:
        """Name the file that is used instead, if `orphan` may be another version of it."""
        stem = self._index.find_stem(orphan.file.path.stem) if orphan.file.is_sidecar else None
        if stem is not None:
            image = next(self._index.iterate_images(stem))
            for source in assignment.sources.get(image, ()):
                return f"{orphan} ({image} is annotated by {source})"
        return str(orphan)

    def _list_yolo_negatives(self, result: ReadResult, assignment: Assignment) -> set[Path]:
        """Return the images without a label file in the directories that YOLO labels."""
        label_directories = {
            (image.parent, source.file.path.parent)
            for image, sources in assignment.sources.items()
            for source in sources
            if source.file.layout == yolo.LAYOUT
        }
        # semx exports a file for every image that it searched, so the others are unlabeled.
        label_directories = {pair for pair in label_directories if not has_manifest(pair[1])}
        if not label_directories or self._has_only_predictions or self._is_sidecar_request:
            return set()
        # A label file without an image may belong to an image without a label file.
        orphan_directories = {source.file.path.parent for source in assignment.orphans}
        image_directories = {directory for directory, _ in label_directories} - {
            directory for directory, labels in label_directories if labels in orphan_directories
        }
        # An image with a file that was not used may have objects.
        unused_paths = [*result.format_errors, *(f.path for f in result.files if f.is_prediction)]
        unused_stems = {path.stem for path in unused_paths}
        return {
            image
            for image in self._files.images
            if image not in assignment.sources
            and image.parent in image_directories
            and image.stem not in unused_stems
            and image not in self._mask_paths
        }

    def _load_masks(self, purpose: Purpose | None) -> Dataset:
        selection = self._select(self._mask_paths, purpose)
        root = self._files.root
        # A directory named "images" or "train" is not a class, but the data set above it may be.
        names = (path.name for path in (root, *root.parents))
        root_label = (
            next((n for n in names if not class_directories.is_container(n)), "") or "object"
        )
        examples = self._mask_reader.read_examples(
            (image for image in self._images if image in selection.images),
            lambda image: self._directory_classes.get(image, root_label),
        )
        if self._split_file is None:
            paired_masks = {
                m for paths in self._mask_paths.values() for kind in paths for m in kind
            }
            orphans = [
                m for m in self._files.masks if m not in paired_masks and m.is_relative_to(root)
            ]
            warn_skipped("masks whose image is missing", orphans)
        return self._make_dataset(examples, selection, mask_images.LAYOUT)

    def _load_class_directories(self, purpose: Purpose | None) -> Dataset:
        # The siblings of a directory without images are unrelated, except in Caltech101.
        is_requested = self._files.is_image_directory or any(
            file.suffix == ".mat" and class_directories.is_caltech_annotation(file)
            for file in self._files.files
        )
        if not (is_requested and (classes := self._directory_classes)):
            return Dataset([])
        selection = self._select(classes, purpose)
        examples = {
            image: class_directories.make_class_example(image, classes[image])
            for image in self._images
            if image in classes and image in selection.images
        }
        return self._make_dataset(examples, selection, class_directories.LAYOUT)

    def _has_class_directories(self, predictions: Sequence[AnnotationFile]) -> bool:
        """Return whether directories are classes, rather than locations of unlabeled images."""
        if not self._files.is_image_directory or self._path.is_file():
            return False
        labels = set(self._directory_classes.values())
        records = [record for file in predictions for record in file.records]
        # An export for a labeling tool shows that its images are scenes, however they are grouped.
        is_export = any(record.image_path and record.labels for record in records)
        if len(labels) != 1 and not is_export:
            return bool(labels)
        return bool(labels) and (
            not records
            or any(map(self._files.is_background, self._files.images))
            or any(labels & record.labels for record in records)
        )

    def _load_predictions(self, files: list[AnnotationFile], purpose: Purpose | None) -> Dataset:
        """Use predictions as labels, which is valid for training only."""
        message = f"{files[0].path} contains unreviewed predictions, not ground truth"
        assignment = assign_records(files, self._index)
        if purpose == "test" or not assignment.sources:
            raise DataError(
                f"{message}; review and save them in a labeling tool, or remove their scores"
            )
        self._has_only_predictions = True
        warnings.warn(f"{message}; its boxes are used as labels", DataWarning, stacklevel=2)
        return self._load_records(ReadResult(files), assignment, purpose)

    def _load_without_images(self, result: ReadResult) -> Dataset:
        """Return the examples of sidecar files, whose boxes can be counted."""
        files = [file for file in result.files if file.is_sidecar and file.layout != yolo.LAYOUT]
        if not files:
            self._raise_for_unused_files(result, assign_records(result.files, self._index))
            return Dataset([])
        message = f"{self._files.root} has {len(files)} annotation files, but none of their images"
        warnings.warn(message, DataWarning, stacklevel=2)
        layout = files[0].layout
        suffix = ".png" if layout == pascal_text.LAYOUT else ".jpg"
        examples = [file.records[0].to_example(file.path.with_suffix(suffix)) for file in files]
        return Dataset(examples, layout=layout)

    @property
    def _is_sidecar_request(self) -> bool:
        return self._path.is_file() and self._index.find_stem(self._path.stem) is not None

    @functools.cached_property
    def _directory_classes(self) -> dict[Path, str]:
        root_depth = len(self._files.root.parts)
        directories = {image.parts[:-1] for image in self._files.images}
        splits = find_split_directories(directories, has_masks=bool(self._mask_paths))
        names = remove_split_levels(directories, splits, root_depth)
        return class_directories.assign_classes(
            {
                image: names[image.parts[:-1]] if self._files.get_directory_names(image) else ()
                for image in self._files.images
            }
        )

    def _select(
        self,
        annotated_images: Iterable[Path],
        purpose: Purpose | None,
        assignment: Assignment | None = None,
        files: Sequence[AnnotationFile] = (),
    ) -> Selection:
        """Return the images for `purpose`. `assignment` has the records of `files`, if any."""
        images = set(self._images)
        if self._split_file is not None:
            return Selection(images)
        annotated_images = images.intersection(annotated_images)
        configs = self._files.configs
        is_config_request = any(config.path == self._path for config in configs)
        config_splits = split_declarations.find_config_splits(configs, self._images, self._index)
        if is_config_request and config_splits:
            images.intersection_update(set().union(*(split.images for split in config_splits)))
        background_images = set(filter(self._files.is_background, images))
        if not self._files.is_image_directory:
            images = annotated_images | (set() if self._is_sidecar_request else background_images)
        levels = [
            config_splits,
            *self._find_other_splits(images, assignment or Assignment(), files),
        ]
        requested_files = {self._path, *self._files.files}
        is_complete_dataset = self._files.is_image_directory and not any(
            declaration.source not in requested_files
            and not declaration.source.is_relative_to(self._files.root)
            for level in levels
            for declaration in level
        )
        selection = select_split(
            levels,
            purpose,
            images=images,
            annotated_images=annotated_images & images,
            background_images=background_images,
            is_complete_dataset=is_complete_dataset,
        )
        if purpose and not selection.description and not any(levels):
            used_paths = {*(file.path for file in files), *(config.path for config in configs)}
            split_paths = filter(split_declarations.has_split_word, self._files.files)
            warn_skipped(
                "split files in an unknown format, so all images are used",
                [
                    p
                    for p in split_paths
                    if p not in used_paths and not self._index.find_stem(p.stem)
                ],
            )
        return selection

    def _find_other_splits(
        self, images: set[Path], assignment: Assignment, files: Sequence[AnnotationFile]
    ) -> list[list[SplitDeclaration]]:
        """Return the declarations below a YOLO configuration, from most to least explicit."""
        sources = assignment.sources
        config_lists = {
            path
            for config in self._files.configs
            for paths in config.split_paths.values()
            for path in paths
        }
        list_paths = [path for path in self._split_paths if path not in config_lists]
        table_paths = [file.path for file in files if file.records and not file.is_sidecar]
        ordered_images = [image for image in self._images if image in images]
        file_locations = [
            (source.file.path, image)
            for image in ordered_images
            for source in sources.get(image, ())
        ]
        return [
            split_declarations.find_file_splits(list_paths, self._index, set(self._files.files)),
            split_declarations.find_record_splits(sources),
            split_declarations.find_file_name_splits(table_paths, sources),
            *(
                split_declarations.find_directory_splits(
                    locations, sources, has_masks=bool(self._mask_paths)
                )
                for locations in ([(image, image) for image in ordered_images], file_locations)
            ),
        ]

    def _make_dataset(
        self, examples: dict[Path, Example], selection: Selection, layout: str
    ) -> Dataset:
        """Add the background images to `examples`, and report the images that have no label."""
        ordered_examples, unlabeled_images = [], []
        for image in (image for image in self._images if image in selection.images):
            if image in examples:
                ordered_examples.append(examples[image])
            elif self._files.is_background(image):
                ordered_examples.append(Example(image))
            else:
                unlabeled_images.append(image)
        # An unlabeled image may contain objects, so it must not become a negative.
        if ordered_examples:
            warn_skipped("images with no annotation", unlabeled_images)
        return Dataset(ordered_examples, layout=layout, split_description=selection.description)
