"""The limit on BLAS threads, which applies to the whole process."""

import functools
import threading
from collections.abc import Generator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any


class _SharedLimit:
    """The first caller sets the limit, and the last one to exit restores the original."""

    def __init__(self) -> None:
        self._lock, self._restore_stack, self._reference_count = threading.Lock(), ExitStack(), 0

    @contextmanager
    def acquire(self, thread_count: int) -> Generator[None]:
        with self._lock:
            if not self._reference_count:
                self._restore_stack.enter_context(_get_controller().limit(limits=thread_count))
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    self._restore_stack.close()


_SHARED_LIMIT = _SharedLimit()


def limit_blas_threads(n_jobs: int | None) -> AbstractContextManager[None]:
    """Limit BLAS to `n_jobs` threads, unless that is None or -1. Threads may enter concurrently."""
    return nullcontext() if n_jobs is None or n_jobs == -1 else _SHARED_LIMIT.acquire(n_jobs)


@functools.cache
def _get_controller() -> Any:
    from threadpoolctl import ThreadpoolController  # It scans all loaded libraries.

    return ThreadpoolController().select(user_api="blas")
