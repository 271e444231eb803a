"""The model names that `Detector` accepts, and the learner that each one selects."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from semx.detection.recognizer import SHAPE_MODEL_NAME
from semx.factors.errors import InvalidOptionError
from semx.factors.structures import get_treewidth_bound, validate_structure
from semx.presets import configure_rotation, preset_named
from semx.relatives.catalogue import RELATIVE_NAMES, relative_named
from semx.training.preset import Preset, validate_preset_name
from semx.training.protocols import Learner, Recognizer

# For the baselines. The shape model selects its preset from the data.
_BASELINE_PRESET = "sift"
_DEFAULT_GRAPH = "delaunay"
# A clique of three parts has a few thousand states, and one of four has twenty times as many.
_MAX_EXACT_TREEWIDTH = 2


@dataclass(frozen=True)
class _ModelType:
    """A registry entry.

    Attributes
    ----------
    make_learner : callable
        Takes the preset and the graph name.
    default_graph : str or None
        None for a model without a part graph.
    unsupported_options : tuple of str
        The fields of `SearchOptions` that have no effect on the model.
    """

    make_learner: Callable[[str | Preset, str], Learner]
    default_graph: str | None = None
    unsupported_options: tuple[str, ...] = ()


def _make_shape_learner(preset: str | Preset, graph: str) -> Learner:
    from semx.training.pipeline import ShapeLearner

    return ShapeLearner(preset_named(preset) if isinstance(preset, str) else preset, graph)


def _make_baseline_learner(name: str, preset: str | Preset, graph: str) -> Learner:
    return relative_named(name, preset)


_MODEL_TYPES = {
    SHAPE_MODEL_NAME: _ModelType(_make_shape_learner, _DEFAULT_GRAPH),
    # A pictorial structure is the shape model on a graph that exact inference can solve.
    "pictorial": _ModelType(_make_shape_learner, "star"),
} | {
    name: _ModelType(
        functools.partial(_make_baseline_learner, name),
        unsupported_options=("passes", "resolution") + ("inference",) * (name != "constellation"),
    )
    for name in RELATIVE_NAMES
}
MODEL_NAMES = tuple(_MODEL_TYPES)


@dataclass(frozen=True)
class ModelSpec:
    """`Detector`'s parameters of the same names, with the model's default graph filled in.

    The learner is created on demand, because importing the training code takes a second.
    """

    model: str | Learner
    preset: str | Preset | None
    graph: str | None

    @classmethod
    def from_parameters(
        cls, model: str | Learner, preset: str | Preset | None, graph: str | None
    ) -> Self:
        """Raise `InvalidOptionError` if a parameter is invalid or does not apply to `model`."""
        if isinstance(model, Learner):
            if preset is not None or graph is not None:
                raise InvalidOptionError(
                    "a learner passed as model takes no preset or graph; set them on the learner"
                )
            return cls(model, None, getattr(model, "graph", None))
        if model not in MODEL_NAMES:
            raise InvalidOptionError(
                f"unknown model {model!r}; expected a learner or one of {', '.join(MODEL_NAMES)}"
            )
        if preset is not None and not isinstance(preset, Preset):
            validate_preset_name(preset)
        default_graph = _MODEL_TYPES[model].default_graph
        if graph is None:
            return cls(model, preset, default_graph)
        if default_graph is None:
            raise InvalidOptionError(f"model {model!r} has no graph, got graph={graph!r}")
        return cls(model, preset, validate_structure(graph))

    @classmethod
    def from_recognizer(cls, recognizer: Recognizer) -> Self:
        """Describe a loaded model. Its preset may be a custom one that `make_learner` rejects."""
        return cls(recognizer.name, recognizer.preset, getattr(recognizer, "graph", None))

    def __str__(self) -> str:
        preset = self.preset.name if isinstance(self.preset, Preset) else self.preset
        if self.graph is None:
            return f"{preset!r}, " * (preset is not None) + f"model={self.name!r}"
        graph_argument = f", graph={self.graph!r}" * (self.graph != _DEFAULT_GRAPH)
        return repr(preset or (None if self.selects_preset else _BASELINE_PRESET)) + graph_argument

    @property
    def name(self) -> str:
        return self.model if isinstance(self.model, str) else self.model.name

    @property
    def selects_preset(self) -> bool:
        return self.model == SHAPE_MODEL_NAME and self.preset is None

    @property
    def default_inference(self) -> str:
        treewidth = get_treewidth_bound(self.graph or _DEFAULT_GRAPH)
        return "exact" if treewidth is not None and treewidth <= _MAX_EXACT_TREEWIDTH else "trbp"

    @property
    def unsupported_options(self) -> tuple[str, ...]:
        return _MODEL_TYPES[self.name].unsupported_options if self.name in _MODEL_TYPES else ()

    def configure_rotation(self, rotate: bool) -> Self:
        """Return a copy whose preset, by default "dinov2", has that rotation augmentation."""
        if rotate not in (True, False):
            raise InvalidOptionError(f"rotate must be True, False or None, got {rotate!r}")
        if self.model not in (SHAPE_MODEL_NAME, "pictorial"):
            raise InvalidOptionError(f"rotate does not apply to model {self.name!r}")
        return replace(self, preset=configure_rotation(self.preset or "dinov2", bool(rotate)))

    def make_learner(self) -> Learner:
        if not isinstance(self.model, str):
            return self.model
        model_type = _MODEL_TYPES[self.model]
        return model_type.make_learner(
            self.preset or _BASELINE_PRESET, self.graph or _DEFAULT_GRAPH
        )
