"""Locating the image that a stated path or a sidecar file refers to."""

import functools
import operator
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from semx.data.dataset import normalize_unicode
from semx.data.naming import (
    are_different_subsets,
    get_common_prefix,
    get_identifier,
    get_unqualified_split,
    list_identifiers,
    split_path,
)
from semx.errors import DataError
from semx.images import IMAGE_SUFFIXES

# The most images of one stem that are compared in a look-up, which keeps listing linear.
_MAX_CANDIDATES = 64
# Label Studio prepends a random ID to the names of uploaded files.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(?:-|__)")
_FILE_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,3}$")

_Parts = tuple[str, ...]


class _Entry(NamedTuple):
    """An indexed image, with its file name and the components of its directory in NFC."""

    path: Path
    name: str
    directory: _Parts


class _Match(NamedTuple):
    """The images that match a stated path equally well.

    `depth` is the number of trailing directories that match, and `is_stale` is true if another
    stated directory differs. `is_exact_name` is true if the file name matches with its suffix.
    """

    entries: list[_Entry]
    depth: int = 0
    is_stale: bool = False
    is_exact_name: bool = False


class ImagePathIndex:
    """An index of image paths by stem.

    A stated path may have stale directories or another suffix. An image with the same stem in
    another subset (``cam2/1.jpg`` for ``cam1/1.jpg``) does not match.
    """

    def __init__(self, images: Iterable[Path]) -> None:
        self._entries_by_stem: dict[str, list[_Entry]] = defaultdict(list)
        directories: dict[_Parts, _Parts] = {}
        for image in images:
            parts = split_path(str(image))
            entry = _Entry(image, parts[-1], directories.setdefault(parts[:-1], parts[:-1]))
            self._entries_by_stem[normalize_unicode(image.stem)].append(entry)
        self._directories = list(directories)
        self._shared_prefix = get_common_prefix(self._directories)
        names = {name for parts in directories for name in parts[len(self._shared_prefix) :]}
        self._identifiers = set(list_identifiers(names))
        self._identifiers_by_split: dict[str, set[str]] = defaultdict(set)
        for name in names:
            if (split := get_unqualified_split(name)) in ("train", "val", "test"):
                self._identifiers_by_split[split].add(get_identifier(name))
        self._groups_by_stem: dict[str, dict[object, list[_Entry]]] = {}

    def __contains__(self, image: Path) -> bool:
        return image in self._paths

    def find_stem(self, name: str) -> str | None:
        """Return the indexed stem that matches the file name `name`, with or without a suffix."""
        name = normalize_unicode(name)
        stem, suffix = name[: name.rfind(".")], name[name.rfind(".") :].lower()
        stems = (stem, name) if suffix in IMAGE_SUFFIXES else (name, _FILE_SUFFIX.sub("", name))
        for stem in stems:
            if stem in self._entries_by_stem:
                return stem
        for stem in stems:
            for alias in (stem, _UPLOAD_PREFIX.sub("", stem)):
                if matches := self._stems_by_alias.get(_get_alias(alias)):
                    return matches[0] if len(matches) == 1 else None
        return None

    def iterate_images(self, stem: str) -> Iterator[Path]:
        """Yield the images with `stem`, a result of `find_stem`."""
        return (entry.path for entry in self._entries_by_stem[stem])

    def find_by_suffix(self, name: str) -> list[Path]:
        """Return the images whose path ends with `name`."""
        match = self._match_path(split_path(name), (), None, set(), set())
        return [] if match.is_stale else [entry.path for entry in match.entries]

    def resolve_name(self, file: Path, name: str) -> Path | None:
        """Return the image that `name` in `file` refers to, or None if it is absent."""
        return self.resolve_names(file.absolute(), [name])[0]

    def resolve_names(
        self, file: Path, names: Sequence[str], *, is_list: bool = False
    ) -> list[Path | None]:
        """Return the image for each path in `names`, or None where it is absent.

        The location and name of `file`, which states the paths, select among images with the
        same stem. `is_list` is true for a split list, whose paths may only have a stale prefix.

        Raises
        ------
        DataError
            If a path matches two images equally well.
        """
        directory = split_path(str(file.parent))
        context = directory[len(get_common_prefix([directory, self._shared_prefix])) :]
        required_ids = set(list_identifiers(context)) & self._identifiers
        hints = {get_identifier(file.stem), *get_identifier(file.stem).split()}
        split = _get_file_split(file)
        split_ids = self._identifiers_by_split.get(split or "", set())
        hints |= split_ids
        required_split = split if split_ids and not is_list else None
        paths = list(map(split_path, names))
        # The directory of `file` may contain an unrelated image, and none of those it describes.
        for identifiers in (required_ids, set[str]()):
            matches = [
                self._match_path(parts, directory, required_split, identifiers, hints)
                for parts in paths
            ]
            if not identifiers or any(match.entries for match in matches):
                break
        max_depths: dict[_Parts, int] = defaultdict(int)
        exact_images = set()
        for match in matches:
            for entry in match.entries:
                max_depths[entry.directory] = max(max_depths[entry.directory], match.depth)
                if match.is_exact_name:
                    exact_images.add(entry.path)

        def is_other_image(match: _Match, entry: _Entry) -> bool:
            if entry.path in exact_images and not match.is_exact_name and not is_list:
                return True
            # Other rows state this image's directory correctly, so this row's is not stale.
            if match.is_stale and match.depth < max_depths[entry.directory]:
                return True
            is_in_subset = len(self._directories) > 1 and get_identifier(entry.directory[-1])
            return is_list and match.is_stale and not match.depth and bool(is_in_subset)

        images: list[Path | None] = []
        for name, match in zip(names, matches, strict=True):
            is_absent = not match.entries or any(is_other_image(match, e) for e in match.entries)
            images.append(None if is_absent else _get_single(match.entries, f"{file}: {name!r}"))
        return images

    def pair_sidecars(
        self, stems: Mapping[Path, str], stated_names: Mapping[Path, str] | None = None
    ) -> dict[Path, Path]:
        """Return the image of each sidecar file that has one.

        `stems` maps each file to the name under which it annotates an image. A file belongs to
        an image in its directory, or else in the directory that corresponds to it, as
        ``images/cam1`` does to ``labels/cam1``. `stated_names` breaks ties.

        Raises
        ------
        DataError
            If a file matches two images equally well.
        """
        directories = {file: split_path(str(file))[:-1] for file in stems}
        matcher = _DirectoryMatcher(set(directories.values()), self._directories)

        @functools.cache
        def group_entries(stem: str) -> dict[object, list[_Entry]]:
            groups: dict[object, list[_Entry]] = defaultdict(list)
            for entry in self._entries_by_stem[stem]:
                groups["directory", entry.directory].append(entry)
                groups["key", matcher.get_key(entry.directory)].append(entry)
            return groups

        images = {}
        for file, name in stems.items():
            if (stem := self.find_stem(name)) is None:
                continue
            directory, entries = directories[file], self._entries_by_stem[stem]
            if len(entries) > 1:
                groups = group_entries(stem)
                entries = (
                    groups.get(("directory", directory))
                    or groups.get(("key", matcher.get_key(directory)))
                    or entries
                )
            ranks = [matcher.rank_pair(directory, e.directory) for e in entries[:_MAX_CANDIDATES]]
            if best_rank := max(filter(None, ranks), default=None):
                entries = [e for e, rank in zip(entries, ranks, strict=False) if rank == best_rank]
                for stated_name in (name, (stated_names or {}).get(file, "")):
                    entries = _filter_by_path(entries, stated_name)
                images[file] = _get_single(entries, str(file))
        return images

    @functools.cached_property
    def _paths(self) -> set[Path]:
        return {entry.path for entries in self._entries_by_stem.values() for entry in entries}

    @functools.cached_property
    def _stems_by_alias(self) -> dict[str, list[str]]:
        stems = defaultdict(list)
        for stem in self._entries_by_stem:
            stems[_get_alias(stem)].append(stem)
        return stems

    def _match_path(
        self,
        parts: _Parts,
        file_directory: _Parts,
        required_split: str | None,
        required_ids: set[str],
        hints: set[str],
    ) -> _Match:
        """Return the best matches of the stated path `parts`."""
        if not parts or (stem := self.find_stem(parts[-1])) is None:
            return _Match([])
        stated_directory, entries = parts[:-1], self._entries_by_stem[stem]
        stated_ids = set(list_identifiers(stated_directory))
        joined_directory = split_path(os.path.normpath("/".join(file_directory + stated_directory)))
        if len(entries) > _MAX_CANDIDATES:
            groups = self._group_entries(stem)
            keys = [joined_directory, *(stated_directory[i:] for i in range(len(stated_directory)))]
            for alternatives in (keys[:1], required_ids, [*keys, *stated_ids, *hints]):
                if matching_groups := [groups[key] for key in alternatives if key in groups]:
                    entries = min(matching_groups, key=len)
                    break
        ranked_entries = []
        for entry in entries[: _MAX_CANDIDATES + 1]:
            depth = len(get_common_prefix([stated_directory[::-1], entry.directory[::-1]]))
            shared_depth = len(get_common_prefix([file_directory, entry.directory]))
            subset = entry.directory[len(self._shared_prefix) :]
            entry_ids = set(list_identifiers(subset))
            is_relative = entry.directory == joined_directory
            is_stale = not is_relative and depth < len(stated_directory)
            if is_stale:
                differing_name = stated_directory[-depth - 1]
                if (stated_id := get_identifier(differing_name)) in self._identifiers and (
                    stated_id not in entry_ids
                ):
                    continue
                if are_different_subsets([differing_name], entry.directory[-depth - 1 :][:1]):
                    continue
            # A path that states a subset overrides the location and the name of its file.
            states_subset = not is_stale and not stated_ids.isdisjoint(entry_ids)
            if not is_relative and not states_subset:
                splits = set(map(get_unqualified_split, subset)) - {None, "trainval"}
                if (required_split and splits and required_split not in splits) or (
                    not required_ids <= entry_ids
                ):
                    continue
                if are_different_subsets(
                    file_directory[shared_depth:], entry.directory[shared_depth:]
                ):
                    continue
            rank = (
                is_relative,
                depth,
                len((entry_ids & stated_ids) | (entry_ids & hints)),
                entry.name == parts[-1],
                shared_depth,
                not entry_ids - stated_ids - hints - required_ids,
            )
            ranked_entries.append((rank, is_stale, entry))
        if not ranked_entries:
            return _Match([])
        best_rank, is_stale, best_entry = max(ranked_entries, key=operator.itemgetter(0))
        best_entries = [entry for rank, _, entry in ranked_entries if rank == best_rank]
        is_exact_name = parts[-1] in (best_entry.name, stem)
        return _Match(best_entries, best_rank[1], is_stale, is_exact_name)

    def _group_entries(self, stem: str) -> dict[object, list[_Entry]]:
        """Index the images with `stem` by directory suffix and by identifier."""
        if stem not in self._groups_by_stem:
            groups = self._groups_by_stem[stem] = defaultdict(list)
            for entry in self._entries_by_stem[stem]:
                starts = {0, *range(len(self._shared_prefix), len(entry.directory))}
                identifiers = list_identifiers(entry.directory[len(self._shared_prefix) :])
                for key in {*(entry.directory[start:] for start in starts), *identifiers}:
                    groups[key].append(entry)
        return self._groups_by_stem[stem]


