from contextlib import ExitStack

from threadpoolctl import ThreadpoolController

from semx.inference.queries import blas_threads


def test_limit_blas_threads_overlapping_callers_restore_original_limit():
    blas_threads._get_controller.cache_clear()
    controller = ThreadpoolController().select(user_api="blas")

    def get_thread_counts():
        return [library["num_threads"] for library in controller.info()]

    with controller.limit(limits=2), ExitStack() as second_caller:
        original_counts = get_thread_counts()
        with blas_threads.limit_blas_threads(1):
            second_caller.enter_context(blas_threads.limit_blas_threads(1))
        assert get_thread_counts() == [1] * len(original_counts)
        second_caller.close()
        assert get_thread_counts() == original_counts
