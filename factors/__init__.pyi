from .binary_factors import AndFactor, CardinalityFactor, NoisyOrFactor, OrFactor, ParityFactor
from .errors import (
    FormatError,
    ImpossibleEvidenceError,
    IntractableError,
    InvalidEvidenceError,
    InvalidModelError,
    InvalidOptionError,
    NoFeasibleAssignmentError,
    SemxError,
)
from .gaussian import local_evidence, scaled_gaussian
from .generators import (
    ising_grid,
    planted_parts,
    potts_grid,
    random_complete,
    random_graph,
    random_tree,
)
from .grids import contrast_grid, grid_edges
from .model import FactorModel
from .pairwise_tables import potts, truncated_distance
from .part_graphs import part_graph, part_model, part_network
from .sparse_factor import SparseFactor
from .structured_factor import StructuredFactor
from .uai import read_uai, write_uai
from .uai_results import format_result, read_evidence, read_query, read_result, write_evidence

__all__ = [
    "AndFactor",
    "CardinalityFactor",
    "FactorModel",
    "FormatError",
    "ImpossibleEvidenceError",
    "IntractableError",
    "InvalidEvidenceError",
    "InvalidModelError",
    "InvalidOptionError",
    "NoFeasibleAssignmentError",
    "NoisyOrFactor",
    "OrFactor",
    "ParityFactor",
    "SemxError",
    "SparseFactor",
    "StructuredFactor",
    "contrast_grid",
    "format_result",
    "grid_edges",
    "ising_grid",
    "local_evidence",
    "part_graph",
    "part_model",
    "part_network",
    "planted_parts",
    "potts",
    "potts_grid",
    "random_complete",
    "random_graph",
    "random_tree",
    "read_evidence",
    "read_query",
    "read_result",
    "read_uai",
    "scaled_gaussian",
    "truncated_distance",
    "write_evidence",
    "write_uai",
]
