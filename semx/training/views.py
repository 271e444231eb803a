"""Assigning each class's objects, and their mirror images, to views."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from semx.detection.model import ShapeView
from semx.training.images import TrainingImage, TrainingObject

# A view with fewer objects has too little data for a separate model.
_MIN_VIEW_OBJECTS = 8
# The standard deviation of log aspect ratios that one view can represent.
_MAX_LOG_ASPECT_STD = 0.25
# Each aspect cluster adds to the detection time.
_MAX_ASPECT_CLUSTERS = 3
# Mirroring a symmetric object only adds noise, so each flip has this relative cost.
_FLIP_PENALTY = 0.14
# ICM sweeps over the flips. They start from the spectral solution, so few are needed.
_ALIGNMENT_SWEEPS = 3
# In an update, a view's previous spread of aspect ratios has the weight of this many objects.
_PREVIOUS_STD_WEIGHT = 4
_OPPOSITE_DIRECTIONS = {"left": "right", "right": "left"}


class ViewMember(NamedTuple):
    """A training object, or its mirror image if `is_mirrored`."""

    training_object: TrainingObject
    is_mirrored: bool

    def flip(self) -> ViewMember:
        return ViewMember(self.training_object, not self.is_mirrored)

    @property
    def orientation_descriptor(self) -> np.ndarray:
        return self.training_object.orientation_descriptors[int(self.is_mirrored)]


@dataclass(frozen=True, eq=False)
class ViewGroup:
    """The training objects of one view. A view of a trained model has a `fixed_aspect`."""

    label: str
    name: str
    members: tuple[ViewMember, ...]
    fixed_aspect: float | None = None

    @property
    def aspect(self) -> float:
        """The geometric mean of the members' aspect ratios, unless it is fixed."""
        return self.fixed_aspect or float(np.exp(np.mean(_get_log_aspects(self.members))))

    @property
    def log_aspect_std(self) -> float:
        return float(np.std(_get_log_aspects(self.members)))

    @property
    def unmirrored_fraction(self) -> float:
        """The Laplace-smoothed fraction of the members that are not mirror images."""
        return (sum(not member.is_mirrored for member in self.members) + 1) / (
            len(self.members) + 2
        )


def group_views(objects: Sequence[TrainingObject], mirror: bool, split: bool) -> list[ViewGroup]:
    """Group `objects` by their annotated views if most have one, and otherwise by clustering.

    Without `split`, each class has one view, which suits viewpoint-invariant features.
    """
    members_by_label = defaultdict(list)
    for obj in objects:
        members_by_label[obj.label].append(ViewMember(obj, False))
    views = []
    for label, members in sorted(members_by_label.items()):
        if split:
            groups = _group_by_annotation(members, mirror) or _group_by_aspect(members, mirror)
        else:
            groups = {"any": members}
        views += [ViewGroup(label, name, tuple(group)) for name, group in groups.items()]
    return views


def assign_to_views(images: Iterable[TrainingImage], views: Sequence[ShapeView]) -> list[ViewGroup]:
    """Return a group for each of a trained model's `views`, with the objects of its classes.

    An object joins the view with its annotated name, or else the one with the nearest aspect ratio.
    """
    view_indices_by_label = defaultdict(list)
    for view_index, view in enumerate(views):
        view_indices_by_label[view.label].append(view_index)
    members_by_view = [list[ViewMember]() for _ in views]
    for obj in (obj for image in images for obj in image.objects):
        distances = [
            (views[index].name != obj.view, abs(math.log(obj.aspect / views[index].aspect)), index)
            for index in view_indices_by_label[obj.label]
        ]
        if distances:
            members_by_view[min(distances)[-1]].append(ViewMember(obj, False))
    return [
        ViewGroup(view.label, view.name, tuple(members), view.aspect)
        for view, members in zip(views, members_by_view, strict=True)
    ]


def update_log_aspect_stds(
    images: Iterable[TrainingImage], views: Sequence[ShapeView], previous_stds: np.ndarray
) -> np.ndarray:
    """Widen the views' standard deviation of log aspect ratios to fit the objects in `images`."""
    # A view and its mirror image have one aspect ratio, and share their objects.
    keys = [(view.label, round(math.log(view.aspect), 6)) for view in views]
    deviations_by_key = defaultdict[tuple[str, float], list[float]](list)
    for key, group in zip(keys, assign_to_views(images, views), strict=True):
        deviations_by_key[key].extend(_get_log_aspects(group.members) - key[1])
    stds = [
        math.sqrt(
            (np.square(deviations_by_key[key]).sum() + _PREVIOUS_STD_WEIGHT * std**2)
            / (len(deviations_by_key[key]) + _PREVIOUS_STD_WEIGHT)
        )
        for key, std in zip(keys, previous_stds, strict=True)
    ]
    return np.maximum(stds, previous_stds)