class _DirectoryMatcher:
    """Decides which directories of sidecar files correspond to which directories of images.

    The key of a directory consists of its identifiers that occur on both sides. Any other
    identifier, such as that of ``my labels``, may be an arbitrary name.
    """

    def __init__(self, file_directories: set[_Parts], image_directories: list[_Parts]) -> None:
        root_depth = len(get_common_prefix([*file_directories, *image_directories]))
        self._identifiers = {
            directory: tuple(list_identifiers(directory[root_depth:]))
            for directory in (*file_directories, *image_directories)
        }
        file_ids, image_ids = (
            {identifier for directory in directories for identifier in self._identifiers[directory]}
            for directories in (file_directories, image_directories)
        )
        self._shared_ids = file_ids & image_ids
        self._parent_keys = {key[:-1] for key in map(self.get_key, file_directories) if key}
        self._counterparts: dict[_Parts, list[_Parts]] = defaultdict(list)
        for directory in image_directories:
            self._counterparts[self._identifiers[directory]].append(directory)
        self.rank_pair = functools.lru_cache(_MAX_CANDIDATES)(self._rank_pair)

    def get_key(self, directory: _Parts) -> _Parts:
        """Return the identifiers of `directory` that files and images share."""
        return tuple(i for i in self._identifiers[directory] if i in self._shared_ids)

    def _rank_pair(self, file_directory: _Parts, image_directory: _Parts) -> tuple[int, ...] | None:
        """Return a rank that is higher for a closer pair, or None if they do not correspond."""
        depth = len(get_common_prefix([file_directory, image_directory]))
        if file_directory == image_directory:
            return 2, depth, 0
        if are_different_subsets(file_directory[depth:], image_directory[depth:]):
            return None
        file_ids, image_ids = self._identifiers[file_directory], self._identifiers[image_directory]
        file_key, image_key = self.get_key(file_directory), self.get_key(image_directory)
        if file_key != image_key and not set(file_ids) <= set(image_ids):
            return None
        has_extra_image_id = not set(image_ids) <= set(file_ids)
        # The siblings of this directory mirror image directories, so its own images are missing.
        if file_ids != file_key and has_extra_image_id and file_key in self._parent_keys:
            return None
        counterparts = self._counterparts.get(file_ids, ()) if has_extra_image_id else ()
        if counterparts and not any(image_directory[: len(c)] == c for c in counterparts):
            return None
        return file_key == image_key, depth, not has_extra_image_id


def _get_file_split(file: Path) -> str | None:
    """Return the split in a name such as ``instances_val2017.json``."""
    return next(filter(None, map(get_unqualified_split, reversed(file.stem.split("_")))), None)


def _get_alias(stem: str) -> str:
    """Undo what tools change in file names: percent-encoding, spaces and letter case."""
    return normalize_unicode(unquote(stem)).replace(" ", "_").casefold()


def _filter_by_path(entries: list[_Entry], stated_path: str) -> list[_Entry]:
    """Return the entries that share the longest suffix with `stated_path`."""
    if len(entries) == 1:
        return entries
    reversed_parts = split_path(stated_path)[::-1]
    depths = [
        len(get_common_prefix([reversed_parts, (entry.name, *entry.directory[::-1])]))
        for entry in entries
    ]
    return [entry for entry, depth in zip(entries, depths, strict=True) if depth == max(depths)]


def _get_single(entries: list[_Entry], subject: str) -> Path:
    if len(entries) > 1:
        raise DataError(f"{subject} matches two images, {entries[0].path} and {entries[1].path}")
    return entries[0].path
