import json
import zipfile


def read_members(path):
    """Return a semx file's records and array bytes, without its format version."""
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("manifest.json"))["content"], archive.read("arrays.bin")
