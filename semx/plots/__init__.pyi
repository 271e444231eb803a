from .beliefs import plot_beliefs, plot_edge_weights, plot_objective, plot_residual
from .comparison import plot_error_against_time, plot_sweep, plot_value_against_time
from .curves import plot_confusion, plot_precision_recall, plot_roc
from .detections import plot_detections
from .explanation import plot_explanation
from .parts import plot_found_parts, plot_parts
from .votes import plot_heat_map, plot_scores, plot_votes

__all__ = [
    "plot_beliefs",
    "plot_confusion",
    "plot_detections",
    "plot_edge_weights",
    "plot_error_against_time",
    "plot_explanation",
    "plot_found_parts",
    "plot_heat_map",
    "plot_objective",
    "plot_parts",
    "plot_precision_recall",
    "plot_residual",
    "plot_roc",
    "plot_scores",
    "plot_sweep",
    "plot_value_against_time",
    "plot_votes",
]
