"""Trees of dataclasses as the content of an archive. See docs/reference/file-formats.md."""

import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from semx.errors import PARSE_ERRORS, ModelFileError
from semx.storage.archive import read_archive, write_archive
from semx.storage.field_types import check_field_types
from semx.storage.overwrite import OverwriteGuard


@dataclass(frozen=True, eq=False)
class Record:
    """A dataclass that a file may contain.

    Attributes
    ----------
    import_path : str
        "module:name". The module is imported only when a file contains the record.
    check : callable, optional
        Raises ValueError if a loaded instance is invalid.
    stored_keys : mapping
        Attribute name to key in the file, where the two differ.
    optional_fields : tuple of str
        The attributes that a file may omit, and that then take their dataclass defaults. A default,
        which must be None or False, is not written.
    """

    import_path: str
    check: Callable[[Any], None] | None = None
    stored_keys: Mapping[str, str] = dataclasses.field(default_factory=dict)
    optional_fields: tuple[str, ...] = ()

    def resolve_class(self) -> type:
        return pkgutil.resolve_name(self.import_path)

    def map_attributes_to_keys(self) -> dict[str, str]:
        """Return the stored key of each attribute, in field order."""
        names = (field.name for field in dataclasses.fields(self.resolve_class()))
        return {name: self.stored_keys.get(name, name) for name in names}


@dataclass(frozen=True, eq=False)
class FileFormat:
    """A file type. Loading instantiates only its `records`, of which `root_tag` is the outermost.

    The tags and stored keys are the format: changing one needs a new `version` and an entry in
    `migrations`, which maps version n to a function that converts its content to version n + 1.
    """

    name: str
    version: int
    root_tag: str
    records: Mapping[str, Record]
    migrations: Mapping[int, Callable[[Any], Any]] = dataclasses.field(default_factory=dict)

    @property
    def file_type(self) -> str:
        """The format's name in an archive's manifest."""
        return f"semx {self.name}"

    def write(self, value: Any, path: Path, *, overwrite: bool = False) -> None:
        """Write `value`. A file of another type raises FileExistsError, unless `overwrite`."""
        OverwriteGuard(overwrite=overwrite).check_archive(path, self.file_type)
        write_archive(path, self.file_type, self.version, self._serialize(value))

    def read(self, path: Path) -> Any:
        content, file_version = read_archive(path, self.file_type, self.version)
        try:
            for version in range(file_version, self.version):
                content = self.migrations[version](content)
            if content["record"] != self.root_tag:
                raise TypeError(f"the root record is not {self.root_tag!r}")
            return self._deserialize(content)
        except (*PARSE_ERRORS, AttributeError) as error:
            raise ModelFileError(f"{path}: corrupt {self.name} ({error})") from error

    @functools.cached_property
    def _tags_by_import_path(self) -> dict[str, str]:
        return {record.import_path: tag for tag, record in self.records.items()}

    def _serialize(self, value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            import_path = f"{type(value).__module__}:{type(value).__name__}"
            if (tag := self._tags_by_import_path.get(import_path)) is None:
                raise ModelFileError(f"a semx {self.name} cannot store a {import_path}")
            record = self.records[tag]
            return {"record": tag} | {
                key: self._serialize(getattr(value, name))
                for name, key in record.map_attributes_to_keys().items()
                if name not in record.optional_fields
                or getattr(value, name) is not getattr(type(value), name)
            }
        if isinstance(value, csr_array):
            return {"sparse": value.shape, "csr": [value.data, value.indices, value.indptr]}
        if isinstance(value, tuple | list):
            return [self._serialize(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value

    def _deserialize(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(self._deserialize(item) for item in value)
        if not isinstance(value, dict):
            return value
        if "sparse" in value:
            return _build_sparse_matrix(value["sparse"], *value["csr"])
        if (tag := value["record"]) not in self.records:
            raise ValueError(f"unknown record {tag!r:.40}")
        record = self.records[tag]
        keys = {
            name: key
            for name, key in record.map_attributes_to_keys().items()
            if key in value or name not in record.optional_fields
        }
        if value.keys() != {"record", *keys.values()}:
            raise ValueError(f"{tag}: expected the fields {', '.join(keys.values())}")
        fields = {name: self._deserialize(value[key]) for name, key in keys.items()}
        cls = record.resolve_class()
        try:
            check_field_types(cls, fields)
            instance = cls(**fields)
            if record.check:
                record.check(instance)
        except ValueError as error:
            raise ValueError(f"{tag}: {error}") from error
        return instance


def _build_sparse_matrix(
    shape: Any, data: np.ndarray, indices: np.ndarray, indptr: np.ndarray
) -> csr_array:
    # SciPy's check skips `indptr` for a matrix with no entries.
    if indices.dtype.kind != "i" or indptr.dtype.kind != "i" or (indptr[1:] < indptr[:-1]).any():
        raise ValueError("a sparse matrix has invalid indices")
    matrix = csr_array((data, indices, indptr), shape=tuple(shape))
    matrix.check_format(full_check=True)
    return matrix
