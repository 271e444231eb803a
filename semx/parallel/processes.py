"""Mapping a function over items on worker processes, which do not share the GIL."""

import functools
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any

# Unlike multiprocessing's, this pool needs no `if __name__ == "__main__"` guard in scripts.
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

from semx.inference.runtime.dask_executor import map_ordered

_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"
)

_worker_function: Callable[[Any], Any]


def map_on_processes(
    pickled_function: bytes, items: Iterable[Any], process_count: int, items_per_core: int
) -> Generator[Any]:
    """Yield the results in the order of `items`. Each process unpickles the function once."""
    pool = ProcessPoolExecutor(
        process_count,
        initializer=_initialize_worker,
        initargs=(pickled_function, os.getpid()),
        env=_SINGLE_THREAD_ENVIRONMENT,
    )
    try:
        submit = functools.partial(pool.submit, _call_worker_function)
        yield from map_ordered(submit, items, process_count, items_per_core)
    except BrokenProcessPool as error:
        raise ChildProcessError(
            "a worker process died, possibly out of memory; try fewer jobs"
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def _initialize_worker(pickled_function: bytes, parent_pid: int) -> None:
    global _worker_function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent terminates its workers.
    threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()
    _worker_function = pickle.loads(pickled_function)


def _exit_with_parent(parent_pid: int) -> None:
    """Exit when the parent dies, since a killed parent cannot terminate its workers."""
    # On Windows, the parent's pid never changes.
    while os.name == "nt" or os.getppid() == parent_pid:
        time.sleep(1)
    os._exit(1)


def _call_worker_function(item: Any) -> Any:
    return _worker_function(item)
