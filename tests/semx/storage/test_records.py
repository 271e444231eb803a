from dataclasses import dataclass, replace

import pytest

from semx import ModelFileError
from semx.storage.archive import read_archive, write_archive
from semx.storage.records import FileFormat, Record


@dataclass
class Circle:
    center: tuple[float, float]
    radius: float
    name: str | None = None


CIRCLE_RECORD = Record(
    f"{__name__}:Circle", stored_keys={"center": "xy"}, optional_fields=("name",)
)
FILE_FORMAT = FileFormat("shape", 1, "circle", {"circle": CIRCLE_RECORD})


def test_write_uses_stored_keys_and_read_restores_attributes(tmp_path):
    path, circle = tmp_path / "shape", Circle((1.0, 2.0), 3.0)
    FILE_FORMAT.write(circle, path)
    expected = {"record": "circle", "xy": [1.0, 2.0], "radius": 3.0}
    assert read_archive(path, "semx shape", 1) == (expected, 1)
    assert FILE_FORMAT.read(path) == circle


def test_read_optional_field_restores_value(tmp_path):
    FILE_FORMAT.write(Circle((1.0, 2.0), 3.0, "wheel"), tmp_path / "shape")
    assert FILE_FORMAT.read(tmp_path / "shape").name == "wheel"


def test_read_attribute_name_instead_of_stored_key_raises(tmp_path):
    content = {"record": "circle", "center": [1.0, 2.0], "radius": 3.0}
    write_archive(tmp_path / "shape", "semx shape", 1, content)
    with pytest.raises(ModelFileError, match="expected the fields xy, radius"):
        FILE_FORMAT.read(tmp_path / "shape")


def test_read_older_version_applies_migrations_in_order(tmp_path):
    FILE_FORMAT.write(Circle((1.0, 2.0), 3.0), tmp_path / "shape")
    migrations = {
        1: lambda content: content | {"radius": content["radius"] + 1},
        2: lambda content: content | {"radius": content["radius"] * 2},
    }
    newer_format = replace(FILE_FORMAT, version=3, migrations=migrations)
    assert newer_format.read(tmp_path / "shape").radius == 8
