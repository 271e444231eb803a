"""Each backend as a pgmpy ``Inference`` class."""

from semx.inference.pgmpy_engines.base import BackendInference


class LoopyBP(BackendInference):
    """Loopy belief propagation: exact on trees. See `BackendInference`."""

    method = "bp"


class TRBP(BackendInference):
    """Tree-reweighted belief propagation, which bounds log Z above. See `BackendInference`."""

    method = "trbp"


class ConvergentTRW(BackendInference):
    """`TRBP`'s optimum by updates that always converge. See `BackendInference`."""

    method = "ctrw"


class MeanFieldInference(BackendInference):
    """Naive mean field, which bounds log Z below. See `BackendInference`."""

    method = "mean-field"


class GibbsInference(BackendInference):
    """Gibbs sampling with several chains. See `BackendInference`."""

    method = "gibbs"


class ExactInference(BackendInference):
    """The junction tree algorithm. See `BackendInference`."""

    method = "exact"


class JoinGraphInference(BackendInference):
    """Join-graph propagation, which trades time for accuracy. See `BackendInference`."""

    method = "join-graph"


class AutoInference(BackendInference):
    """Exact inference where it fits the limits, else an approximation. See `BackendInference`."""

    method = "auto"
