"""Finishing the output files when a stream of results is interrupted."""

import signal
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def defer_interruption[Item](items: Iterable[Item]) -> Generator[Iterator[Item]]:
    """Yield an iterator over `items` that ends, instead of raising, at an error or Ctrl-C.

    The block therefore completes its output, and the exception is raised after it. Ctrl-C,
    however often it is pressed, interrupts only the computation of an item.
    """
    iterator, is_computing = iter(items), False
    error: BaseException | None = None

    def handle_signal(*_: object) -> None:
        nonlocal error
        error = KeyboardInterrupt()
        if is_computing:
            raise error

    def iterate_items() -> Iterator[Item]:
        nonlocal error, is_computing
        # A second Ctrl-C may arrive while the first one is handled.
        with suppress(KeyboardInterrupt):
            while True:
                try:
                    is_computing = True
                    if error:
                        return
                    item = next(iterator)
                except StopIteration:
                    return
                except (Exception, KeyboardInterrupt) as caught_error:
                    error = error or caught_error
                    return
                finally:
                    is_computing = False
                yield item
        is_computing = False

    # An application's own handler stays in place, and other threads receive no signals.
    handles_signal = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if handles_signal:
        signal.signal(signal.SIGINT, handle_signal)
    try:
        yield iterate_items()
    finally:
        if handles_signal:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if isinstance(iterator, Generator):
            iterator.close()  # Stops the workers.
    if error:
        raise error
