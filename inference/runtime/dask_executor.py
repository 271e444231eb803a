"""Streaming a function over items, on any executor or on a Dask cluster."""

import functools
import pickle
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any

from semx.factors.errors import InvalidOptionError

if TYPE_CHECKING:
    from distributed import Client


# Items in flight for each core: enough that one slow item leaves no core idle.
ITEMS_PER_CORE = 16
# How long a new cluster may take to start its first worker.
_WORKER_TIMEOUT_SECONDS = 30


def map_ordered[Item](
    submit: Callable[[Item], Any],
    items: Iterable[Item],
    core_count: int,
    items_per_core: int = ITEMS_PER_CORE,
) -> Iterator[Any]:
    """Yield the futures' results in order, consuming `items` only a bounded number ahead."""
    pending: deque[Any] = deque()
    for item in items:
        pending.append(submit(item))
        while pending and (len(pending) >= items_per_core * core_count or pending[0].done()):
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


class SerializedFunction:
    """A function in pickled form, which a worker unpickles once however often it is called.

    Dask does not count the bytes inside, and so spreads the calls over all workers instead of
    keeping them near the first copy.
    """

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[type[SerializedFunction], tuple[bytes]]:
        return SerializedFunction, (self._pickled,)

    @functools.cached_property
    def _function(self) -> Callable[[Any], Any]:
        return pickle.loads(self._pickled)

    def apply_to_item(self, pickled_item: bytes) -> Any:
        return self._function(pickle.loads(pickled_item))


def map_on_cluster[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    scheduler: str,
    pickle_item: Callable[[Item], bytes] | None = None,
    items_per_core: int = ITEMS_PER_CORE,
) -> Generator[Result]:
    """Yield the results in order. Each worker gets the function, with its captured state, once."""
    with _connect_client(scheduler) as client:
        import cloudpickle
        from distributed import KilledWorker

        core_count = sum(client.nthreads().values())
        dumps = pickle_item or cloudpickle.dumps

        def submit_task(*arguments: Any) -> Any:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                return client.submit(*arguments, pure=False)

        # A task, unlike scattered data, outlives the death of every worker that holds its result.
        function_future = submit_task(SerializedFunction, cloudpickle.dumps(function))
        try:
            yield from map_ordered(
                lambda item: submit_task(
                    SerializedFunction.apply_to_item, function_future, dumps(item)
                ),
                items,
                core_count,
                items_per_core,
            )
        except KilledWorker as error:
            raise ChildProcessError(
                f"workers of {scheduler} keep dying on one item, perhaps for lack of memory"
            ) from error
        except CancelledError as error:
            raise ConnectionError(f"lost the Dask scheduler at {scheduler}") from error


def _connect_client(scheduler: str) -> Client:
    try:
        from distributed import Client
    except ImportError as error:
        raise InvalidOptionError(
            'scheduler requires the dask extra: pip install ".[dask]"'
        ) from error
    try:
        client = Client(scheduler, set_as_default=False)
    except OSError as error:
        raise ConnectionError(f"no Dask scheduler responds at {scheduler}") from error
    try:
        client.wait_for_workers(1, _WORKER_TIMEOUT_SECONDS)
    except TimeoutError as error:
        client.close()
        raise ConnectionError(f"{scheduler} has no workers; start some: dask worker") from error
    return client
