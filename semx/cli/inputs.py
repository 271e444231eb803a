"""The inputs that several commands share."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from semx.boxes import Box
    from semx.detector import Detector


def load_detector(
    model_path: Path,
    inference: str | None,
    jobs: int | None,
    scheduler: str | None = None,
    cache: Path | None = None,
) -> Detector:
    """Load a model with the values of the options that the commands share."""
    from semx.detector import Detector

    return Detector.load(model_path, inference, n_jobs=jobs or -1, scheduler=scheduler, cache=cache)


def collect_options(**values: Any) -> dict[str, Any]:
    """Return the `values` that are not None, so that the library's defaults apply to the rest."""
    return {name: value for name, value in values.items() if value is not None}


def parse_box(text: str) -> Box:
    from semx.factors.errors import InvalidOptionError

    try:
        x0, y0, x1, y1 = map(float, text.split(","))
    except ValueError:
        message = f"--box must be four numbers, such as 10,20,110,90, got {text!r:.60}"
        raise InvalidOptionError(message) from None
    return x0, y0, x1, y1


def parse_classes(text: str, model_classes: Sequence[str]) -> list[str]:
    """Split the value of ``--classes`` at commas, unless it is one of `model_classes`."""
    from semx.data.dataset import normalize_label

    text = normalize_label(text)
    labels = [text] if text in model_classes else map(str.strip, text.split(","))
    return list(dict.fromkeys(filter(None, labels)))


def list_dataset_files(data: Path) -> Iterator[Path]:
    """Yield the images and annotation files of the data set at `data`, lazily."""
    from semx.data.discovery import discover_files

    if data.exists():
        files = discover_files(Path(os.path.normpath(data.absolute())))
        yield from (data, *files.images, *files.neighbor_images, *files.masks)
        # The candidates include every file without a suffix, such as a model.
        yield from (path for path in (*files.files, *files.neighbor_files) if path.suffix)
