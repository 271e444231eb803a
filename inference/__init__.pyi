from .api import infer, infer_map
from .assignments.samples import Samples, draw_samples
from .assignments.top_assignments import find_top_assignments
from .backends import Backend, Method, configure, method_names
from .comparison.api import compare
from .comparison.cases import Case
from .dynamic.engine import DynamicInference
from .learning.learners import learn, learn_classifier
from .learning.linear_model import LinearModel
from .options import Options
from .pgmpy_engines import (
    TRBP,
    AutoInference,
    ConvergentTRW,
    ExactInference,
    GibbsInference,
    JoinGraphInference,
    LoopyBP,
    MeanFieldInference,
)
from .results import Beliefs, ConvergenceWarning, LogZKind, MapResult, Marginals
from .runtime.threads import Deadline
from .tabular.em import fit_em
from .tabular.prediction import ImpossibleEvidenceWarning

__all__ = [
    "TRBP",
    "AutoInference",
    "Backend",
    "Beliefs",
    "Case",
    "ConvergenceWarning",
    "ConvergentTRW",
    "Deadline",
    "DynamicInference",
    "ExactInference",
    "GibbsInference",
    "ImpossibleEvidenceWarning",
    "JoinGraphInference",
    "LinearModel",
    "LogZKind",
    "LoopyBP",
    "MapResult",
    "Marginals",
    "MeanFieldInference",
    "Method",
    "Options",
    "Samples",
    "compare",
    "configure",
    "draw_samples",
    "find_top_assignments",
    "fit_em",
    "infer",
    "infer_map",
    "learn",
    "learn_classifier",
    "method_names",
]
