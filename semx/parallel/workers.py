"""Mapping one function over many items: on threads, on processes, or on a Dask cluster."""

import functools
import operator
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

from semx.errors import PARSE_ERRORS, WeightsError
from semx.factors.errors import SemxError
from semx.inference.runtime.dask_executor import ITEMS_PER_CORE, map_on_cluster, map_ordered
from semx.inference.runtime.threads import get_thread_count
from semx.parallel.file_transfer import pickle_with_files
from semx.parallel.thread_limits import limit_native_threads
from semx.storage.cache import use_cache_directory

# Processes take seconds to import semx and load a model. Contention for the GIL grows with the
# item count times the additional threads, and justifies that cost from this value of the product.
MIN_CONTENTION_FOR_PROCESSES = 1000


@dataclass(frozen=True)
class Workers:
    """The execution settings of a job. They affect neither the results nor their order.

    Parameters
    ----------
    n_jobs : int, optional
        The number of local cores; None and -1 mean all.
    progress : bool
        Whether to draw a progress bar while a job runs, if standard error is a terminal.
    scheduler : str, optional
        The address of a Dask scheduler, for `distribute`.
    cache : path, optional
        A directory that stores features between runs.
    """

    n_jobs: int | None = None
    progress: bool = False
    scheduler: str | None = None
    cache: Path | None = None

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item], title: str
    ) -> Iterator[Result]:
        """Run on threads, which suits a function that shares this process's memory."""
        results = _map_on_threads(self._make_task(function), items, self._get_core_count(items))
        return self._track_progress(results, items, title)

    def distribute[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        title: str,
        *,
        holds_gil: bool = False,
        items_per_core: int = ITEMS_PER_CORE,
    ) -> Generator[Result]:
        """Run on the cluster if `scheduler` is set, and otherwise on this machine.

        A large batch runs on processes if the function `holds_gil` for much of its time. Each
        worker receives the function once, and items and results may be copies. A `Path` in an
        item names an image, and is sent to a cluster with the file's content. At most
        `items_per_core` items for each core are read ahead of the results.
        """
        task, core_count = self._make_task(function), self._get_core_count(items)
        is_large_batch = (
            operator.length_hint(items) * (core_count - 1) >= MIN_CONTENTION_FOR_PROCESSES
        )
        if self.scheduler:
            results = map_on_cluster(task, items, self.scheduler, pickle_with_files, items_per_core)
        elif holds_gil and is_large_batch and (pickled_task := _try_pickle(task)):
            from semx.parallel.processes import map_on_processes  # joblib is slow to import.

            results = map_on_processes(pickled_task, items, core_count, items_per_core)
        else:
            results = _map_on_threads(task, items, core_count, items_per_core)
        return self._track_progress(results, items, title)

    @contextmanager
    def enter_task_context(self) -> Generator[None]:
        """Enter the context of every task: one native thread, and the feature cache."""
        with limit_native_threads(), use_cache_directory(self.cache):
            yield

    def _make_task[Item, Result](
        self, function: Callable[[Item], Result]
    ) -> Callable[[Item], Result]:
        return functools.partial(self._run_task, function)

    def _run_task[Item, Result](self, function: Callable[[Item], Result], item: Item) -> Result:
        with self.enter_task_context():
            return function(item)

    def _get_core_count(self, items: Iterable[object]) -> int:
        core_count = get_thread_count(self.n_jobs)
        return min(core_count, operator.length_hint(items) or core_count)

    def _track_progress[Result](
        self, results: Generator[Result], items: Iterable[object], title: str
    ) -> Generator[Result]:
        with closing(results):
            if not self.progress:
                yield from results
                return
            from rich.console import Console
            from rich.progress import Progress

            console = Console(stderr=True)
            is_visible = console.is_interactive or console.is_jupyter
            # Results go to standard output, which the bar must not capture.
            with Progress(
                console=console, disable=not is_visible, transient=True, redirect_stdout=False
            ) as bar:
                item_count = operator.length_hint(items) or None
                yield from bar.track(results, total=item_count, description=f"{title:<24}")


def call_or_return_error[Item, Result](
    function: Callable[[Item], Result], item: Item
) -> Result | Exception:
    """Return the result, or the error if `item` is invalid, so that the other items still run."""
    try:
        return function(item)
    except WeightsError:
        raise  # Every other item would fail in the same way.
    except (SemxError, OSError, MemoryError) as error:
        return error.with_traceback(None)


def _map_on_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int,
    items_per_core: int = ITEMS_PER_CORE,
) -> Generator[Result]:
    if thread_count == 1:
        yield from map(function, items)
        return
    # Held for the whole job: changing OpenCV's limit is unsafe while another thread is inside it.
    with limit_native_threads():
        pool = ThreadPoolExecutor(thread_count)
        try:
            yield from map_ordered(
                lambda item: pool.submit(function, item), items, thread_count, items_per_core
            )
        finally:
            pool.shutdown(cancel_futures=True)


def _try_pickle(function: object) -> bytes | None:
    try:
        return cloudpickle.dumps(function)
    except (pickle.PicklingError, *PARSE_ERRORS):
        return None  # A user's backend may contain a lock or a device handle.
