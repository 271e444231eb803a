import os
import signal

import pytest

import semx

# A shell's background job ignores Ctrl-C, and the tests that send one would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)
# With a pytest worker on each core, the native libraries' idle threads would spin against them.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")


def pytest_collection_modifyitems(items):
    """Run the slowest files first, so that the workers finish together."""
    items.sort(key=lambda item: not item.nodeid.startswith(("tests/tutorials", "tests/semx")))


@pytest.fixture(scope="session")
def detector():
    """The sift preset, trained once on rendered birds, carts and robots."""
    return semx.Detector("sift").fit(semx.render_scenes(16, seed=0, extent=(280, 220)))


@pytest.fixture(scope="session")
def model_path(detector, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.semx"
    detector.save(path)
    return path