def find_mirror_origins(views: Sequence[ViewGroup]) -> list[int]:
    """Return, for each view, the index of the previous view that it mirrors, or else its index."""
    index_by_members: dict[frozenset[ViewMember], int] = {}
    origins = []
    for view_index, view in enumerate(views):
        flipped_members = frozenset(member.flip() for member in view.members)
        origins.append(index_by_members.get(flipped_members, view_index))
        index_by_members[frozenset(view.members)] = view_index
    return origins


def _group_by_annotation(members: list[ViewMember], mirror: bool) -> dict[str, list[ViewMember]]:
    """Group by annotated view, and add each other member to the nearest group.

    The result is empty unless at least half of the members have a frequent annotated view.
    """
    members_by_name = defaultdict(list)
    for member in members + [member.flip() for member in members if mirror]:
        if name := member.training_object.view:
            members_by_name[_mirror_view_name(name) if member.is_mirrored else name].append(member)
    groups = {
        name: members_by_name[name]
        for name in sorted(members_by_name)
        if len(members_by_name[name]) >= _MIN_VIEW_OBJECTS
    }
    assigned_objects = {member.training_object for group in groups.values() for member in group}
    if 2 * len(assigned_objects) < len(members):
        return {}
    centroids = {name: _get_view_features(group).mean(axis=0) for name, group in groups.items()}
    for member in members:
        if member.training_object not in assigned_objects:
            features = _get_view_features([member])[0]
            name = min(centroids, key=lambda view: np.linalg.norm(centroids[view] - features))
            groups[name].append(member)
            if mirror:
                groups[_mirror_view_name(name)].append(member.flip())
    return groups


def _group_by_aspect(members: list[ViewMember], mirror: bool) -> dict[str, list[ViewMember]]:
    """Split by aspect ratio. With `mirror`, align each cluster and add its mirror image."""
    log_aspects = _get_log_aspects(members)
    max_cluster_count = min(_MAX_ASPECT_CLUSTERS, len(members) // (2 * _MIN_VIEW_OBJECTS))
    cluster_count = max(1, min(1 + int(log_aspects.std() / _MAX_LOG_ASPECT_STD), max_cluster_count))
    groups = {}
    for index, rows in enumerate(np.array_split(np.argsort(log_aspects), cluster_count)):
        name, cluster = f"shape {index + 1}", [members[row] for row in sorted(rows)]
        groups[name] = _align_orientations(cluster) if mirror else cluster
        if mirror:
            groups[f"{name} mirrored"] = [member.flip() for member in groups[name]]
    return groups


def _align_orientations(members: list[ViewMember]) -> list[ViewMember]:
    """Flip members until all face the same way.

    The flips are the spins of an Ising model whose external field favors no flip.
    """
    differences = np.stack(
        [member.orientation_descriptor - member.flip().orientation_descriptor for member in members]
    )
    field = _FLIP_PENALTY * (differences**2).sum(axis=1).mean() * np.sqrt(len(members))

    def compute_agreement(signs: np.ndarray) -> float:
        return float(np.square(signs @ differences).sum() + 2 * field * signs.sum())

    leading_axis = np.linalg.eigh(differences.T @ differences)[1][:, -1]
    spectral_signs = np.where(differences @ leading_axis < 0, -1.0, 1.0)
    signs = max((np.ones(len(members)), spectral_signs, -spectral_signs), key=compute_agreement)
    signed_sum = signs @ differences
    for row in np.tile(np.arange(len(members)), _ALIGNMENT_SWEEPS):
        signed_sum -= signs[row] * differences[row]
        signs[row] = 1 if signed_sum @ differences[row] + field >= 0 else -1
        signed_sum += signs[row] * differences[row]
    return [
        member.flip() if sign < 0 else member for member, sign in zip(members, signs, strict=True)
    ]


def _mirror_view_name(name: str) -> str:
    return re.sub("left|right", lambda match: _OPPOSITE_DIRECTIONS[match[0]], name)


def _get_log_aspects(members: Sequence[ViewMember]) -> np.ndarray:
    return np.log([member.training_object.aspect for member in members])


def _get_view_features(members: Sequence[ViewMember]) -> np.ndarray:
    descriptors = [member.orientation_descriptor for member in members]
    return np.column_stack([descriptors, _get_log_aspects(members)])
