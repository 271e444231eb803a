"""The paths by which an exported annotation file locates its images."""

import os
import unicodedata
from pathlib import Path


def make_reference(target: Path, directory: Path) -> str:
    """Return the path of `target` relative to `directory`, so that both can move together."""
    try:
        return Path(os.path.relpath(target, directory.resolve())).as_posix()
    except ValueError:  # On Windows, another drive.
        return target.absolute().as_posix()


def match_normalization(path: Path) -> Path:
    """Return `path` in the Unicode normalization form in which it exists, or else unchanged."""
    if str(path).isascii():
        return path
    variants = (Path(unicodedata.normalize(form, str(path))) for form in ("NFC", "NFD"))
    return next(filter(os.path.exists, (path, *variants)), path)


def resolve_reference(reference: str, directory: Path) -> Path:
    """Invert `make_reference`. Symbolic links in `directory` are kept if the target exists."""
    path = match_normalization(Path(os.path.normpath(directory.absolute() / reference)))
    return path if path.exists() else Path(os.path.normpath(directory.resolve() / reference))
