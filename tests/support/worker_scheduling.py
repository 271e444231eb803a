"""A pytest plugin that assigns the files that share trained models to one xdist worker."""

from xdist.scheduler import LoadFileScheduling

# Each worker that runs a file of these directories would train their session fixtures again.
SHARED_FIXTURE_DIRECTORIES = ("tests/semx/relatives/",)


class SharedFixtureScheduling(LoadFileScheduling):
    def _split_scope(self, nodeid):
        directories = (path for path in SHARED_FIXTURE_DIRECTORIES if nodeid.startswith(path))
        return next(directories, None) or super()._split_scope(nodeid)


def pytest_xdist_make_scheduler(config, log):
    return SharedFixtureScheduling(config, log) if config.getvalue("dist") == "loadfile" else None
