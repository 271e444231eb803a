"""`compare`: several methods on several models, as one table."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from semx.factors.model import FactorModel
from semx.inference.backends import Method
from semx.inference.comparison.cases import Case
from semx.inference.comparison.sweep import Sweep

if TYPE_CHECKING:
    import pandas as pd

ModelLike = FactorModel | Case | str | os.PathLike[str]


def compare(
    models: ModelLike | Iterable[ModelLike] | Mapping[Any, ModelLike],
    methods: Method | Iterable[Method] | Mapping[Any, Method] | None = None,
    *,
    task: str = "MAR",
    reference: Method | None = "exact",
    n_jobs: int | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> "pd.DataFrame":
    """Run each method on each model. A failed run gets a row too, and the sweep continues.

    Parameters
    ----------
    models : FactorModel, Case or UAI file; a list of them; or ``{label: model}``
        A file is read by `Case.from_uai`, with its evidence and result files.
    methods : list of names or backends, or ``{label: method}``, optional
        With `configure`, one method can appear under several labels.
    task : {"MAR", "MAP", "MMAP"}
        Marginals and log Z; the best assignment; or that of each `Case`'s ``variables``.
    reference : str or Backend, optional
        Solves the models that have no reference values. With None, their errors are NaN.
    n_jobs, scheduler
        As in `infer`. Each run has one thread.
    **options
        Defaults for every method that uses them. They do not apply to the reference. With a
        list as ``time_limit``, each method runs once under each limit.

    Returns
    -------
    pandas.DataFrame
        A row for each run, in input order. ``status`` is "ok", "not converged",
        "out of time" or "failed". ``error`` is the marginals' mean total variation, or for "MAP"
        the reference's log value minus the result's. ``seconds`` is CPU time, without compilation.

    Raises
    ------
    KeyboardInterrupt
        On Ctrl-C, with the finished rows as its ``table``.

    Warns
    -----
    RuntimeWarning
        If the reference could not solve some models.
    """
    sweep = Sweep(models, methods, task, reference, **options)
    try:
        sweep.compute_rows(n_jobs, scheduler)
    except KeyboardInterrupt as interrupt:
        interrupt.table = sweep.to_frame()  # type: ignore[attr-defined]
        interrupt.add_note("The finished rows are in this exception's table: sys.last_value.table")
        raise
    return sweep.to_frame()
